"""A view: a cache and the steps that choose from it. Its documents are a derived index."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.cache.attributes.reader import AttributeReader
from tokenmill.cache.cache import Cache
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.index import Index, IndexBlock, index_folder, load_index
from tokenmill.cache.manifest import checksum, to_json
from tokenmill.cache.store import TokenStore
from tokenmill.cache.views.steps import Block, ViewStep, sample_draws, with_one_draw
from tokenmill.cache.views.store import PieceStore, in_passes, piece_block
from tokenmill.errors import TokenmillError

if TYPE_CHECKING:
    import pyarrow as pa

BLOCK_DOCUMENTS = 2**18  # frozen: a view's order and its fingerprint depend on it
_MOST_IN_A_BLOCK = 2**24  # copies of documents, which bounds the memory
_MOST_STEPS_TRIED = 8  # to explain a changed view, since each try builds an index


class ViewReader(Dataset):
    """Reads as a cache of just the view's documents would. Those are worked out on first use."""

    def __init__(
        self,
        whole: Dataset,
        steps: tuple[ViewStep, ...],
        index_dir: Path | None = None,
        ranks: int = 1,
    ) -> None:
        super().__init__(*whole.__reduce__()[1])
        del self.num_documents, self.num_tokens, self.fingerprint
        self._whole, self.steps, self._index_dir, self._ranks = whole, steps, index_dir, ranks

    def __reduce__(self) -> tuple[Any, ...]:
        return ViewReader, (self._whole, self.steps, self._index_dir)

    def __str__(self) -> str:
        return ".".join(map(str, self.steps))

    @property
    def whole(self) -> Dataset:
        return self._whole

    @cached_property
    def num_documents(self) -> int:  # type: ignore[override]
        return self._index.totals["pieces"]

    @cached_property
    def num_tokens(self) -> int:  # type: ignore[override]
        return self._index.totals["tokens"]

    @cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        """It depends on the documents held, and not on how they were chosen."""
        if not self._index.totals["changed"]:
            return self._whole.fingerprint
        held = [self.num_documents, f"{self._index.totals['digest']:x}"]
        return checksum(to_json([self._whole.fingerprint, *held]))

    @cached_property
    def store(self) -> TokenStore:
        return PieceStore(self._whole.store, self._index, BLOCK_DOCUMENTS)

    @property
    def distinct_documents(self) -> int:
        return self._index.totals[f"after {len(self.steps) - 1}"]

    @property
    def attributes(self) -> AttributeReader:
        return _ViewAttributes(self)

    def indexed_in(self, index_dir: Path | None, ranks: int) -> Dataset:
        if "_index" in vars(self) and index_dir in (None, self._index_dir):
            return self
        return ViewReader(self._whole, self.steps, index_dir or self._index_dir, ranks)

    def with_split(self, split: str) -> Dataset:
        return self._whole.with_split(split)

    def as_cache(self) -> Cache:
        return View(self)

    def require_documents(self) -> None:
        if not self.num_documents:
            left = [self._whole.num_documents]
            left += [self._index.totals[f"after {n}"] for n in range(len(self.steps))]
            last = left.index(0) - 1
            raise TokenmillError(
                f"The view of {self.location} is empty: {self.steps[last]} keeps none of "
                f"{'its' if last == 0 else 'the remaining'} {left[last]:,} documents. "
                "`tokenmill info` lists the attributes' values."
            )

    @cached_property
    def _index(self) -> Index:
        name = f"view-{checksum(to_json([step.key() for step in self.steps]))}"
        folder = index_folder(self._index_dir, self._whole.fingerprint) / name
        count = self._whole.num_documents
        return load_index(folder, count, self._plan, BLOCK_DOCUMENTS, ranks=self._ranks)

    def _plan(self, start: int, stop: int) -> IndexBlock:
        counts, left, block = np.ones(stop - start, np.int64), {}, Block(start)
        for number, step in enumerate(self.steps):
            counts = step.apply(counts, block)
            left[f"after {number}"] = int(np.count_nonzero(counts))
        if counts.sum() > _MOST_IN_A_BLOCK:
            raise TokenmillError(
                f"{self} holds more than {_MOST_IN_A_BLOCK:,} copies of {len(counts):,} "
                "neighbouring documents. Repeat them less, and give them more weight in a Mixture."
            )
        held, bounds = in_passes(counts)[0], self._whole.store.bounds(start, stop)
        offsets, ends = bounds.take(held), bounds[1:].take(held)
        columns, totals = piece_block(start + held, offsets, ends - offsets)
        return IndexBlock(columns, {**totals, **left, "changed": int((counts != 1).any())})


class View(Cache):
    """What `where`, `select`, `sample`, `without` and `repeat` return."""

    _reader: ViewReader

    def __init__(self, reader: ViewReader) -> None:
        vars(self).update(vars(reader.whole.as_cache()), _reader=reader)

    def __reduce__(self) -> tuple[Any, ...]:
        return View, (self._reader,)

    def __repr__(self) -> str:
        return super().__repr__().replace("<Cache", "<View of", 1)[:-1] + f", {self._reader}>"


def change_that_gives(view: Dataset, fingerprint: str) -> str | None:
    """Advice on the one change to a view, if there is one, that gives it a saved fingerprint."""
    steps = view.steps
    if len(steps) > _MOST_STEPS_TRIED:
        return None
    changes = {}
    if any(draw for _, draw in sample_draws(steps)):
        changes["give each sample that has no seed seed=0"] = with_one_draw(steps)
    for number, step in enumerate(steps):
        advice = (
            f"leave out {step}. A recipe's top-level filter holds in every stage, so move it "
            "into the stages that had it. To take documents out from here on, use Exclude"
        )
        changes[advice] = steps[:number] + steps[number + 1 :]
    for advice, changed in changes.items():
        with suppress(TokenmillError):  # a later step may fail on what another left out
            if ViewReader(view.whole, changed).fingerprint == fingerprint:
                return f"To continue that run, {advice}."
    return None


class _ViewAttributes(AttributeReader):
    """The attributes of a view's documents, in its order."""

    def __init__(self, view: ViewReader) -> None:
        super().__init__(view.whole)
        self._view, self._whole = view, view.whole.attributes

    def digest(self, name: str) -> str:
        return checksum(to_json([super().digest(name), self._view.fingerprint]))

    def read(self, names: Sequence[str], start: int, stop: int) -> "pa.Table":
        return self.take(names, np.arange(start, min(stop, self._view.num_documents)))

    def take(self, names: Sequence[str], documents: Ints) -> "pa.Table":
        return self._whole.take(names, self._view.store.numbers(documents))

    def blocks(self, names: Sequence[str]) -> Any:
        for start in range(0, self._view.num_documents, BLOCK_DOCUMENTS):
            yield self.read(names, start, start + BLOCK_DOCUMENTS)

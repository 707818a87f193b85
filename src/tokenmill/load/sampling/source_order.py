"""One source's rows, turn after turn, from where the earlier stages left its cache."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import NamedTuple

import msgspec
import numpy as np

from tokenmill.arrays import Ints
from tokenmill.cache.cache import Cache
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.documents import LINE_ENDS, LOSS_MASK
from tokenmill.cache.index import index_folder
from tokenmill.cache.parts.union import Parts
from tokenmill.cache.stored.manifest import checksum, to_json
from tokenmill.cache.views.erased_copies import SavedView
from tokenmill.cache.views.upsampling import saved_curve
from tokenmill.errors import TokenmillError
from tokenmill.load.choices import serialize
from tokenmill.load.config import RunConfig
from tokenmill.load.frozen import REMAINDER_SCALE, REMAINDER_TOLERANCE, SavedRemainder, SavedSource
from tokenmill.load.ordering.orders import order_key
from tokenmill.load.packing.packer import Corpus, Packer
from tokenmill.load.sampling.masked_sources import WHOLE_DOCUMENTS
from tokenmill.load.source import Source
from tokenmill.load.stages.remainder import Served, ServedElsewhere, ServedRows, remainder
from tokenmill.randomness import Hashes, key_for


class OrderPart(NamedTuple):
    """The rest of an epoch, or the whole epochs after it."""

    packer: Packer
    key: Hashes
    digest: str  # of all that decides its rows and their order


class UsedOrder(NamedTuple):
    """An order that stages have taken rows from."""

    order: "SourceOrder"
    turns: int  # so far
    position: int  # where the latest of those stages begins


@dataclass(frozen=True)
class EarlierStages:
    """What a stage needs to know of those before it."""

    step: int = 0
    position: int = 0
    orders: list[UsedOrder] = field(default_factory=list)
    owed: dict[str, int] = field(default_factory=dict)  # parts of a turn, as in `Interleaving`
    removed: dict[str, str] = field(default_factory=dict)  # sources' names, by their caches

    def history(self, parts: Parts) -> list[UsedOrder]:
        """The orders that have read any of these parts."""
        return [entry for entry in self.orders if entry.order.reader.parts.overlaps(parts)]

    def orders_after(
        self, sources: Mapping[str | None, "SourceOrder"], used: Mapping[str | None, int]
    ) -> list[UsedOrder]:
        """The orders, once the next stage has taken some rows from each of its sources."""
        continued = {source.continues for name, source in sources.items() if used[name]}
        return [entry for entry in self.orders if entry.order not in continued] + [
            UsedOrder(source, source.first_turn + used[name], self.position)
            for name, source in sources.items()
            if used[name]
        ]


class SourceOrder:
    """The rows of one source in one stage. Turns count from the start of the stage."""

    def __init__(
        self,
        name: str | None,
        source: Source,
        config: RunConfig,
        earlier: EarlierStages,
        siblings: "list[SourceOrder]",
        saved: SavedSource | None,
        widest: Dataset,
    ) -> None:
        """`widest` is the stage's source with the largest vocabulary, which has any sentinels."""
        self.name, self.transforms = name, source.transforms
        self.reader = source.dataset.indexed_in(config.index_dir, config.processes)
        # An erasure, or a run that was cut short, would otherwise give it other documents.
        if len(self.reader.undecided) or saved_curve(self.reader.steps):
            self.reader = _as_before_erasure(self.reader, saved, earlier)
        # Whether a state says which documents it holds, so that all ranks agree.
        self.is_confirmed: bool = saved is not None or any(
            each.order.reader is self.reader and each.order.is_confirmed for each in earlier.orders
        )
        self.reader.require_documents()
        own = source.packing
        self.must_stay_whole = (
            not (own or config.packing_given) and LOSS_MASK in self.reader.columns
        )
        # What a state has served of cut documents cannot be made whole, so its packing stays.
        self.keeps_saved_cuts = self.must_stay_whole and saved is not None and not saved.packing
        if self.keeps_saved_cuts:
            self.must_stay_whole = False
        elif self.must_stay_whole:
            own = WHOLE_DOCUMENTS
        self.packing, self.order = own or config.packing, config.order
        self._own_packing = serialize(own) if own else None
        corpus = corpus_of(self.reader, config)
        if (wide := widest.vocabulary).size > corpus.vocabulary.size:
            vocabulary = msgspec.structs.replace(corpus.vocabulary, size=wide.size, kind=wide.kind)
            corpus = replace(corpus, vocabulary=vocabulary, read_tokenizer=lambda: widest.tokenizer)
        self.packer = self.packing.make_packer(corpus, config.seq_len)
        if not self.packer.num_rows:
            raise TokenmillError(f"{source.cache!r} has no text to make rows from.")
        settings = config.saved() | {"packing": self.packer.rows_digest or serialize(self.packing)}
        self._identity = checksum(to_json([self.reader.fingerprint, settings]))
        self.parts: list[OrderPart] = []
        self.first_turn = 0
        self.continues: SourceOrder | None = None  # an earlier stage's, with the same rows
        for cache, gone in earlier.removed.items():
            if self.reader.parts.named(cache):
                raise TokenmillError(
                    f"The source {gone!r} was removed from an earlier stage, so what it gave of "
                    "this cache is unknown. Put it back there, with a weight of 0."
                )
        history = earlier.history(self.reader.parts)
        self.began = earlier.position  # it knows what was served before this, and nothing since
        self._earlier_epochs = 0.0  # the passes over its documents, by then
        latest = max((position for _, _, position in history), default=0)
        taken = [sibling.continues for sibling in siblings]
        for order, turns, position in sorted(history, key=lambda entry: entry[0].name != name):
            if (order._identity, position) == (self._identity, latest) and order not in taken:
                self.parts, self.first_turn, self.continues = order.parts, turns, order
                self.began, self._earlier_epochs = order.began, order._earlier_epochs
                return
        key = order_key(config.seed, name)
        if history:
            key = key_for(config.seed, "stage order", str(name), str(earlier.position))
            parts = self.reader.parts
            served = [rows for order, turns, _ in history for rows in order._served(turns, parts)]
            whole = corpus_of(self.reader.whole, config)
            rest, self._earlier_epochs = remainder(corpus, whole, served, self.packing)
            if rest and rest.index_folder:
                packer = self.packing.make_packer(rest, config.seq_len)
                digest = f"{self._identity} {key[0]} {rest.index_folder.name}"
                if packer.num_rows:
                    self.parts.append(OrderPart(packer, ~key, digest))
                self._earlier_epochs += 1 - packer.num_tokens / self.packer.num_tokens
        self.parts.append(OrderPart(self.packer, key, f"{self._identity} {key[0]}"))

    @property
    def rest(self) -> int:
        """The rows that come before the first whole epoch."""
        return sum(part.packer.num_rows for part in self.parts[:-1])

    def turns_in(self, epochs: int) -> int:
        """The turns up to the end of some epochs, of which the first may be under way."""
        size = self.packer.num_rows
        left = self.rest - self.first_turn
        return (left if left > 0 else size - -left % size) + (epochs - 1) * size

    def epochs_in(self, turns: int) -> float:
        """The passes over the source that its order makes in some turns, in any stages."""
        rest, whole = min(turns, self.rest), self.packer
        tokens = rest and self.parts[0].packer.num_tokens * rest / self.rest
        return tokens / whole.num_tokens + (turns - rest) / whole.num_rows

    def epochs(self, turns: int) -> float:
        """The passes that some turns of this stage make."""
        return self.epochs_in(self.first_turn + turns) - self.epochs_in(self.first_turn)

    def epochs_with_earlier(self, turns: int) -> float:
        """The same, with those that earlier stages made over its documents, through any view."""
        return self._earlier_epochs + self.epochs_in(self.first_turn + turns)

    def passes_begun(self, turns: int) -> int:
        """The most times that its order gives one token in some turns, in any stages."""
        return bool(self.rest) + -(-max(turns - self.rest, 0) // self.packer.num_rows)

    def uneven_remainder(self, step: int) -> SavedRemainder | None:
        """The remainder's unread rows, if they hold more or less padding than a whole epoch's."""
        if self.first_turn >= self.rest:
            return None
        rest, whole = self.parts[0].packer, self.packer
        expected = Fraction(rest.num_tokens * whole.num_rows, whole.num_tokens)
        if abs(rest.num_rows - expected) <= max(Fraction(1), expected / REMAINDER_TOLERANCE):
            return None
        scale = round(REMAINDER_SCALE * rest.num_rows / expected)
        return SavedRemainder(step, self.rest - self.first_turn, scale)

    def taken(self, turns: int) -> Iterator[tuple[OrderPart, range]]:
        """Each part of the order, with the range of its turns that this stage's first rows take."""
        taken = range(self.first_turn, self.first_turn + turns)
        if self.rest:
            yield self.parts[0], range(min(taken.start, self.rest), min(taken.stop, self.rest))
        yield self.parts[-1], range(max(taken.start - self.rest, 0), max(taken.stop - self.rest, 0))

    def turns_of(self, document: int, tokens: range | None, stop: int) -> Ints:
        """The turns before `stop` whose rows hold a cache's document, or some tokens of it."""
        found = []
        for part, taken in self.taken(stop):
            rows, size = part.packer.rows_holding(document, tokens), part.packer.num_rows
            turns = self.order.turns_of(rows, size, part.key, taken.stop)
            before = self.rest if part is self.parts[-1] else 0
            found.append(turns[turns >= taken.start] + before - self.first_turn)
        return np.concatenate(found)

    def saved(self) -> SavedSource:
        reader, whole = self.reader, self.reader.parts
        return SavedSource(
            fingerprint=reader.fingerprint,
            documents=reader.num_documents,
            tokens=reader.num_tokens,
            rows_digest=self.packer.rows_digest,
            packing=self._own_packing,
            cache=None if whole.fingerprint == reader.fingerprint else whole.fingerprint,
            sketch=reader.sketch,
            curve=saved_curve(reader.steps),
        )

    def check(self, saved: SavedSource, what: str) -> None:
        """Refuse a state that was saved with other rows."""
        now, remedy = self.saved(), "that the run began with, or start without this state."
        if now.fingerprint != saved.fingerprint:
            if now.curve and saved.curve and now.curve.budget != saved.curve.budget:
                raise TokenmillError(
                    f"The state was saved with other documents: {what} was upsampled to "
                    f"{saved.curve.budget.wanted:,} tokens, and is now to "
                    f"{now.curve.budget.wanted:,}. Put back the budget, or if upsample has no "
                    "tokens, the length and the weights that the run had. For more steps, add a "
                    "Stage whose upsample has tokens of its own."
                )
            if (now.cache or now.fingerprint) == (saved.cache or saved.fingerprint):
                cause = self.reader.change_that_gives(saved.fingerprint) or (
                    "The view has changed, or an attribute that it reads has. Use the view and "
                    f"the values {remedy}"
                )
                if erased := len(self.reader.undecided):
                    cause += (
                        f" If neither has changed, the state cannot tell which of {erased:,} "
                        "erased documents the view held. Then run `tokenmill erase CACHE "
                        "--index-dir FOLDER` with the indexes that the run had before the erasure."
                    )
                raise TokenmillError(
                    f"The state was saved with other documents of the same cache: {what} held "
                    f"{saved.documents:,}, and is now {Cache(self.reader)!r}. {cause}"
                )
            if earlier := self.reader.parts.named(saved.cache or saved.fingerprint):
                raise TokenmillError(
                    f"The state was saved when {what} had only {earlier.location}, and it is now "
                    f"{Cache(self.reader)!r}. Give the earlier members to a Stage that ends at the "
                    "saved step, and the larger union to a later one, which serves the new "
                    "documents and what is left of the old."
                )
            raise TokenmillError(
                f"The state was saved with other data: {what} had {saved.documents:,} documents, "
                f"{saved.tokens:,} tokens and the fingerprint {saved.fingerprint}, and is now "
                f"{Cache(self.reader)!r} with the fingerprint {now.fingerprint}. Use the cache "
                "that the run began with, or a copy, or start without this state."
            )
        if now.rows_digest != saved.rows_digest:
            raise TokenmillError(
                f"The state was saved with other rows: your packing now cuts {what} in another "
                f"way. Use the code and the options {remedy}"
            )
        if now.packing != saved.packing and now.rows_digest is None:
            was, packing = (each.packing or "the loader's" for each in (saved, now))
            raise TokenmillError(
                f"The state was saved with other rows: the packing of {what} was {was} and is now "
                f"{packing}. Use the packing {remedy}"
            )

    def _served(self, turns: int, parts: Parts) -> Iterator[Served]:
        """The tokens that its first rows have served, with documents numbered as in `parts`."""
        shared = parts.shared_with(self.reader.parts)
        same = len(shared) == 1 and parts.fingerprint == self.reader.parts.fingerprint
        counts = [min(turns, self.rest), max(turns - self.rest, 0)] if self.rest else [turns]
        for (packer, key, digest), count in zip(self.parts, counts, strict=True):
            if count:
                rows = ServedRows(packer, self.order, key, count, f"{digest} {count}")
                yield rows if same else ServedElsewhere(rows, shared, parts.store)


def _as_before_erasure(view: Dataset, saved: SavedSource | None, earlier: EarlierStages) -> Dataset:
    """A view with the erased documents that it held in a state, an earlier stage or the record."""
    if saved:
        return view.with_curve(saved.curve).as_saved(
            SavedView(saved.fingerprint, saved.documents, saved.tokens, saved.sketch)
        )
    for reader in (
        each.order.reader for each in earlier.orders if each.order.reader.group == view.group
    ):
        if view.with_curve(saved_curve(reader.steps)).is_same_view(reader):
            return reader
    return view.as_recorded()


def corpus_of(reader: Dataset, config: RunConfig) -> Corpus:
    """A cache's documents, to be packed with any index in the run's folder for those."""
    folder = index_folder(config.index_dir, reader.parts.fingerprint)
    if reader.fingerprint != reader.parts.fingerprint:  # a view's, where `verify` finds them
        folder /= reader.fingerprint
    return Corpus(
        store=reader.store,
        vocabulary=reader.vocabulary,
        read_tokenizer=lambda: reader.tokenizer,
        has_line_ends=LINE_ENDS in reader.columns,
        hides_turns=any(
            build.get("loss_on") == "all" and ("messages_field" in build or "prompt_field" in build)
            for part in reader.parts
            for build in part.manifest.builds()
        ),
        index_folder=folder,
        ranks=config.processes,
    )

"""What `tokenmill search` prints: each hit in context, with its file, record and steps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tokenmill.cache.cache import Cache
from tokenmill.cache.dataset import Dataset
from tokenmill.errors import counted
from tokenmill.load.run.run import Run
from tokenmill.prepare.search.search import Hit, search
from tokenmill.report.passages import Passage, TokenDecoder, origin_of
from tokenmill.report.target import InspectedRun
from tokenmill.report.terminal import Terminal

_LISTED_USES = 8


class HitUse(NamedTuple):
    step: int
    row: int
    whole: bool  # the row holds all of the hit, and not just a part


@dataclass(frozen=True)
class FoundPhrase:
    source: str | None
    cache: Dataset  # all of it, even if a view was searched
    hit: Hit
    uses: list[HitUse] | None  # None if the run, or its end, is not known


class SearchCommand:
    def __init__(
        self,
        inspected: InspectedRun,
        phrase: str,
        *,
        source: str | None,
        before: int | None,
        limit: int,
        **options: Any,
    ) -> None:
        """`options` are keywords of `search`."""
        self._inspected = inspected
        self._before = inspected.saved_step if before is None else before
        self._has_steps = (inspected.has_run or before is not None) and (
            inspected.run.steps is not None or self._before is not None
        )
        hits: list[tuple[str | None, Dataset, Hit]] = []
        searched = self._searched(source)
        self._other_splits = sorted(
            {split for _, reader in searched for split in reader.parts.splits}
            - {reader.split for _, reader in searched}
        )
        for name, reader in searched:
            reader.require_documents()  # or a wrong condition would pass for proof
            if (room := limit + 1 - len(hits)) > 0:
                found = search(Cache(reader), phrase, limit=room, **options)
                hits += [(name, reader.whole, hit) for hit in found]
        self.complete = len(hits) <= limit
        self.found = [FoundPhrase(*each, self._uses(*each)) for each in hits[:limit]]

    def as_json(self) -> dict[str, Any]:
        hits = [
            {"source": each.source, "split": each.cache.split}
            | each.hit._asdict()
            | _origin_json(each)
            | {"uses": None if each.uses is None else [use._asdict() for use in each.uses]}
            for each in self.found
        ]
        return {
            "complete": self.complete,
            "splits_not_searched": self._other_splits,
            "before": self._before,
            "hits": hits,
        }

    def lines(self, terminal: Terminal, *, context: int, full: bool) -> Iterator[str]:
        decoders = {cache: TokenDecoder([cache]) for cache in {each.cache for each in self.found}}
        when = "" if self._before is None else f" before step {self._before}"
        for index, each in enumerate(self.found):
            passage = _passage(each, decoders[each.cache], context)
            yield from terminal.passage(passage, index, line_breaks=False)
            if each.uses is not None:
                yield f"└ {_listed(each.uses, full) or f'not used{when}'}"
            yield ""
        documents = {(each.source, each.cache, each.hit.document) for each in self.found}
        total = f"{counted(len(self.found), 'hit')} in {counted(len(documents), 'document')}."
        if not self.complete:
            total += " There are more: raise --limit."
        if steps := sorted({use.step for each in self.found for use in each.uses or ()}):
            span = f"{len(steps):,} steps, from {steps[0]} to {steps[-1]}"
            total += f" The run has them in {span if steps[1:] else f'step {steps[0]}'}."
        elif self.found and self._has_steps:
            total += f" The run uses none of them{when}."
        elif self.found and self._inspected.has_run:
            total += " The run is endless. To see their steps, add --before STEP."
        yield terminal.paint(total if self.found else "No hits.", "bold")
        if self._other_splits:
            names = ", ".join(map(repr, self._other_splits))
            yield f"Splits that were not searched: {names}. Name one with --split."

    def _searched(self, source: str | None) -> list[tuple[str | None, Dataset]]:
        """Each source's view, or its whole cache if the stages have different views of it.

        A cache that is given with no recipe, split or view is searched in all its splits.
        """
        readers: dict[tuple[str | None, str], Dataset] = {}
        wanted = source and (
            self._inspected.sources_of(source) or [self._inspected.known_source(source)]
        )
        for name, reader in self._inspected.every_source:
            if not wanted or name in wanted:
                first = readers.setdefault(key := (name, reader.parts.fingerprint), reader)
                readers[key] = first if first.fingerprint == reader.fingerprint else reader.whole
        searched: list[tuple[str | None, Dataset]] = []
        for (name, _), reader in readers.items():
            rest = reader  # a later stage's union may hold what has been searched already
            for earlier_name, earlier in searched:
                if earlier_name == name and rest.parts.overlaps(earlier.parts):
                    rest = rest.without(earlier)
            if rest is reader or rest.num_documents:
                searched.append((name, rest))
        if not self._inspected.is_recipe and not self._inspected.recipe.given("split", "where"):
            searched += [(None, other) for other in searched[0][1].other_splits()]
        return searched

    def _uses(self, source: str | None, cache: Dataset, hit: Hit) -> list[HitUse] | None:
        if not self._has_steps:
            return None
        if all(cache.split != read.split for _, read in self._inspected.every_source):
            return []
        run, tokens = self._inspected.run, range(hit.start, hit.start + hit.length)
        uses = run.find(hit.document, [source], cache.parts, self._before, tokens)
        return [HitUse(step, row, _holds_all(run, step, row, hit)) for step, row in uses]


def _origin_json(found: FoundPhrase) -> dict[str, Any]:
    origin = origin_of(found.cache, found.hit.document, found.hit.start)
    return {key: value for key, value in origin.items() if value is not None}


def _holds_all(run: Run, step: int, row: int, hit: Hit) -> bool:
    (pieces,) = run.trace(step, lambda _: [row])
    spans = (range(p.start, p.start + p.length) for p in pieces if p.document == hit.document)
    return any(hit.start in span and hit.start + hit.length - 1 in span for span in spans)


def _listed(uses: Sequence[HitUse], full: bool) -> str:
    shown = uses if full else uses[:_LISTED_USES]
    words = [f"step {step} row {row}{'' if whole else ' (a part)'}" for step, row, whole in shown]
    if more := len(uses) - len(shown):
        words.append(f"and {more:,} more (see --full)")
    return ", ".join(words)


def _passage(found: FoundPhrase, decoder: TokenDecoder, context: int) -> Passage:
    document, start, length = found.hit
    begin, end = (int(each[0]) for each in found.cache.store.spans(np.array([document])))
    first, stop = max(start - context, 0), min(start + length + context, end - begin)
    ids = found.cache.store.read(begin + first, begin + stop).astype(np.int64)
    split = None if found.cache.split == "train" else found.cache.split
    return Passage(
        source=" ".join(filter(None, [found.source, split])) or None,
        document=document,
        **origin_of(found.cache, document, start),
        start=start,
        length=length,
        document_length=end - begin,
        width=length,
        spans=decoder.highlighted(ids, start - first, start - first + length),
    )

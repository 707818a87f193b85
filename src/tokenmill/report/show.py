"""What `tokenmill show` prints: a step's batch, or a document and where the run uses it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from tokenmill.cache.dataset import Dataset
from tokenmill.cache.joined import documents_holding, is_joined
from tokenmill.cache.stored.origins import Origin
from tokenmill.errors import TokenmillError, counted
from tokenmill.load.tables import suggestion
from tokenmill.report.marked_spans import with_marked_spans
from tokenmill.report.passages import TokenDecoder, TokenRole, decode_batch, decode_document
from tokenmill.report.target import InspectedRun
from tokenmill.report.terminal import Terminal

_WHOLE_TOKENS = 2**14  # any more are shortened, unless all are asked for
_PASSAGE_TOKENS = 64
_LISTED_USES = 50

_BLOCK_DOCUMENTS = 2**20

Key = TypeVar("Key")


class ShowCommand:
    """The lines of each form of `tokenmill show`."""

    def __init__(
        self,
        inspected: InspectedRun,
        *,
        full: bool,
        ids: bool,
        colour: bool | None,
        spans: str | None = None,
    ) -> None:
        self._inspected = inspected
        self._full, self._ids, self._spans = full, ids, spans
        self._decoder = TokenDecoder([each for _, each in inspected.every_source], as_ids=ids)
        self._terminal = Terminal(colour)

    def step(self, step: int | None, rows: Sequence[int] | None) -> Iterator[str]:
        """Show a step: by default the first, or the last one before the state was saved."""
        run, saved = self._inspected.run, self._inspected.saved_step
        if step is None:
            step = max((saved or 0) - 1, 0)
        seq_len = run.stage_at(run.checked_step(step)).config.seq_len
        count = len(rows) if rows else run.schedule.batch_size(run.checked_step(step))
        is_whole = self._full or count == 1 or count * seq_len <= _WHOLE_TOKENS
        most = None if is_whole else _PASSAGE_TOKENS
        batch = decode_batch(self._inspected, step, rows, self._decoder, most)
        yield from self._terminal.batch(batch, seq_len, line_breaks=count == 1 or self._full)
        spans = (
            span for row in batch.rows for p in row.passages for span in p.spans if not p.excluded
        )
        if any(span.role == TokenRole.GAP for span in spans):
            yield from self._note("Long pieces are shortened. See them with --rows N or --full.")
        if saved is not None and batch.step >= saved:
            yield from self._note(
                f"The state was saved before step {saved}. This is what that run would be fed "
                "if it went on unchanged."
            )

    def document(
        self, document: int | None, source: str | None, before: int | None
    ) -> Iterator[str]:
        """Show a document, by default the first, with its attributes and its uses."""
        caches, source = self._inspected.caches, self._one_source(source, "documents")
        if document is None:
            caches[source].require_documents()
            document = int(caches[source].store.numbers(np.zeros(1, np.int64))[0])
        wholes = self._inspected.wholes(source)
        holding = [each for each in wholes if document < each.num_documents] or wholes[:1]
        yield from self._documents([(source, each, document) for each in holding], before)

    def _documents(
        self, found: Sequence[tuple[str | None, Dataset, int]], before: int | None
    ) -> Iterator[str]:
        for index, each in enumerate(found):
            if index:
                yield ""
            yield from self._document(*each, before)

    def _document(
        self, source: str | None, whole: Dataset, document: int, before: int | None
    ) -> Iterator[str]:
        most, label = None if self._full else _WHOLE_TOKENS, source
        if len(self._inspected.wholes(source)) > 1:
            label = f"{source} ({whole.parts.name})" if source else whole.parts.name
        passage = decode_document(whole, label, document, self._decoder, most)
        if passage.erased:
            yield from self._terminal.passage(passage, 0, line_breaks=True)
            yield from self._note("Its text and attributes are erased. Runs serve padding there.")
            return
        uses = list(self._uses(source, whole, document, before)) if self._inspected.has_run else []
        marked: list[str] = []
        has_mask = any(span.role == TokenRole.IGNORED for span in passage.spans)
        if self._spans is not None or not (self._ids or has_mask):
            passage, marked = with_marked_spans(passage, whole, self._spans, full=self._full)
        yield from self._terminal.passage(passage, 0, line_breaks=True)
        yield from self._attributes(whole, document)
        if marked:
            look = "on yellow" if self._terminal.has_colour else "in ⟦⟧"
            advice = " Choose with --spans." if len(marked) > 1 else ""
            yield from self._note(f"The spans of {', '.join(marked)} are {look}.{advice}")
        if any(span.role == TokenRole.IGNORED for span in passage.spans):
            look = "on grey" if self._terminal.has_colour else "in ⟨⟩"
            yield from self._note(f"The loss mask does not score the text {look}.")
        if any(span.role == TokenRole.GAP for span in passage.spans):
            yield from self._note("The document is shortened. See all of it with --full.")
        yield from uses

    def record(
        self, file: str, record: int, source: str | None, before: int | None
    ) -> Iterator[str]:
        inspected = self._inspected
        names = inspected.caches if source is None else [inspected.known_source(source)]
        caches = {(name, each): each for name in names for each in inspected.wholes(name)}
        found = documents_from(caches, file, record)
        return self._documents([(*key, document) for key, document in found], before)

    def cluster(self, cluster: int, source: str | None, name: str | None) -> Iterator[str]:
        from tokenmill.report.cluster_members import cluster_lines

        source = self._one_source(source, "clusters")
        caches = {name: self._inspected.whole(name) for name in self._inspected.caches}
        return cluster_lines(
            caches, source, cluster, self._terminal, name=name, full=self._full, ids=self._ids
        )

    def _one_source(self, source: str | None, numbered: str) -> str | None:
        caches = self._inspected.caches
        if source is None and len(caches) > 1 and None not in caches:
            raise TokenmillError(
                f"Each source numbers its own {numbered}. Add --source, with one of: "
                f"{', '.join(map(str, caches))}."
            )
        if source:
            return self._inspected.known_source(source)
        return None if None in caches else next(iter(caches))

    def _attributes(self, whole: Dataset, document: int) -> Iterator[str]:
        part, document = whole.parts.locate(document)
        attributes = Dataset.of(part).attributes
        if names := attributes.stored_names:
            from tokenmill.report.attributes import shown

            (row,) = attributes.read(names, document, document + 1).to_pylist()
            for name, value in row.items():
                label = self._terminal.paint(f"{'└' if name == names[-1] else '├'} {name}", "cyan")
                yield f"{label}  {shown(value, None if self._full else 200)}"
            cluster, size = row.get("cluster"), row.get("cluster_size")
            if isinstance(cluster, int) and isinstance(size, int) and size > 1:
                yield from self._note(f"See its cluster with --cluster {cluster}.")

    def _uses(
        self, source: str | None, whole: Dataset, document: int, before: int | None
    ) -> Iterator[str]:
        run, saved = self._inspected.run, self._inspected.saved_step
        before = saved if before is None else before
        if before is None and run.steps is None:
            yield from self._note("The run is endless. To see where it is used, add --before STEP.")
            return
        cache = whole.parts
        uses = run.find(document, [source], cache, before)
        when = "" if before is None else f" before step {before}"
        yield ""
        for first, stop in run.steps_without(document, source, cache):
            yield f"It is excluded from step {first} {'on' if stop is None else f'to {stop - 1}'}."
        if not uses:
            yield f"The run does not use it{when}."
            return
        yield self._terminal.paint(f"The run uses it in {counted(len(uses), 'row')}{when}:", "bold")
        listed = uses if self._full else uses[:_LISTED_USES]
        table = [("step", "row", "tokens")]
        for step, row in listed:
            table.append((str(step), str(row), self._held(document, step, row)))
        yield from self._terminal.table(table)
        if len(listed) < len(uses):
            yield from self._note(f"See the other {len(uses) - len(listed):,} with --full.")

    def _held(self, document: int, step: int, row: int) -> str:
        (pieces,) = self._inspected.run.trace(step, lambda _: [row])
        return " ".join(f"{p.start}:{p.start + p.length}" for p in pieces if p.document == document)

    def _note(self, text: str) -> list[str]:
        return ["", self._terminal.paint(text, "dim")]


def documents_from(caches: Mapping[Key, Dataset], file: str, record: int) -> list[tuple[Key, int]]:
    """Each source and document that comes from a record. A rewrite can make several of one."""
    parts = [
        (source, part, first)
        for source, cache in caches.items()
        for part, first in zip(cache.parts, cache.parts.firsts, strict=False)
    ]
    names = {name for _, part, _ in parts for name in part.sources.records}
    origin = Origin(_known_file(file, names), record)
    most = max(part.sources.records.get(origin.file, 0) for _, part, _ in parts)
    if not 1 <= record <= most:
        raise TokenmillError(
            f"{origin.file} has no record {record}: the cache knows of {most:,}, counted from 1."
        )
    found = [
        (source, first + document)
        for source, part, first in parts
        if record <= part.sources.records.get(origin.file, 0)
        for document in _documents(Dataset.of(part), origin)
    ]
    if not found:
        raise TokenmillError(
            f"No document of this split starts at {origin.file}, record {record}. The record is in "
            "another split (see --split), was joined to an earlier one, or was dropped "
            "(see `tokenmill info`)."
        )
    return found


def _known_file(file: str, names: set[str]) -> str:
    """The stored name of the source file that a user means.

    Stored names lack the sources' common parent, so the user's path may be longer or shorter.
    """
    if longer := [name for name in names if f"/{file}".endswith(f"/{name}")]:
        return max(longer, key=len)
    shorter = sorted(name for name in names if name.endswith(f"/{file}"))
    if len(shorter) > 1:
        raise TokenmillError(
            f"{len(shorter):,} source files end in {file!r}, such as {shorter[0]!r} and "
            f"{shorter[1]!r}. Give more of the path."
        )
    if not shorter:
        raise TokenmillError(f"There is no source file {file!r}. {suggestion(file, sorted(names))}")
    return shorter[0]


def _documents(cache: Dataset, origin: Origin) -> list[int]:
    """The documents with this origin. All origins are read, since they may be in any order."""
    if is_joined(cache):
        return documents_holding(cache, origin)
    store, number = cache.store, cache.sources.number(origin)
    found: list[int] = []
    for start in range(0, cache.num_documents, _BLOCK_DOCUMENTS):
        documents = np.arange(start, min(start + _BLOCK_DOCUMENTS, cache.num_documents))
        found += documents[store.origins(documents) == number].tolist()
    return found

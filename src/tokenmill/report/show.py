"""What `tokenmill show` prints: a step's batch, or a document and where the run uses it."""

from collections.abc import Iterator, Sequence

from tokenmill.errors import TokenmillError, counted
from tokenmill.load.recipe import suggestion
from tokenmill.report.records import documents_from
from tokenmill.report.spelling import Mark, Speller
from tokenmill.report.subject import Subject
from tokenmill.report.terminal import Terminal
from tokenmill.report.views import view_batch, view_document

_WHOLE_TOKENS = 2**14  # any more are shortened, unless all are asked for
_PASSAGE_TOKENS = 64
_LISTED_USES = 50


class Show:
    def __init__(self, subject: Subject, *, full: bool, ids: bool, colour: bool | None) -> None:
        self._subject = subject
        self._full = full
        self._speller = Speller(subject.caches.values(), as_ids=ids)
        self._terminal = Terminal(colour)

    def step(self, step: int | None, rows: Sequence[int] | None) -> Iterator[str]:
        """By default the first step, or the last one before the state was saved."""
        loader, state = self._subject.loader, self._subject.state
        if step is None:
            step = max(state.step - 1, 0) if state else 0
        count = len(rows) if rows else loader._run.timeline.span(loader._checked(step))[2]
        is_whole = self._full or count == 1 or count * loader.seq_len <= _WHOLE_TOKENS
        most = None if is_whole else _PASSAGE_TOKENS
        view = view_batch(self._subject, step, rows, self._speller, most)
        yield from self._terminal.batch(view, loader.seq_len, line_breaks=count == 1 or self._full)
        spans = (span for row in view.rows for passage in row.passages for span in passage.spans)
        if any(span.mark == Mark.GAP for span in spans):
            yield from self._note("Long pieces are shortened. See them with --rows N or --full.")
        if state and view.step >= state.step:
            yield from self._note(
                f"The state was saved before step {state.step}. This is what that run would be fed "
                "if it went on unchanged."
            )

    def document(self, document: int, source: str | None, before: int | None) -> Iterator[str]:
        caches = self._subject.caches
        if source is None and len(caches) > 1:
            raise TokenmillError(
                f"Each source numbers its own documents. Add --source, with one of: "
                f"{', '.join(map(str, caches))}."
            )
        source = next(iter(caches)) if source is None else self._known(source)
        most = None if self._full else _WHOLE_TOKENS
        passage = view_document(self._subject, source, document, self._speller, most)
        uses = list(self._uses(source, document, before)) if self._subject.has_run else []
        yield from self._terminal.passage(passage, 0, line_breaks=True)
        if any(span.mark == Mark.GAP for span in passage.spans):
            yield from self._note("The document is shortened. See all of it with --full.")
        yield from uses

    def record(
        self, file: str, record: int, source: str | None, before: int | None
    ) -> Iterator[str]:
        caches = self._subject.caches
        caches = caches if source is None else {source: caches[self._known(source)]}
        for index, (name, document) in enumerate(documents_from(caches, file, record)):
            yield from [""] * (index > 0)
            yield from self.document(document, name, before)

    def _uses(self, source: str | None, document: int, before: int | None) -> Iterator[str]:
        loader, state = self._subject.loader, self._subject.state
        before = state.step if before is None and state else before
        if before is None and loader._run.steps is None:
            yield from self._note("The run is endless. To see where it is used, add --before STEP.")
            return
        uses = loader.find(document, source=source, before=before)
        when = "" if before is None else f" before step {before}"
        yield ""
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
        (pieces,) = self._subject.loader._run.trace(step, lambda _: [row])
        return " ".join(f"{p.start}:{p.start + p.length}" for p in pieces if p.document == document)

    def _known(self, source: str) -> str:
        names = [name for name in self._subject.caches if name is not None]
        if not names:
            raise TokenmillError("--source names a part of a mixture, and this is one cache.")
        if source not in names:
            raise TokenmillError(f"There is no source {source!r}. {suggestion(source, names)}")
        return source

    def _note(self, text: str) -> list[str]:
        return ["", self._terminal.paint(text, "dim")]

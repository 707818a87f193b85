"""A batch or a document, taken apart for people to read. The terminal and the page both draw it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.cache.reader import Cache, reader_of
from tokenmill.errors import TokenmillError, counted, printable
from tokenmill.load.batching.masked import MaskedLM
from tokenmill.load.batching.objective import IGNORED, Batch
from tokenmill.load.batching.rows import Selection
from tokenmill.load.run import Run
from tokenmill.report.spelling import Mark, Span, Speller
from tokenmill.report.subject import Subject


@dataclass(frozen=True, kw_only=True)
class Passage:
    """A piece of a document, with any ids that the packing put around it."""

    source: str | None
    document: int
    file: str
    record: int
    start: int
    length: int
    document_length: int
    width: int  # in the row
    spans: list[Span]

    @property
    def title(self) -> str:
        source = "" if self.source is None else f"{one_line(self.source)} "
        return f"{source}document {self.document}"

    @property
    def origin(self) -> str:
        return f"{one_line(self.file)}, record {self.record}"

    @property
    def extent(self) -> str:
        if self.length == self.document_length:
            return f"whole, {counted(self.length, 'token')}"
        return f"tokens {self.start}:{self.start + self.length} of {self.document_length:,}"


@dataclass(frozen=True, kw_only=True)
class RowView:
    number: int  # in the global batch
    passages: list[Passage]
    padding: int
    targets: int


@dataclass(frozen=True, kw_only=True)
class BatchView:
    step: int
    size: int
    rows: list[RowView]


def view_batch(
    subject: Subject, step: int, rows: Sequence[int] | None, speller: Speller, most: int | None
) -> BatchView:
    """Some rows of the real batch, or all of them. `most` limits the tokens of each passage."""
    run, step = subject.loader._run, subject.loader._checked(step)
    size = run.timeline.span(step)[2]
    numbers = range(size) if rows is None else rows
    if max(numbers) >= size:
        raise TokenmillError(
            f"There is no row {max(numbers)}: step {step:,} has the rows 0 to {size - 1}."
        )
    batch = next(run.batches([step], lambda _: numbers))
    ids, fed, scored = _unpacked(batch, run.settings.seq_len)
    marks = _marks(run, speller, ids, fed, scored)
    passages: list[list[Passage]] = [[] for _ in numbers]
    filled = [0] * len(numbers)
    for selection in run.select(run.positions(step, lambda _: numbers)):
        for slot, place in _places(selection, subject.caches[selection.source]):
            part = slot, slice(filled[slot], filled[slot] + place["width"])
            spans = speller.spans(ids[part], marks[part], fed[part], most)
            passages[slot].append(Passage(source=selection.source, spans=spans, **place))
            filled[slot] += place["width"]
    views = [
        RowView(number=number, passages=row, padding=ids.shape[1] - used, targets=int(targets))
        for number, row, used, targets in zip(
            numbers, passages, filled, _targets(batch, scored), strict=True
        )
    ]
    return BatchView(step=step, size=size, rows=views)


def view_document(
    subject: Subject, source: str | None, document: int, speller: Speller, most: int | None
) -> Passage:
    cache = subject.caches[source]
    ids = cache[document].astype(np.int64)
    file, record = cache.origin(document)
    return Passage(
        source=source,
        document=document,
        file=file,
        record=record,
        start=0,
        length=len(ids),
        document_length=len(ids),
        width=len(ids),
        spans=speller.spans(ids, speller.marks(ids), ids, most),
    )


def one_line(name: str) -> str:
    return printable(name).replace("\n", "\\n")


def _unpacked(batch: Batch, seq_len: int) -> tuple[Ints, Ints, Ints]:
    """For each place: its own id, the id that the model is fed, and 1 if it is a target."""
    if "inputs" in batch:
        scored = np.zeros_like(batch["inputs"])
        scored[:, 1:] = batch["targets_segmentation"][:, :-1] > 0
        return batch["inputs"], batch["inputs"], scored
    fed, labels = (batch[key].reshape(-1, seq_len) for key in ("input_ids", "labels"))
    return np.where(labels == IGNORED, fed, labels), fed, (labels != IGNORED).astype(np.int64)


def _targets(batch: Batch, scored: Ints) -> Ints:
    """A shifted row's last target lies beyond the row."""
    counted_places = batch["targets_segmentation"] > 0 if "inputs" in batch else scored
    return np.asarray(counted_places.sum(axis=1))


def _marks(run: Run, speller: Speller, ids: Ints, fed: Ints, scored: Ints) -> Ints:
    marks, objective = speller.marks(ids), run.settings.objective
    if not isinstance(objective, MaskedLM):
        marks[scored == 0] = Mark.IGNORED
        return marks
    mask_id = run.supply.vocabulary.mask_id if objective.mask_id is None else objective.mask_id
    chosen = np.select([fed == mask_id, fed == ids], [Mark.MASKED, Mark.KEPT], Mark.REPLACED)
    return np.where(scored, chosen, marks)


def _places(selection: Selection, cache: Cache) -> list[tuple[int, dict[str, Any]]]:
    """Each piece's slot in the batch, and where it comes from."""
    packer = selection.packer
    pieces = packer.pieces(selection.rows)
    begins, ends = packer.store.spans(pieces.document)
    origins = map(reader_of(cache).sources.origin, packer.store.origins(pieces.document).tolist())
    columns = {
        "document": pieces.document,
        "start": pieces.start,
        "length": pieces.length,
        "document_length": ends - begins,
        "width": packer.widths(pieces),
    }
    table = np.stack(list(columns.values()), axis=1).tolist()
    return [
        (slot, dict(zip(columns, values, strict=True)) | origin._asdict())
        for slot, values, origin in zip(
            selection.slots[pieces.row].tolist(), table, origins, strict=True
        )
    ]

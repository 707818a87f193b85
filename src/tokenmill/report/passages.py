"""A batch or a document, taken apart for people to read. The terminal and the page both draw it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.cache.dataset import Dataset
from tokenmill.errors import TokenmillError, counted, printable
from tokenmill.load.batching.gather import RowSelection
from tokenmill.load.batching.rows import IGNORED
from tokenmill.load.run.stage_run import StageRun
from tokenmill.report.decoding import TextSpan, TokenDecoder, TokenRole
from tokenmill.report.target import InspectedRun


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
    spans: list[TextSpan]
    excluded: bool = False  # the row has padding in its place

    @property
    def title(self) -> str:
        source = "" if self.source is None else f"{one_line(self.source)} "
        return f"{source}document {self.document}"

    @property
    def origin(self) -> str:
        return f"{one_line(self.file)}, record {self.record}"

    @property
    def extent(self) -> str:
        note = ", excluded" * self.excluded
        if self.length == self.document_length:
            return f"whole, {counted(self.length, 'token')}{note}"
        return f"tokens {self.start}:{self.start + self.length} of {self.document_length:,}{note}"


@dataclass(frozen=True, kw_only=True)
class DecodedRow:
    number: int  # in the global batch
    passages: list[Passage]
    padding: int
    targets: int
    arrays: dict[str, list[TextSpan]]  # an objective's inputs and labels, if not like its rows


@dataclass(frozen=True, kw_only=True)
class DecodedBatch:
    step: int
    size: int
    rows: list[DecodedRow]


def decode_batch(
    inspected: InspectedRun,
    step: int,
    rows: Sequence[int] | None,
    decoder: TokenDecoder,
    most: int | None,
) -> DecodedBatch:
    """Some rows of the real batch, or all of them. `most` limits the tokens of each passage."""
    run, step = inspected.run, inspected.run.checked_step(step)
    stage = run.stage_at(step)
    size, seq_len = run.schedule.batch_size(step), stage.config.seq_len
    numbers = range(size) if rows is None else rows
    if max(numbers) >= size:
        raise TokenmillError(
            f"There is no row {max(numbers)}: step {step:,} has the rows 0 to {size - 1}."
        )
    gathered = next(stage.rows([step - stage.first_step], lambda _: numbers))
    ids, scored = gathered.tokens.copy(), gathered.scored.copy()
    arrays, aligned = stage.batcher.label(gathered)
    fed = arrays["input_ids"] if aligned else ids
    if (corrupted := stage.batcher.moved_targets(gathered, arrays["labels"])) is not None:
        roles = decoder.roles(ids)
        roles.ravel()[corrupted] = TokenRole.MASKED
    else:
        roles = _roles(stage, decoder, ids, fed, arrays["labels"] != IGNORED if aligned else scored)
    passages: list[list[Passage]] = [[] for _ in numbers]
    filled = [0] * len(numbers)
    for selection in stage.select(step - stage.first_step, lambda _: numbers):
        for slot, place in _places(selection, stage.sampler.sources[selection.source].reader.whole):
            part = slot, slice(filled[slot], filled[slot] + place["width"])
            spans = decoder.spans(ids[part], roles[part], fed[part], most)
            if excluded := stage.excluded(step, selection.source, np.array([place["document"]]))[0]:
                spans = [TextSpan(f"{counted(place['width'], 'token')} of padding", TokenRole.GAP)]
            place |= {"source": selection.source, "excluded": bool(excluded)}
            passages[slot].append(Passage(spans=spans, **place))
            filled[slot] += place["width"]
    decoded = [
        DecodedRow(
            number=number,
            passages=passages[slot],
            padding=seq_len - filled[slot],
            targets=int(np.count_nonzero(arrays["labels"][slot] != IGNORED)),
            arrays={
                name: decoder.spans(row, decoder.roles(row), row, most)
                for name in (() if aligned else ("input_ids", "labels"))
                if len(row := arrays[name][slot][arrays[name][slot] >= 0])
            },
        )
        for slot, number in enumerate(numbers)
    ]
    return DecodedBatch(step=step, size=size, rows=decoded)


def decode_document(
    inspected: InspectedRun,
    source: str | None,
    document: int,
    decoder: TokenDecoder,
    most: int | None,
) -> Passage:
    cache = inspected.caches[source].whole.as_cache()
    ids = cache[document].astype(np.int64)
    file, record = cache.origin(document)
    roles = np.where(cache.loss_mask(document), decoder.roles(ids), TokenRole.IGNORED)
    return Passage(
        source=source,
        document=document,
        file=file,
        record=record,
        start=0,
        length=len(ids),
        document_length=len(ids),
        width=len(ids),
        spans=decoder.spans(ids, roles, ids, most),
    )


def one_line(name: str) -> str:
    return printable(name).replace("\n", "\\n")


def _roles(stage: StageRun, decoder: TokenDecoder, ids: Ints, fed: Ints, scored: Any) -> Ints:
    roles, objective = decoder.roles(ids), stage.config.objective
    if not objective.bidirectional:
        roles[~scored] = TokenRole.IGNORED
        return np.where(fed == ids, roles, TokenRole.REPLACED)
    mask_id = getattr(objective, "mask_id", None)
    masked = fed == (stage.sampler.vocabulary.mask_id if mask_id is None else mask_id)
    kept = np.where(scored, TokenRole.KEPT, roles)
    return np.select([masked & scored, fed == ids], [TokenRole.MASKED, kept], TokenRole.REPLACED)


def _places(selection: RowSelection, cache: Dataset) -> list[tuple[int, dict[str, Any]]]:
    """Each piece's slot in the batch, and where it comes from."""
    packer = selection.packer
    pieces = packer.cache_pieces(selection.rows)
    begins, ends = cache.store.spans(pieces.document)
    origins = map(cache.sources.origin, cache.store.origins(pieces.document).tolist())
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

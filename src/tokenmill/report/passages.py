"""A batch or a document as text for people to read. The terminal and the page both draw it.

The text is cut into spans by the role of their tokens, and holds no control character.
"""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.cache.cache import Cache
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.joined import origin_at
from tokenmill.errors import TokenmillError, counted, printable
from tokenmill.load.batching.rows import IGNORED
from tokenmill.load.inspection import LabelledRows, RowPiece, labelled_rows, row_pieces
from tokenmill.load.run.stage_run import StageRun
from tokenmill.report.target import InspectedRun


class TokenRole(IntEnum):
    TEXT = 0
    SPECIAL = 1
    IGNORED = 2  # no earlier token of its row predicts it
    MASKED = 3  # this and the next two are a masked model's targets
    KEPT = 4
    REPLACED = 5  # also any input that a custom objective changed
    GAP = 6  # stands for tokens that are not shown
    FOUND = 7  # holds a phrase that was searched for


class TextSpan(NamedTuple):
    text: str
    role: TokenRole


class TokenDecoder:
    """Decodes ids by their bytes. A tokenizer's own decoder would change spaces at every cut."""

    def __init__(self, caches: Collection[Dataset], *, as_ids: bool = False) -> None:
        known = [cache for cache in caches if cache.vocabulary.kind and not as_ids]
        self._tokenizer = known[0].tokenizer if known else None
        self._pieces = self._tokenizer.backend.pieces() if self._tokenizer else {}
        self._bytes = functools.cache(self._bytes_of)
        self._special = np.zeros(max(cache.vocabulary.size for cache in caches), bool)
        for ids in (cache.vocabulary for cache in caches):
            self._special[[*ids.special_ids, *ids.before, *ids.after]] = True

    def roles(self, ids: Ints) -> Ints:
        return np.where(self._special.take(ids, mode="clip"), TokenRole.SPECIAL, TokenRole.TEXT)

    def spans(self, ids: Ints, roles: Ints, fed: Ints, most: int | None) -> list[TextSpan]:
        """Decode the ids, leaving out the middle if there are well over `most`.

        `fed` is what the model gets in place of each id.
        """
        if most is None or len(ids) <= most + most // 4:
            return self._whole(ids, roles, fed)
        head = self._character_start(ids, most - most // 4)
        tail = self._character_start(ids, len(ids) - most // 4)
        return [
            *self._whole(ids[:head], roles[:head], fed[:head]),
            TextSpan(f" … {tail - head:,} tokens … ", TokenRole.GAP),
            *self._whole(ids[tail:], roles[tail:], fed[tail:]),
        ]

    def highlighted(self, ids: Ints, start: int, stop: int) -> list[TextSpan]:
        """Decode the ids with `start:stop` marked as found. No cut falls inside a character."""
        while start and self._character_start(ids, start) != start:
            start -= 1
        first, roles = min(self._character_start(ids, 0), start), self.roles(ids)
        roles[start : self._character_start(ids, stop)] = TokenRole.FOUND
        last = len(ids)
        while last > stop and not self._ends_character(ids[max(last - 4, 0) : last]):
            last -= 1
        return self._whole(ids[first:last], roles[first:last], ids[first:last])

    def _ends_character(self, ids: Ints) -> bool:
        text = b"".join(map(self._bytes, ids.tolist())).decode(errors="replace")
        return not text.endswith("\ufffd")

    def _whole(self, ids: Ints, roles: Ints, fed: Ints) -> list[TextSpan]:
        cuts = np.flatnonzero((roles[1:] != roles[:-1]) | (roles[1:] == TokenRole.REPLACED)) + 1
        bounds = [0, *cuts.tolist(), len(ids)]
        kinds = [TokenRole(role) for role in roles[bounds[:-1]].tolist()]
        for index, role in enumerate(kinds[:-1]):
            if role == TokenRole.IGNORED:  # takes in the rest of a character that it only begins
                end = self._character_start(ids, bounds[index + 1])
                bounds[index + 1] = min(end, bounds[index + 2])
        spans = []
        for (start, stop), role in zip(pairwise(bounds), kinds, strict=True):
            text = self._text(ids[start:stop])
            if role == TokenRole.REPLACED:
                text += f"→{self._text(fed[start:stop]).strip(' ')}"
            spans.append(TextSpan(text, role))
        return spans

    def _text(self, ids: Ints) -> str:
        data = b"".join(map(self._bytes, ids.tolist()))
        text = data.decode(errors="backslashreplace")
        return text if text.replace("\n", "").isprintable() else printable(text)

    def _bytes_of(self, id_: int) -> bytes:
        if id_ in self._pieces:
            return self._pieces[id_]
        if self._tokenizer and id_ in self._tokenizer.vocabulary.special_ids:
            return self._tokenizer.decode([id_]).encode()
        return f" {id_}".encode()

    def _character_start(self, ids: Ints, index: int) -> int:
        """The first token from `index` on that starts a character, if one is near."""
        for start in range(index, min(index + 4, len(ids))):
            if not b"\x80" <= self._bytes(int(ids[start])) < b"\xc0":
                return start
        return index


@dataclass(frozen=True, kw_only=True)
class Passage:
    """A piece of a document, with any ids that the packing put around it."""

    source: str | None
    document: int
    member: str | None  # of a union
    file: str
    record: int
    start: int
    length: int
    document_length: int
    width: int  # in the row
    spans: list[TextSpan]
    excluded: bool = False  # the row has padding in its place
    erased: bool = False

    @property
    def title(self) -> str:
        source = "" if self.source is None else f"{one_line(self.source)} "
        return f"{source}document {self.document}"

    @property
    def origin(self) -> str:
        return origin_text(self.member, self.file, self.record)

    @property
    def extent(self) -> str:
        note = ", erased" if self.erased else ", excluded" if self.excluded else ""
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
    labelled = labelled_rows(run, step, numbers)
    roles = _roles(stage, decoder, labelled)
    decoded = []
    for slot, pieces in enumerate(row_pieces(run, step, numbers)):
        passages, filled = [], 0
        for piece, (origin, length) in zip(pieces, _documents_of(stage, pieces), strict=True):
            part = slot, slice(filled, filled + piece.width)
            filled += piece.width
            if piece.excluded:
                spans = [TextSpan(f"{counted(piece.width, 'token')} of padding", TokenRole.GAP)]
            else:
                spans = decoder.spans(
                    labelled.tokens[part], roles[part], labelled.inputs[part], most
                )
            passages.append(
                Passage(spans=spans, document_length=length, **piece._asdict(), **origin)
            )
        arrays = {}
        if not labelled.aligned:
            for name in ("input_ids", "labels"):
                ids = labelled.arrays[name][slot]
                if len(ids := ids[ids >= 0]):
                    arrays[name] = decoder.spans(ids, decoder.roles(ids), ids, most)
        decoded.append(
            DecodedRow(
                number=numbers[slot],
                passages=passages,
                padding=seq_len - filled,
                targets=int(np.count_nonzero(labelled.arrays["labels"][slot] != IGNORED)),
                arrays=arrays,
            )
        )
    return DecodedBatch(step=step, size=size, rows=decoded)


def decode_document(
    whole: Dataset,
    source: str | None,
    document: int,
    decoder: TokenDecoder,
    most: int | None,
) -> Passage:
    cache = Cache(whole)
    ids = cache[document].astype(np.int64)
    roles = np.where(cache.loss_mask(document), decoder.roles(ids), TokenRole.IGNORED)
    erased = bool(whole.parts.is_erased(np.array([document]))[0])
    return Passage(
        source=source,
        document=document,
        **origin_of(whole, document),
        start=0,
        length=len(ids),
        document_length=len(ids),
        width=len(ids),
        spans=[] if erased else decoder.spans(ids, roles, ids, most),
        erased=erased,
    )


def origin_of(dataset: Dataset, document: int, token: int = 0) -> dict[str, Any]:
    """The `member`, `file` and `record` of a token. Its document is numbered in all the parts."""
    origin = origin_at(dataset, document, token)
    return {"member": dataset.parts.member_of(document)} | origin._asdict()


def origin_text(member: str | None, file: str, record: int) -> str:
    where = f"{one_line(file)}, record {record}"
    return where if member is None else f"{one_line(member)}: {where}"


def one_line(name: str) -> str:
    return printable(name).replace("\n", "\\n")


def _roles(stage: StageRun, decoder: TokenDecoder, rows: LabelledRows) -> Ints:
    """Each token's `TokenRole`."""
    roles, objective = decoder.roles(rows.tokens), stage.config.objective
    if rows.moved_targets is not None:
        roles.ravel()[rows.moved_targets] = TokenRole.MASKED
        return roles
    if objective.bidirectional:
        roles[rows.targets] = TokenRole.KEPT
    else:
        roles[~rows.targets] = TokenRole.IGNORED
    roles[rows.inputs != rows.tokens] = TokenRole.REPLACED
    if objective.bidirectional:
        mask_id = getattr(objective, "mask_id", None)
        if mask_id is None:
            mask_id = stage.context.vocabulary.mask_id
        roles[rows.targets & (rows.inputs == mask_id)] = TokenRole.MASKED
    return roles


def _documents_of(stage: StageRun, pieces: list[RowPiece]) -> list[tuple[dict[str, Any], int]]:
    """The origin and the length of each piece's document. A row has one source."""
    if not pieces:
        return []
    cache = stage.sources[pieces[0].source].reader.whole
    documents = np.array([piece.document for piece in pieces])
    begins, ends = cache.store.spans(documents)
    origins = [origin_of(cache, piece.document, piece.start) for piece in pieces]
    return list(zip(origins, (ends - begins).tolist(), strict=True))

"""A build's unit function for a cache: it decodes, cleans and tokenizes a span of its tokens."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import msgspec
import numpy as np

from tokenmill.arrays import Ints, bounds_of
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.documents import ATTRIBUTES, LOSS_MASK, ORIGINS, AttributeValues, Documents
from tokenmill.cache.stored.commits import LISTED_BAD_RECORDS, CommitRecord, key_of
from tokenmill.cache.writing.cache_writer import CacheWriter
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.prepare.annotate.annotator import place_of
from tokenmill.prepare.annotate.texts import decode
from tokenmill.prepare.build.converter import RecordConverter
from tokenmill.prepare.build.moved_masks import MaskMover
from tokenmill.prepare.cleaning.drops import Drop, count_drops, count_edits
from tokenmill.prepare.jobs.executors.base import emit
from tokenmill.prepare.jobs.job import Pass
from tokenmill.prepare.jobs.progress import ProgressEvent
from tokenmill.prepare.jobs.reading import NumberedDocuments, read_in_blocks
from tokenmill.prepare.sources.records import BadRecord, Block, Fields, Records, Value
from tokenmill.tokenization.decoder import decoder_for
from tokenmill.tokenization.encoder import Encoder, EngineMismatch
from tokenmill.tokenization.tokenizer import Tokenizer

Span: TypeAlias = tuple[str, range]  # a split, and some of its tokens

_BATCH_TOKENS = 2**19
_REPLACEMENT = "\ufffd"


@dataclass(frozen=True, kw_only=True)
class SpanTokenizer(Pass[Span, CommitRecord]):
    """Writes a shard of the documents that begin in each span of a cache's tokens."""

    writer: CacheWriter
    splits: Mapping[str, Dataset]
    converter: RecordConverter
    left_out: frozenset[str]  # attributes that do not go along
    allow_lossy: bool

    @property
    def log(self) -> CacheWriter:
        return self.writer

    def identity(self, unit: Span) -> object:
        split, span = unit
        return [self._salt, split, span.start, span.stop]

    def size(self, unit: Span) -> int:
        split, span = unit
        return len(span) * self.splits[split].vocabulary.dtype.itemsize

    def read(self, key: str) -> CommitRecord | None:
        commit = self.writer.committed(key)
        return commit if commit and (self._skips or not commit.bad) else None

    def write(self, unit: Span) -> CommitRecord:
        try:
            commit = self._write(unit, reference=False)
        except EngineMismatch as error:
            commit = self._write(unit, reference=True)
            place = self.splits[unit[0]].location
            emit(f"In {place}: {error} The shard was redone with the reference.")
        emit(ProgressEvent(0, commit.tokens))
        return commit

    def _write(self, unit: Span, *, reference: bool) -> CommitRecord:
        split, span = unit
        reader = self.splits[split]
        attributes = reader.attributes
        carried = [name for name in attributes.stored_names if name not in self.left_out]
        cleaning = self.converter.config.cleaning
        read = attributes.names if cleaning.function_code else cleaning.fields
        dropped, bad = Counter[str](), list[tuple[int, str]]()
        edits = defaultdict[str, Counter[str]](Counter)

        def blocks() -> Iterator[Documents]:
            for batch in read_in_blocks(reader, span, block=_BATCH_TOKENS):
                numbers = batch.first + np.arange(len(batch.documents))
                fields = attributes.take(read, numbers).to_pylist() if read else None
                documents, rows, drops = self._convert(reader, batch.documents, fields, reference)
                dropped.update(count_drops(drops))
                count_edits(drops, edits)
                bad.extend(self._bad_records(reader, batch, drops)[: LISTED_BAD_RECORDS - len(bad)])
                if carried:
                    values = AttributeValues(attributes.take(carried, numbers[rows]))
                    documents = documents.with_column(ATTRIBUTES, values)
                if len(documents):
                    yield documents

        return CommitRecord(
            key=self.key(unit),
            shards=self.writer.write_shard(split, blocks()),
            dropped=dict(dropped),
            edits={step: dict(counts) for step, counts in edits.items()},
            bad=bad,
            engine=self.converter.engine(reference=reference),
        )

    def _convert(
        self, reader: Dataset, old: Documents, fields: list[Fields] | None, reference: bool
    ) -> tuple[Documents, Ints, list[Drop]]:
        """A batch's new documents, the row of each among the old ones, and what was dropped."""
        config, texts = self.converter.config, decode(reader, old).strings()
        values: list[Value] = list(texts)
        for row in () if self.allow_lossy else self._cut_characters(reader, old, texts):
            values[row] = BadRecord(
                "its tokens hold only a part of some character; take such text as it decodes with "
                f"{option('allow_lossy', True)}"
            )
        for row, token in self._foreign_tokens(reader, old).items():
            values[row] = BadRecord(
                f"it holds the special token {token}, as a packed row or a conversation does, and "
                "that would become ordinary text; keep those that the new tokenizer also has with "
                f"{option('allow_special', True)}"
            )
        block = Block(len(old), 0, b"", Records(values, range(len(old)), fields))
        cleaned = list(config.cleaning.blocks([block], config.reading))
        new, _, drops, _ = self.converter.convert(cleaned, reference=reference)
        rows = new.columns[ORIGINS]
        new = new.with_column(ORIGINS, old.columns[ORIGINS][rows])
        if LOSS_MASK in old.columns and len(new):
            with self.converter.borrowed_encoder(self._tokenizer, reference) as encoder:
                assert isinstance(encoder, Encoder)
                mover = MaskMover(reader, self._tokenizer, encoder)
                mask = mover.mask(old.take(rows), new, [texts[row] for row in rows])
            new = new.with_column(LOSS_MASK, mask)
        return new, rows, drops

    def _cut_characters(
        self, reader: Dataset, documents: Documents, texts: list[str]
    ) -> Iterator[int]:
        """The documents with part of a character, which decodes as a replacement character."""
        pieces, bounds = decoder_for(reader.tokenizer).pieces, bounds_of(documents.lengths)
        for row, text in enumerate(texts):
            if _REPLACEMENT in text:
                ids = documents.tokens[bounds[row] : bounds[row + 1]].tolist()
                spelled = b"".join(map(pieces.__getitem__, ids))
                if spelled.count(_REPLACEMENT.encode()) < text.count(_REPLACEMENT):
                    yield row

    def _foreign_tokens(self, reader: Dataset, documents: Documents) -> dict[int, str]:
        """The documents with one of `_foreign_ids` inside, each with the token's spelling."""
        if not len(foreign := self._foreign_ids(reader)):
            return {}
        decoder, tokens = decoder_for(reader.tokenizer), documents.tokens
        starts, ends = decoder.text_spans(
            tokens, documents.lengths, exact=reader.parts.has_known_ends
        )
        places = np.flatnonzero(np.isin(tokens, foreign))
        rows = documents.lengths.cumsum().searchsorted(places, "right")
        inside = (starts[rows] <= places) & (places < ends[rows])
        rows, firsts = np.unique(rows[inside], return_index=True)
        found = zip(rows.tolist(), tokens[places[inside][firsts]].tolist(), strict=True)
        return {row: decoder.decode([id_]) for row, id_ in found}

    def _foreign_ids(self, reader: Dataset) -> Ints:
        """The special ids that would be lost as tokens, if they stood inside a document.

        In a cache that was built from text they were spelled by that text, so nothing is lost.
        """
        builds = (settings for part in reader.parts for settings in part.manifest.builds())
        if all("text_field" in settings for settings in builds):
            return np.empty(0, np.int64)
        old = reader.tokenizer
        kept = self._tokenizer.special_tokens if self.converter.config.allow_special else {}
        ids = {id_ for token, id_ in old.special_tokens.items() if token not in kept}
        return np.array(sorted(ids - {old.vocabulary.unk_id}), np.int64)

    def _bad_records(
        self, reader: Dataset, batch: NumberedDocuments, drops: list[Drop]
    ) -> list[tuple[int, str]]:
        """The source record and the problem of each bad document, if those may be skipped."""
        bad = [(drop.record, drop.problem) for drop in drops if drop.problem]
        if bad and not self._skips:
            row, problem = bad[0]
            raise TokenmillError(
                f"{place_of(reader, batch.first, row)} in {reader.location}: {problem}. Or pass "
                f"{option('on_error', 'skip')} to leave out bad documents and count them. Finished "
                "work is kept."
            )
        return [(int(batch.documents.columns[ORIGINS][row]), problem) for row, problem in bad]

    @property
    def _tokenizer(self) -> Tokenizer:
        assert self.converter.tokenizer is not None
        return self.converter.tokenizer

    @property
    def _skips(self) -> bool:
        return self.converter.config.reading.skip

    @cached_property
    def _salt(self) -> str:
        spec = self.writer.spec
        settings = {name: value for name, value in spec.settings.items() if name != "on_error"}
        return key_of(msgspec.structs.replace(spec, settings=settings))

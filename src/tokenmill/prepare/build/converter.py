"""From records to documents: tokenize or check ids, and account for each record that is dropped."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tokenmill.cache.documents import LINE_ENDS, ORIGINS, Column, Documents
from tokenmill.cache.stored.manifest import checksum
from tokenmill.prepare.build.config import DocumentConfig
from tokenmill.prepare.build.ids import documents_of_ids, largest_id
from tokenmill.prepare.cleaning.drops import BAD, Drop, UsableRecords, usable_records
from tokenmill.prepare.cleaning.validation import is_held_out
from tokenmill.prepare.jobs.job import Job
from tokenmill.prepare.sources.records import Block, ReadOptions
from tokenmill.prepare.sources.units import Unit
from tokenmill.tokenization.encoder import Encoder
from tokenmill.tokenization.loading import load_tokenizer
from tokenmill.tokenization.tokenizer import Tokenizer
from tokenmill.tokenization.transformers_config import CONFIG_FILE
from tokenmill.tokenization.unknown_text import UnknownText
from tokenmill.tokenization.vocabulary import Vocabulary

if TYPE_CHECKING:  # it imports Jinja
    from tokenmill.prepare.build.conversations import ConversationConverter

TextEncoder: TypeAlias = "Encoder | ConversationConverter"
RECORDS = Column("records", "document", "O")  # the fields of each, where some are kept


class ConvertedRecords(NamedTuple):
    documents: Documents
    held_out: NDArray[np.bool_]  # for each document: does it go to the validation split?
    drops: list[Drop]  # in source order
    unread: Collection[str] = ()  # the names of fields that played no part


@dataclass(frozen=True)
class RecordConverter:
    """Turns blocks of records into documents. It serves any thread, and can be sent to a worker."""

    config: DocumentConfig
    vocabulary: Vocabulary
    tokenizer: Tokenizer | None
    parallel: bool  # the tokenizer's library may use every core
    is_small: bool = False  # the input is, so a fast engine would take longer to load than it saves
    threads: int = 1  # how many will convert at once
    # An encoder is slow to make and serves one thread. One from before a fork may be in mid-call.
    # So these are by process, and by whether they use only the reference.
    _idle: "dict[tuple[int, bool], list[TextEncoder]]" = field(default_factory=dict, init=False)

    @classmethod
    def load(
        cls, config: DocumentConfig, units: Sequence[Unit], job: Job, *, parallel: bool
    ) -> "RecordConverter":
        """Load the config's tokenizer, and make its converter.

        With no tokenizer and no `vocab_size`, the job searches the units for the largest id.
        """
        if config.tokenizer is None:
            size = config.vocab_size or _largest_id(config.reading, units, job) + 1
            return cls(config, Vocabulary(size=int(size)), None, parallel)
        return cls.of(config, parallel=parallel)

    @classmethod
    def of(cls, config: DocumentConfig, *, parallel: bool = False) -> "RecordConverter":
        """The converter of a config that names a tokenizer."""
        add_bos, add_eos = config.add_bos, config.add_eos
        if config.reading.ids:  # ready-made ids are stored as they are, unless the caller says so
            add_bos, add_eos = bool(add_bos), bool(add_eos)
        if config.reading.templated:
            from tokenmill.prepare.build.conversations import chat_tokenizer

            loaded = chat_tokenizer(config)
        else:
            loaded = load_tokenizer(
                config.tokenizer,
                eos=config.eos,
                add_bos=add_bos,
                add_eos=add_eos,
                makes_documents=True,
                spells_special=bool(config.allow_special),
            )
        # The caller's own tokenizer object may not pickle.
        return cls(replace(config, tokenizer=loaded), loaded.vocabulary, loaded, parallel)

    def stored(self) -> dict[str, Any]:
        """The config's stored settings, and a hash of the chat template with its named tokens."""
        files = self.tokenizer.files if self.tokenizer and self.config.reading.templated else None
        return self.config.stored() | {"chat_template": files and checksum(files[CONFIG_FILE])}

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_unknown"}
        return state | {"_idle": {}}

    def convert(
        self,
        blocks: Sequence[Block],
        first_record: int = 0,
        *,
        reference: bool = False,
        line_ends: bool = False,
    ) -> ConvertedRecords:
        """Convert some blocks, numbering their records from `first_record`.

        `reference` and `line_ends` turn on what the config leaves off.
        """
        if self.tokenizer and not self.config.reading.ids:
            with self.borrowed_encoder(self.tokenizer, reference) as encoder:
                documents, usable = self._tokenize(encoder, blocks, first_record, line_ends)
        else:
            pad_id = self.config.reading.pad_id
            documents, usable = documents_of_ids(blocks, first_record, pad_id, self.vocabulary)
        values, numbers, by_key, drops, fields, unread = usable
        origins = np.array(numbers, np.int64)
        documents = documents.with_column(ORIGINS, origins)
        if self.config.fields:
            documents = documents.with_column(RECORDS, np.fromiter(fields, object, len(fields)))
        own_tokens = documents.lengths - len(self.vocabulary.before) - len(self.vocabulary.after)
        unknown = self._unknown_texts(values, documents)
        drops += [Drop(int(origins[index]), BAD, problem) for index, problem in unknown.items()]
        kept = np.ones(len(documents), bool)
        kept[list(unknown)] = False
        drops += [
            Drop(record, "no tokens") for record in origins[kept & (own_tokens == 0)].tolist()
        ]
        kept &= own_tokens > 0
        if cutoff := self.config.cleaning.cutoff:
            cut = kept & ~cutoff.keeps(values, own_tokens)
            drops += [Drop(record, cutoff.identity) for record in origins[cut].tolist()]
            kept &= ~cut
        held_out = np.array(self._held_out(values, by_key), bool)[kept]
        drops.sort(key=itemgetter(0))
        return ConvertedRecords(documents.where(kept), held_out, drops, unread)

    def _tokenize(
        self, encoder: TextEncoder, blocks: Sequence[Block], first_record: int, line_ends: bool
    ) -> tuple[Documents, UsableRecords]:
        if isinstance(encoder, Encoder):
            usable = usable_records(blocks, first_record)
            encoded = encoder.encode(
                list(usable.values), line_ends=line_ends or self.config.line_ends
            )
            lines = {} if encoded.line_ends is None else {LINE_ENDS: encoded.line_ends}
            return Documents(encoded.tokens, encoded.lengths, lines), usable
        usable = usable_records(blocks, first_record, encoder.render)
        names = {name for text in usable.values for name in text.unread}
        usable.unread.update(f"{self.config.reading.field}.{name}" for name in names)
        return encoder.encode(list(usable.values)), usable

    def engine(self, *, reference: bool) -> str | None:
        """The engine that has tokenized this process's text, if there was any."""
        idle = self._idle.get((os.getpid(), reference))
        return idle[-1].engine if idle else None

    def load_encoders(self) -> None:
        """Load an encoder for each thread now, and not when it is first needed."""
        if self.tokenizer and not self.config.reading.ids:
            with ExitStack() as borrowed:
                for _ in range(self.threads):
                    borrowed.enter_context(self.borrowed_encoder(self.tokenizer, False))

    @contextmanager
    def borrowed_encoder(self, tokenizer: Tokenizer, reference: bool) -> Iterator[TextEncoder]:
        idle = self._idle.setdefault((os.getpid(), reference), [])
        try:
            encoder = idle.pop()
        except IndexError:
            encoder = self._new_encoder(tokenizer, reference)
        try:
            yield encoder
        finally:
            idle.append(encoder)

    def _new_encoder(self, tokenizer: Tokenizer, reference: bool) -> TextEncoder:
        options = {
            "reference": reference or self.is_small or bool(self.config.reference_engine),
            "parallel": self.parallel,
        }
        if self.config.reading.conversations:
            from tokenmill.prepare.build.conversations import ConversationConverter

            return ConversationConverter(self.config, tokenizer, **options)
        allow_special, release_gil = bool(self.config.allow_special), self.threads > 1
        return Encoder(tokenizer, allow_special=allow_special, release_gil=release_gil, **options)

    def _unknown_texts(self, values: Sequence[Any], documents: Documents) -> dict[int, str]:
        """The problem of each document whose text the tokenizer has lost, by its index."""
        if self._unknown is None:
            return {}
        texts = [value.text for value in values] if self.config.reading.conversations else values
        return self._unknown.problems(texts, documents.tokens, documents.lengths)

    @cached_property
    def _unknown(self) -> UnknownText | None:
        return (
            None if self.config.reading.ids or not self.tokenizer else UnknownText(self.tokenizer)
        )

    def _held_out(self, values: Sequence[Any], by_key: ArrayLike) -> ArrayLike:
        """Whether each document goes to the validation split.

        Without a key, a hash of the text decides, so that copies of a document land on one side.
        """
        fraction, ids = float(self.config.validation_fraction), self.config.reading.ids
        if not fraction or self.config.validation_key:
            return by_key
        if self.config.reading.conversations:
            values = [value.text for value in values]
        contents = (v.astype("<u4").tobytes() if ids else v.encode() for v in values)
        return [is_held_out(content, fraction) for content in contents]


def _largest_id(options: ReadOptions, units: Sequence[Unit], job: Job) -> int:
    def largest_in(unit: Unit) -> int:
        return max(map(largest_id, unit.blocks(options)), default=0)

    found = job.map("Finding the largest id", largest_in, units, lambda unit: unit.size)
    return max((largest for _, largest in found), default=0)

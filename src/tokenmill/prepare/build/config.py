"""The keywords of `build` and `Stream`, checked.

Each field is filled from the keyword of the same name, and is read where it is used.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from tokenmill.errors import TokenmillError, one_of, whole_number
from tokenmill.option_names import option, option_name
from tokenmill.prepare.cleaning.pipeline import Cleaning
from tokenmill.prepare.cleaning.validation import ValidationKey
from tokenmill.prepare.jobs.options import JobOptions
from tokenmill.prepare.sources.padding import NO_PADDING
from tokenmill.prepare.sources.records import ReadOptions
from tokenmill.tokenization.vocabulary import MOST_IDS


@dataclass(frozen=True, kw_only=True)
class DocumentConfig:
    """How a source's records become tokenized documents, in a build or a stream."""

    reading: ReadOptions
    cleaning: Cleaning
    tokenizer: Any
    vocab_size: int | None
    eos: str | None
    add_bos: bool | None
    add_eos: bool | None
    allow_special: bool
    reference_engine: bool
    validation_fraction: float
    validation_key: str | None
    line_ends: bool = False
    fields: Mapping[str, str] | None = None  # those to keep, by the names of their attributes

    def __post_init__(self) -> None:
        self._read_needed_fields()
        ids, fraction, size = self.reading.ids, self.validation_fraction, self.vocab_size
        if self.tokenizer is None and not ids:
            raise TokenmillError(
                f"Name a tokenizer with {option('tokenizer')}: a Hub name such as "
                "openai-community/gpt2, a folder, a tokenizer's file, or `bytes`. For ready-made "
                f"ids, pass {option('ids_field')}."
            )
        if self.tokenizer is None and (self.eos or self.add_bos or self.add_eos):
            raise TokenmillError(
                f"{option('eos')}, {option('add_bos', True)} and {option('add_eos', True)} need a "
                f"{option('tokenizer')} to name the ids."
            )
        if self.tokenizer is not None and size is not None:
            raise TokenmillError(
                f"The tokenizer sets the vocabulary. Leave out {option('vocab_size')}."
            )
        if size is not None and whole_number("vocab_size", size, least=1) > MOST_IDS:
            raise TokenmillError(
                f"{option_name('vocab_size')} must be at most {MOST_IDS:,}, not {size:,}."
            )
        self._check_conversations()
        if ids and self.line_ends:
            raise TokenmillError(
                f"Ready-made ids have no lines. Leave out {option('line_ends', True)}."
            )
        if ids and self.cleaning.identity:
            raise TokenmillError(
                f"Ready-made ids have no text to clean. Leave out {option('clean')}."
            )
        if not isinstance(fraction, Real) or not 0 <= fraction < 1:
            raise TokenmillError(
                f"{option_name('validation_fraction')} must be from 0 up to but not 1, not "
                f"{fraction!r}."
            )
        if (key := self.validation_key) is not None and not (isinstance(key, str) and key):
            raise TokenmillError(f"{option_name('validation_key')} must name a field, not {key!r}.")
        if key and not fraction:
            raise TokenmillError(
                f"{option('validation_key')} holds nothing out without a "
                f"{option('validation_fraction')} above 0. Pass both, or neither."
            )

    def _read_needed_fields(self) -> None:
        """Have the readers also give the fields that are kept, filtered on or hashed."""
        cleaning, wanted = self.cleaning, list((self.fields or {}).values())
        if (key := self.validation_key) is not None:
            cleaning = replace(
                cleaning, validation_key=ValidationKey(key, self.validation_fraction)
            )
            wanted.append(key)
        reading = replace(
            self.reading, whole_records=cleaning.reads_fields, also_read=tuple(wanted)
        )
        object.__setattr__(self, "cleaning", cleaning)
        object.__setattr__(self, "reading", reading)

    def _check_conversations(self) -> None:
        reading = self.reading
        one_of("loss_on", reading.loss_on, ("assistant", "last_turn", "all"))
        renamed = reading.messages_field is not None and reading.text_field != "text"
        if renamed or (reading.ids and reading.conversations):
            raise TokenmillError(
                f"Choose one of {option('text_field')}, {option('messages_field')} and "
                f"{option('ids_field')}. Only the first two can follow a {option('prompt_field')}."
            )
        if reading.templated and not reading.conversations:
            raise TokenmillError(
                f"A {option('chat_template')} needs {option('messages_field')} or "
                f"{option('prompt_field')}."
            )
        if reading.loss_on == "last_turn" and not reading.conversations:
            raise TokenmillError(
                f"Only conversations have a last turn. Leave out {option('loss_on')}."
            )
        if reading.templated and (self.add_bos or self.add_eos):
            raise TokenmillError(
                "The chat template puts the special tokens around a conversation. Leave out "
                f"{option('add_bos', True)} and {option('add_eos', True)}, or print those tokens "
                f"in a {option('chat_template')}."
            )
        if reading.conversations and self.line_ends:
            raise TokenmillError(
                f"Conversations have no line ends. Leave out {option('line_ends', True)}."
            )
        if reading.conversations and self.cleaning.reads_text:
            raise TokenmillError(
                f"Conversations take only keep: filters for {option('clean')}. Edit their text "
                "beforehand."
            )

    def check_splits(self, splits: Collection[str]) -> None:
        if self.validation_fraction and "validation" in splits:
            raise TokenmillError(
                "The source already has a validation split, which held-out documents would mix "
                f"with. Leave out {option('validation_fraction')}, or read only the training "
                f"files, as with {option('split', 'train')}."
            )

    def stored(self) -> dict[str, Any]:
        """The settings that a cache and a stream's state both record, under their frozen names.

        None is not stored, so a new setting must be None unless it is used.
        """
        reading = self.reading
        return {
            reading.field_keyword: reading.field,
            "prompt_field": reading.prompt_field,
            "loss_on": None if reading.loss_on == "assistant" else reading.loss_on,
            "pad_id": None if reading.pad_id == NO_PADDING else reading.pad_id,
            "encoding": self.reading.encoding,
            "documents": self.reading.documents,
            "clean": self.cleaning.identity or None,
            "allow_special": bool(self.allow_special) or None,
            "validation_fraction": float(self.validation_fraction) or None,
            "validation_key": self.validation_key,
        }


@dataclass(frozen=True, kw_only=True)
class BuildConfig(DocumentConfig):
    """Every option of `build`."""

    max_documents: int | None
    max_tokens: int | None
    shard_bytes: int | None
    job: JobOptions

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("max_documents", "max_tokens", "shard_bytes"):
            if (size := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole_number(name, size, least=1))

    def stored(self) -> dict[str, Any]:
        """The manifest's settings, but for the revision, which the listing finds."""
        return super().stored() | {
            "fields": self.fields or None,
            "function_code": self.cleaning.function_code or None,
            "format": self.reading.format,
            "config": self.reading.config,
            "split": self.reading.split,
            "reference_engine": bool(self.reference_engine) or None,
            "shard_bytes": self.shard_bytes,
            "max_documents": self.max_documents,
            "max_tokens": self.max_tokens,
        }

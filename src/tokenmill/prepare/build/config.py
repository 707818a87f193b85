"""The keywords of `build` and `Stream`, checked.

Each field is filled from the keyword of the same name, and is read where it is used.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from tokenmill.errors import TokenmillError, one_of, whole_number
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
                "Name a tokenizer with --tokenizer: a Hub name such as openai-community/gpt2, a "
                "folder, a tokenizer's file, or `bytes`. For ready-made ids, pass --ids-field."
            )
        if self.tokenizer is None and (self.eos or self.add_bos or self.add_eos):
            raise TokenmillError(
                "--eos, --add-bos and --add-eos need a --tokenizer to name the ids."
            )
        if self.tokenizer is not None and size is not None:
            raise TokenmillError("The tokenizer sets the vocabulary. Leave out --vocab-size.")
        if size is not None and whole_number("vocab_size", size, least=1) > MOST_IDS:
            raise TokenmillError(f"vocab_size must be at most {MOST_IDS:,}, not {size:,}.")
        self._check_conversations()
        if ids and self.line_ends:
            raise TokenmillError("Ready-made ids have no lines. Leave out --line-ends.")
        if ids and self.cleaning.identity:
            raise TokenmillError("Ready-made ids have no text to clean. Leave out --clean.")
        if not isinstance(fraction, Real) or not 0 <= fraction < 1:
            raise TokenmillError(
                f"validation_fraction must be from 0 up to but not 1, not {fraction!r}."
            )
        if (key := self.validation_key) is not None and not (isinstance(key, str) and key):
            raise TokenmillError(f"validation_key must name a field, not {key!r}.")
        if key and not fraction:
            raise TokenmillError(
                "--validation-key holds nothing out without a --validation-fraction above 0. "
                "Pass both, or neither."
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
                "Choose one of --text-field, --messages-field and --ids-field. Only the first two "
                "can follow a --prompt-field."
            )
        if reading.templated and not reading.conversations:
            raise TokenmillError("A --chat-template needs --messages-field or --prompt-field.")
        if reading.loss_on == "last_turn" and not reading.conversations:
            raise TokenmillError("Only conversations have a last turn. Leave out --loss-on.")
        if reading.templated and (self.add_bos or self.add_eos):
            raise TokenmillError(
                "The chat template puts the special tokens around a conversation. Leave out "
                "--add-bos and --add-eos, or print those tokens in a --chat-template."
            )
        if reading.conversations and self.line_ends:
            raise TokenmillError("Conversations have no line ends. Leave out --line-ends.")
        if reading.conversations and self.cleaning.reads_text:
            raise TokenmillError(
                "Conversations take only keep: filters for --clean. Edit their text beforehand."
            )

    def check_splits(self, splits: Collection[str]) -> None:
        if self.validation_fraction and "validation" in splits:
            raise TokenmillError(
                "The source already has a validation split, which held-out documents would mix "
                "with. Leave out --validation-fraction, or read only the training files, as with "
                "--split train."
            )

    def stored(self) -> dict[str, Any]:
        """The settings that a cache and a stream's state both record, under their frozen names.

        None is not stored, so a new setting must be None unless it is used.
        """
        reading = self.reading
        return {
            reading.field_flag.removeprefix("--").replace("-", "_"): reading.field,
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

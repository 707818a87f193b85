"""The options that turn records into documents, which `build` and `Stream` share."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.prepare.build.converter import Conversion
from tokenmill.prepare.build.ready_ids import bare_vocabulary
from tokenmill.prepare.cleaning.pipeline import Cleaning
from tokenmill.prepare.jobs.executors.base import Executor
from tokenmill.prepare.sources.records import ReadOptions
from tokenmill.prepare.sources.units import Unit
from tokenmill.tokenization.loading import load_tokenizer


@dataclass(frozen=True, kw_only=True)
class ConversionOptions:
    """They are checked at once, and the tokenizer is loaded only when it is asked for."""

    reading: ReadOptions
    cleaning: Cleaning
    tokenizer: Any
    vocab_size: int | None
    eos: str | None
    add_bos: bool | None
    add_eos: bool | None
    allow_special: bool
    validation_fraction: float
    line_ends: bool = False

    def __post_init__(self) -> None:
        ids, fraction = self.reading.ids, self.validation_fraction
        if self.tokenizer is None and not ids:
            raise TokenmillError(
                "Name a tokenizer with --tokenizer: a Hub name such as openai-community/gpt2, a "
                "folder, a tokenizer's file, or `bytes`. For ready-made ids, pass --ids-field."
            )
        if self.tokenizer is None and (self.eos or self.add_bos or self.add_eos):
            raise TokenmillError(
                "--eos, --add-bos and --add-eos need a --tokenizer to name the ids."
            )
        if self.tokenizer is not None and self.vocab_size is not None:
            raise TokenmillError("The tokenizer sets the vocabulary. Leave out --vocab-size.")
        if ids and self.line_ends:
            raise TokenmillError("Ready-made ids have no lines. Leave out --line-ends.")
        if ids and self.cleaning.identity:
            raise TokenmillError("Ready-made ids have no text to clean. Leave out --clean.")
        if not isinstance(fraction, Real) or not 0 <= fraction < 1:
            raise TokenmillError(
                f"validation_fraction must be from 0 up to but not 1, not {fraction!r}."
            )

    def load(self, units: Sequence[Unit], executor: Executor) -> Conversion:
        """With no tokenizer and no `vocab_size`, the executor searches the units for the size."""
        loaded, add_bos, add_eos = None, self.add_bos, self.add_eos
        if self.reading.ids:  # ready-made ids are stored as they are, unless the caller says so
            add_bos, add_eos = bool(add_bos), bool(add_eos)
        if self.tokenizer is None:
            vocabulary = bare_vocabulary(self.vocab_size, units, self.reading, executor)
        else:
            loaded = load_tokenizer(self.tokenizer, eos=self.eos, add_bos=add_bos, add_eos=add_eos)
            vocabulary = loaded.vocabulary
        return Conversion(
            vocabulary=vocabulary,
            tokenizer=loaded,
            ids=self.reading.ids,
            allow_special=bool(self.allow_special),
            line_ends=self.line_ends,
            validation_fraction=float(self.validation_fraction),
            cutoff=self.cleaning.cutoff,
        )

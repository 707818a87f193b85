"""A stream's files and settings, checked."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tokenmill.load.ranks import Ranks
from tokenmill.prepare.cleaning.pipeline import Cleaning
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.prepare.sources.records import ReadOptions
from tokenmill.randomness import Hashes
from tokenmill.stream.identity import Identity
from tokenmill.stream.lanes import Pass
from tokenmill.stream.portions import Portions

_EVERYTHING = Ranks(0, 1)


@dataclass(kw_only=True)
class Source:
    files: list[SourceFile]
    revision: str | None
    source_id: str | None
    options: ReadOptions
    cleaning: Cleaning
    portions: Portions
    window_tokens: int
    open_files: int
    shard: bool
    dropped: dict[str, int] = field(default_factory=dict)  # as the latest loop has found

    def one_pass(self, ranks: Ranks | None, key: Hashes | None) -> Pass:
        """Ranks share out the files, or their records if there are too few files."""
        ranks = ranks or _EVERYTHING
        by_file = len(self.files) >= ranks.world_size
        return Pass(
            files=self.files[ranks.rank :: ranks.world_size] if by_file else self.files,
            share=_EVERYTHING if by_file else ranks,
            options=self.options,
            cleaning=self.cleaning,
            window_tokens=self.window_tokens,
            open_files=self.open_files,
            key=key,
        )

    @cached_property
    def identity(self) -> Identity:
        """It reads from the files, so it waits until a state is saved or loaded."""
        conversion, options = self.portions.conversion, self.options
        ids = conversion.vocabulary
        settings: dict[str, Any] = {
            "ids_field" if options.ids else "text_field": options.field,
            "encoding": options.encoding,
            "documents": options.documents,
            "source_id": self.source_id,
            "clean": self.cleaning.identity,
            "the tokenizer": f"{ids.size} ids ({ids.digest})",
            "each document's start": list(ids.before),
            "each document's end": list(ids.after),
            "allow_special": bool(conversion.config.allow_special),
            "validation_fraction": float(conversion.config.validation_fraction),
            "split": "validation" if self.portions.held_out else None,
            "window_tokens": self.window_tokens,
            "open_files": self.open_files,
            "shard": self.shard,
        }
        # What is not set is not stored, so a later release can add settings.
        return Identity.of(self.files, {k: v for k, v in settings.items() if v}, self.revision)

"""What a cache is made with, in a form that one writer can compare with another's."""

from collections.abc import Mapping
from typing import Any

import msgspec

from tokenmill.cache.stored.format import TOKENIZER
from tokenmill.cache.stored.manifest import Manifest, checksum, to_json
from tokenmill.errors import differences
from tokenmill.tokenization.vocabulary import Vocabulary


class CacheSpec(msgspec.Struct, frozen=True, kw_only=True):
    """A cache's settings and tokenizer. The fields are frozen: stored commit keys hash them."""

    settings: dict[str, Any]
    vocabulary: Vocabulary
    tokenizer: dict[str, str]  # the checksum of each of its files, by stored name
    line_ends: bool

    @classmethod
    def of(
        cls,
        settings: Mapping[str, Any],
        vocabulary: Vocabulary,
        tokenizer_files: Mapping[str, bytes],
        *,
        line_ends: bool = False,
    ) -> "CacheSpec":
        """Settings left at None are not stored, so a later release can add more."""
        given = {name: value for name, value in settings.items() if value is not None}
        return cls(
            settings=msgspec.json.decode(to_json(given)),
            vocabulary=vocabulary,
            tokenizer={TOKENIZER + name: checksum(data) for name, data in tokenizer_files.items()},
            line_ends=bool(line_ends),
        )

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> "CacheSpec":
        return cls(
            settings=manifest.settings,
            vocabulary=manifest.vocabulary,
            tokenizer=manifest.tokenizer_files(),
            line_ends=manifest.line_ends,
        )

    @property
    def in_place(self) -> bool:
        """Whether its tokens stay in another tool's files."""
        return bool(self.settings.get("in_place"))

    def differences(self, stored: "CacheSpec") -> list[str]:
        found = differences(stored.settings, self.settings, unset="not set")
        if self.line_ends != stored.line_ends:
            found.append(f"line_ends was {stored.line_ends} and is now {self.line_ends}")
        if self.tokenizer != stored.tokenizer:
            found.append("the tokenizer differs")
        elif self.vocabulary != stored.vocabulary:
            old, new = map(msgspec.structs.asdict, (stored.vocabulary, self.vocabulary))
            ids = differences(old, new, unset="not set")
            found.append(f"the vocabulary or its special ids differ: {', '.join(ids)}")
        return found

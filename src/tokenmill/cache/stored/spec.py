"""What a cache is made with, in a form that one writer can compare with another's."""

from collections.abc import Mapping
from typing import Any

import msgspec

from tokenmill.cache.stored.format import TOKENIZER
from tokenmill.cache.stored.manifest import Manifest, checksum, to_json
from tokenmill.errors import differences
from tokenmill.tokenization.vocabulary import Vocabulary

# Settings whose values are hashes, which tell a user nothing, and what a change in each means.
_DIGESTS = {
    "input_view": "other documents of the input are chosen, or some were erased",
    "view_of_other_splits": "other documents of the input's other splits are chosen",
    "input_checksum": "the input is another cache, or has changed",
    "input_attributes": "the input's attributes differ",
}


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
        found = differences(_readable(stored.settings), _readable(self.settings), unset="not set")
        for name, phrase in _DIGESTS.items():
            if stored.settings.get(name) != self.settings.get(name):
                found.append(phrase)
        if self.line_ends != stored.line_ends:
            found.append(f"line_ends was {stored.line_ends} and is now {self.line_ends}")
        if self.tokenizer != stored.tokenizer:
            found.append("the tokenizer differs")
        elif self.vocabulary != stored.vocabulary:
            old, new = map(msgspec.structs.asdict, (stored.vocabulary, self.vocabulary))
            ids = differences(old, new, unset="not set")
            found.append(f"the vocabulary or its special ids differ: {', '.join(ids)}")
        return found


def _readable(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in _DIGESTS}

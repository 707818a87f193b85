"""What a builder means to make, in a form that another builder can compare with its own."""

from collections.abc import Mapping
from typing import Any

import msgspec

from tokenmill.cache.format import TOKENIZER
from tokenmill.cache.manifest import Manifest, checksum, to_json
from tokenmill.tokenization.vocabulary import Vocabulary


class Plan(msgspec.Struct, frozen=True, kw_only=True):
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
    ) -> "Plan":
        """Settings left at None are not stored, so a later release can add more."""
        given = {name: value for name, value in settings.items() if value is not None}
        return cls(
            settings=msgspec.json.decode(to_json(given)),
            vocabulary=vocabulary,
            tokenizer={TOKENIZER + name: checksum(data) for name, data in tokenizer_files.items()},
            line_ends=bool(line_ends),
        )

    @classmethod
    def behind(cls, manifest: Manifest) -> "Plan":
        return cls(
            settings=manifest.settings,
            vocabulary=manifest.vocabulary,
            tokenizer=manifest.tokenizer_files(),
            line_ends=manifest.line_ends,
        )

    def differences(self, stored: "Plan") -> list[str]:
        found = _changes(stored.settings, self.settings)
        if self.line_ends != stored.line_ends:
            found.append(f"line_ends was {stored.line_ends} and is now {self.line_ends}")
        if self.tokenizer != stored.tokenizer:
            found.append("the tokenizer differs")
        elif self.vocabulary != stored.vocabulary:
            ids = _changes(*map(msgspec.structs.asdict, (stored.vocabulary, self.vocabulary)))
            found.append(f"the vocabulary or its special ids differ: {', '.join(ids)}")
        return found


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    def show(value: Any) -> str:
        return "not set" if value is None else repr(value)

    return [
        f"{name} was {show(old.get(name))} and is now {show(new.get(name))}"
        for name in sorted({*old, *new})
        if old.get(name) != new.get(name)
    ]

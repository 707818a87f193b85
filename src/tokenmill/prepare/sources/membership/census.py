"""Telling the corpus from what lies beside it in a folder or an archive, by names and sizes."""

import posixpath
from collections import Counter
from collections.abc import Mapping

from tokenmill.prepare.sources.names import (
    ARCHIVES,
    TEXTUAL,
    FileType,
    parse_format,
    type_of,
    why_not_data,
)
from tokenmill.prepare.sources.splits import split_word


class Census:
    """Counts of the files so far, by type. They decide which types are the corpus."""

    def __init__(self, format: str | None) -> None:
        self._chosen = format and parse_format(format).format
        self._files: Counter[str] = Counter()
        self._bytes: Counter[str] = Counter()
        self._text_splits: set[str] = set()
        self.types: dict[FileType, str] = {}  # and the first file of each

    def add(self, name: str, size: int) -> None:
        self.types.setdefault(named := type_of(name), name)
        group = "code" if named.code else "data" if named.format not in ("text", None) else "other"
        if group == "other" and named.format and (word := split_word(name)):
            self._text_splits.add(word)
            group = "splits"
        self._files[group] += 1
        self._bytes[group] += size

    def why_not(self, named: FileType) -> str | None:
        """Why files of this type are not the corpus, if they are not."""
        if self._chosen:
            misfit = not self._fits(named) and any(map(self._fits, self.types))
            return f"not named as {self._chosen}" if misfit else None
        if named.format is None and (self.is_source_tree or not named.compression):
            return "its name does not tell its format"
        if self.is_source_tree:
            return None if named.format == "text" else "a data file among source code"
        return "code or notes among data files" if named.code else None

    @property
    def is_source_tree(self) -> bool:
        # `train.txt` and `val.txt` beside a script are data.
        data = ("data", "splits") if {"train"} < self._text_splits else ("data",)
        code, others = self._files["code"], sum(self._files[group] for group in data)
        larger = self._bytes["code"] > sum(self._bytes[group] for group in data)
        return code > others and (larger or code > 10 * others)

    def _fits(self, named: FileType) -> bool:
        json = {"json", "jsonl"}
        alike = TEXTUAL if self._chosen == "text" else json if self._chosen in json else ()
        return named.format in (self._chosen, None, *alike, *ARCHIVES)


def not_corpus(sizes: Mapping[str, int], format: str | None) -> dict[str, str]:
    """The files of a folder to pass over, each with the reason."""
    # Hidden folders get this far only where a glob asks for them.
    reasons = {name: why for name in sizes if (why := why_not_data(posixpath.basename(name)))}
    others = [name for name in sizes if name not in reasons]
    census = Census(format)
    for name in others:
        census.add(name, sizes[name])
    by_type = {named: census.why_not(named) for named in census.types}
    return reasons | {name: why for name in others if (why := by_type[type_of(name)])}

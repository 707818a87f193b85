"""Telling the corpus from what lies beside it in a folder or an archive, by names and sizes."""

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Mapping

from tokenmill.prepare.sources.membership.shards import is_shard
from tokenmill.prepare.sources.names import (
    ARCHIVES,
    FORMATS,
    TEXTUAL,
    FileType,
    holds_unreadable_data,
    parse_format,
    stem_of,
    type_of,
    why_not_data,
)
from tokenmill.prepare.sources.records import ReadOptions
from tokenmill.prepare.sources.splits import has_train_and_more, split_word

LARGEST_SIDECAR = 2**20  # bytes

_UNTOLD = "its name does not tell its format"
_AMONG_CODE = "a data file among source code"
_AMONG_DATA = "code or notes among data files"
_SAMPLE = re.compile(r"(.+?)(\.txt|(\.(txt|meta|metadata|info))?\.json)", re.I)
_RAW_IDS = re.compile(r"\.(bin|npy|ds)$", re.I)
_SHARD_NUMBERS = re.compile(r"[-_.]\d+[-_]of[-_]\d+(-[0-9a-f]{16})?$")
_MANY_TEXTS = 100
# Files that may be text are not passed over if they have this many bytes, and dwarf the rest.
_LEAST_LOSS, _MOST_PASSED_OVER = 2**20, 10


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
            return _UNTOLD
        if self.is_source_tree:
            return None if named.format == "text" else _AMONG_CODE
        return _AMONG_DATA if named.code else None

    @property
    def is_source_tree(self) -> bool:
        # `train.txt` and `val.txt` beside a script are data.
        data = ("data", "splits") if has_train_and_more(self._text_splits) else ("data",)
        code, others = self._files["code"], sum(self._files[group] for group in data)
        larger = self._bytes["code"] > sum(self._bytes[group] for group in data)
        return code > others and (larger or code > 10 * others)

    @property
    def has_many_texts(self) -> bool:
        return self._files["other"] + self._files["splits"] >= _MANY_TEXTS

    def _fits(self, named: FileType) -> bool:
        json = {"json", "jsonl"}
        alike = TEXTUAL if self._chosen == "text" else json if self._chosen in json else ()
        return named.format in (self._chosen, None, *alike, *ARCHIVES)


def sample_key(name: str) -> str | None:
    """The stem that a text file shares with the JSON file about it, as in WebDataset."""
    match = _SAMPLE.fullmatch(name)
    return match[1] if match else None


def reads_sample_text(options: ReadOptions) -> bool:
    """Whether a sample's document is its text, and not a field that only its JSON can have."""
    return options.field in ("text", "txt") and not (options.ids or options.conversations)


def other_halves(sizes: Mapping[str, int], options: ReadOptions) -> dict[str, str]:
    """Of each pair of a text and its JSON file, the one that is not read, with the reason.

    A single pair does not count, since it may be two copies of a corpus.
    """
    if options.format is not None and parse_format(options.format).format != "text":
        return {}
    texts = {sample_key(name): name for name in sizes if name.lower().endswith(".txt")}
    jsons = (name for name in sizes if texts and name.lower().endswith(".json"))
    pairs = {name: texts[key] for name in jsons if (key := sample_key(name)) and key in texts}
    if len(pairs) < 2 or any(sizes[name] > LARGEST_SIDECAR for name in pairs):
        return {}
    if reads_sample_text(options):
        return dict.fromkeys(pairs, "describes the text beside it")
    return dict.fromkeys(pairs.values(), "the JSON beside it is read")


def twins(names: Collection[str]) -> tuple[str, str] | None:
    """Two files that are named like copies: in two formats, whole and sharded, or unpacked."""
    types = {name: type_of(name) for name in names}
    if any(named.code for named in types.values()):  # a source tree's fixtures are like that
        types = {n: named for n, named in types.items() if named.format != "text"}
    firsts: dict[str, str] = {}
    for name in types:
        # `json/a.jsonl` and `parquet/a.parquet` are a pair too.
        *folders, base = _RAW_IDS.sub("", stem_of(name)).split("/")
        key = "/".join([*("*" if step.lower() in FORMATS else step for step in folders), base])
        first = firsts.setdefault(key, name)
        if first != name and posixpath.basename(first) != posixpath.basename(name):
            return first, name
    for key, name in firsts.items():
        if (whole := _SHARD_NUMBERS.sub("", key)) != key and is_shard(name):
            # `push_to_hub` puts its shards into `data`.
            above = re.sub(r"(?<![^/])data/(?=[^/]+$)", "", whole)
            if other := firsts.get(whole) or firsts.get(above):
                return other, name
    archives = {stem_of(n): n for n, named in types.items() if named.format in ARCHIVES}
    for name in names if archives else ():
        folder = name
        while folder := folder.rpartition("/")[0]:
            if folder in archives:
                return archives[folder], name
    return None


def lost_data(sizes: Mapping[str, int], reasons: Mapping[str, str]) -> str | None:
    """A description of data among the files that are passed over, or None if there is none."""
    read = [name for name in sizes if name not in reasons]
    source_tree = any(type_of(name).code for name in read)
    doubtful = [_AMONG_CODE] if source_tree else [_UNTOLD, _AMONG_DATA]
    unread = [name for name, why in reasons.items() if why in doubtful]
    if not read or not unread:
        return None
    stems = set(map(stem_of, read))
    series = {re.sub(r"\d+", "0", stem) for stem in stems if re.search(r"\d", stem)}
    for name in (name for name in unread if reasons[name] == _UNTOLD):
        # What is named after a file that is read is its copy, its index or its label.
        shorter = posixpath.splitext(name)[0].removesuffix(".idx")  # as NeMo's `a.jsonl.idx.info`
        follows = stem_of(shorter) in stems
        numbered = re.sub(r"\d+", "0", name) in series
        if not follows and (numbered or holds_unreadable_data(name)):
            return f"{name.lstrip('/')} is named like data, but not by a format that is read"
    lost, kept = sum(sizes[name] for name in unread), sum(sizes[name] for name in read)
    if lost > max(_MOST_PASSED_OVER * kept, _LEAST_LOSS):
        largest = max(unread, key=sizes.__getitem__)
        return (
            f"only {kept:,} bytes would be read, and {lost:,} passed over, such as "
            f"{largest.lstrip('/')} ({reasons[largest]})"
        )
    return None


def not_corpus(sizes: Mapping[str, int], options: ReadOptions) -> dict[str, str]:
    """The files of a folder to pass over, each with the reason."""
    # Hidden folders get this far only where a glob asks for them.
    reasons = {name: why for name in sizes if (why := why_not_data(posixpath.basename(name)))}
    reasons |= other_halves(sizes, options)
    others = [name for name in sizes if name not in reasons]
    census = Census(options.format)
    for name in others:
        census.add(name, sizes[name])
    by_type = {named: census.why_not(named) for named in census.types}
    return reasons | {name: why for name in others if (why := by_type[type_of(name)])}

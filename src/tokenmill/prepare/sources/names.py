"""What a file's name says about it: its format, its compression, or that it is not data."""

import importlib
import re
from collections.abc import Collection
from functools import cache
from types import ModuleType
from typing import NamedTuple

from tokenmill.errors import TokenmillError
from tokenmill.option_names import option


class Format(NamedTuple):
    """A format that can be read."""

    reader: str  # its module in `formats`
    suffixes: str = ""  # beside its own name
    textual: bool = False  # --encoding applies
    seeks: bool = False  # it cannot be read through a decompressor


FORMATS = {
    "jsonl": Format("json", "ndjson jsonlines ldjson", textual=True),
    "json": Format("json", textual=True),
    "parquet": Format("parquet", "pq parq", seeks=True),
    "arrow": Format("arrow", "arrows feather ipc"),
    "tfrecord": Format("examples", "tfrecords tfrec"),
    "array_record": Format("examples", "arrayrecord", seeks=True),
    "csv": Format("csv", textual=True),
    "tsv": Format("csv", "tab", textual=True),
    "tsv-unquoted": Format("csv", textual=True),
    "text": Format("text", "txt raw tokens", textual=True),  # the last two are WikiText's
    "tar": Format("archives"),
    "zip": Format("archives", seeks=True),
}
TEXTUAL = {name for name, format in FORMATS.items() if format.textual}
ARCHIVES = {name for name, format in FORMATS.items() if format.reader == "archives"}
COMPRESSION_SUFFIXES = {"gzip": "gz", "zstd": "zst", "bzip2": "bz2", "xz": "xz"}

_FORMATS = {s: name for name, format in FORMATS.items() for s in (name, *format.suffixes.split())}
_COMPRESSIONS = {s: name for name, short in COMPRESSION_SUFFIXES.items() for s in (name, short)}
_SHORT_FORMS = {"tgz": "tar.gz", "tbz2": "tar.bz2", "txz": "tar.xz", "tzst": "tar.zst"}

_CODE = re.compile(
    r"""\.(ada|adb|adoc|ads|asm|awk|bash|bat|bib|bzl|c|cc|cfg|cjs|clj|cljs|cmake|cob|conf|cpp|cs|css
    |cu|cuh|cxx|d|dart|diff|dts|dtsi|el|elm|erl|ex|exs|f|f90|f95|fish|fs|glsl|go|gradle|graphql
    |groovy|h|hh|hpp|hrl|hs|htm|html|hxx|inc|ini|java|jl|js|jsx|kt|kts|l|lean|less|lisp|lua|m
    |markdown|md|mdx|mjs|mk|ml|mli|mm|nim|nix|org|pas|patch|php|pl|pm|pod|proto|ps1|pxd|py|pyi|pyx
    |r|rb|rkt|rmd|rs|rst|s|sass|scala|scm|scss|sh|sol|sql|sv|svelte|swift|tcl|tex|tf|toml|ts|tsx
    |v|vb|vhd|vim|vue|xml|xsl|y|yaml|yml|zig|zsh)$
    |^(makefile|dockerfile|kconfig|kbuild|gemfile|rakefile)$""",
    re.VERBOSE,
)
_BINARY = re.compile(
    r"""\.(a|avi|bin|bmp|class|crc|db|dll|doc|docx|ds|dylib|epub|exe|flac|gif|ico|idx|index|jar|jpeg
    |jpg|mo|model|mov|mp3|mp4|npy|npz|o|ogg|otf|pdf|pickle|pkl|png|pt|pyc|pyo|safetensors|so|sqlite
    |tif|tiff|ttf|wasm|wav|webp|whl|woff|woff2|xls|xlsx)$""",
    re.VERBOSE,
)
# Files that describe a data set or a project, and what tools leave beside the data.
_HOUSEKEEPING = re.compile(
    r"""(readme|licen[cs]e|copying|notice|citation|(md5|sha\d+|check)sums?)(\.(md|txt|rst|cff))?
    |(dataset_infos?|dataset_dict|state|features|metadata|manifest|config|package|package-lock
      |tsconfig|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json
    |(vocab|merges|requirements|.*\.labels)\.txt|cache-[0-9a-f]{16}.*\.arrow
    |_success|_metadata|_common_metadata|_(started|committed)_\d+
    |thumbs\.db|desktop\.ini|~\$.*|.*~|.*\.(md5|sha\d+|lock)""",
    re.VERBOSE,
)
TOOL_FOLDERS = {"_temporary", "_delta_log", "__pycache__", "__macosx"}
# pandas' users name the codec of the pages after the format, as in `df.parquet.gzip`.
_PARQUET_CODEC = re.compile(r"(?<=\.parquet)\.(gz|gzip|zst|zstd|snappy|lz4|br|brotli)$", re.I)
_DATA_SUFFIXES = re.compile(
    rf"(\.({'|'.join([*_FORMATS, *_SHORT_FORMS, *_COMPRESSIONS])}))+(?=(-\d+-of-\d+)?$)", re.I
)
_OTHER_DATA = {"7z", "avro", "br", "lz", "lz4", "lzma", "lzo", "mds", "orc", "rar", "snappy", "sz"}
_LEFTOVERS = {"asc", "backup", "bak", "example", "in", "log", "old", "orig", "sample", "sig", "swp"}
_SHARD_NUMBER = re.compile(r"[-._]\d+(-of-\d+)?$")


class FileType(NamedTuple):
    """What a file's name says that it holds."""

    format: str | None
    compression: str | None = None
    code: bool = False  # text, but with the suffix of source code or markup


@cache
def reader_of(format: str) -> ModuleType:
    """A format's module: `read`, and `has_lines` or `group_sizes` if its files can be cut."""
    return importlib.import_module(f"tokenmill.prepare.sources.formats.{FORMATS[format].reader}")


def parse_format(spelling: object) -> FileType:
    """The value of `--format`: a format, and perhaps a compression, as in `jsonl.gz`."""
    name, _, suffix = str(spelling).lower().lstrip(".").partition(".")
    if name not in _FORMATS or (suffix and suffix not in _COMPRESSIONS):
        raise TokenmillError(
            f"{option('format')} must be one of {', '.join(FORMATS)}, not {spelling!r}. Add .gz, "
            ".zst, .bz2 or .xz for a compression that the file's name does not show."
        )
    return FileType(_FORMATS[name], _COMPRESSIONS.get(suffix))


def without_codec(name: str) -> str:
    return _PARQUET_CODEC.sub("", name)


def type_of(path: str, chosen: str | None = None) -> FileType:
    """The type that a file's name gives, unless `--format` has chosen another."""
    name = without_codec(path.rpartition("/")[2].lower())
    stem, dot, suffix = _SHARD_NUMBER.sub("", name).rpartition(".")
    if suffix in _SHORT_FORMS:
        return type_of(f"{stem}.{_SHORT_FORMS[suffix]}", chosen)
    compression = _COMPRESSIONS.get(suffix) if dot else None
    if compression:
        name = stem
        _, dot, suffix = _SHARD_NUMBER.sub("", name).rpartition(".")
    format = _FORMATS.get(suffix) if dot else None
    code = format is None and bool(_CODE.search(name))
    if chosen is None:
        return FileType("text" if code else format, compression, code)
    choice = parse_format(chosen)
    if format in ARCHIVES and choice.format not in ARCHIVES:  # the choice is for its members
        return FileType(format, compression)
    return FileType(choice.format, choice.compression or compression, code)


def stem_of(path: str) -> str:
    """A path without the suffixes of its format and compression. Those of source code stay."""
    return _DATA_SUFFIXES.sub("", without_codec(path))


def holds_unreadable_data(path: str) -> bool:
    """Whether a name that tells no format still shows data, as `a.jsonl.lz4` and `a.avro` do."""
    _, *suffixes = path.rpartition("/")[2].lower().split(".")
    if not suffixes or suffixes[-1] in _LEFTOVERS:
        return False
    return suffixes[-1] in _OTHER_DATA or any(suffix in _FORMATS for suffix in suffixes[-3:-1])


def is_cache(names: Collection[str]) -> bool:
    """Whether a folder with these entries is a cache, which may lie among its own sources."""
    return ".unfinished" in names or ("manifest.json" in names and "receipts.json" in names)


def why_not_data(path: str) -> str | None:
    """Why a path that was found is not to be read, if it is not. A folder's ends in a slash."""
    *folders, name = path.lower().split("/")
    if any(step.startswith(".") and step not in (".", "..") for step in (*folders, name)):
        return "hidden"
    if _HOUSEKEEPING.fullmatch(name) or not TOOL_FOLDERS.isdisjoint(folders):
        return "describes the data, or was left by a tool"
    return "not text" if _BINARY.search(name) else None

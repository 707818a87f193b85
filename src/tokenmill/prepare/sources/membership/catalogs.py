"""Folders that say which files belong to them: saved datasets, dataset cards and tables' logs."""

import gzip
import io
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import msgspec

from tokenmill.option_names import option
from tokenmill.prepare.sources import local, urls
from tokenmill.prepare.sources.content import read_up_to
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.prepare.sources.local import WILDCARD
from tokenmill.prepare.sources.names import type_of
from tokenmill.prepare.sources.records import BadFile
from tokenmill.storage.folder import StorageOptions
from tokenmill.storage.remote import is_url

_LARGEST = 2**30  # bytes of one file of a catalog
_FRONT_MATTER = re.compile(rb"(?:\xef\xbb\xbf)?\s*---\s*?\n(.*?)\n---", re.DOTALL)
_DELTA_COMMIT = re.compile(r"(\d{20})\.json")
_DELTA_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10}))?\.parquet")
_ICEBERG_METADATA = re.compile(r"v?(\d+)[^/]*\.metadata\.json(\.gz)?")


class UnclearMembers(BadFile):
    """A catalog shows that some files are not part of the data, without telling which."""

    def __init__(self, problem: str, advice: str = "") -> None:
        super().__init__(problem)
        self.problem, self.advice = problem, advice


@dataclass
class CatalogFolder:
    """A folder that may hold a catalog, with the files that were found under it."""

    address: str
    storage_options: StorageOptions
    files: dict[str, SourceFile] = field(default_factory=dict)  # by their path from here

    def find(self, name: str) -> dict[str, SourceFile]:
        """The file of this name, or those under the folder, by their path from it."""
        address = f"{self.address}/{name}"
        if is_url(address):
            found = urls.find(address, self.storage_options, lambda _: None)
        else:
            found = local.find(address, lambda _: None)
        return {os.path.relpath(file.name, found.root): file for file in found.files}

    def read(self, name: str) -> bytes:
        return b"".join(map(_read, self.find(name).values()))

    def of_format(self, format: str) -> set[str]:
        return {name for name in self.files if type_of(name).format == format}


@dataclass
class Members:
    """What a catalog says about a folder's files."""

    excluded: set[str]
    reason: str
    required: set[str] = field(default_factory=set)
    splits: dict[str, str] = field(default_factory=dict)  # of each file
    empty_splits: set[str] = field(default_factory=set)  # listed, but with no file here


def _read(file: SourceFile) -> bytes:
    with file.open() as stream:
        return read_up_to(stream, _LARGEST)


def saved_dataset(folder: CatalogFolder) -> Members | None:
    """The files that a saved dataset lists. `save_to_disk` leaves an earlier save's shards."""
    state = msgspec.json.decode(folder.read("state.json"))
    if not isinstance(state, dict) or "_data_files" not in state:
        return None
    listed = {entry["filename"] for entry in state["_data_files"]}
    own = {name for name in folder.of_format("arrow") if "/" not in name}
    return Members(own - listed, "not listed in state.json", listed)


def saved_dataset_dict(folder: CatalogFolder) -> Members:
    """The files of a saved `DatasetDict`. `save_to_disk` leaves an earlier save's splits."""
    splits = msgspec.json.decode(folder.read("dataset_dict.json"))["splits"]
    names = folder.of_format("arrow")
    if any("/" not in name for name in names):
        raise UnclearMembers("both a Dataset and a DatasetDict were saved there")
    excluded = {name for name in names if name.partition("/")[0] not in splits}
    empty = set(splits) - {name.partition("/")[0] for name in names}
    return Members(excluded, "its split is not listed in dataset_dict.json", empty_splits=empty)


def delta_table(folder: CatalogFolder) -> Members:
    """The files of a Delta table's latest version."""
    live: dict[str, Any] = {}
    for actions in _delta_versions(folder.find("_delta_log")):
        for action in actions:
            if action.get("sidecar"):
                raise UnclearMembers("its Delta log has sidecar files, which are not read")
            live.pop(unquote((action.get("remove") or {}).get("path", "")), None)
        live |= {unquote(add["path"]): add for action in actions if (add := action.get("add"))}
    if any(add.get("deletionVector") for add in live.values()):
        raise UnclearMembers(
            "its Delta log deletes single rows of its files. Rewrite the table without deletion "
            "vectors, as `REORG TABLE ... APPLY (PURGE)` does"
        )
    if any(":/" in path or path.startswith("/") for path in live):
        raise UnclearMembers("its Delta log names files by their full path")
    excluded = folder.of_format("parquet") - live.keys()
    return Members(excluded, "not in the latest version of the Delta table", set(live))


def _delta_versions(log: dict[str, SourceFile]) -> Iterator[list[dict[str, Any]]]:
    """The actions of the last whole checkpoint, and those of each commit after it."""
    import pyarrow.parquet as pq

    checkpoints: dict[tuple[int, int], list[SourceFile]] = {}
    for match in filter(None, map(_DELTA_CHECKPOINT.fullmatch, log)):
        checkpoints.setdefault((int(match[1]), int(match[2] or 1)), []).append(log[match[0]])
    last = max((key for key, parts in checkpoints.items() if len(parts) == key[1]), default=(-1, 0))
    commits = {int(m[1]): log[m[0]] for m in filter(None, map(_DELTA_COMMIT.fullmatch, log))}
    for part in checkpoints.get(last, ()):
        columns = ["add.path", "add.deletionVector", "sidecar"]
        yield pq.ParquetFile(io.BytesIO(_read(part))).read(columns).to_pylist()
    for version in range(last[0] + 1, max([*commits, last[0], 0]) + 1):
        if version not in commits:
            raise UnclearMembers(f"version {version} of its Delta log is missing")
        yield msgspec.json.Decoder(dict).decode_lines(_read(commits[version]))


def iceberg_table(folder: CatalogFolder) -> Members | None:
    """Check by an Iceberg table's totals that all the files belong to it.

    Its own list of files is in Avro, and is not read.
    """
    listed = folder.find("metadata")
    versions = {int(m[1]): listed[m[0]] for m in map(_ICEBERG_METADATA.fullmatch, listed) if m}
    if not versions:
        return None
    data = _read(versions[max(versions)])
    table = msgspec.json.decode(gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data)
    if "table-uuid" not in table and "format-version" not in table:
        return None
    snapshots = {
        each["snapshot-id"]: each.get("summary", {}) for each in table.get("snapshots", ())
    }
    totals = snapshots.get(table.get("current-snapshot-id"), {})
    stored = [file for name, file in folder.find("").items() if name.endswith(".parquet")]
    found = (len(stored), sum(file.size for file in stored), 0)
    keys = ("total-data-files", "total-files-size", "total-delete-files")
    if any(int(totals.get(key, n)) != n for key, n in zip(keys, found, strict=True)) or not totals:
        raise UnclearMembers(
            "it is an Iceberg table whose current snapshot is not just the Parquet files in it"
        )
    return Members({n for n in folder.files if n.startswith("metadata/")}, "Iceberg's own records")


def other_table(folder: CatalogFolder) -> Members:
    raise UnclearMembers("it is a Hudi or Paimon table, whose old versions lie among its files")


def dataset_card(folder: CatalogFolder) -> Members | None:
    """The files of the default config, in a copy of a Hub dataset."""
    configs = card_configs(folder.read("README.md"))
    splits = {name: _config_splits(config, folder) for name, config in configs.items()}
    present = [name for name in configs if splits[name]]
    if not present:
        return None
    everything = set[str]().union(*splits.values())
    # A partial copy may lack the default config. One that holds all the rest is no guess.
    chosen = [name for name in present if configs[name].get("default")]
    chosen += [name for name in present if name == "default"]
    chosen += [name for name in present if splits[name].keys() == everything]
    if not chosen:
        raise UnclearMembers(
            f"its README.md gives its files to several configs: {', '.join(present[:50])}",
            f". Choose one with {option('config')} or by its folder",
        )
    reason = f"not in the config {chosen[0]!r} of README.md"
    own = splits[chosen[0]]
    if shared := [name for name, split in own.items() if split is None]:
        raise UnclearMembers(
            f"its README.md puts {shared[0]} in two splits",
            f". Choose one with {option('config')} and {option('split')}",
        )
    empty = _patterns(configs[chosen[0]]).keys() - own.values()
    labels = {name: str(split) for name, split in own.items()}
    return Members(folder.files.keys() - own, reason, splits=labels, empty_splits=empty)


def card_configs(readme: bytes) -> dict[str, dict[str, Any]]:
    """The configs in a README's front matter, by name. Most READMEs have none."""
    if not (front := _FRONT_MATTER.match(readme)) or b"config_name" not in front[1]:
        return {}
    import yaml

    try:
        card = yaml.safe_load(front[1])
    except (yaml.YAMLError, RecursionError):
        raise UnclearMembers("the configs in its README.md are not valid YAML") from None
    return {str(config["config_name"]): config for config in card.get("configs") or ()}


def _patterns(config: dict[str, Any]) -> dict[str, list[str]]:
    """A config's globs by split, from any of the ways to write them."""
    given = config.get("data_files") or "**"
    if isinstance(given, list) and isinstance(given[0], dict):
        given = {each["split"]: each["path"] for each in given}
    base = config.get("data_dir") or ""
    return {
        str(split): [posixpath.join(base, p) for p in ([own] if isinstance(own, str) else own)]
        for split, own in (given if isinstance(given, dict) else {"train": given}).items()
    }


def _config_splits(config: dict[str, Any], folder: CatalogFolder) -> dict[str, str | None]:
    """The split of each of a config's files, or None for a file in several."""
    from fsspec.utils import glob_translate

    splits: dict[str, str | None] = {}
    for split, patterns in _patterns(config).items():
        for pattern in map(posixpath.normpath, patterns):
            start = WILDCARD.split(pattern)[0]  # a card may have thousands of configs
            names = [name for name in folder.files if name.startswith(start)]
            regex = glob_translate(re.sub(r"\*\*(?=[^/])", "**/*", pattern))
            for name in (name for name in names if re.match(regex, name)):
                if splits.setdefault(name, split) != split:
                    splits[name] = None
    return splits


# What marks each kind of catalog, the format of the files that it is about, and its reader.
CATALOGS: list[tuple[str, str | None, Callable[[CatalogFolder], Members | None]]] = [
    ("dataset_dict.json", "arrow", saved_dataset_dict),
    ("state.json", "arrow", saved_dataset),
    ("_delta_log", "parquet", delta_table),
    ("metadata", "parquet", iceberg_table),
    (".hoodie", "parquet", other_table),
    ("snapshot/LATEST", "parquet", other_table),
    ("README.md", None, dataset_card),
]


def outdates_members(name: str, data: Callable[[], bytes]) -> bool:
    """Whether this member of an archive is a catalog that may exclude other members."""
    *folders, base = name.split("/")
    if "_delta_log" in folders:
        return "checkpoint" in base or (base.endswith(".json") and b'"remove"' in data())
    if base == "README.md":
        return len(card_configs(data())) > 1
    iceberg = folders[-1:] == ["metadata"] and base.endswith(".avro") and base.startswith("snap-")
    return iceberg or ".hoodie" in folders

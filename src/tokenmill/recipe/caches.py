"""A recipe's `[caches]` tables, as the steps that make each cache. Nothing here runs a job."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec
import xxhash

from tokenmill.cache.stored.format import MEMBER_LIST
from tokenmill.errors import TokenmillError, naming
from tokenmill.load.tables import suggestion, typed
from tokenmill.recipe.variants import Keys, Written, as_list, located, plain
from tokenmill.storage.folder import StorageOptions
from tokenmill.storage.locations import matching_folders, open_folder
from tokenmill.storage.remote import display

COMMANDS = ("build", "import", "copy", "dedup", "reorder")

_OWN_KEYS = ("command", "source", "cache", "each", "out", "annotate")
# These change how a job runs, and nothing that it makes.
_NOT_SETTINGS = ("storage_options", "spill_dir", "memory", "workers", "executor", "ray_address")
_CACHE_KEYS = ("source", "against")  # each has paths, or the names of tables
_FILE_KEYS = ("file", "sets", "lists")
_FOLDER_KEYS = ("spill_dir", "attributes_dir")
_PATH_OR_NAME_KEYS = ("tokenizer", "model", "chat_template")  # a path only if it exists
_STEPS_WITH_FILES = ("function", "block-domains", "tokens-per-character")


class _Members(msgspec.Struct, frozen=True):
    """The file in the `out` of a table with `each`."""

    glob: str  # a hash, since it may be a whole path
    names: list[str]


@dataclass(eq=False)
class Step:
    """One call of a job."""

    label: str  # its place in the recipe
    command: str  # one of `COMMANDS`, or "annotate"
    table: "CacheTable"
    outs: list[str]  # the cache that it makes, or those that it annotates
    settings: Keys  # as they were written
    keywords: Keys = field(default_factory=dict)  # the same, with whole paths
    files: list[str] = field(default_factory=list)  # the paths and URLs that it reads
    reads: list["CacheTable"] = field(default_factory=list)  # other caches of the recipe
    inputs: list[str] = field(default_factory=list)  # their folders

    @cached_property
    def key(self) -> str:
        """A hash of its settings, and of those of the caches that it reads. It is stored."""
        parts = [self.command, self.decisive, [table.key for table in self.reads]]
        return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())

    @property
    def decisive(self) -> Keys:
        """The settings that decide what it makes."""
        return {key: plain(each) for key, each in self.settings.items() if key not in _NOT_SETTINGS}


class CacheTable:
    """One `[caches.NAME]` table: a cache, or with `each`, one for every folder of a glob."""

    def __init__(self, name: str, keys: Keys, caches: "Caches") -> None:
        self.name, self.where, self._caches = name, f"caches.{name}", caches
        inputs = [key for key in ("source", "cache", "each") if key in keys]
        if len(inputs) > 1:
            raise TokenmillError(f"{self.where} has both {' and '.join(inputs)}. Keep one.")
        if not inputs and "out" not in keys:
            raise TokenmillError(f'{self.where} needs source = "FILES OR CACHE", or each = "GLOB".')
        self._input_key = inputs[0] if inputs else None  # None for a cache that exists already
        given = keys[self._input_key] if self._input_key else []
        self.reads_files = bool(inputs) and not any(
            each != name and caches.names_one(each) for each in as_list(given)
        )
        # A cache that is made from another has its tokenizer and attributes from there.
        shared = caches.shared if self.reads_files else _only(caches.shared, _NOT_SETTINGS)
        self.keys, self.own_keys = shared | keys, keys
        self.command: str = plain(self.keys.get("command", "build"))
        if self.command not in COMMANDS:
            problem = suggestion(str(self.command), COMMANDS)
            raise TokenmillError(f"{self.where}.command cannot be {self.command!r}. {problem}")
        if not inputs and (unused := keys.keys() - {"out", "annotate", *_NOT_SETTINGS}):
            raise TokenmillError(f"{self.where} has {min(unused)}, and no source to make it from.")
        self.out = located(f"{self.where}.out", keys.get("out", caches.default_out(name, given)))
        self.storage_options: StorageOptions = plain(self.keys.get("storage_options"))

    @property
    def has_members(self) -> bool:
        return self._input_key == "each"

    @cached_property
    def members(self) -> dict[str, Any]:
        """With `each`: the name of each cache, and its source if that is to be looked at."""
        each = self.keys["each"]
        if (other := self._caches.table_named(each)) and other is not self:
            if not other.has_members:
                raise TokenmillError(f"{self.where}.each names {each!r}, which is one cache.")
            return {name: f"{other.name}/{name}" for name in other.members}
        pattern, listed = located(f"{self.where}.each", each), self._listing()
        if not self._caches.preparing:
            if listed is None:
                raise self._caches.unprepared(f"{self.where} has not been made")
            return dict.fromkeys(listed.names)
        is_same_glob = listed is not None and listed.glob == self._glob
        try:
            with naming(f"{self.where}.each"):
                folders = matching_folders(pattern, self.storage_options)
        except TokenmillError:
            if not is_same_glob:
                raise
            folders = []
        found = {_member_name(pattern, folder.location): folder.location for folder in folders}
        # Earlier members keep their places, and so their documents' numbers, also without raw text.
        kept = [
            name
            for name in self.listed_members()
            if name in found or (is_same_glob and self._holds_a_cache(name))
        ]
        return dict.fromkeys(kept) | found

    def listed_members(self) -> list[str]:
        """The members that `prepare` last made. A loader reads these, whatever a glob now finds."""
        listed = self._listing() if self.has_members else None
        return listed.names if listed else []

    def list_members(self) -> None:
        """Record the members, once they are all made."""
        if self.has_members and self._listing() != (now := _Members(self._glob, [*self.members])):
            folder = open_folder(self.out, self.storage_options)
            folder.write(MEMBER_LIST, msgspec.json.encode(now))
            folder.delete([])  # removes the folder of scratch files, which marks a cache unfinished

    @property
    def _glob(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.keys["each"].encode())

    def _listing(self) -> _Members | None:
        folder = open_folder(self.out, self.storage_options)
        try:
            return msgspec.json.decode(folder.read(MEMBER_LIST) or b"null", type=_Members | None)
        except msgspec.DecodeError:
            raise TokenmillError(f"{folder.locate(MEMBER_LIST)} is damaged. Delete it.") from None

    def _holds_a_cache(self, member: str) -> bool:
        return bool(open_folder(f"{self.out}/{member}", self.storage_options).entries())

    def outs(self, member: str | None = None) -> list[str]:
        """The folders of its caches, or of one of them."""
        if member is None:
            return (
                [f"{self.out}/{name}" for name in self.members] if self.has_members else [self.out]
            )
        if not self.has_members or member not in self.members:
            known = suggestion(member, self.members) if self.has_members else "It is one cache."
            raise TokenmillError(f"{self.where} has no member {member!r}. {known}")
        return [f"{self.out}/{member}"]

    @cached_property
    def key(self) -> str:
        return " ".join(dict.fromkeys(step.key for step in self.steps))

    @cached_property
    def steps(self) -> list[Step]:
        """The steps that make its caches, and then those that annotate them, in order."""
        settings = {key: value for key, value in self.keys.items() if key not in _OWN_KEYS}
        steps = []
        if self.has_members:
            for name, source in self.members.items():
                own = settings | {"each": self.keys["each"]}
                steps.append(step := self._step(f"{self.where}/{name}", self.command, own, name))
                del step.keywords["each"]
                if source is not None:
                    step.keywords["source"] = self._input(
                        step, "source", _beside(self.keys["each"], source)
                    )
        elif self._input_key:
            own = settings | {"source": self.keys[self._input_key]}
            steps.append(self._step(self.where, self.command, own))
        given = self.keys.get("annotate", [])
        for number, entry in enumerate(as_list(given), 1):
            where = f"{self.where}.annotate.{number}"
            own = _only(self.keys, _NOT_SETTINGS) | _annotation(where, entry)
            what = own.get("as") or own.get("name") or os.path.basename(display(str(own["file"])))
            steps.append(self._step(f"{where} ({what})", "annotate", own))
        return steps

    def _step(self, label: str, command: str, settings: Keys, member: str | None = None) -> Step:
        step = Step(label, command, self, self.outs(member), settings)
        with naming(label):
            step.keywords = self._resolved(step, settings)
        return step

    def _resolved(self, step: Step, settings: Keys) -> Keys:
        """Some settings with whole paths. The step learns which files and caches they read."""
        keywords = plain(settings)
        for key, value in settings.items():
            if key in (*_CACHE_KEYS, *_FILE_KEYS):
                keywords[key] = self._input(step, key, value)
            elif key in _FOLDER_KEYS:
                keywords[key] = located(key, value)
            elif key in _PATH_OR_NAME_KEYS:
                keywords[key] = _if_present(step, value)
            elif key in ("clean", "name"):
                found = [_with_file(step, each) for each in as_list(value)]
                keywords[key] = found if isinstance(value, list) else found[0]
        return dict(keywords)

    def _input(self, step: Step, key: str, value: Any) -> str | list[str]:
        found = []
        for each in as_list(value):
            table, member = self._caches.table_and_member(each)
            if table is None or table is self or key in _FILE_KEYS:
                step.files.append(located(key, each))
                found.append(step.files[-1])
                continue
            step.reads.append(table)
            step.inputs += table.outs(member)
            found += table.outs(member)
        return found if len(found) != 1 else found[0]


class Caches:
    """All of a recipe's `[caches]`."""

    def __init__(self, keys: Any, recipe: str, *, preparing: bool = False) -> None:
        """While `preparing`, globs are matched anew. `recipe` is the file's name, for messages."""
        self._recipe, self.preparing = recipe, preparing
        self._given = {}
        self.shared: Keys = {}
        typed("caches", plain(keys), dict[str, Any])
        for name, value in keys.items():
            if isinstance(value, dict) and name != "storage_options":
                self._given[name] = value
            elif name in ("source", "cache", "each", "out"):
                raise TokenmillError(f"caches.{name} belongs in a table, under [caches.NAME].")
            else:
                self.shared[name] = value
        self.tables = {name: CacheTable(name, each, self) for name, each in self._given.items()}
        self.in_order = list(dict.fromkeys(self._sorted(self.tables.values(), ())))
        outs: dict[str, str] = {}
        for table in self.tables.values():
            if (other := outs.setdefault(table.out, table.where)) != table.where:
                raise TokenmillError(f"{other} and {table.where} have the same out. Change one.")

    def names_one(self, value: Any) -> bool:
        """Whether a value is a table's name, or that of one of its members."""
        return self._split(value)[0] is not None

    def table_named(self, value: Any) -> CacheTable | None:
        table, member = self.table_and_member(value)
        return table if member is None else None

    def table_and_member(self, value: Any) -> tuple[CacheTable | None, str | None]:
        name, member = self._split(value)
        return (None, None) if name is None else (self.tables[name], member)

    def default_out(self, name: str, source: Any) -> Written:
        first = next(iter(as_list(source)), None)
        return _beside(first, f"caches/{name}") if isinstance(first, Written) else Written()

    def unprepared(self, problem: str) -> TokenmillError:
        return TokenmillError(
            f"{problem}. Run `tokenmill prepare {self._recipe}` first, with the same overrides."
        )

    def _split(self, value: Any) -> tuple[str | None, str | None]:
        if not isinstance(value, str):
            return None, None
        if value in self._given:
            return value, None
        name, _, member = value.rpartition("/")
        return (name, member) if "each" in self._given.get(name, {}) else (None, None)

    def _sorted(self, tables: Any, waiting: tuple[CacheTable, ...]) -> Iterator[CacheTable]:
        """Each table after those that it reads."""
        for table in tables:
            if table in waiting:
                circle = " reads ".join(each.where for each in (*waiting, table))
                raise TokenmillError(
                    f"{circle}, so none can be made first. For a folder, write ./NAME."
                )
            entries = [table.keys, *as_list(table.keys.get("annotate", []))]
            values = [
                each
                for entry in entries
                if isinstance(entry, dict)
                for key in ("source", "cache", "each", "against")
                for each in as_list(entry.get(key, []))
            ]
            read = dict.fromkeys(self.table_and_member(each)[0] for each in values)
            yield from self._sorted([t for t in read if t not in (None, table)], (*waiting, table))
            yield table


def _annotation(where: str, entry: Any) -> Keys:
    """An entry of `annotate` as a table. A string is an annotator's name, or else a side file."""
    if isinstance(entry, str):
        is_file = bool(re.search(r"[./]", entry)) and not entry.startswith("function:")
        return {"file" if is_file else "name": entry}
    if not isinstance(entry, dict) or ("name" in entry) == ("file" in entry):
        raise TokenmillError(
            f"{where} must be an annotator's name, a file of attributes, or a table with either a "
            'name or a file, as in {name = "contamination", sets = "evals"}.'
        )
    return entry


def _if_present(step: Step, value: Any) -> Any:
    """A path that exists, made absolute. Anything else, such as a Hub name, as it is."""
    if not isinstance(value, Written) or not value or "\0" in value:
        return plain(value)
    if os.path.exists(path := located("A path", value)) or value.startswith((".", "/", "~")):
        step.files.append(path)
        return path
    return str(value)


def _with_file(step: Step, value: Any) -> Any:
    """A cleaning step or a function, with a whole path for any file that it names."""
    if not isinstance(value, Written) or not value.startswith(_STEPS_WITH_FILES) or "://" in value:
        return plain(value)
    name, *parts = value.split(":")
    for number, part in enumerate(parts):
        if re.search(r"/|\.[A-Za-z]", part) or os.path.isfile(value.folder / part):
            parts[number] = _if_present(step, _beside(value, part))
            break
    return ":".join([name, *parts])


def _beside(other: Written, text: str) -> Written:
    written = Written(text)
    written.folder = other.folder
    return written


def _member_name(pattern: str, folder: str) -> str:
    """The names in a folder's path that the pattern's wildcards stand for."""
    pairs = zip(
        pattern.rstrip("/").split("/")[::-1], folder.rstrip("/").split("/")[::-1], strict=False
    )
    names = [name for part, name in pairs if part != name][::-1]
    return "-".join(names) or os.path.basename(folder)


def _only(keys: Keys, wanted: tuple[str, ...]) -> Keys:
    return {key: value for key, value in keys.items() if key in wanted}

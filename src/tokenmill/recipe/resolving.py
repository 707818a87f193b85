"""Resolving a recipe's keys, so that they mean the same anywhere and at any later time.

Paths become absolute, and the names of caches and views give way to what they stand for. Values of
the wrong type are left for the parser to refuse.
"""

from typing import Any

import tomli_w

from tokenmill.errors import TokenmillError
from tokenmill.load.tables import suggestion
from tokenmill.recipe.caches import Caches, CacheTable
from tokenmill.recipe.document_lists import read_document_list
from tokenmill.recipe.variants import Keys, Written, as_list, located, plain, written_in
from tokenmill.storage.remote import display

_MOST_LISTED = 10_000  # numbers of a file that are written out, since checkpoints hold the result


class Resolver:
    """Resolves one recipe, and notes which of its `[caches]` the run reads."""

    def __init__(self, keys: Keys, name: str, *, preparing: bool = False) -> None:
        self.caches = Caches(keys.get("caches", {}), name, preparing=preparing)
        self.used: dict[str, CacheTable] = {}  # by folder
        self._views = keys.get("views", {})
        self.keys: Keys = self._table("", {k: v for k, v in keys.items() if k != "caches"}, ())

    def _table(self, prefix: str, table: Any, inside: tuple[str, ...]) -> Any:
        """`inside` has the named views that this table is a part of."""
        if not isinstance(table, dict):
            return plain(table)
        resolved = {key: self._value(prefix + key, key, table[key], inside) for key in table}
        tables = map(self.used.get, as_list(resolved.get("path", resolved.get("data", []))))
        if options := next((each.storage_options for each in tables if each), None):
            resolved.setdefault("storage_options", options)
        return resolved

    def _value(self, where: str, key: str, value: Any, inside: tuple[str, ...]) -> Any:
        match key, value:
            case "data" | "path", _:
                return self._paths(where.removesuffix(".path"), value)
            case "index_dir" | "attributes_dir", _:
                return located(where, value)
            case "sources", Written() as name:
                return self._members(where, name)
            case "sources", dict():
                return {name: self._source(f"{where}.{name}", value[name]) for name in value}
            case "stages", list():
                return [self._table(f"{where}.{n}.", each, ()) for n, each in enumerate(value, 1)]
            case "views", dict():
                return {
                    name: self._table(f"{where}.{name}.", value[name], (name,)) for name in value
                }
            case "view", _:
                return [self._view(where, each, inside) for each in as_list(value)]
            case "without", dict():
                return self._table(f"{where}.", value, inside)
            case "select", str():
                numbers = read_document_list(path := located(where, value))
                return numbers.tolist() if len(numbers) <= _MOST_LISTED else path
            case "packing" | "objective" | "transforms", _:
                return _with_whole_code_paths(value)
            case _:
                return plain(value)

    def _paths(self, where: str, value: Any) -> str | list[str]:
        paths = []
        for each in as_list(value):
            table, member = self.caches.table_and_member(each)
            if table is None:
                paths.append(located(f"Each of {where}" if each is not value else where, each))
            else:
                paths += table.outs(member)
                self.used |= dict.fromkeys(table.outs(member), table)
        # A path into a table's folder is checked like its name.
        for table in self.caches.tables.values():
            if not table.has_members and table.out in paths:
                self.used[table.out] = table
        return paths[0] if len(paths) == 1 and not isinstance(value, list) else paths

    def _source(self, where: str, value: Any) -> Any:
        is_union = isinstance(value, list) and not where.endswith((".transforms", ".extras"))
        if isinstance(value, str) or is_union:
            value = {"path": value}
        return self._table(f"{where}.", value, ())

    def _members(self, where: str, name: Written) -> Keys:
        """A source for each cache of a table that has `each`."""
        table = self.caches.table_named(name)
        if table is None or not table.has_members:
            raise TokenmillError(
                f"{where} must be a table of sources, or the name of a [caches] table with each."
            )
        return {
            member: self._source(f"{where}.{member}", written_in(name.folder, f"{name}/{member}"))
            for member in table.members
        }

    def _view(self, where: str, name: Any, inside: tuple[str, ...]) -> Any:
        if not isinstance(name, str):
            return self._table(f"{where}.", name, inside)
        if not isinstance(self._views, dict) or name not in self._views:
            known = suggestion(name, self._views) if self._views else "Add [views.NAME]."
            raise TokenmillError(f"{where} names no view: {name!r}. {known}")
        if name in inside:
            raise TokenmillError(f"The view {name!r} is defined by itself.")
        return self._table(f"views.{name}.", self._views[name], (*inside, name))


def as_text(resolved: Keys, caches: Any) -> str:
    """A resolved recipe as TOML, with its `[caches]` as a comment. It is safe to pass on."""
    text = tomli_w.dumps(_without_credentials(resolved))
    if caches:
        tables = tomli_w.dumps({"caches": _without_credentials(plain(caches))})
        text += "\n# Its caches were prepared from these tables:\n"
        text += "".join(f"# {line}\n" for line in tables.split("\n") if line)
    return text


def _without_credentials(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        kept = (name for name in value if name != "storage_options")
        return {name: _without_credentials(value[name], name) for name in kept}
    if isinstance(value, list):
        return [_without_credentials(each, key) for each in value]
    is_expression = key in ("where", "without", "repeat", "documents")
    return display(value) if isinstance(value, str) and not is_expression else value


def _with_whole_code_paths(value: Any) -> Any:
    """A packing, objective or transform. One of the user's own may name a file, as in a.py:B."""
    if isinstance(value, list):
        return list(map(_with_whole_code_paths, value))
    if isinstance(value, dict) and "name" in value:
        return plain(value) | {"name": _with_whole_code_paths(value["name"])}
    if isinstance(value, Written) and (place := value.rpartition(":")[0]).endswith(".py"):
        return located(value, written_in(value.folder, place)) + value.removeprefix(place)
    return plain(value)

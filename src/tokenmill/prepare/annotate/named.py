"""What a user passes to `annotate`, as annotators with the names that their attributes take."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenmill.cache.attributes.names import check_names, named_fields
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option, option_name
from tokenmill.prepare.annotate.annotator import Annotator
from tokenmill.prepare.annotate.function import TextFunctions
from tokenmill.prepare.annotate.given import GivenValues, columns_of
from tokenmill.prepare.cleaning.function import referenced_function


@dataclass(frozen=True)
class NamedAnnotator:
    """An annotator under the user's name for it. Without one, its attributes keep their own."""

    annotator: Annotator
    name: str | None = None

    def stored_name(self, attribute: str) -> str:
        """An only attribute takes the name, and several take it as a prefix."""
        if self.name is None:
            return attribute
        return self.name if len(self.annotator._names) == 1 else f"{self.name}_{attribute}"


def named_annotators(
    given: Any, on: Any, fields: Any, version: str | int | None
) -> list[NamedAnnotator]:
    keys = _keys(on)
    files = _files(given)
    if len(files) == 1 and files[0].startswith("function:"):
        function, name, version = referenced_function(files[0].removeprefix("function:"))
        given = {name: function}
    elif callable(given):
        given = {getattr(given, "__name__", type(given).__name__): given}

    annotators = [NamedAnnotator(given)] if isinstance(given, Annotator) else []
    functions = {}
    if isinstance(given, Mapping):
        named = {name: each for name, each in given.items() if isinstance(each, Annotator)}
        check_names(named, "Give it another name.")
        annotators += [NamedAnnotator(each, name) for name, each in named.items()]
        functions = {name: each for name, each in given.items() if callable(each)}
        if 0 < len(named) + len(functions) < len(given):
            raise TokenmillError("Add arrays in one call, and annotators or functions in another.")
    if functions:
        annotators.append(NamedAnnotator(TextFunctions(functions, version)))
    elif version is not None:
        raise TokenmillError(f"{option('version')} is only for a function.")
    if annotators:
        known = [each.stored_name(name) for each in annotators for name in each.annotator._names]
        check_names([*known, *functions] if known else [], "Give it another name.")
        if keys or fields is not None:
            raise TokenmillError(
                f"{option('on')} and {option('fields')} are only for a table or files."
            )
        return annotators

    columns = None if files else columns_of(given)
    if not files and not columns:
        raise TokenmillError(
            'annotate takes arrays by name, as in {"score": scores}, a table, files or a function, '
            f"not {given!r:.60}."
        )
    return [NamedAnnotator(GivenValues(columns, files, keys, named_fields(fields)))]


def _keys(on: Any) -> list[str]:
    keys = [on] if isinstance(on, str) else on or []
    if not isinstance(keys, list | tuple) or not all(isinstance(key, str) for key in keys):
        raise TokenmillError(
            f"{option_name('on')} must be an attribute's name or a list of them, not {on!r}."
        )
    return list(dict.fromkeys(part.strip() for key in keys for part in key.split(",")))


def _files(given: Any) -> list[str]:
    """The paths or URLs that were given, or none if something else was."""
    items = given if isinstance(given, list | tuple) else [given]
    if all(isinstance(each, str | os.PathLike) for each in items):
        return [os.fspath(each) for each in items]
    return []

"""What a user passes to `annotate`, as annotators with the names that their attributes take."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenmill.cache.attributes.names import check_names, named_fields
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option, option_name
from tokenmill.prepare.annotate.annotator import Annotator, BuiltInAnnotator
from tokenmill.prepare.annotate.given import GivenValues, columns_of
from tokenmill.prepare.annotate.user_code import TextFunction, UserAnnotator
from tokenmill.prepare.cleaning.function import referenced_function


@dataclass(frozen=True)
class NamedAnnotator:
    """An annotator under the user's name for it. Without one, its attributes keep their own."""

    annotator: BuiltInAnnotator
    name: str | None = None

    def stored_name(self, attribute: str) -> str:
        """An only attribute takes the name, and several take it as a prefix."""
        if self.name is None:
            return attribute
        return self.name if len(self.annotator.names) == 1 else f"{self.name}_{attribute}"


def named_annotators(
    given: Any, on: Any, fields: Any, version: str | int | None
) -> list[NamedAnnotator]:
    """The annotators that stand for the argument `attributes`."""
    keys = _keys(on)
    files = _files(given)
    if len(files) == 1 and files[0].startswith("function:"):
        function, name, version = referenced_function(files[0].removeprefix("function:"))
        given = {name: function}
    elif callable(given) and not _annotators(given):
        given = {getattr(given, "__name__", type(given).__name__): given}

    annotators = [NamedAnnotator(each) for each in _annotators(given)]
    functions = {}
    if isinstance(given, Mapping):
        named = {name: own for name, each in given.items() if (own := _annotators(each))}
        check_names(named, "Give it another name.")
        annotators += [NamedAnnotator(each, name) for name, own in named.items() for each in own]
        functions = {n: each for n, each in given.items() if callable(each) and n not in named}
        if 0 < len(named) + len(functions) < len(given):
            raise TokenmillError("Add arrays in one call, and annotators or functions in another.")
    if version is not None and not functions:
        raise TokenmillError(f"{option('version')} is only for a function.")
    for name, function in functions.items():
        annotators.append(NamedAnnotator(TextFunction(name, function, version)))
    if annotators:
        known = [each.stored_name(name) for each in annotators for name in each.annotator.names]
        if known:
            check_names([*known, *functions], "Give it another name.")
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


def _annotators(given: Any) -> list[BuiltInAnnotator]:
    """The annotators, if one or a list of them was given, and else none."""
    items = given if isinstance(given, list | tuple) else [given]
    if not items:
        return []
    if isinstance(items[0], type) and issubclass(items[0], Annotator):
        raise TokenmillError(f"Pass an annotator and not its class: {items[0].__name__}().")
    if not isinstance(items[0], Annotator):
        return []
    if not all(isinstance(each, Annotator) for each in items):
        raise TokenmillError(
            "A list of annotators can hold nothing else. To add a function, name each in a dict: "
            '{"rules": Quality(), "digits": function}.'
        )
    return [each if isinstance(each, BuiltInAnnotator) else UserAnnotator(each) for each in items]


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

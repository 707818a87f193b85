"""What an attribute may be called."""

from collections.abc import Iterable
from typing import Any

from tokenmill.cache.stored.attribute_index import BUILT_IN
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option, option_name

_RENAME = f"Give it another name with {option('fields', text='NAME=FIELD')}."


def check_names(names: Iterable[Any], advice: str = _RENAME) -> None:
    seen = set()
    for name in names:
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise TokenmillError(f"An attribute's name must be printable text, not {name!r}.")
        if name.lower() in BUILT_IN:
            raise TokenmillError(f"Every cache has an attribute {name!r} of its own. {advice}")
        if name.lower() in seen:
            raise TokenmillError(f"Two attributes would be called {name!r}. {advice}")
        seen.add(name.lower())


def named_fields(fields: Any) -> dict[str, str]:
    """The `fields` setting, as each field by the name of its attribute."""
    given = [] if fields is None else [fields] if isinstance(fields, str) else fields
    if not isinstance(given, list | tuple) or not all(isinstance(each, str) for each in given):
        raise TokenmillError(
            f"{option_name('fields')} must be a list of the fields' names, not {fields!r}."
        )
    pairs = []
    for each in dict.fromkeys(part.strip() for text in given for part in text.split(",")):
        name, _, field = map(str.strip, each.rpartition("="))
        pairs.append((name or field.rpartition(".")[2], field))
    check_names(name for name, _ in pairs)
    return dict(pairs)

"""Placeholders for options in messages: `max_depth=` in Python, `--max-depth` in a command.

    raise TokenmillError(f"{path} exists. Pass {option('overwrite', True)}.")

A placeholder is delimited by NUL characters. No path or command-line argument can hold one, and
`repr` escapes it, so users' text is never taken for a placeholder. Nothing else is ever reworded.
"""

import re
from collections.abc import Collection

_PLACEHOLDER = re.compile(r"\0option (\w+) (name|any|on|off|string|text) ([^\0]*)\0")
_PLAIN_WORD = re.compile(r"[\w.,-]+")


def option(keyword: str, value: object = None, *, text: str | None = None) -> str:
    """A placeholder for a keyword that is also a flag. Write other keywords as plain text.

    | Call                          | In Python         | In a command      |
    |-------------------------------|-------------------|-------------------|
    | `option("out")`               | `out=`            | `--out`           |
    | `option("on_error", "skip")`  | `on_error='skip'` | `--on-error skip` |
    | `option("add_eos", False)`    | `add_eos=False`   | `--no-add-eos`    |
    | `option("eos", text="TOKEN")` | `eos=TOKEN`       | `--eos TOKEN`     |
    """
    if text is not None:
        return _placeholder(keyword, "text", text)
    if value is None:
        return _placeholder(keyword, "any")
    if isinstance(value, bool):
        return _placeholder(keyword, "on" if value else "off")
    return _placeholder(keyword, "string" if isinstance(value, str) else "text", str(value))


def option_name(keyword: str) -> str:
    """A placeholder for a keyword's bare name. It is a flag in a command that has that flag."""
    return _placeholder(keyword, "name")


def as_keywords(message: str) -> str:
    """The message as a Python programmer reads it."""
    return _PLACEHOLDER.sub(lambda found: _keyword(*found.groups()), message)


def as_flags(message: str, keywords: Collection[str] = ()) -> str:
    """The message as the user of a command reads it. `keywords` are those of the command."""

    def fill(found: re.Match[str]) -> str:
        keyword, kind, value = found.groups()
        if kind == "name" and keyword not in keywords:
            return keyword
        return _flag(keyword, kind, value)

    return _PLACEHOLDER.sub(fill, message)


def as_recipe_keys(message: str, keywords: Collection[str]) -> str:
    """The message about a recipe. Only `keywords`, which the caller takes, stay placeholders."""

    def fill(found: re.Match[str]) -> str:
        keyword, kind, value = found.groups()
        if keyword in keywords:
            return found[0]
        written = _keyword(keyword, kind, value)
        return written.lower() if kind in ("on", "off") else written  # TOML's true and false

    return _PLACEHOLDER.sub(fill, message)


def _placeholder(keyword: str, kind: str, value: str = "") -> str:
    value = value.replace("\0", r"\x00")
    return f"\0option {keyword} {kind} {value}\0"


def _keyword(keyword: str, kind: str, value: str) -> str:
    match kind:
        case "name":
            return keyword
        case "on" | "off":
            return f"{keyword}={kind == 'on'}"
        case "string":
            return f"{keyword}={value!r}"
        case _:
            return f"{keyword}={value}"


def _flag(keyword: str, kind: str, value: str) -> str:
    dashed = keyword.replace("_", "-")
    match kind:
        case "off":
            return f"--no-{dashed}"
        case "string" if not _PLAIN_WORD.fullmatch(value):
            return f"--{dashed} {value!r}"
        case "string" | "text":
            return f"--{dashed} {value}"
        case _:
            return f"--{dashed}"

"""Naming an option in a message as its reader writes it: `--max-depth` or `max_depth=`.

A message may use either form. What is not the message's own prose is never changed: text in quotes,
a command in backticks, and paths. A path may hold spaces, so it is taken to last until the next
comma, colon or full stop. Put one between a path and an option.
"""

import re
from collections.abc import Callable, Collection

# These options take no value as flags.
_SWITCHES = re.compile(
    r"overwrite|line_ends|add_[be]os|allow_special|reference_engine|shuffle|drop_loss_mask"
    r"|check_matches|against_splits"
)
# After these, a plain word is a value, as in `--on-error skip`, unless it is one of `_PROSE`.
_NAMED_VALUES = re.compile(
    r"on_error|format|encoding|documents|split|config|revision|executor|by|dtype|packing|model"
    r"|loss_on"
)
_PROSE = re.compile(r"and|or|is|are|to|for|with|as|in|if|of|must|needs?|takes|chooses|does|names")

_QUOTED = r"""(?<!\w)b?(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")(?!\w)"""
_IN_CLAUSE = r"(?:(?![,:;.]\s|[,:;.]$).)"
_VERBATIM = rf"`[^`\n]*`|{_QUOTED}|/(?![\s)]){_IN_CLAUSE}*"
_WORD_ENDS = r"(?=[,:;.?)]*(?:\s|$))"
_FLAG = re.compile(
    rf"{_VERBATIM}|(?<![^\s(])--(?P<name>[a-z]+(?:-[a-z]+)*){_WORD_ENDS}"
    rf"(?: (?P<value>{_QUOTED}|\w[\w.-]*?){_WORD_ENDS})?"
)
_PATH_FOLLOWS = re.compile(rf"{_IN_CLAUSE}*?\S(?:/|\.[a-z])")
_KEYWORD = re.compile(
    rf"{_VERBATIM}|^(?P<subject>[a-z_]+)(?= must | can )"
    rf"|(?<![^\s(])(?P<name>[a-z_]+)=(?P<value>{_QUOTED}|\w*){_WORD_ENDS}"
)


def as_keywords(message: str) -> str:
    """The message with `on_error='skip'` for `--on-error skip`, and `split=` for `--split`."""

    def keyword(found: re.Match[str]) -> str:
        name, word = found["name"].replace("-", "_"), found["value"] or ""
        value = _python_value(name, word)
        end = found.end("value" if value and name == "format" else "name")  # such as jsonl.gz
        if not word.startswith(("'", '"')) and _PATH_FOLLOWS.match(message, end):
            return found[0]
        rest = "" if value or not word else f" {word}"
        if _SWITCHES.fullmatch(plain := name.removeprefix("no_")):
            return f"{plain}={plain == name}{rest}"
        return f"{name}={value}{rest}"

    return _substitute(_FLAG, keyword, message)


def as_flags(message: str, keywords: Collection[str]) -> str:
    """The message with flags for those keywords that a command takes."""

    def flag(found: re.Match[str]) -> str:
        name, value = found["name"] or found["subject"], found["value"] or ""
        if name not in keywords or value == "None":
            return found[0]
        name = f"--{'no-' * (value == 'False')}{name.replace('_', '-')}"
        value = re.sub(r"^'([\w.-]+)'$", r"\1", value)
        return name if value in ("", "True", "False") else f"{name} {value}"

    return _substitute(_KEYWORD, flag, message)


def _substitute(pattern: re.Pattern[str], new: Callable[[re.Match[str]], str], text: str) -> str:
    return pattern.sub(lambda found: new(found) if found.lastgroup else found[0], text)


def _python_value(name: str, word: str) -> str:
    """The word after a flag as a keyword's value, or nothing if it goes on with the sentence."""
    if re.fullmatch(rf"{_QUOTED}|[\d.]+|[A-Z]+", word):
        return word
    is_value = word and _NAMED_VALUES.fullmatch(name) and not _PROSE.fullmatch(word)
    return repr(word) if is_value else ""

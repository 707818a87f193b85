"""A public function's docstring, reworded as a command's help.

One docstring serves both Python and the command line, if it keeps to two rules:

- Put keywords in backticks. `out` becomes --out, and `add_eos=False` becomes --no-add-eos.
- Say what holds only for Python in a sentence with the words "in Python". The help leaves it out.
"""

import ast
import inspect
import re
from collections.abc import Callable, Collection
from typing import Any

from tokenmill.option_names import as_flags, option

_SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z`])")
_ARGUMENTS = ("source", "cache")  # keywords that commands take as arguments, and not as flags
_COMMANDS = ("annotate", "build", "train_classifier", "train_tokenizer")
_SETTING = re.compile(r'(\w+)=(True|False|\d+|"[^"]*")')


def description_of(function: Callable[..., Any]) -> str:
    """The paragraphs of a docstring that come before its `Args`."""
    text = (inspect.getdoc(function) or "").partition("Args:")[0]
    paragraphs = (_reworded(each, _flag_keywords(function)) for each in text.split("\n\n"))
    return "\n\n".join(filter(None, paragraphs))


def keyword_helps(function: Callable[..., Any]) -> dict[str, str]:
    """Each keyword's entry under `Args`, as one line of plain text."""
    arguments = (inspect.getdoc(function) or "").partition("Args:")[2]
    found = re.findall(r"^    (\w+): (.+(?:\n {8}.+)*)", arguments, re.MULTILINE)
    return {name: _reworded(text, _flag_keywords(function)) for name, text in found}


def _flag_keywords(function: Callable[..., Any]) -> set[str]:
    parameters = inspect.signature(function).parameters
    if inspect.isclass(function):  # an annotator, whose first argument follows its name
        return {name for name, each in parameters.items() if each.kind is each.KEYWORD_ONLY}
    return parameters.keys() - _ARGUMENTS


def _reworded(text: str, keywords: Collection[str]) -> str:
    sentences = _SENTENCE_END.split(" ".join(text.split()))
    text = " ".join(each for each in sentences if not re.search(r"\b[Ii]n Python\b", each))
    text = re.sub("`([^`]+)`", lambda code: _as_typed(code[1], keywords), text)
    return text.replace('"', "")


def _as_typed(code: str, keywords: Collection[str]) -> str:
    """A keyword or its setting as a flag, and a function as its command. Other code stays."""
    if code in keywords:
        return as_flags(option(code))
    if (setting := _SETTING.fullmatch(code)) and setting[1] in keywords:
        return as_flags(option(setting[1], ast.literal_eval(setting[2])))
    return f"the {code.replace('_', '-')} command" if code in _COMMANDS else code

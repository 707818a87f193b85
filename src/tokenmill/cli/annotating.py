"""The `annotate` command. Its flags are the function's keywords, and those of every annotator."""

import difflib
import inspect
import os
from typing import Annotated, Any, get_args

from typer import Argument

import tokenmill
from tokenmill.cli.flags import flag, flag_parameters, with_parameters
from tokenmill.cli.making import print_summary, share_done
from tokenmill.errors import TokenmillError, printable
from tokenmill.prepare.annotate.annotate import annotate_and_summarize

# The words after an annotator's name become its first argument.
ANNOTATORS: dict[str, Any] = {
    "near-duplicates": tokenmill.NearDuplicates,
    "contamination": tokenmill.Contamination,
    "quality": tokenmill.Quality,
}

_Words = Annotated[
    list[str],
    Argument(
        metavar="WORD",
        help="Caches, and then annotators' names, each with its arguments. Or one cache, and then "
        "Parquet or JSON Lines files, or function:FILE.py:NAME@VERSION.",
    ),
]
_Name = Annotated[str | None, flag("A name to put before those of the new attributes.", "NAME")]
_OWN = {each.name: each for each in flag_parameters(tokenmill.annotate)[2:]}


def annotate(words: list[str], name: str | None, **flags: Any) -> None:
    """Add attributes to a cache.

    They come from annotators, from files, or from your function over a list of texts. Nothing is
    deleted: an annotator ends by printing what it found, and the condition that drops it. Run it
    again to go on after an interruption.

    \b
    Examples:
      tokenmill annotate caches/web caches/news near-duplicates --best score
      tokenmill annotate caches/web near-duplicates --where gopher
      tokenmill annotate caches/web contamination evals --name exams
      tokenmill annotate caches/web quality gopher c4 fineweb language
      tokenmill annotate caches/web quality contamination evals near-duplicates
      tokenmill annotate caches/web scores.parquet --on id
      tokenmill annotate caches/web function:rules.py:capitals@1
    """
    given = {key: value for key, value in flags.items() if value is not None}
    caches, kinds, files = _divided(words)
    attributes: Any = _annotators(kinds, given) or files
    if name is not None:
        if not kinds:
            raise TokenmillError(
                "--name is only for an annotator. Rename a file's field with --fields NAME=FIELD."
            )
        attributes = {name: attributes}
    for stray in sorted(given.keys() - _OWN.keys()):
        owners = [each for each in ANNOTATORS if stray in _keywords(each)]
        raise TokenmillError(f"--{stray.replace('_', '-')} is only for {' and '.join(owners)}.")
    keywords = {key: given.get(key) for key in _OWN}
    annotated, summary = annotate_and_summarize(caches, attributes, **keywords)
    if annotated is None:
        print(share_done(keywords, "attributes"))
    elif summary:
        print(printable(summary))
    else:
        print_summary(annotated[0], keywords)


def _divided(words: list[str]) -> tuple[list[str], dict[str, list[str]], list[str]]:
    """The caches; each annotator's name, with the words after it; and otherwise the files."""
    caches, kinds = words[:1], dict[str, list[str]]()
    arguments, needs_one = caches, False
    for word in words[1:]:
        name = word.replace("_", "-")
        if name in ANNOTATORS and name not in kinds and not needs_one:
            arguments = kinds[name] = []
            needs_one = _first_parameter(name).default is inspect.Parameter.empty
        else:
            arguments.append(word)
            needs_one = False
    if kinds:
        return caches, kinds, []
    names = ", ".join(ANNOTATORS)
    if len(words) == 1 or (words[0] in ANNOTATORS and not os.path.exists(words[0])):
        raise TokenmillError(f"Name a cache, and after it files of attributes or one of: {names}.")
    for word in words[1:]:
        if word.replace("-", "").isalpha() and not os.path.exists(word):
            nearest = difflib.get_close_matches(word.lower(), ANNOTATORS, 1)
            advice = f"Did you mean {nearest[0]}?" if nearest else f"The annotators are {names}."
            raise TokenmillError(f"There is no annotator or file {word!r}. {advice}")
    return words[:1], {}, words[1:]


def _annotators(kinds: dict[str, list[str]], given: dict[str, Any]) -> list[Any]:
    """The annotators that were named. This takes their own flags out of `given`."""
    for key in given:
        if len(owners := [name for name in kinds if key in _keywords(name)]) > 1:
            raise TokenmillError(
                f"--{key.replace('_', '-')} would be for both {' and '.join(owners)}. Give each a "
                "command of its own."
            )
    return [_annotator(name, arguments, given) for name, arguments in kinds.items()]


def _first_parameter(name: str) -> inspect.Parameter:
    return next(iter(inspect.signature(ANNOTATORS[name]).parameters.values()))


def _annotator(name: str, arguments: list[str], given: dict[str, Any]) -> Any:
    first = _first_parameter(name)
    if arguments and first.kind is first.KEYWORD_ONLY:
        raise TokenmillError(f"{name} takes no {arguments[0]!r}. Name the caches before it.")
    if not arguments and first.default is first.empty:
        raise TokenmillError(f"Name the {first.name} after the word {name}.")
    keywords = {key: given.pop(key) for key in _keywords(name) if key in given}
    return ANNOTATORS[name](*[arguments] * bool(arguments), **keywords)


def _keywords(name: str) -> dict[str, inspect.Parameter]:
    parameters = flag_parameters(ANNOTATORS[name], owner=name)
    return {each.name: each for each in parameters if each.kind is each.KEYWORD_ONLY}


def _parameters() -> list[inspect.Parameter]:
    words = inspect.Parameter("words", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=_Words)
    flags: dict[str, inspect.Parameter] = {}
    for keywords in [*map(_keywords, ANNOTATORS), _OWN]:
        for key, each in keywords.items():
            if (first := flags.setdefault(key, each)) is not each:  # one flag, with both helps
                get_args(first.annotation)[1].help += f" {get_args(each.annotation)[1].help}"
    name = inspect.Parameter("name", inspect.Parameter.KEYWORD_ONLY, annotation=_Name, default=None)
    return [words, name, *flags.values()]


with_parameters(annotate, _parameters())

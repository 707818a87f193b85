"""The `annotate` command. Its flags are the function's keywords, and those of every annotator."""

import difflib
import inspect
import os
from typing import Annotated, Any

from typer import Argument

import tokenmill
from tokenmill.cache.stored.manifest import read_manifest
from tokenmill.cli.flags import flag, flag_parameters, option_of, with_parameters
from tokenmill.cli.help_pages import annotate_command
from tokenmill.cli.making import print_summary, share_done
from tokenmill.errors import TokenmillError, printable
from tokenmill.prepare.annotate.annotate import annotate_and_summarize
from tokenmill.prepare.annotators.names import ANNOTATORS
from tokenmill.storage.folder import Location, StorageOptions
from tokenmill.storage.locations import matching_folders

_Words = Annotated[
    list[str],
    Argument(
        metavar="CACHE... ANNOTATOR|FILE...",
        help="Caches or a glob of them, and then annotators' names, each with its arguments. Or "
        "Parquet or JSON Lines files, or function:FILE.py:NAME@VERSION.",
    ),
]
_Name = Annotated[str | None, flag("A name to put before those of the new attributes.", "NAME")]
# The function's own keywords. Its cache and attributes are among the words.
_OWN = {
    each.name: each
    for each in flag_parameters(tokenmill.annotate)
    if each.kind is each.KEYWORD_ONLY
}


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
      tokenmill annotate caches/web percentile score --by topic
      tokenmill annotate caches/web classifier models/edu --name edu
      tokenmill annotate caches/web repeated-lines --max-count 100
      tokenmill annotate caches/web blocked-domains lists/adult.txt
      tokenmill annotate caches/web scores.parquet --on id
      tokenmill annotate caches/web function:rules.py:capitals@1
    """
    given = {key: value for key, value in flags.items() if value is not None}
    caches, kinds, files = _divided(words, flags["storage_options"])
    attributes: Any = _annotators(kinds, given) or files
    if name is not None:
        if not kinds:
            raise TokenmillError(
                "--name is only for an annotator. Rename a file's field with --fields NAME=FIELD."
            )
        attributes = {name: attributes}
    if strays := given.keys() - _OWN.keys():
        stray = min(strays)
        owners = [each for each in ANNOTATORS if stray in _keywords(each)]
        raise TokenmillError(f"--{stray.replace('_', '-')} is only for {' and '.join(owners)}.")
    keywords: dict[str, Any] = {key: given.get(key) for key in _OWN}
    annotated, summary = annotate_and_summarize(caches, attributes, **keywords)
    if annotated is None:
        print(share_done(keywords, "attributes"))
    elif summary:
        print(printable(summary))
    else:
        for cache in annotated:
            print_summary(cache, keywords)


def _divided(
    words: list[str], storage_options: StorageOptions
) -> tuple[list[str], dict[str, list[str]], list[str]]:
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
    count = 1
    while count < len(words) - 1 and _names_caches(words[count], storage_options):
        count += 1
    for word in words[count:]:
        if word.replace("-", "").isalpha() and not os.path.exists(word):
            nearest = difflib.get_close_matches(word.lower(), ANNOTATORS, 1)
            advice = f"Did you mean {nearest[0]}?" if nearest else f"The annotators are {names}."
            raise TokenmillError(f"There is no annotator or file {word!r}. {advice}")
    return words[:count], {}, words[count:]


def _names_caches(word: str, storage_options: StorageOptions) -> bool:
    """Whether a word is a cache or a glob of caches, and not files of attributes."""
    try:
        read_manifest(matching_folders(word, storage_options)[0])
    except TokenmillError:
        return False
    return True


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
    """The words after an annotator's name become its first argument."""
    first = _first_parameter(name)
    if arguments and first.kind is first.KEYWORD_ONLY:
        raise TokenmillError(f"{name} takes no {arguments[0]!r}. Name the caches before it.")
    if not arguments and first.default is first.empty:
        raise TokenmillError(f"Name the {first.name} after the word {name}.")
    keywords = {key: given.pop(key) for key in _keywords(name) if key in given}
    if arguments and first.annotation in (str, Location):
        if len(arguments) > 1:
            raise TokenmillError(f"{name} takes one {first.name}, and not {arguments[1]!r} too.")
        return ANNOTATORS[name](arguments[0], **keywords)
    if arguments:
        return ANNOTATORS[name](arguments, **keywords)
    return ANNOTATORS[name](**keywords)


def _keywords(name: str) -> dict[str, inspect.Parameter]:
    """An annotator's flags. Each is None unless given, so that one of another annotator shows."""
    flags = {}
    for each in flag_parameters(ANNOTATORS[name]):
        if each.kind is each.KEYWORD_ONLY:
            option_of(each).hidden = True  # the annotator's own help lists it
            flags[each.name] = each.replace(default=None)
    return flags


def _parameters() -> list[inspect.Parameter]:
    """The command's parameters. A keyword that several take is one flag."""
    flags = {key: each for name in ANNOTATORS for key, each in _keywords(name).items()} | _OWN
    words = inspect.Parameter("words", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=_Words)
    name = inspect.Parameter("name", inspect.Parameter.KEYWORD_ONLY, annotation=_Name, default=None)
    return [words, name, *flags.values()]


with_parameters(annotate, _parameters())
vars(annotate)["command_class"] = annotate_command(ANNOTATORS, ["name", *_OWN])

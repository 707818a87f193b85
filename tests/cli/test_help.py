"""Every page of help speaks of flags that exist, and not of Python."""

import inspect
import re

import pytest
import typer
from support.seeing import command

import tokenmill
from tokenmill.cli.annotating import ANNOTATORS
from tokenmill.cli.app import create_app

COMMANDS = typer.main.get_command(create_app()).commands
PAGES = ["", *COMMANDS, *(f"annotate {name}" for name in ANNOTATORS)]
PUBLIC = {name: getattr(tokenmill, name) for name in tokenmill.__all__}
KEYWORDS = {each.name for command in COMMANDS.values() for each in command.params}
PYTHON = re.compile(
    "|".join(
        [
            r"`|<(list|str|int)\b|\w\(\)|\b\w+=(?![\w\[])",
            r"\b(True|False|None|[Rr]eturn(s|ed)?|dicts?|tuples?|iterables?|keywords?|callables?)\b",
            r"(?<!JSON )\bobjects?\b|Python(?! code)",
            *(rf"(?<![\w-]){name}\b" for name in {*KEYWORDS, *PUBLIC} if "_" in name),
            *(rf"\b{name}\b" for name in PUBLIC if re.search("[a-z][A-Z]", name)),
            *(rf"(?<=[a-z,] ){name}\b" for name in PUBLIC if name[0].isupper()),
        ]
    )
)


def page(name):
    return command(*name.split(), "--help", terminal_width=1000)


def listed(name):
    options = page(name).partition("-h, --help")[0]
    return set(re.findall(r"^  (--[\w-]+)", options, re.MULTILINE))


@pytest.mark.parametrize("name", PAGES)
def test_no_help_speaks_of_python(name):
    """The top of `cli/help_text.py` says how to word a docstring so that this holds."""
    assert [line for line in page(name).splitlines() if PYTHON.search(line)] == []


@pytest.mark.parametrize("name", PAGES[1:])
def test_each_flag_is_described_and_each_that_is_mentioned_exists(name):
    parameters = COMMANDS[name.split()[0]].params
    assert [each.name for each in parameters if not each.help] == []
    flags = {flag for each in parameters for flag in (*each.opts, *each.secondary_opts)}
    text = re.sub(r'"--\w+"|as its --tokenizer', "", page(name))  # a phrase, and a flag of build
    assert set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text)) - flags - {"--help"} == set()


@pytest.mark.parametrize("name", ANNOTATORS)
def test_an_annotators_help_lists_its_own_flags_and_no_others(name):
    parameters = inspect.signature(ANNOTATORS[name]).parameters.values()
    own = {f"--{p.name.replace('_', '-')}" for p in parameters if p.kind is p.KEYWORD_ONLY}
    assert listed(f"annotate {name}") == own
    assert page(f"annotate caches/web {name}") == page(f"annotate {name}")
    assert re.search(rf"^ +tokenmill annotate .* {name}\b", page(f"annotate {name}"), re.M)
    assert re.search(rf"^  {name}  ", page("annotate"), re.M)
    assert own & listed("annotate") <= {"--fields"}
    assert max(map(len, command("annotate", name, "-h", terminal_width=78).splitlines())) <= 80


def test_flags_that_would_be_refused_are_not_listed():
    assert "--share" in listed("dedup") and "--share" not in page("reorder")
    assert "--share" in page("annotate quality")
    assert "--share" not in page("annotate blocked-domains")

"""Running show, plan and report in this process, and data for them."""

import json

import pytest
from typer.testing import CliRunner

import tokenmill
from support.caches import write_jsonl
from tokenmill.cli.app import create_app
from tokenmill.errors import for_command_line

HOSTILE_TEXTS = [
    "<script>document.title = 'taken'</script> & <b>bold</b> </div></details>",
    '<img src="http://127.0.0.1:9/a.png" onerror="document.title = 1">',
    "</style><style>body { background: url(http://127.0.0.1:9/b.png) }</style>",
    '<meta http-equiv="refresh" content="0; url=http://127.0.0.1:9/"><!--',
    "{{ 7 * 7 }} {% raw %} $\\frac{1 [bold red]markup[/] {0} %s",
    "\x1b[31mred\x1b[2J\x1b]0;title\x07 \x9b1m \rover\bstrike \x00 \u202eright \u2028 \x85",
    "text\n┌ document 999  forged.jsonl, record 1\nRow 77",
]
HOSTILE_FILE = "<img src=x onerror=alert(1)>\x1b[2J\n\"'$\\x$.jsonl"
HOSTILE_SOURCE = "<i>$\\frac{$</i>\x1b[5m水"


def command(*words, **how):
    """The output of a command. A TokenmillError is raised, in the words that it prints."""
    try:
        result = CliRunner().invoke(create_app(), [*map(str, words)], catch_exceptions=False, **how)
    except tokenmill.TokenmillError as error:
        error.args = (for_command_line(error, ()),)
        raise
    assert result.exit_code == 0, result.output
    return result.stdout


def text_cache(folder, files, **options):
    for name, texts in files.items():
        write_jsonl(folder.with_name(f"{folder.name}-text") / name, texts)
    options = {"tokenizer": "bytes", "workers": 1, "progress": False} | options
    return tokenmill.build(folder.with_name(f"{folder.name}-text"), folder, **options)


def hostile_recipe(folder):
    """A mixture in which one batch holds every hostile text."""
    bad = {HOSTILE_FILE: [*HOSTILE_TEXTS, "", {"<u>field</u>": 1}]}
    with pytest.warns(tokenmill.TokenmillWarning, match="Bad records"):
        text_cache(folder / "bad", bad, on_error="skip")
    text_cache(folder / "good", {"good.jsonl": ["plain words"]})
    return recipe(
        folder / "<u>run.toml",
        seq_len=1024,
        global_batch_size=4,
        steps=6,
        sources={HOSTILE_SOURCE: "bad", "good": "good"},
    )


def recipe(path, **keys):
    path.write_text("".join(f"{key} = {toml(value)}\n" for key, value in keys.items()), "utf-8")
    return path


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml(str(k))} = {toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=str).replace("Infinity", "inf")

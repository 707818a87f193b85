import json
import os
import pty
import re
import shlex
import subprocess
from contextlib import suppress

import pytest
import typer
from support.caches import sentences, write_jsonl
from support.commands import run, words
from support.seeing import command

import tokenmill
from tokenmill.cli.app import create_app

GROUP = typer.main.get_command(create_app())


def test_build_info_and_verify(tmp_path):
    texts = sentences(50)
    records = [{"page": {"body": text}} for text in [*texts, "", " "]]
    source, out = write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "out"
    built = run("build", source, "--out", out, "--tokenizer", "bytes", "--text-field", "page.body")
    tokens = sum(len(text.encode()) + 1 for text in texts)
    assert f"train: 50 documents, {tokens:,} tokens" in built.stdout
    assert "dropped: 2 empty" in built.stdout
    assert re.search(r"kB of [\d.]+ kB, .* tokens/s", built.stderr)
    assert not set("\x1b\r") & set(built.stderr)

    info = json.loads(run("info", out, "--json").stdout)
    assert (info["splits"]["train"]["tokens"], info["dropped"]) == (tokens, {"empty": 2})
    assert "text_field='page.body'" in run("info", out).stdout
    assert "is sound" in run("verify", out).stdout


def test_verify_names_every_damaged_file(tmp_path):
    tokenmill.build(sentences(20), tmp_path, tokenizer="bytes", line_ends=True)
    shard_files = [path for path in tmp_path.glob("train/*") if path.name != "shards.bin"]
    paths = [*shard_files, tmp_path / "sources.json", *tmp_path.glob("tokenizer/*")]
    for path in paths:
        path.write_bytes(path.read_bytes()[:-1] + bytes([path.read_bytes()[-1] ^ 1]))
    errors = run("verify", tmp_path, ok=False).stderr
    assert len(shard_files) == 5
    assert all(f"{path.name} does not match" in errors for path in paths)


def test_verify_names_each_damaged_file_of_an_index(tmp_path):
    cache = tokenmill.build(sentences(50), tmp_path / "cache", tokenizer="bytes")
    stages = [
        tokenmill.Stage(cache, seq_len=32, steps=2),
        tokenmill.Stage(cache.select(range(30)), seq_len=64),
    ]
    indexes = tmp_path / "indexes"
    batches = tokenmill.Loader(stages, global_batch_size=2, packing="best_fit", index_dir=indexes)
    assert len(list(batches)) > 2
    verify = "verify", tmp_path / "cache", "--index-dir", indexes
    files = [path for path in indexes.rglob("*") if path.is_file() and path.stat().st_size]
    assert len({path.parent for path in files}) >= 4 and "is sound" in command(*verify)
    for number, path in enumerate(files):
        saved = path.read_bytes()
        path.write_bytes([bytes([saved[0] ^ 1]) + saved[1:], saved[:-1], saved + b"0"][number % 3])
        with pytest.raises(tokenmill.TokenmillError, match=re.escape(f"{path} does not")):
            command(*verify)
        path.write_bytes(saved)
    next(indexes.rglob("blocks.json")).unlink()  # as when its build was interrupted
    run(*verify)


def test_a_terminal_gets_a_bar_with_the_time_left(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", sentences(5000))
    build = words("build", source, "--out", tmp_path / "out", "--tokenizer", "bytes")
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(build, stderr=theirs, stdout=subprocess.DEVNULL, env=env):
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while data := os.read(ours, 4096):
                shown += data
    os.close(ours)
    assert re.search(r"━.* tokens/s, \d:\d\d:\d\d left", shown.decode())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["build", "nowhere.jsonl", "--out", "out", "--tokenizer", "bytes"], "nowhere.jsonl"),
        (["build", "a.jsonl", "--out", "a.jsonl", "--tokenizer", "bytes"], "Not a directory"),
        (["build", "a.jsonl", "--out", "out", "--tokenizer", "bytes"], "a.jsonl, line 1"),
        (["info", "."], "There is no cache"),
        (["show", ".", "--state", "gone.json"], "error: gone.json: No such file or directory.\n"),
    ],
)
def test_errors_are_plain_text(tmp_path, arguments, message):
    write_jsonl(tmp_path / "a.jsonl", [{"\x1b[2J": "no text field"}])
    done = run(*arguments, ok=False, cwd=tmp_path)
    assert message in done.stderr
    assert "\x1b" not in done.stderr
    assert not done.stdout


@pytest.mark.parametrize("name", ["", *GROUP.commands])
def test_each_help_fits_a_terminal_and_has_examples_that_parse(name):
    text = command(*name.split(), "--help", terminal_width=78)
    assert max(map(len, text.splitlines())) <= 80
    assert not re.search(r"[a-z,]\.\.\.$", text, re.MULTILINE)  # no summary is cut short
    examples = re.findall(r"^ +tokenmill (.+)$", text.replace("\\\n", ""), re.MULTILINE)
    assert examples
    for used, *arguments in map(shlex.split, examples):
        assert name in ("", used)
        GROUP.commands[used].make_context(used, arguments)


def test_the_version():
    assert command("--version") == f"tokenmill {tokenmill.__version__}\n"


def test_a_name_that_the_outputs_encoding_lacks_is_spelled_out(tmp_path):
    tokenmill.build(sentences(1), tmp_path / "水", tokenizer="bytes")
    done = run("info", tmp_path / "水", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert r"\u6c34" in done.stdout

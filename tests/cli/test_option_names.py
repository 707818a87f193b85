"""Messages name keywords in Python and flags on the command line, and leave all else alone."""

import ast
import inspect
import pickle
import re
from pathlib import Path

import pytest
from support.commands import run
from support.source_files import Builder, save

import tokenmill
from tokenmill import TokenmillError, TokenmillWarning
from tokenmill.errors import for_command_line, message_of
from tokenmill.option_names import option, option_name
from tokenmill.prepare.annotators.names import ANNOTATORS


@pytest.mark.parametrize(
    ("written", "in_python", "in_a_command"),
    [
        (option("out"), "out=", "--out"),
        (option("on_error", "skip"), "on_error='skip'", "--on-error skip"),
        (option("split", "a b\0"), r"split='a b\\x00'", r"--split 'a b\\x00'"),
        (option("overwrite", True), "overwrite=True", "--overwrite"),
        (option("add_eos", False), "add_eos=False", "--no-add-eos"),
        (option("eos_id", 0), "eos_id=0", "--eos-id 0"),
        (option("token_id", text="N"), "token_id=N", "--token-id N"),
        (option_name("seq_len"), "seq_len", "--seq-len"),
        (option_name("max_pieces"), "max_pieces", "max_pieces"),
    ],
)
def test_placeholders(written, in_python, in_a_command):
    for problem in (TokenmillError(f"Pass {written}."), TokenmillWarning(f"Pass {written}.")):
        for each in (problem, pickle.loads(pickle.dumps(problem))):
            assert str(each) == each.args[0] == f"Pass {in_python}."
            assert for_command_line(each, {"seq_len"}) == f"Pass {in_a_command}."


@pytest.mark.parametrize(
    "text", ["--split all", "seed=1", "seed must be", "{out}", "{option('out')}", "option out any "]
)
def test_a_users_text_is_never_reworded(tmp_path, text):
    path = tmp_path / f"a, {text}"
    with pytest.raises(TokenmillError) as raised:
        tokenmill.open_cache(path)
    assert str(path) in str(raised.value)
    assert str(path) in for_command_line(raised.value, {"seed", "split", "out"})


def test_a_value_that_spells_a_placeholder_is_quoted_as_it_is(tmp_path):
    field = option("out")
    assert repr(field) in Builder(tmp_path).error([{"text": "a"}], text_field=field)


def source_trees():
    root = Path(tokenmill.__file__).parent
    for path in root.glob("*/**/*.py"):
        yield path.relative_to(root), ast.parse(path.read_text())


def test_every_placeholder_names_a_real_keyword():
    public = [getattr(tokenmill, name) for name in tokenmill.__all__]
    classes = [tokenmill.Loader, *ANNOTATORS.values()]
    methods = [tokenmill.Loader.find, tokenmill.Cache.upsample]
    functions = [*filter(inspect.isfunction, public), *classes, *methods]
    keywords = {name for each in functions for name in inspect.signature(each).parameters}
    named = {
        node.args[0].value
        for _, tree in source_trees()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in ("option", "option_name")
        and isinstance(node.args[0], ast.Constant)
    }
    assert len(named) > 50
    assert named - keywords == set()


def strings(node):
    """Each string in some code but its docstrings, with a letter for what is filled in."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else "x" for part in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from strings(child)


def test_no_message_that_python_shows_spells_a_flag():
    """A whole command in backticks may hold flags."""
    found = [
        (str(path), text)
        for path, tree in source_trees()
        if path.parts[0] not in ("cli", "report")  # only commands reach these
        if str(path) != "prepare/frozen.py"  # its tags are hashed, and never shown
        for text in strings(tree)
        if " " in text and re.search(r"(?<![^\s(])--[a-z]", re.sub("`.*?`", "", text))
    ]
    assert found == []


def test_an_error_from_a_worker(tmp_path):
    folder = tmp_path / "my --split all"
    save(folder / "a.jsonl", ["some text " * 20] * 200)
    save(folder / "b --format csv.jsonl", [{"--text-field": "text"}])
    start = f"{folder}/b --format csv.jsonl, line 1: it has no field 'text' (its fields are "
    start += "'--text-field'); choose one with "
    message = Builder(tmp_path).error(folder, workers=2, shard_bytes=9000)
    assert message.startswith(start + "text_field=. Repair it, or pass on_error='skip' to")
    flags = ["--tokenizer", "bytes", "--workers", 2, "--shard-bytes", 9000]
    done = run("build", folder, "--out", tmp_path / "out", *flags, ok=False)
    assert start + "--text-field. Repair it, or pass --on-error skip to" in done.stderr


def test_a_warning_and_the_problem_that_the_cache_stores(tmp_path):
    build, source = Builder(tmp_path), save(tmp_path / "a.jsonl", ["text", {"body": "text"}])
    with pytest.warns(TokenmillWarning, match="choose one with text_field="):
        build(source, on_error="skip")
    flags = ["--tokenizer", "bytes", "--workers", 1, "--on-error", "skip", "--reference-engine"]
    assert "one with --text-field" in run("build", source, "--out", tmp_path / "b", *flags).stderr
    assert "one with --text-field" in run("info", build.out).stdout
    assert (tmp_path / "b/manifest.json").read_bytes() == (build.out / "manifest.json").read_bytes()


def test_a_quoted_exception_keeps_its_own_words(tmp_path):
    def fail(record):
        raise ValueError("run me with --format csv")

    clean = tokenmill.CleaningFunction(fail, name="fail", version=1)
    assert "run me with --format csv" in Builder(tmp_path).error([{"text": "a"}], clean=clean)
    try:
        raise OSError("start it with --head")
    except OSError as error:
        inner = TokenmillError(f"It failed: {error}. Check {option('ray_address')}.")
    try:
        raise inner
    except TokenmillError as error:
        outer = TokenmillError(f"{option('clean', 'x')}: {message_of(error)}")
    assert str(outer) == "clean='x': It failed: start it with --head. Check ray_address=."
    assert for_command_line(outer, ()).endswith("with --head. Check --ray-address.")


def test_the_command_line_names_flags_for_keywords(tmp_path):
    source = save(tmp_path / "max_depth=1/a.jsonl", ["text"])
    flags = ["--out", tmp_path / "out", "--tokenizer", "bytes", "--max-depth", 0]
    assert "error: --max-depth must be" in run("build", source, *flags, ok=False).stderr

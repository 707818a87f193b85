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
from tokenmill.cli.annotating import ANNOTATORS
from tokenmill.errors import for_command_line


@pytest.mark.parametrize(
    ("written", "in_python"),
    [
        ("Pass --on-error skip to go on.", "Pass on_error='skip' to go on."),
        ("Pass --overwrite, or another --out.", "Pass overwrite=True, or another out=."),
        ("--format must be jsonl (see --split)", "format= must be jsonl (see split=)"),
        ("or pass --format jsonl.gz.", "or pass format='jsonl.gz'."),
        ("--eos '--eos' is not; use --no-add-eos", "eos='--eos' is not; use add_eos=False"),
        ("--eos-id 7 or --token-id N", "eos_id=7 or token_id=N"),
        ("The ranks' files need --split's help", None),
        ("Run `tokenmill build --overwrite`.", None),
        ("It has no field '--format' or \"it's --split all\".", None),
        ("/data/my --split all/a.jsonl, line 3", None),
        ("s3://data/with --overwrite holds files", None),
        ("Passed over: notes --split all.md, --out.txt, a--b and --out/x", None),
    ],
)
def test_wording(written, in_python):
    for problem in (TokenmillError(written), TokenmillWarning(written)):
        for each in (problem, pickle.loads(pickle.dumps(problem))):
            assert str(each) == each.args[0] == (in_python or written)
            assert for_command_line(each, ()) == written


def messages(node):
    """Each string in some code but its docstrings, with a path or a word for what is filled in."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(text for part in node.values for text in messages(part))
    elif isinstance(node, ast.FormattedValue):
        is_path = re.search("location|path|folder|url", ast.unparse(node.value))
        yield ("{!r}" if node.conversion == ord("r") else "{}").format("/a/b" if is_path else "1")
    elif isinstance(node, ast.Constant):
        yield from [node.value] * isinstance(node.value, str)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from messages(child)


def test_every_flag_in_a_message_becomes_a_real_keyword():
    public = [getattr(tokenmill, name) for name in tokenmill.__all__]
    functions = [*filter(inspect.isfunction, public), tokenmill.Loader, *ANNOTATORS.values()]
    keywords = {name for each in functions for name in inspect.signature(each).parameters}
    root, seen = Path(tokenmill.__file__).parent, 0
    for path in root.glob("*/**/*.py"):
        if path.relative_to(root).parts[0] in ("cli", "report"):  # only commands reach these
            continue
        for message in messages(ast.parse(path.read_text())):
            prose = re.sub("`.*?`", "", message)
            for flag in re.findall(r"(?<![^\s(])--(?:no-)?([a-z][a-z-]*)", prose):
                keyword, seen = flag.replace("-", "_"), seen + 1
                assert keyword in keywords, (path, message)
                assert f"--{flag}" not in re.sub("`.*?`", "", str(TokenmillError(message))), path
    assert seen > 100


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
    assert (tmp_path / "b/manifest.json").read_bytes() == (build.out / "manifest.json").read_bytes()


def test_a_quoted_exception_keeps_its_own_words(tmp_path):
    def fail(record):
        raise ValueError("run me with --format csv")

    clean = tokenmill.CleaningFunction(fail, name="fail", version=1)
    assert "run me with --format csv" in Builder(tmp_path).error([{"text": "a"}], clean=clean)
    try:
        raise OSError("start it with --head")
    except OSError as error:
        inner = TokenmillError(f"It failed: {error}. Check --ray-address.")
    try:
        raise inner
    except TokenmillError as error:
        outer = TokenmillError(f"--clean 'x': {error}")
    assert str(outer) == "clean='x': It failed: start it with --head. Check ray_address=."
    assert for_command_line(outer, ()).endswith("with --head. Check --ray-address.")


def test_the_command_line_names_flags_for_keywords(tmp_path):
    source = save(tmp_path / "max_depth=1/a.jsonl", ["text"])
    flags = ["--out", tmp_path / "out", "--tokenizer", "bytes", "--max-depth", 0]
    assert "error: --max-depth must be" in run("build", source, *flags, ok=False).stderr
    error = TokenmillError("/a/b seed=1: pass steps=N, drop_last=False or split='a', not rank=.")
    assert for_command_line(error, {"seed", "steps", "drop_last", "split"}) == (
        "/a/b seed=1: pass --steps N, --no-drop-last or --split a, not rank=."
    )

"""The manual's examples run, and what it names exists."""

import ast
import os
import re
import runpy
import shutil
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import pytest

import tokenmill

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
SOURCE = ROOT / "src" / "tokenmill"
BLOCK = re.compile(r"^(<!-- not run: .+ -->\n)?```(python|sh)\n((?s:.*?))^```$", re.MULTILINE)
HUB_MODEL = re.compile(
    r"\b(?:openai-community|google-bert|google-t5|distilbert|HuggingFaceTB)/[\w.-]+"
)


def examples(page):
    blocks = BLOCK.findall(page.read_text())
    return [(language, code) for skipped, language, code in blocks if not skipped]


PAGES = [page for page in [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))] if examples(page)]


QUICK_START = DOCS / "start/quick-start.md"
IN_AN_EMPTY_FOLDER = (QUICK_START, DOCS / "whole-recipe.md")


def run_examples(blocks, folder, hub):
    script = ["import subprocess"]
    for language, code in blocks:
        # To spare a download, a tokenizer that other tests use stands in for Cramming's filter.
        code = code.replace("albert/albert-base-v2", "google-bert/bert-base-uncased")
        for model in HUB_MODEL.findall(code):
            hub(model)
        shell = f"subprocess.run(['bash', '-ec', {code!r}], check=True)"
        script.append(code if language == "python" else shell)
    (folder / "page.py").write_text("\n".join(script))
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        [sys.executable, "page.py"], cwd=folder, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    # A folder with this mark is taken for a cache, so a build would pass over its files.
    assert not list(folder.rglob(".unfinished"))


@pytest.fixture(scope="module")
def after_the_quick_start(tmp_path_factory, hub):
    """The quick start's folder. Its training, which leaves no file, is left out."""
    folder = tmp_path_factory.mktemp("quick-start")
    blocks = takewhile(lambda block: "import torch" not in block[1], examples(QUICK_START))
    run_examples(blocks, folder, hub)
    return folder


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_examples_run(page, tmp_path, hub, request):
    """A page's examples run in order, in the folder that the quick start has left."""
    if page not in IN_AN_EMPTY_FOLDER:
        start = request.getfixturevalue("after_the_quick_start")
        shutil.copytree(start, tmp_path, dirs_exist_ok=True)
    run_examples(examples(page), tmp_path, hub)


def defines(file, name):
    return re.search(rf"^(def |class )?{name}\b", file.read_text(), re.MULTILINE)


def test_each_guarantee_names_tests_that_exist():
    guarantees = re.findall(r"^- \*\*.*(?:\n  .*)*", (DOCS / "guarantees.md").read_text(), re.M)
    assert guarantees
    for guarantee in guarantees:
        tests = re.findall(r"`(\S+)::(\S+)`", guarantee)
        assert tests, guarantee
        for file, name in tests:
            assert defines(ROOT / file, name), f"{file} has no {name}"


def test_the_architecture_names_code_that_exists():
    page = (DOCS / "architecture.md").read_text()
    mentions = re.findall(r"(?:`(\w+)`\s+in\s+)?`(tests/[\w/.]+|[\w/]+\.py)`", page)
    assert mentions
    for name, path in mentions:
        file = (ROOT if path.startswith("tests/") else SOURCE) / path
        assert file.exists(), path
        assert not name or defines(file, name), f"{path} has no {name}"


def test_the_api_page_lists_exactly_the_public_names():
    public = set(tokenmill.__all__) - {"integrations"}
    for adapter in tokenmill.integrations.__all__:  # read, since importing them takes seconds
        code = (SOURCE / "integrations" / f"{adapter}.py").read_text()
        names = ast.literal_eval(re.search(r"^__all__ = (\[[^]]*])", code, re.MULTILINE)[1])
        public |= {f"integrations.{adapter}.{name}" for name in names}
    outline = (ROOT / "scripts/api_outline.md").read_text()
    listed = re.findall(r"^::: tokenmill\.(\S+)", outline, re.MULTILINE)
    assert sorted(listed) == sorted(public)


def test_the_reference_is_current(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    pages = runpy.run_path(str(ROOT / "scripts/reference.py"))["pages"]()
    stale = [path.name for path, text in pages.items() if path.read_text() != text]
    assert not stale, "Run `make reference`."

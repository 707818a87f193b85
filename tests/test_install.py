"""The declared requirements, and what the page on installing and our errors say of them."""

import ast
import re
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import tokenmill

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
PAGE = (ROOT / "docs/start/install.md").read_text()
SOURCES = [path.read_text() for path in (ROOT / "src").rglob("*.py")]


def names(requirements):
    return {canonicalize_name(Requirement(each).name) for each in requirements}


@pytest.mark.parametrize(("name", "version"), [("gigatoken", "0.11.0"), ("numpy", "1.26.4")])
def test_the_bounds_admit(name, version):
    [bound] = [each for each in map(Requirement, PROJECT["dependencies"]) if each.name == name]
    assert version in bound.specifier


def test_a_missing_package_is_named_as_its_extra_names_it():
    """A module's name may be that of someone else's package."""
    lines = (text for text in SOURCES if "extra=" in text)
    calls = (node for text in lines for node in ast.walk(ast.parse(text)))
    checked = 0
    for call in calls:
        if isinstance(call, ast.Call) and ast.unparse(call.func) == "require":
            given = {"module": call.args[0]} | {each.arg: each.value for each in call.keywords}
            known = {k: node.value for k, node in given.items() if isinstance(node, ast.Constant)}
            if "extra" in known and (package := known.get("package") or known.get("module")):
                package = package if "package" in known else package.partition(".")[0]
                assert names(package.replace("'", "").split()) <= names(EXTRAS[known["extra"]])
                checked += 1
    assert checked >= 10
    assert not any('pip install ".' in text for text in SOURCES)  # which needs a checkout


def test_the_page_has_every_extra_and_trainer_and_the_version():
    assert [name for name in EXTRAS if f"`{name}`" not in PAGE] == []
    resolved = re.findall(r'^resolve (\S+) "(.+)"', (ROOT / ".ci/resolve").read_text(), re.M)
    assert resolved and all(f"| `{each}` | {python} |" in PAGE for python, each in resolved)
    assert f"tokenmill-{tokenmill.__version__}-py3" in PAGE


def test_the_page_has_every_environment_variable():
    pattern = r"""(?:environ(?:\.\w+\(|\[)|getenv\(|_variable\()"(\w+)\""""
    found = {name for text in SOURCES for name in re.findall(pattern, text)}
    assert len(found) >= 8
    assert [name for name in found if not re.search(rf"`{name}[`=]", PAGE)] == []

"""The data card's figures equal counts from `trace`."""

import json
import re
from collections import Counter

import pytest
from support.caches import sentences
from support.commands import run

import tokenmill

HOSTS = ["a.example", "b.example", "<b>|[x](y)", None]
RECIPE = """
seq_len = 64
global_batch_size = 4
steps = 90
transforms = [{name = "exclude", documents = [1, 2], source = "web", from_step = 5}]
weights = {web = 3, code = 1}
sources.web = {path = "web", where = "score > 0", repeat = 2}
sources.code = "code"
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("card")
    records = [
        {"text": f"Page {n:02}: {text}", "score": n % 5, "host": HOSTS[n % 4]}
        for n, text in enumerate(sentences(40))
    ]
    records += [{"text": "short", "score": 1, "host": None}] * 3
    options = {"tokenizer": "bytes", "workers": 1}
    tokenmill.build(records, folder / "web", fields="score,host", clean="min-length:9", **options)
    tokenmill.build(sentences(30, seed=1), folder / "code", **options)
    (folder / "run.toml").write_text(RECIPE)
    return folder


def rows_of(card):
    lines = (line for line in card.splitlines() if line.startswith("| "))
    return [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines]


def test_the_card_counts_what_was_served_before_the_state(project):
    loader = tokenmill.load_recipe(project / "run.toml")
    loader.seek(70)
    (state := project / "state.json").write_text(json.dumps(loader.state_dict()))
    served, excluded = Counter(), 0
    for piece in (piece for step in range(70) for row in loader.trace(step) for piece in row):
        served[piece[:2]] += 0 if piece.excluded else piece.length
        excluded += piece.length if piece.excluded else 0
    web = {document: n for (source, document), n in (+served).items() if source == "web"}
    by_host = Counter()
    for document, tokens in web.items():
        by_host[HOSTS[document % 4]] += tokens

    flags = ["--state", state, "--largest", "host", "--top", 3]
    run("report", project / "run.toml", *flags, "--out", project / "card.md")
    rows = rows_of(card := (project / "card.md").read_text())
    [own] = [row for row in rows if row[0] == "web" and len(row) == 8]
    assert own[1:3] == [str(len(web)), f"{sum(web.values()):,}"]
    assert own[6] == f"{excluded:,}" != "0"
    assert any(row[:3] == ["web", "build", "40"] and row[4] == "min-length:9: 3" for row in rows)
    assert any("score" in row[1] and row[2:] == ["8", "32"] for row in rows)
    assert any(row[:3] == ["web", "excluded from step 5 on", "2"] for row in rows)
    listed = [(row[0].replace("\\", ""), row[2]) for row in rows[-3:]]
    assert listed == [(host, f"{n:,}") for host, n in by_host.most_common() if host]
    assert "<b>" not in card and str(project) not in card

    run("report", project / "run.toml", *flags, "--out", project / "report.html")
    page = (project / "report.html").read_text()
    assert f"<td>{sum(web.values()):,}</td>" in page and "&lt;b&gt;|[x](y)" in page


def test_a_misspelt_attribute_and_a_models_own_page_are_refused(project):
    recipe, page = project / "run.toml", project / "README.md"
    assert "hots" in run("report", recipe, "--largest", "hots", "--out", page, ok=False).stderr
    page.write_text("# My model\n")
    assert "not a data card" in run("report", recipe, "--out", page, ok=False).stderr
    assert page.read_text() == "# My model\n"


def test_stages_of_lone_caches_each_get_their_own_row(project):
    stages = [("web", 5), ("code", 3), ("web", 2)]
    (recipe := project / "stages.toml").write_text(
        "seq_len = 64\nglobal_batch_size = 2\n"
        + "".join(f'[[stages]]\ndata = "{name}"\nsteps = {steps}\n' for name, steps in stages)
    )
    loader, served = tokenmill.load_recipe(recipe), Counter()
    for step, name in enumerate(name for name, steps in stages for _ in range(steps)):
        served[name] += sum(piece.length for row in loader.trace(step) for piece in row)
    planned = json.loads(run("plan", recipe, "--json").stdout)["sources"]

    run("report", recipe, "--out", project / "stages.md")
    rows = [row for row in rows_of((project / "stages.md").read_text()) if len(row) == 8][1:]
    assert {row[0]: (row[2], row[4]) for row in rows} == {
        name: (f"{tokens:,}", f"{planned[name]['epochs']:.3f}") for name, tokens in served.items()
    }

"""`plan`, `report` and `show` on a run of stages, against a count over its batches."""

import json
from collections import Counter

import numpy as np
import pytest
from support.caches import cache_of
from support.rows import FIRST, numbered, varied
from support.seeing import command

import tokenmill

RECIPE = """
global_batch_size = 3
transforms = [{transforms}]

[sources]
web = "web"
chat = {{ path = "chat", packing = "best_fit" }}

[[stages]]
seq_len = 16
steps = 31
weights = {{ web = 1 }}

[[stages]]
seq_len = 16
global_batch_size = 4
steps = 70
weights = {{ web = 1, chat = 3 }}

[[stages]]
seq_len = 64
packing = "best_fit"
steps = 9
weights = {{ web = 4, chat = 1 }}
"""
EXCLUDE = '{ name = "exclude", documents = [3, 5], source = "web", from_step = 20 }'
WEB, CHAT = numbered(varied(90, 70)), numbered(varied(40, 20), first=30_000)


@pytest.fixture
def recipe(tmp_path):
    cache_of(tmp_path / "web", WEB, pad_id=0)
    cache_of(tmp_path / "chat", CHAT, masks=[np.array(ids) % 3 == 0 for ids in CHAT], pad_id=0)

    def write(transforms=""):
        (tmp_path / "run.toml").write_text(RECIPE.format(transforms=transforms))
        return tmp_path / "run.toml"

    return write


def counted(loader, steps):
    ids = np.concatenate([loader[step]["input_ids"].ravel() for step in steps])
    web, chat = ids[(ids >= FIRST) & (ids < 30_000)], ids[ids >= 30_000]
    return {"web": (len(web), None), "chat": (len(chat), int((chat % 3 == 0).sum()))}


def test_each_stage_has_the_figures_of_its_batches(recipe):
    plan, loader = json.loads(command("plan", recipe(), "--json")), tokenmill.load_recipe(recipe())
    spans = [range(31), range(31, 101), range(101, 110)]
    for part, steps in zip([*plan["stages"], plan], [*spans, range(110)], strict=True):
        expected = counted(loader, steps)
        for name, source in part["sources"].items():
            assert (source["run"]["tokens"], source["scored_tokens"]) == expected[name]
            size = sum(map(len, {"web": WEB, "chat": CHAT}[name]))
            assert source["epochs"] == pytest.approx(expected[name][0] / size, rel=0.1)
    lengths = [piece.length for step in spans[2] for row in loader.trace(step) for piece in row]
    assert plan["stages"][2]["long_pieces"] == {
        str(edge): sum(n for n in lengths if n > edge) / sum(lengths) for edge in (16, 32)
    }
    heading = "Stage 3, from step 101: 9 steps of 3 rows of 64 tokens, packed by best_fit"
    assert heading in command("plan", recipe())
    assert "packed by concat (chat: best_fit)" in command("plan", recipe())
    command("report", recipe(), "--show-text", "--out", page := recipe().with_name("report.html"))
    assert heading in page.read_text() and "Step 101" in page.read_text()


def test_a_state_gives_what_is_done_and_when_an_exclusion_began(recipe):
    loader, state = tokenmill.load_recipe(recipe()), recipe().with_name("state.json")
    loader.seek(50)
    state.write_text(json.dumps(loader.state_dict()))
    plan = json.loads(command("plan", recipe(EXCLUDE), "--state", state, "--json"))
    done = {name: each["tokens"] for name, each in plan["before_saved_step"].items()}
    assert done == {name: tokens for name, (tokens, _) in counted(loader, range(50)).items()}
    tokens = len(WEB[3]) + len(WEB[5])
    assert plan["exclusions"] == [
        {"sources": ["web"], "documents": 2, "stored_tokens": tokens, "steps": [[50, None]]}
    ]
    note = f"Excluded from web, from step 50 on: 2 documents with {tokens} tokens."
    assert note in command("plan", recipe(EXCLUDE), "--state", state)
    command("report", recipe(EXCLUDE), "--state", state, "--out", page := state.with_name("a.html"))
    assert note in page.read_text() and "Before the saved step, 50" in page.read_text()


def test_show_marks_what_is_excluded(recipe):
    uses = Counter(use.step for use in tokenmill.load_recipe(recipe()).find(3, source="web"))
    assert max(uses) >= 20
    shown = command("show", recipe(EXCLUDE), "--step", max(uses))
    assert any("web document 3 " in line and "excluded" in line for line in shown.splitlines())
    assert "excluded from step 20 on" in command(
        "show", recipe(EXCLUDE), "--document", 3, "--source", "web"
    )

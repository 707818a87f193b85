import json
import math
from collections import Counter, defaultdict

import pytest
from support.caches import sentences
from support.seeing import command, recipe, text_cache

import tokenmill
from tokenmill.load import inspection
from tokenmill.report.show import ShowCommand
from tokenmill.report.target import InspectedRun

SEQ_LEN = 48
PACKINGS = {
    "concat": {"packing": "concat"},
    "drop_cls": {"packing": {"name": "concat", "drop_cls": True}},
    "best_fit": {"packing": "best_fit"},
    "split": {"packing": "split"},
    "truncate": {"packing": "truncate"},
    "windows": {"packing": {"name": "windows", "stride": 20}},
    "pairs": {"packing": "sentence_pairs", "objective": "masked_lm"},
}
MIXTURE = {
    "sources": {"web": "web", "code": "code"},
    "weights": {"web": 1, "code": 3},
    "schedule": {9: {"web": 5, "code": 1}},
}
RUNS = {
    "drop_last": {"data": "web", "global_batch_size": 17},
    "padded": {"data": "web", "global_batch_size": 17, "epochs": 2, "drop_last": False},
    "ramp": {"data": "web", "global_batch_size": {0: 2, 3: 5}, "steps": 4, "shuffle": False},
    "blocks": {
        "data": "code",
        "global_batch_size": 3,
        "steps": 29,
        "shuffle": {"block_tokens": 99},
    },
    "mixture": {**MIXTURE, "global_batch_size": {0: 4, 5: 7}, "steps": 21, "seed": 3},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plans")
    for name, count in {"web": 30, "code": 9}.items():
        texts = [*sentences(count, count), *("x" * n for n in (1, 45, 46, 47, 5, 94))]
        text_cache(folder / name, {"a.jsonl": texts}, add_bos=True, line_ends=True)
    return folder


def real_rows(loader):
    """Each row of a run: its step, its number, its pieces, and its ids without the padding."""
    for step, batch in enumerate(loader):
        for number, (pieces, ids) in enumerate(
            zip(loader.trace(step), batch["input_ids"], strict=True)
        ):
            yield step, number, pieces, ids[ids != 258]


def losses_by_row(folder, source, keys):
    """From one whole epoch, the cuts and discards that belong to each row, known by its pieces."""
    cache = tokenmill.open_cache(folder / source)
    path = recipe(folder / "epoch.toml", data=source, global_batch_size=1, shuffle=False, **keys)
    rows = [[piece[1:] for piece in row[2]] for row in real_rows(tokenmill.load_recipe(path))]
    held = defaultdict(lambda: defaultdict(set))
    for number, pieces in enumerate(rows):
        for document, start, length in pieces:
            held[document][number] |= set(range(start, start + length))
    losses = defaultdict(Counter)
    for document, parts in held.items():
        fed, size = set().union(*parts.values()), len(cache[document])
        is_truncated = keys["packing"] == "truncate" and size > SEQ_LEN
        is_cut = is_truncated or fed not in parts.values()
        # Pairs put their own CLS and SEP back, and so does a truncated row its SEP.
        lost = 0 if keys["packing"] == "sentence_pairs" else size - len(fed) - is_truncated
        opening = max(number for number, part in parts.items() if min(fed) in part)
        losses[tuple(rows[opening])].update(cut_documents=is_cut, discarded_tokens=lost)
    return len(rows), losses


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("packing", PACKINGS)
def test_the_figures_equal_a_count_over_the_run(folder, packing, run, monkeypatch):
    monkeypatch.setattr(inspection, "_PIECES_AT_ONCE", 20)
    keys = {"seq_len": SEQ_LEN, **PACKINGS[packing]}
    path = recipe(folder / "run.toml", **keys, **RUNS[run])
    plan = json.loads(command("plan", path, "--json", "--no-compare"))

    loader = tokenmill.load_recipe(path)
    names = RUNS[run].get("sources", {None: RUNS[run].get("data")})
    epochs = {name: losses_by_row(folder, cache, keys) for name, cache in names.items()}
    counts, whole = defaultdict(Counter), Counter()
    for _, _, pieces, ids in real_rows(loader):
        row = Counter(rows=1, tokens=len(ids), padding=SEQ_LEN - len(ids))
        if pieces:
            row.update(epochs[pieces[0].source][1][tuple(piece[1:] for piece in pieces)])
            counts[pieces[0].source].update(row)
        whole.update(row)
    assert plan["steps"] == len(loader)
    assert Counter(plan["run"]) == whole
    for name, source in zip(sorted(names), plan["sources"].values(), strict=True):
        assert Counter(source["run"]) == counts[name]
        assert source["epochs"] == counts[name]["rows"] / epochs[name][0]
    if run == "drop_last":
        rest = list(
            real_rows(tokenmill.load_recipe(recipe(path, **keys, **RUNS[run], drop_last=False)))
        )
        rest = [ids for step, _, pieces, ids in rest if step >= len(loader) and pieces]
        assert (plan["left_out_rows"], plan["left_out_tokens"]) == (len(rest), sum(map(len, rest)))


@pytest.mark.parametrize("run", ["drop_last", "padded", "blocks", "mixture"])
@pytest.mark.parametrize("packing", PACKINGS)
def test_the_look_up_equals_a_scan(folder, packing, run):
    path = recipe(folder / "run.toml", seq_len=SEQ_LEN, **PACKINGS[packing], **RUNS[run])
    scanned = defaultdict(lambda: defaultdict(list))
    for step, number, pieces, _ in real_rows(tokenmill.load_recipe(path)):
        for source, document, start, length in pieces:
            scanned[source, document][step, number].append(f"{start}:{start + length}")
    subject = InspectedRun([str(path)])
    show = ShowCommand(subject, full=True, ids=True, colour=False)
    for source, cache in subject.caches.items():
        for document in range(0, cache.num_documents, 3):
            lines = list(show.record("a.jsonl", document + 1, source, None))
            found = [line.split() for line in lines[lines.index("") + 3 :]]
            uses = scanned[source, document].items()
            assert found == [[str(step), str(row), *held] for (step, row), held in uses]


def test_the_comparison_equals_an_epoch_of_each_packing(folder):
    flags = "--seq-len", SEQ_LEN, "--global-batch-size", 2, "--packing", "{name='windows',stride=9}"
    plan = json.loads(command("plan", folder / "web", *flags, "--json"))
    assert list(plan["packings"]) == [
        "concat",
        "best_fit",
        "split",
        "truncate",
        "windows(stride=9)",
    ]
    for name, counts in plan["packings"].items():
        packing = tokenmill.Windows(stride=9) if "(" in name else name
        loader = tokenmill.Loader(
            folder / "web", seq_len=SEQ_LEN, global_batch_size=1, packing=packing
        )
        tokens = sum(len(row[3]) for row in real_rows(loader))
        assert (counts["rows"], counts["tokens"]) == (len(loader), tokens)
        assert counts["padding"] == len(loader) * SEQ_LEN - tokens


def test_the_text_has_the_figures_of_the_json(folder):
    path = recipe(folder / "run.toml", seq_len=SEQ_LEN, packing="truncate", **RUNS["mixture"])
    plan, text = json.loads(command("plan", path, "--json")), command("plan", path)
    assert text.startswith("21 steps of 4 rows of 48 tokens, then 7 rows from step 5\n")
    lines = {line.split()[0]: line.replace(",", "").split() for line in text.splitlines() if line}
    for name, totals in {"web": plan["sources"]["web"]["run"], "total": plan["run"]}.items():
        rows, tokens, padding, _, cut, discarded = lines[name][-6:]
        assert list(map(int, (rows, tokens, padding, cut, discarded))) == list(totals.values())
    assert lines["split"][1] == str(plan["packings"]["split"]["rows"])


def test_an_endless_run_has_the_figures_of_an_epoch(folder):
    path = recipe(
        folder / "run.toml", seq_len=SEQ_LEN, global_batch_size=2, epochs=math.inf, **MIXTURE
    )
    plan = json.loads(command("plan", path, "--json"))
    assert plan["steps"] is plan["run"] is plan["sources"]["web"]["epochs"] is None
    assert f"{tokenmill.open_cache(folder / 'web').num_tokens:,}" in command("plan", path)
    assert json.loads(command("plan", path, "--json", "--steps", 17))["run"]["rows"] == 34


def test_plan_builds_the_index_that_many_ranks_refuse_to(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.cache.index._MANY_DOCUMENTS", 1)
    monkeypatch.setenv("RANK", "9")
    monkeypatch.setenv("WORLD_SIZE", "16")
    keys = {"seq_len": SEQ_LEN, "global_batch_size": 16, "steps": 10, "packing": "best_fit"}
    path = recipe(folder / "run.toml", **keys, **MIXTURE, index_dir=tmp_path)
    with pytest.raises(tokenmill.TokenmillError, match="tokenmill plan"):
        tokenmill.load_recipe(path)
    assert json.loads(command("plan", path, "--json", "--no-compare"))["run"]["rows"] == 160
    assert tokenmill.load_recipe(path)[2]["input_ids"].shape == (1, SEQ_LEN)


def test_a_packing_that_cannot_make_such_rows_is_not_compared(folder):
    plan = command("plan", folder / "web", "--seq-len", 2, "--global-batch-size", 1, "--json")
    assert list(json.loads(plan)["packings"]) == ["concat", "best_fit"]


def test_a_cache_needs_the_flags(folder):
    with pytest.raises(tokenmill.TokenmillError, match="needs --global-batch-size N"):
        command("plan", folder / "web", "--seq-len", 8)

"""`plan`, `show`, views and stages follow a loss mask."""

import json

import numpy as np
import pytest
from support.caches import cache_of
from support.conversations import assistant, build, user
from support.rows import joined, numbered, varied, whole_run
from support.seeing import command

import tokenmill

DOCUMENTS = numbered(varied(40))
MASKS = [np.array(ids) % 5 < 3 for ids in DOCUMENTS]


@pytest.mark.parametrize("packing", ["concat", "best_fit", "truncate"])
def test_the_plan_counts_what_the_run_scores(tmp_path, packing):
    cache, counts = cache_of(tmp_path, DOCUMENTS, masks=MASKS, per_shard=9), []
    options = {"seq_len": 16, "global_batch_size": 4, "steps": 27, "packing": packing}
    list(tokenmill.Loader(cache, transforms=[lambda r: counts.append(r.scored.sum())], **options))
    flags = [word for name, v in options.items() for word in (f"--{name.replace('_', '-')}", v)]
    (source,) = json.loads(command("plan", tmp_path, *flags, "--json"))["sources"].values()
    assert (len(counts), source["scored_tokens"]) == (27, sum(counts))
    printed = command("plan", tmp_path, *flags)
    assert "scored" in printed and f"{sum(counts):,}" in printed
    if packing != "concat":
        assert f"Rows cut {sum(len(ids) > 16 for ids in DOCUMENTS)} conversations" in printed


def test_a_view_keeps_each_documents_mask(tmp_path):
    view = cache_of(tmp_path, DOCUMENTS, masks=MASKS, per_shard=9).select([3, 8, 21, 39])
    assert np.array_equal(view.loss_mask(2), MASKS[21])
    batch = joined(whole_run(view, 16, packing="concat"))
    scored = (batch["input_ids"] % 5 < 3) & (batch["input_ids"] > 0) & (batch["position_ids"] > 0)
    assert np.array_equal(batch["labels"] != -100, scored)


def test_show_sets_apart_what_is_not_scored(tmp_path):
    build([[user("Hi"), assistant("Hello")]], tmp_path)
    for flags in (["--document", 0], ["--seq-len", 64, "--global-batch-size", 1]):
        assert "assistant: ⟩Hello<eos>⟨" in command("show", tmp_path, *flags)


def test_repeats_and_later_stages_keep_each_tokens_mask(tmp_path):
    view = cache_of(tmp_path, DOCUMENTS, masks=MASKS, per_shard=9).where("tokens > 3").repeat("2")
    stages = [tokenmill.Stage(view, seq_len=length, steps=9) for length in (8, 24)]
    for batch in tokenmill.Loader(stages, global_batch_size=2, packing="concat"):
        ids = batch["input_ids"]
        scored = (ids % 5 < 3) & (ids > 0) & (batch["position_ids"] > 0)
        assert scored.any() and np.array_equal(batch["labels"] != -100, scored)


def test_a_rewritten_view_keeps_each_documents_mask(tmp_path):
    view = cache_of(tmp_path / "in", DOCUMENTS, masks=MASKS, per_shard=9).select([3, 8, 21, 39])
    quiet = {"progress": False, "workers": 1}
    tokenmill.export_tokens(view, tmp_path / "files", format="parquet", **quiet)
    back = tokenmill.import_tokens(tmp_path / "files", tmp_path / "a", format="parquet", **quiet)
    for cache in (back, tokenmill.copy_cache(view, tmp_path / "b", **quiet)):
        assert len(cache) == 4
        assert all(np.array_equal(cache.loss_mask(n), ids % 5 < 3) for n, ids in enumerate(cache))

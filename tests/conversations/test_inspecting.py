"""`plan` and views follow a loss mask."""

import json

import numpy as np
import pytest
from support.caches import cache_of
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
    batch = joined(whole_run(view, 16))
    scored = (batch["input_ids"] % 5 < 3) & (batch["input_ids"] > 0) & (batch["position_ids"] > 0)
    assert np.array_equal(batch["labels"] != -100, scored)

"""A loss mask stays with its tokens: in a cache, in every kind of batch, and through rewrites."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.caches import cache_of, snapshot
from support.rows import CLS, FIRST, PAD, SEP, joined, numbered, stored, varied, whole_run

import tokenmill
from tokenmill import TokenmillError

QUIET = {"progress": False, "workers": 1}
# Every id occurs once, so an id says whether it is scored. The first documents score everything.
DOCUMENTS = numbered(varied(40))


def is_scored(ids):
    ids = np.asarray(ids)
    return (ids < DOCUMENTS[12][0]) | (ids % 5 < 3)


def masked(folder, documents=DOCUMENTS, per_shard=4, **options):
    masks = [is_scored(document) for document in documents]
    return stored(folder, documents, masks=masks, per_shard=per_shard, **options)


def contents(cache):
    return [(ids.tolist(), cache.loss_mask(i).tolist()) for i, ids in enumerate(cache)]


EXPECTED = [(ids, is_scored(ids).tolist()) for ids in DOCUMENTS]


def version(folder):
    return json.loads((Path(folder) / "manifest.json").read_text())["version"]


def test_the_mask_is_in_the_fingerprint_and_the_shard_cuts_are_not(tmp_path):
    caches = [masked(tmp_path, per_shard=count) for count in (1, 7, 40)]
    assert all(contents(cache) == EXPECTED for cache in caches)
    assert len({cache.fingerprint for cache in caches}) == 1
    masks = [list(mask) for _, mask in EXPECTED]
    masks[0][0] = False
    others = stored(tmp_path, DOCUMENTS), stored(tmp_path, DOCUMENTS, masks=masks)
    assert len({cache.fingerprint for cache in (caches[0], *others)}) == 3


def test_a_mask_that_scores_everything_is_no_mask(tmp_path):
    plain = cache_of(tmp_path / "plain", DOCUMENTS)
    cache_of(tmp_path / "ones", DOCUMENTS, masks=[[True] * len(ids) for ids in DOCUMENTS])
    assert snapshot(tmp_path / "ones") == snapshot(tmp_path / "plain")
    assert version(tmp_path / "ones") == 1
    assert plain.loss_mask(-1).tolist() == [True] * len(DOCUMENTS[-1])


def test_a_damaged_mask_is_refused(tmp_path):
    cache_of(tmp_path, DOCUMENTS, masks=[mask for _, mask in EXPECTED])
    assert version(tmp_path) == 2
    (file,) = tmp_path.glob("train/*.mask")
    file.write_bytes(b"\0" + file.read_bytes()[1:])
    with pytest.raises(TokenmillError, match=rf"{file.name} does not match its checksum"):
        list(whole_run(tokenmill.open_cache(tmp_path), 16, packing="concat"))


@pytest.mark.parametrize("layout", ["transformers", "varlen", "shifted"])
@pytest.mark.parametrize("isolate", [True, False])
@pytest.mark.parametrize(
    "packing", ["concat", "best_fit", "split", "truncate", tokenmill.Windows(stride=5)], ids=str
)
def test_batches_are_the_plain_ones_less_the_unscored_targets(tmp_path, packing, isolate, layout):
    objective = tokenmill.CausalLM(isolate_documents=isolate)
    options = {"packing": packing, "layout": layout, "objective": objective, "shuffle": True}
    plain, ours = (
        list(whole_run(cache, 12, **options))
        for cache in (stored(tmp_path, DOCUMENTS), masked(tmp_path))
    )
    assert len(plain) == len(ours)
    for expected, batch in zip(plain, ours, strict=True):
        if layout == "shifted":
            hidden = ~is_scored(expected["targets"])
            expected["targets"][hidden], expected["targets_segmentation"][hidden] = PAD, 0
        else:
            expected["labels"][~is_scored(expected["input_ids"])] = -100
        np.testing.assert_equal(batch, expected)


def test_ids_that_a_packing_adds_are_scored_like_their_neighbours(tmp_path):
    documents = numbered([8], encoder=True)
    cache = stored(tmp_path, documents, encoder=True, masks=[[0] * 5 + [1] * 5])
    seen = []
    list(whole_run(cache, 6, packing="split", transforms=[lambda r: seen.append(r.scored.copy())]))
    rows = joined(whole_run(cache, 6, packing="split"))["input_ids"][:2].tolist()
    assert rows == [[CLS, 10, 11, 12, 13, SEP], [CLS, 14, 15, 16, 17, SEP]]
    assert seen[0][:2].tolist() == [[False] * 6, [True] * 6]


def test_masked_prediction_chooses_only_scored_tokens(tmp_path):
    objective = tokenmill.MaskedLM(probability=1)
    labels = joined(whole_run(masked(tmp_path), 16, packing="split", objective=objective))["labels"]
    assert sorted(labels[labels >= 0]) == [i for ids in DOCUMENTS for i in ids if is_scored(i)]


def test_a_mixture_masks_only_the_source_that_has_a_mask(tmp_path):
    web = stored(tmp_path, numbered(varied(40), first=5000))
    mixture = tokenmill.Mixture({"chat": masked(tmp_path), "web": web}, {"chat": 1, "web": 1})
    loader = tokenmill.Loader(mixture, seq_len=16, global_batch_size=4, steps=30, packing="concat")
    batch = joined(loader)
    ids = batch["input_ids"]
    assert (ids >= 5000).any() and not is_scored(ids[ids < 5000]).all()
    scored = (is_scored(ids) | (ids >= 5000)) & (batch["position_ids"] > 0) & (ids >= FIRST)
    assert np.array_equal(batch["labels"], np.where(scored, ids, -100))


def test_reordering_moves_masks_with_their_documents(tmp_path):
    out = tokenmill.reorder(
        masked(tmp_path), tmp_path / "out", by="random", shard_tokens=99, **QUIET
    )
    assert contents(out) != EXPECTED == sorted(contents(out))


def test_equal_tokens_are_duplicates_only_under_equal_masks(tmp_path):
    a, b = [10, 11, 12], [20, 21]
    masks = [[0, 1, 1], [0, 0, 1], [0, 1, 1], [1, 1], [0, 1], [1, 1]]
    cache = stored(tmp_path, [a, a, a, b, b, b], masks=masks)
    kept = [(a, [0, 1, 1]), (a, [0, 0, 1]), (b, [1, 1]), (b, [0, 1])]
    assert contents(tokenmill.dedup(cache, tmp_path / "out", **QUIET)) == kept
    clean = tokenmill.dedup(cache, tmp_path / "clean", against=stored(tmp_path, [b]), **QUIET)
    assert contents(clean) == kept[:2]
    dropped = json.loads((tmp_path / "clean/manifest.json").read_text())["dropped"]
    assert (dropped["duplicate documents"], dropped["held-out documents"]) == (1, 3)


def test_cutting_repeated_spans_is_refused(tmp_path):
    shared = list(range(1000, 1008))
    cache = masked(tmp_path, [[900, *shared, 901], [902, 903, *shared, 904, 905]])
    with pytest.raises(TokenmillError, match="loss mask, and min_span= would cut"):
        tokenmill.dedup(cache, tmp_path / "out", min_span=8, **QUIET)


@pytest.mark.parametrize("format", ["datatrove", "parquet"])
def test_an_export_that_holds_the_mask_imports_with_it(tmp_path, format):
    cache, out = masked(tmp_path), tmp_path / "files"
    tokenmill.export_tokens(cache, out, format=format, file_tokens=200, **QUIET)
    if format == "parquet":
        labels = pq.read_table(out / "data")["labels"].to_pylist()
        assert labels == [np.where(mask, ids, -100).tolist() for ids, mask in EXPECTED]
    else:
        loss = b"".join(file.read_bytes() for file in sorted(out.glob("*.ds.loss")))
        assert list(loss) == [scored for _, mask in EXPECTED for scored in mask]
    back = tokenmill.import_tokens(out, tmp_path / "back", format=format, shard_tokens=50, **QUIET)
    assert contents(back) == EXPECTED

    plain = contents(stored(tmp_path, DOCUMENTS))
    dropping = {"format": format, "drop_loss_mask": True, **QUIET}
    assert contents(tokenmill.import_tokens(out, tmp_path / "a", **dropping)) == plain
    tokenmill.export_tokens(cache, out, overwrite=True, file_tokens=200, **dropping)
    assert contents(tokenmill.import_tokens(out, tmp_path / "b", format=format, **QUIET)) == plain


@pytest.mark.parametrize("format", ["megatron", "raw", "llmc"])
def test_other_exports_refuse_unless_told_to_drop_it(tmp_path, format):
    cache, options = masked(tmp_path), {"format": format, "add_eos": False, **QUIET}
    with pytest.raises(TokenmillError, match="drop_loss_mask=True"):
        tokenmill.export_tokens(cache, f"{tmp_path}/out/", **options)
    assert not (tmp_path / "out").exists()
    assert tokenmill.export_tokens(cache, f"{tmp_path}/out/", drop_loss_mask=True, **options)


def imported(tmp_path, **columns):
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    source, out = tmp_path / "a.parquet", tmp_path / "out"
    return tokenmill.import_tokens(source, out, format="parquet", overwrite=True, **QUIET)


def test_labels_import_beside_padding(tmp_path):
    cache = imported(
        tmp_path,
        input_ids=[[5, 6, 7, 0], [8, 9, 0, 0], [4, 4]],
        attention_mask=[[1, 1, 1, 0], [1, 1, 0, 0], [1, 1]],
        labels=[[-100, 6, 7, -100], [8, 9, -100, -100], None],
    )
    assert contents(cache) == [([5, 6, 7], [0, 1, 1]), ([8, 9], [1, 1]), ([4, 4], [1, 1])]


def test_labels_that_are_no_mask_are_ignored_and_shifted_ones_are_refused(tmp_path):
    for labels in ([3], [[5, 6, 7]], [[0, 1]], ["spam"]):
        imported(tmp_path, input_ids=[[5, 6, 7]], labels=labels)
        assert version(tmp_path / "out") == 1
    for labels in ([[-100, 7, -100]], [[-100, 6]]):
        with pytest.raises(TokenmillError, match="not its ids, unshifted"):
            imported(tmp_path, input_ids=[[5, 6, 7]], labels=labels)

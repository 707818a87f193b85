"""Annotators under a name, on a view, and on several caches."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.attributes import build, values
from support.caches import write_jsonl
from support.commands import run
from support.prose import passages

from tokenmill import Contamination, Loader, NearDuplicates, Quality, TokenmillError, open_cache
from tokenmill import annotate as annotate_with_progress
from tokenmill.prepare.annotate import destination, shared_pass

TEXTS = passages(60, 7)[:30]


def annotate(*arguments, **options):
    return annotate_with_progress(*arguments, workers=1, progress=False, **options)


def lengths(texts):
    return [len(text) for text in texts]


@pytest.fixture
def cache(tmp_path):
    return build(write_jsonl(tmp_path / "web.jsonl", TEXTS), tmp_path / "cache")


def test_a_second_benchmark_gets_its_own_attributes_and_the_run_goes_on(cache, tmp_path):
    annotate(cache, Contamination(write_jsonl(tmp_path / "first.jsonl", TEXTS[3:4])))
    loader = Loader(cache.where("NOT contaminated"), seq_len=32, global_batch_size=2)
    state, expected = loader.state_dict(), loader[0]["input_ids"]

    second = Contamination(write_jsonl(tmp_path / "second.jsonl", TEXTS[5:6]))
    with pytest.raises(TokenmillError, match="--name v2"):
        annotate(cache, second)
    for _ in range(2):  # the rerun finds its result
        annotate(cache, {"v2": second})
    assert cache.where("contaminated").documents.tolist() == [3]
    assert cache.where("v2_contaminated AND v2_contaminated_item = 1").documents.tolist() == [5]
    resumed = Loader(cache.where("NOT contaminated"), seq_len=32, global_batch_size=2)
    resumed.load_state_dict(state)
    assert (next(iter(resumed))["input_ids"] == expected).all()


def test_several_annotators_and_functions_arrive_together(cache, tmp_path):
    several = {"q": Quality("c4"), "near": NearDuplicates(), "characters": lengths}
    with pytest.raises(TokenmillError, match="ZeroDivisionError"):
        annotate(cache, several | {"broken": lambda texts: 1 / 0})
    with pytest.raises(TokenmillError, match="Two attributes would be called 'q_c4'"):
        annotate(cache, several | {"q_c4": lengths})
    with pytest.raises(TokenmillError, match="Add arrays in one call"):
        annotate(cache, several | {"n": list(range(30))})
    with pytest.raises(TokenmillError, match="find each other by"):
        annotate(cache, several, share=0, shares=2)
    assert cache.attributes().num_columns == 4
    annotate(cache, several)
    annotate(cache, Quality("c4"))
    assert values(cache, "q_c4") == values(cache, "c4")
    assert values(cache, "near_cluster") == list(range(30))
    assert values(cache, "characters") == lengths(TEXTS)


def test_the_command_takes_a_name_and_a_condition(tmp_path):
    cache = build(write_jsonl(tmp_path / "web.jsonl", TEXTS[:1] * 3), tmp_path / "cache")
    flags = "--name", "my run", "--where", "document > 0"
    printed = run("annotate", "cache", "near-duplicates", *flags, cwd=tmp_path).stdout
    assert values(cache, "my run_duplicate") == [None, False, True]
    assert "1 of 2 documents" in printed
    assert """.where('NOT "my run_duplicate"')""" in printed
    assert "--name 'my run' --cluster 1" in printed
    shown = run("show", "cache", "--name", "my run", "--cluster", 1, cwd=tmp_path).stdout
    assert shown.startswith("Cluster 1: 2 documents")


@given(st.sets(st.integers(0, 29), min_size=1), st.sampled_from([1, 2]))
def test_documents_outside_a_view_get_nulls(cache, monkeypatch, held, copies):
    monkeypatch.setattr(shared_pass, "_LEAST_UNIT", 900)
    monkeypatch.setattr(destination, "BLOCK_DOCUMENTS", 4)
    view = cache.select(held).repeat(copies)
    annotate(view, {"words": lambda texts: [text.split() for text in texts]}, overwrite=True)
    annotate(view, {"number": sorted(held)}, overwrite=True)
    assert values(cache, "words") == [t.split() if n in held else None for n, t in enumerate(TEXTS)]
    assert values(cache, "number") == [n if n in held else None for n in range(30)]


def test_a_condition_holds_in_every_split_even_if_it_keeps_nothing_there(tmp_path):
    write_jsonl(tmp_path / "web/train.jsonl", TEXTS[:3])
    write_jsonl(tmp_path / "web/validation.jsonl", TEXTS[3:4])
    cache = build(tmp_path / "web", tmp_path / "cache")
    annotate(tmp_path / "cache", {"n": lengths}, where="record = 2", version=1)
    assert values(cache, "n") == [None, len(TEXTS[1]), None]
    assert values(open_cache(tmp_path / "cache", "validation"), "n") == [None]
    with pytest.raises(TokenmillError, match="already has"):  # another view is other work
        annotate(tmp_path / "cache", {"n": lengths}, where="record = 1", version=1)
    with pytest.raises(TokenmillError, match="is empty"):
        annotate(tmp_path / "cache", {"m": lengths}, where="record = 9")


@pytest.mark.parametrize("attributes", [NearDuplicates(), {"cluster_size": lengths}])
def test_a_kill_between_two_caches_does_not_block_the_rerun(
    cache, tmp_path, monkeypatch, attributes
):
    other = build(write_jsonl(tmp_path / "news.jsonl", TEXTS[:2]), tmp_path / "other")
    add = destination.add_attributes

    def killed_at_the_second(folder, *arguments):
        if "other" in folder.location:
            raise KeyboardInterrupt
        add(folder, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(destination, "add_attributes", killed_at_the_second)
        annotate([cache, other], attributes)
    assert "cluster_size" in cache.attributes().column_names
    annotate([cache, other], attributes)
    assert values(other, "cluster_size") == values(cache, "cluster_size")[:2]
    with pytest.raises(TokenmillError, match="already has"):
        annotate([cache, other], {"cluster_size": lengths})

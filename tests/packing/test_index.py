import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.caches import snapshot
from support.rows import numbered, stored, traced, varied, whole_run

import tokenmill
from tokenmill import TokenmillError
from tokenmill.cache import index
from tokenmill.cache.cache import open_dataset
from tokenmill.cache.parts.store import ShardStore
from tokenmill.load.packing import best_fit
from tokenmill.load.packing.packer import Corpus


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(best_fit, "BLOCK_DOCUMENTS", 10)
    return stored(tmp_path, numbered(varied(50, seed=3)))


@pytest.fixture
def planned(monkeypatch):
    """Counts the blocks that are planned, and is interrupted at the count in `fail_at`."""
    calls, plan = {"count": 0, "fail_at": None}, best_fit.best_fit_decreasing

    def counted(*arguments):
        calls["count"] += 1
        if calls["count"] == calls["fail_at"]:
            raise KeyboardInterrupt
        return plan(*arguments)

    monkeypatch.setattr(best_fit, "best_fit_decreasing", counted)
    return calls


def load(cache, folder, **options):
    return whole_run(cache, 12, packing="best_fit", index_dir=folder, **options)


def test_an_index_is_built_once_and_found_by_a_moved_cache(cache, tmp_path, planned):
    location = open_dataset(cache).part.folder.location
    before, rows = snapshot(location), traced(load(cache, tmp_path / "index"))
    assert snapshot(location) == before
    moved = shutil.move(location, tmp_path / "moved")
    assert traced(load(moved, tmp_path / "index")) == rows
    assert planned["count"] == 5


def test_an_interrupted_index_keeps_its_blocks(cache, tmp_path, planned):
    planned["fail_at"] = 4
    with pytest.raises(KeyboardInterrupt):
        load(cache, tmp_path / "a")
    load(cache, tmp_path / "a")
    assert planned["count"] == 4 + 2
    load(cache, tmp_path / "b")
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")


def test_many_builders_at_once_share_the_blocks(cache, tmp_path, planned):
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda _: traced(load(cache, tmp_path / "a")), range(8)))
    assert planned["count"] == 5
    assert found == [traced(load(cache, tmp_path / "b"))] * 8
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")


def test_the_claim_of_a_dead_builder_only_delays(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_PATIENCE_SECONDS", 0.1)
    rows = traced(load(cache, tmp_path / "index"))
    sound, (block,) = snapshot(tmp_path / "index"), (tmp_path / "index").rglob("2.json")
    block.rename(block.with_suffix(".claim"))
    block.with_name("blocks.json").unlink()
    assert traced(load(cache, tmp_path / "index")) == rows
    assert snapshot(tmp_path / "index") == sound


def test_index_files_follow_the_umask(cache, tmp_path):
    previous = os.umask(0o002)
    try:
        load(cache, tmp_path / "index")
    finally:
        os.umask(previous)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "index").rglob("*")}
    assert modes == {0o664, 0o775}


def test_only_a_damaged_block_is_planned_again(cache, tmp_path, planned):
    rows = traced(load(cache, tmp_path / "index"))
    sound = snapshot(tmp_path / "index")
    (members,) = (tmp_path / "index").rglob("2.members")
    members.write_bytes(members.read_bytes()[:-4])
    assert traced(load(cache, tmp_path / "index")) == rows
    assert snapshot(tmp_path / "index") == sound
    assert planned["count"] == 5 + 1
    loader = load(cache, tmp_path / "index")
    shutil.rmtree(members.parent)
    assert traced(loader) == rows


def test_an_unusable_index_says_what_to_do(cache, tmp_path):
    (members := tmp_path / "a file").touch()
    with pytest.raises(TokenmillError, match="index_dir="):
        load(cache, members)


def test_many_ranks_ask_for_a_large_index_to_be_planned(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_MANY_DOCUMENTS", 49)
    many = {"global_batch_size": 64, "rank": 3, "world_size": 64}
    with pytest.raises(TokenmillError, match="tokenmill plan"):
        load(cache, tmp_path / "index", **many)
    rows = traced(load(cache, tmp_path / "index"))
    assert traced(load(cache, tmp_path / "index", **many), [0]) == [rows[3]]


def test_documents_in_memory_are_packed_alike(cache, tmp_path):
    inside = open_dataset(cache)
    store = ShardStore.of(inside.store.documents(0, len(cache)))
    packer = tokenmill.BestFit().make_packer(Corpus(store=store, vocabulary=inside.vocabulary), 12)
    loader = load(cache, tmp_path / "index")
    assert packer.counts() == loader.counts()
    rows = [[3 * step + row for step, row in loader.find(d)] for d in range(len(cache))]
    assert [packer.rows_of(d).tolist() for d in range(len(cache))] == rows

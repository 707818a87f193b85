"""Whatever happens to the files of a cache or an index, a read is right or is tokenmill's error."""

import errno
import os
import pickle
import random
import shutil
import threading
import time

import numpy as np
import pytest
from support.caches import cache_of, sentences, write_jsonl
from support.commands import run

import tokenmill
from tokenmill import Loader, TokenmillError
from tokenmill.cache.cache import open_dataset
from tokenmill.cache.index import IndexBlock, load_index
from tokenmill.cache.reading import paged_array

PAGE = 2**14
PACKINGS = ["concat", "best_fit", "split", "truncate", tokenmill.SentencePairs()]


@pytest.fixture(params=["kept in memory", "read each time"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(paged_array, "MEMORY_BYTES", 2**40 * (request.param == "kept in memory"))


def loader(folder, packing, **options):
    objective = None if isinstance(packing, str) else tokenmill.MaskedLM()
    settings = {"seq_len": 32, "global_batch_size": 1024, "drop_last": False, **options}
    return Loader(
        folder / "cache",
        packing=packing,
        objective=objective,
        index_dir=folder / "index",
        **settings,
    )


def batches(loader):
    return ([array.tobytes() for array in batch.values()] for batch in loader)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """Two shards with several pages in every column, an index for each packing, and the batches."""
    folder, rng = tmp_path_factory.mktemp("sound"), np.random.default_rng(0)
    documents = [[1, *rng.integers(5, 260, n).tolist(), 2] for n in rng.integers(2, 45, 5000)]
    lines = [[2, len(document) - 1] for document in documents]
    ids = {"before": (1,), "after": (2,), "cls_id": 1, "sep_id": 2, "pad_id": 0, "mask_id": 3}
    cache_of(folder / "cache", documents, per_shard=2600, line_ends=lines, size=260, **ids)
    return folder, documents, [list(batches(loader(folder, packing))) for packing in PACKINGS]


def copy_of(sound, tmp_path):
    return shutil.copytree(sound[0], tmp_path / "copy")


def damage(path, rng):
    """Change a file in place, as a disk or a careless copy would."""
    size = path.stat().st_size
    kind = rng.choice(["bit", "page", "pages swapped", "zeros", "shorter", "longer", "gone"])
    if kind == "gone":
        return path.unlink()
    with open(path, "r+b") as file:
        data, at = file.read(), rng.randrange(size)
        if kind in ("shorter", "longer"):
            return file.truncate(at if kind == "shorter" else size + 1 + at)
        start, new = {
            "bit": (at, bytes([data[at] ^ 1 << rng.randrange(8)])),
            "page": (at // PAGE * PAGE, rng.randbytes(PAGE)),
            "pages swapped": (0, data[PAGE : 2 * PAGE] + data[:PAGE]),
            "zeros": (0, bytes(size)),
        }[kind]
        file.seek(start)
        return file.write(new[: size - start])


@pytest.mark.parametrize("part", ["cache", "index"])
def test_random_damage_gives_the_sound_batches_or_an_error(sound, tmp_path, either_way, part):
    folder, rng, errors = copy_of(sound, tmp_path), random.Random(part), 0
    files = sorted(path for path in (folder / part).rglob("*") if path.is_file())
    for path in files * 3:
        owner = [i for i, name in enumerate(["best-fit", "split"], 1) if name in path.parent.name]
        packing = owner[0] if owner else 4 if "pairs" in path.parent.name else rng.randrange(5)
        expected, saved, found = sound[2][packing], path.read_bytes(), []
        moment = rng.choice(["closed", "open", "in use"])
        try:
            if moment == "closed":
                damage(path, rng)
            running = loader(folder, PACKINGS[packing])
            if moment == "in use":
                assert list(batches(running)) == expected
                running.seek(0)
            if moment != "closed":
                damage(path, rng)
            for batch in batches(running):
                found.append(batch)
            assert len(found) == len(expected)
        except TokenmillError as error:
            assert part == "cache", "a damaged index is rebuilt"
            assert path.name in str(error)
            errors += 1
        assert found == expected[: len(found)], (path, moment)
        path.write_bytes(saved)
    assert errors >= 5 or part == "index"


def test_a_flipped_bit_in_any_index_file_is_repaired(sound, tmp_path, either_way):
    folder = copy_of(sound, tmp_path)
    for path in folder.glob("index/*/best-fit*/*"):
        saved = path.read_bytes()
        path.write_bytes(saved[:-9] + bytes([saved[-9] ^ 1]) + saved[-8:])
        assert list(batches(loader(folder, "best_fit"))) == sound[2][1]
        assert path.read_bytes() == saved


def test_an_index_is_not_rebuilt_from_a_damaged_cache(sound, tmp_path, either_way):
    folder = copy_of(sound, tmp_path)
    running = loader(folder, "best_fit")
    for path in [*folder.glob("index/*/best-fit*/*"), *folder.glob("cache/train/*.index")]:
        path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(TokenmillError, match=r"\.ds\.index does not match"):
        list(running)


def test_a_copy_over_an_open_cache_gives_the_right_batch_or_an_error(sound, tmp_path, either_way):
    folder = copy_of(sound, tmp_path)
    running = loader(folder, "concat")
    assert list(batches(running)) == sound[2][0]
    for path in folder.glob("cache/train/*.ds*"):
        os.truncate(path, 0)  # as `cp` does first
    try:
        running.seek(0)
        assert list(batches(running)) == sound[2][0]
    except TokenmillError as error:
        assert "has 0 bytes" in str(error)
    shutil.copytree(sound[0], folder, dirs_exist_ok=True)
    running.seek(0)
    assert list(batches(running)) == sound[2][0]


def test_a_page_that_changes_after_its_check_is_not_served(sound, tmp_path):
    folder = copy_of(sound, tmp_path)
    cache = tokenmill.open_cache(folder / "cache")
    assert cache[0].tolist() == sound[1][0]
    for path in folder.glob("cache/train/*.ds"):
        with open(path, "r+b") as file:
            file.write(b"\x07")
    with pytest.raises(TokenmillError, match=r"\.ds does not match its checksum"):
        cache[0]


@pytest.fixture
def flipped(tmp_path):
    """A cache whose first token is 32,768 too large."""
    source = write_jsonl(tmp_path / "a.jsonl", sentences(100))
    first = tokenmill.build(source, tmp_path / "cache", tokenizer="bytes", workers=1)[0][0]
    with open(next(tmp_path.glob("cache/train/*.ds")), "r+b") as file:
        file.write((first + 2**15).tobytes())
    return tmp_path / "cache"


@pytest.mark.parametrize(
    "command",
    [
        "show --seq-len 16 --global-batch-size 2",
        "export --format llmc --out OUT",
        "dedup --workers 1 --out OUT",
        "reorder --by length --workers 1 --out OUT",
        "verify",
    ],
)
def test_every_command_refuses_damaged_tokens(flipped, tmp_path, command):
    name, *flags = command.replace("OUT", str(tmp_path / "out")).split()
    done = run(name, flipped, *flags, ok=False)
    assert done.returncode == 1 and ".ds does not match its checksum" in done.stderr


def test_checks_can_be_turned_off(flipped, tmp_path, either_way):
    settings = {"seq_len": 16, "global_batch_size": 8, "shuffle": False}
    unchecked = tokenmill.open_cache(flipped, verify_checksums=False)
    assert unchecked[0][0] > 2**15
    assert pickle.loads(pickle.dumps(unchecked))[0][0] > 2**15
    assert Loader(unchecked, **settings)[0]["input_ids"][0, 0] > 2**15
    assert Loader(flipped, verify_checksums=False, **settings)[0]["input_ids"][0, 0] > 2**15
    recipe = tmp_path / "run.toml"
    recipe.write_text(
        "data = 'cache'\nseq_len = 16\nglobal_batch_size = 8\n"
        "shuffle = false\nverify_checksums = false"
    )
    assert tokenmill.load_recipe(recipe)[0]["input_ids"][0, 0] > 2**15
    flags = "--seq-len 16 --global-batch-size 1 --no-shuffle --ids --no-verify-checksums"
    assert str(unchecked[0][0]) in run("show", flipped, *flags.split()).stdout
    with pytest.raises(TokenmillError, match="already open"):
        Loader(tokenmill.open_cache(flipped), verify_checksums=False, **settings)
    with pytest.raises(TokenmillError, match="True or False"):
        tokenmill.open_cache(flipped, verify_checksums="false")


def test_a_mount_that_is_slow_is_read_on_many_threads(sound, tmp_path, monkeypatch, either_way):
    """As a FUSE mount with `direct_io` is. Its reads may also come short."""
    threads, pread = set(), os.pread

    def mounted(descriptor, size, offset):
        threads.add(threading.get_ident())
        time.sleep(0.002)
        return pread(descriptor, min(size, 10_000), offset)

    cache = cache_of(tmp_path, sound[1][:60], per_shard=1)
    monkeypatch.setattr(os, "pread", mounted)
    assert list(batches(loader(sound[0], "best_fit"))) == sound[2][1]
    threads.clear()
    rows = Loader(cache, seq_len=cache.num_tokens, global_batch_size=1, shuffle=False)[0]
    assert rows["input_ids"].ravel().tolist() == [t for ids in sound[1][:60] for t in ids]
    assert len(threads) > 8


def test_a_failing_disk_is_named(sound, monkeypatch):
    def failing(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    cache = tokenmill.open_cache(sound[0] / "cache")
    cache[0]
    monkeypatch.setattr(os, "pread", failing)
    with pytest.raises(TokenmillError, match=r"Cannot read .*\.ds.*Input/output error"):
        cache[1]


@pytest.mark.parametrize("checked", [True, False])
def test_look_ups_cross_pages_and_shards(sound, either_way, checked, monkeypatch):
    monkeypatch.setattr(paged_array, "_LOCAL_BYTES", (20_000, 30_000))
    store = open_dataset(tokenmill.open_cache(sound[0] / "cache", verify_checksums=checked)).store
    tokens, ends = np.concatenate(sound[1]), np.cumsum([len(ids) for ids in sound[1]])
    lines = np.sort(np.concatenate([np.append(0, ends[:-1]) + 2, ends - 1]))
    rng = np.random.default_rng(1)
    for start, stop in np.sort(rng.integers(0, len(tokens), (20, 2))).tolist():
        assert np.array_equal(store.read(start, stop), tokens[start:stop])
        assert np.array_equal(
            store.line_ends(start, stop), lines[(lines > start) & (lines <= stop)]
        )
    offsets, documents = rng.permutation(len(tokens)), rng.integers(0, len(ends), 3000)
    assert np.array_equal(store.documents_at(offsets), ends.searchsorted(offsets, "right"))
    assert np.array_equal(store.ends(documents), ends[documents])
    edges = np.sort(
        np.append(offsets[:60], ends[[0, 2047, 2048, 2599, 2600, -1]])[::-1].reshape(-1, 2)
    )
    expected = [ends[(ends > start) & (ends <= stop)] for start, stop in edges]
    counts, found = store.ends_within(*edges.T)
    assert counts.tolist() == list(map(len, expected))
    assert np.array_equal(found, np.concatenate(expected))


def test_an_index_column_looks_up_as_an_array_does(tmp_path, either_way):
    whole = np.sort(np.random.default_rng(2).integers(5, 900, 15_000)).astype(np.int32)
    cuts = [0, 0, 9000, 9000, 9001, 15_000, 15_000]

    def plan(start, stop):
        return IndexBlock({"values": whole[cuts[start] : cuts[stop]]}, {"blocks": 1})

    columns, totals = load_index(tmp_path, 6, plan, 1)
    column, asked = columns["values"], np.arange(1000)[::-1]
    assert totals == {"blocks": 6} and len(column) == len(whole)
    for at in (7, -1, slice(None), slice(8990, 9010), asked * 15 - 3, asked[:0]):
        assert np.array_equal(column[at], whole[at])
    for side in ("left", "right"):
        assert np.array_equal(column.searchsorted(asked, side), whole.searchsorted(asked, side))

    column = load_index(tmp_path, 6, plan, 1).columns["values"]
    (tmp_path / "1.values").unlink()
    whole[5] -= 1
    with pytest.raises(TokenmillError, match="other rows than before"):
        column[5]

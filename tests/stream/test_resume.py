import copy
import gzip
import json
import os
import pickle
import shutil
from collections import Counter
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.caches import sentences, write_jsonl
from support.streams import joined, loader_of, plain, rows_of, stream_of, texts_in, write_corpus

import tokenmill
from tokenmill import TokenmillError
from tokenmill.stream import frozen
from tokenmill.tokenization.encoder import Encoder

pytestmark = pytest.mark.filterwarnings("ignore:steps=", "ignore:Data files with no bytes")


def state_after(loader, steps):
    assert len(list(islice(loader, steps))) == steps
    return json.loads(json.dumps(loader.state_dict()))


def resumed(stream, state, **options):
    loader = loader_of(stream, **options)
    loader.load_state_dict(state)
    return loader


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A file that is cut into parts, a compressed one and small ones."""
    folder = tmp_path_factory.mktemp("mixed")
    write_corpus(folder, (170, 40, 3, 0, 9))
    packed = folder / "part-01.jsonl"
    packed.with_suffix(".jsonl.gz").write_bytes(gzip.compress(packed.read_bytes()))
    packed.unlink()
    return folder


@pytest.mark.parametrize("packing", ["concat", "best_fit", tokenmill.Windows(stride=200)], ids=str)
def test_resume_at_every_step(mixed, packing):
    stream = stream_of(mixed, open_files=2, window_tokens=5000)
    options = {"packing": packing, "epochs": 2, "drop_last": False, "seq_len": 256}
    loader = loader_of(stream, **options)
    states, straight = [loader.state_dict()], []
    for batch in loader:
        straight += plain([batch])
        states.append(loader.state_dict())
    for step, state in enumerate(states[:-1]):
        again = resumed(stream, state, **options)
        assert again.state_dict() == state
        assert plain(islice(again, 3)) == straight[step : step + 3]
        assert again.state_dict() == states[min(step + 3, len(straight))]
    assert plain(resumed(stream, states[-1], **options)) == []
    assert max(len(json.dumps(state)) for state in states) < 1200


@settings(max_examples=12)
@given(
    legs=st.lists(
        st.tuples(st.sampled_from([1, 2, 3]), st.sampled_from([6, 12, 60]), st.integers(0, 9)),
        min_size=2,
        max_size=4,
    ),
    packing=st.sampled_from(["concat", "truncate"]),
    window=st.sampled_from([2500, 9000]),
)
def test_changes_of_world_and_batch_size_repeat_and_skip_nothing(mixed, legs, packing, window):
    stream = stream_of(mixed, window_tokens=window)
    options = {"packing": packing, "epochs": None, "seq_len": 128}
    state, rows = loader_of(stream, **options).state_dict(), []
    for world, size, steps in legs:
        ranks = [
            resumed(stream, state, rank=rank, world_size=world, global_batch_size=size, **options)
            for rank in range(world)
        ]
        rows += rows_of(joined(islice(loader, steps) for loader in ranks))
        state = ranks[0].state_dict()
        assert all(loader.state_dict() == state for loader in ranks)
    straight = loader_of(stream, global_batch_size=6, **options)
    assert rows == rows_of(islice(straight, len(rows) // 6))


def test_resume_does_not_tokenize_earlier_windows(data, monkeypatch):
    write_corpus(data, [400] * 3)
    stream = stream_of(data)
    state = state_after(loader_of(stream), 150)  # 115,200 tokens
    encoded, encode = [], Encoder.encode
    monkeypatch.setattr(
        Encoder,
        "encode",
        lambda self, texts, **k: encoded.extend(texts) or encode(self, texts, **k),
    )
    next(iter(resumed(stream, state)))
    assert 0 < sum(map(len, encoded)) < 4 * 3000  # two windows for the batch, and one ahead


def test_a_peek_and_a_seek(data, texts):
    stream = stream_of(data)
    straight = plain(loader_of(stream))
    loader = resumed(stream, state_after(loader_of(stream), 20))
    next(iter(loader))
    assert plain(loader) == straight[20:]
    for step in (3, 31, 0):
        loader.seek(step)
        assert plain(islice(loader, 1)) == straight[step : step + 1]
    fresh = loader_of(stream)
    fresh.seek(25)
    assert plain(resumed(stream, fresh.state_dict())) == straight[25:]
    running = iter(fresh)
    next(running)
    fresh.seek(7)
    assert plain(running) == straight[7:]
    fresh.seek(10**6)
    assert plain(fresh) == []


def test_forgotten_places_cost_only_time(data, texts, monkeypatch):
    stream = stream_of(data, window_tokens=1000)
    straight = plain(loader_of(stream))
    monkeypatch.setattr("tokenmill.stream.sampler._KEPT_WINDOWS", 4)
    loader = loader_of(stream)
    assert plain(loader) == straight
    loader.seek(15)
    assert plain(resumed(stream, loader.state_dict())) == straight[15:]


def test_a_finished_run_goes_on_with_more_epochs(data, texts):
    stream = stream_of(data)
    options = {"packing": "truncate", "seq_len": 512, "drop_last": False}
    loader = loader_of(stream, **options)
    first = texts_in(loader)
    assert plain(resumed(stream, loader.state_dict(), **options)) == []
    longer = resumed(stream, loader.state_dict(), epochs=2, **options)
    assert first + texts_in(longer) == texts_in(loader_of(stream, epochs=2, **options))
    with pytest.raises(TokenmillError, match="past the end"):
        resumed(stream, longer.state_dict(), **options)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_loader_in_use_can_be_copied(data, texts, duplicate):
    stream = stream_of(data)
    straight = plain(loader_of(stream))
    loader = resumed(stream, state_after(loader_of(stream), 9))
    running = iter(loader)
    next(running)
    twin = duplicate(loader)
    assert twin.state_dict() == loader.state_dict()
    assert plain(twin) == straight[9:]
    assert plain(running) == straight[10:]


def test_a_state_survives_a_move_and_a_touch(data, texts, tmp_path):
    straight = plain(loader_of(stream_of(data)))
    state = state_after(loader_of(stream_of(data)), 17)
    assert str(tmp_path) not in json.dumps(state)
    moved = shutil.copytree(data, tmp_path / "else" / "where")
    shutil.rmtree(data)
    os.utime(moved / "part-00.jsonl", (1, 1))
    (moved / "part-02.jsonl").rename(moved / "renamed.jsonl")
    assert state_after(loader_of(stream_of(moved)), 17) == state
    assert plain(resumed(stream_of(moved), state)) == straight[17:]


def edit(path, old=b"grain", new=b"brain"):
    """Change the middle of a file and keep its size and date."""
    status, content = path.stat(), path.read_bytes()
    half = len(content) // 2
    path.write_bytes(content[:half] + content[half:].replace(old, new, 1))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        lambda data: edit(data / "part-01.jsonl"),
        lambda data: write_jsonl(data / "part-01.jsonl", ["other text"]),
        lambda data: write_jsonl(data / "part-09.jsonl", ["more text"]),
        lambda data: (data / "part-02.jsonl").unlink(),
        lambda data: (data / "part-00.jsonl").rename(data / "part-07.jsonl"),
    ],
    ids=["edited", "replaced", "added", "removed", "reordered"],
)
@pytest.mark.parametrize("steps", [0, 30])
def test_a_changed_source_is_refused(data, texts, change, steps):
    state = state_after(loader_of(stream_of(data)), steps)
    change(data)
    with pytest.raises(TokenmillError, match="source has changed"):
        resumed(stream_of(data), state)


@pytest.mark.parametrize(
    ("steps", "message"), [(1, "gives other tokens"), (35, r"a\.jsonl has changed")]
)
def test_a_change_that_the_sample_misses_is_found_on_reading(data, monkeypatch, steps, message):
    monkeypatch.setattr(frozen, "LOCAL_BYTES", 0)
    monkeypatch.setattr(frozen, "END_BYTES", 16)
    path = write_jsonl(data / "a.jsonl", sentences(120))
    options = {"shuffle": False, "global_batch_size": 6}
    window = {"window_tokens": 3000 if steps > 1 else 10**5}
    state = state_after(loader_of(stream_of(data, **window), **options), steps)
    edit(path)
    loader = resumed(stream_of(data, **window), state, **options)
    with pytest.raises(TokenmillError, match=message):
        next(iter(loader))


def test_a_changed_list_is_refused():
    texts = sentences(200)
    state = state_after(loader_of(stream_of(texts)), 20)
    assert plain(resumed(stream_of(texts), state)) == plain(loader_of(stream_of(texts)))[20:]
    with pytest.raises(TokenmillError, match="has changed"):
        list(resumed(stream_of(["another text", *texts[1:]]), state))


def test_a_file_that_changes_under_a_stream_is_refused(data, texts):
    loader = loader_of(stream_of(data))
    write_jsonl(data / "part-01.jsonl", sentences(500))
    for use in (list, tokenmill.Loader.state_dict):
        with pytest.raises(TokenmillError, match=r"part-01\.jsonl: it changed"):
            use(loader)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window_tokens": 4000}, "window_tokens was 3000 and is now 4000"),
        ({"open_files": 2}, "open_files was 8"),
        ({"add_bos": True}, "each document's start"),
        ({"clean": "lowercase"}, "clean was None"),
        ({"text_field": "body"}, "text_field was 'text'"),
        ({"shard": True}, "shard was None and is now True"),
    ],
)
def test_other_settings_are_refused_by_name(data, texts, options, message):
    state = state_after(loader_of(stream_of(data), steps=9), 3)
    with pytest.raises(TokenmillError, match=message):
        resumed(stream_of(data, **options), state, steps=9)


def test_states_of_streams_and_caches_do_not_mix(data, texts, tmp_path):
    cache = tokenmill.build(data, tmp_path / "c", tokenizer="bytes", workers=1, progress=False)
    with pytest.raises(TokenmillError, match="from a cache, and this loader reads a stream"):
        resumed(stream_of(data), loader_of(cache).state_dict())
    with pytest.raises(TokenmillError, match="from a stream, and this loader reads a cache"):
        resumed(cache, loader_of(stream_of(data)).state_dict())


def test_a_state_with_an_impossible_place_is_refused(data, texts):
    state = state_after(loader_of(stream_of(data)), 20)
    course = json.loads(state["course"])
    course["data"]["place"][0]["cursor"][1][0][0] = 99
    with pytest.raises(TokenmillError, match="not a loader's state"):
        list(resumed(stream_of(data), state | {"course": json.dumps(course)}))


SHARDED = {"seq_len": 512, "packing": "truncate"}


@pytest.mark.parametrize("counts", [[24] * 6, [24] * 3, [72], [31, 41]])
def test_sharded_ranks_divide_the_documents(data, counts):
    texts = write_corpus(data, counts)
    stream = stream_of(data, shard=True, window_tokens=1500)
    ranks = [loader_of(stream, rank=r, world_size=3, steps=30, **SHARDED) for r in range(3)]
    shares = [texts_in(loader) for loader in ranks]
    assert [len(share) for share in shares] == [120] * 3
    assert Counter(text for share in shares for text in set(share)) == Counter(texts)
    for rank, share in enumerate(shares):
        assert len(set(share[: len(set(share))])) == len(set(share))
        if len(counts) >= 3:
            assert {text[0] for text in share} == set("ABCDEF"[rank : len(counts) : 3])
        elif len(counts) == 1:
            assert set(share) == set(texts[rank::3])


@pytest.mark.parametrize("world", [2, 4])
def test_a_sharded_state_is_one_ranks_own(data, texts, world):
    stream = stream_of(data, shard=True, window_tokens=1500)
    whole = loader_of(stream, steps=60)
    ranks = [whole.for_rank(rank, world) for rank in range(world)]
    states = [state_after(loader, 23) for loader in ranks]
    for rank, state in enumerate(states):
        options = {"rank": rank, "world_size": world, "steps": 60}
        straight = rows_of(loader_of(stream, **options))[23 * 12 // world :]
        assert rows_of(resumed(stream, state, **options)) == straight
        assert (
            rows_of(resumed(stream, state, global_batch_size=8, **options))
            == straight[: 296 // world]
        )
    with pytest.raises(TokenmillError, match=f"world size of {world}, and this is .* of 3"):
        resumed(stream, states[0], rank=0, world_size=3, steps=60)
    with pytest.raises(TokenmillError, match=r"saved by rank 0 .* this is rank 1"):
        resumed(stream, states[0], rank=1, world_size=world, steps=60)


def test_sharded_ranks_from_the_environment(data, texts, monkeypatch):
    stream = stream_of(data, shard=True)
    given = loader_of(stream, rank=1, world_size=2, steps=5)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert plain(loader_of(stream, steps=5)) == plain(given)
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(TokenmillError, match="world size of 2"):
        list(resumed(stream, given.state_dict() | {"step": 1, "position": 12}, steps=5))

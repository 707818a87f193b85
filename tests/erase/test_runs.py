"""After an erasure, a run gives what it gives on an untouched copy under `Exclude`."""

import json
import pickle
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.erasing import batches, built, erase, new_machine, records, traces_of

import tokenmill
from tokenmill import Exclude, Loader, Mixture, Stage, TokenmillError, open_cache
from tokenmill.storage.local import LocalFolder

ROWS = {"a": records(60, 1), "b": records(40, 2)}
RUN = {"seq_len": 48, "global_batch_size": 4}
VIEWS = {
    "cache": lambda a, b: a,
    "where": lambda a, b: a.where("score > 0.3"),
    "chain": lambda a, b: a.where("url NOT LIKE '%site3%'").sample(0.8),
    "repeat": lambda a, b: a.repeat("0.5 + 3 * score"),
    "without": lambda a, b: a.without(a.where("score > 0.7")),
    "sample by key": lambda a, b: a.sample(0.7, key="url"),
    "group": lambda a, b: a.groups("topic")["a"],
    "union": lambda a, b: open_cache([b, a]).where("score < 0.8"),
    "union of views": lambda a, b: open_cache([b, a.where("score < 0.8")]),
}


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def untouched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("untouched")
    for name, rows in ROWS.items():
        built(folder / name, rows, line_ends=True, add_bos=True)
    return folder


def copies(untouched, parent):
    folder = Path(tempfile.mkdtemp(dir=parent))
    for name in ROWS:
        shutil.copytree(untouched / name, folder / name)
    return folder


def opened(folder):
    return open_cache(folder / "a"), open_cache(folder / "b")


def kill_after(patch, changes):
    """Let so many files be written or deleted, and then no more, as if the process had died."""
    left = [changes]

    def spend(name):
        if "lease" not in name:  # or the next run would wait for it to expire
            left[0] -= 1
            if left[0] < 0:
                raise Killed

    publish, delete = LocalFolder.publish, LocalFolder.delete

    def dying_publish(self, scratch, name, **options):
        spend(name)
        return publish(self, scratch, name, **options)

    def dying_delete(self, names):
        for name in list(names):
            spend(name)
            delete(self, [name])

    patch.setattr(LocalFolder, "publish", dying_publish)
    patch.setattr(LocalFolder, "delete", dying_delete)


@settings(max_examples=20)
@given(
    views=st.lists(st.sampled_from(list(VIEWS)), min_size=1, max_size=2),
    packing=st.sampled_from(["concat", "best_fit", "split"]),
    erasures=st.lists(st.sets(st.integers(0, 99), min_size=1, max_size=12), min_size=1, max_size=2),
    kill=st.none() | st.integers(0, 60),
    step=st.integers(1, 14),
    erased_here=st.booleans(),
)
def test_every_other_token_keeps_its_place(
    untouched, tmp_path, monkeypatch, views, packing, erasures, kill, step, erased_here
):
    def loader(folder, **options):
        stages = [Stage(VIEWS[name](*opened(folder)), steps=16 // len(views)) for name in views]
        return Loader(stages, packing=packing, **RUN, **options)

    def excluding(numbers):
        a, b = opened(untouched)
        excluded = [Exclude([n for n in numbers if n < 60], cache=a)]
        if any(name.startswith("union") for name in views):
            excluded.append(Exclude([n - 60 for n in numbers if n >= 60], cache=b))
        return batches(loader(untouched, transforms=excluded))

    folder = copies(untouched, tmp_path)
    union, gone = [folder / "a", folder / "b"], sorted(set().union(*erasures))
    new_machine(monkeypatch, tmp_path)
    before = loader(folder)
    # A state knows only the stages that have begun.
    before.seek(step if erased_here or len(views) == 1 else max(step, 9))
    state = json.loads(json.dumps(before.state_dict()))
    if not erased_here:
        new_machine(monkeypatch, tmp_path)
    for numbers in erasures:
        if kill is not None:
            with monkeypatch.context() as patch, pytest.raises(Killed):
                kill_after(patch, kill)
                erase(union, numbers)
                raise Killed
            so_far = open_cache(union).erased.tolist()
            resumed = loader(folder)
            resumed.load_state_dict(state)
            assert batches(resumed) == excluding(so_far)[state["step"] :]
        erase(union, numbers)
    assert open_cache(union).erased.tolist() == gone
    everything = ROWS["a"] + ROWS["b"]
    assert not traces_of(everything[gone[0]], folder) + traces_of(everything[gone[-1]], folder)

    new_machine(monkeypatch, tmp_path)
    expected = excluding(gone)
    new_machine(monkeypatch, tmp_path)
    if erased_here:
        assert batches(loader(folder)) == expected
    resumed = loader(folder)
    resumed.load_state_dict(state)
    assert resumed.state_dict() == state
    assert batches(pickle.loads(pickle.dumps(resumed))) == expected[state["step"] :]


def scored(folder, **options):
    return Loader(open_cache(folder).where("score > 0.5"), steps=6, **RUN, **options)


def without_sketch(state):
    """The state as a release before sketches wrote it."""
    course = json.loads(state["course"])
    del course["data"]["cache"]["sketch"]
    return state | {"course": json.dumps(course)}


@pytest.mark.parametrize("count, sketched", [(1000, True), (14, False)])
def test_a_state_recovers_what_erase_never_saw(tmp_path, monkeypatch, count, sketched):
    built(tmp_path / "c", records(3000), shard_bytes=100_000)
    gone = np.random.RandomState(0).choice(3000, count, replace=False)
    expected = batches(scored(tmp_path / "c", transforms=[Exclude(gone)]))
    state = scored(tmp_path / "c").state_dict()
    new_machine(monkeypatch, tmp_path)
    erase(tmp_path / "c", gone)
    loader = scored(tmp_path / "c")
    loader.load_state_dict(state if sketched else without_sketch(state))
    assert batches(loader) == expected
    other = Loader(open_cache(tmp_path / "c").where("score > 0.6"), steps=6, **RUN)
    with pytest.raises(TokenmillError, match="other documents of the same cache"):
        other.load_state_dict(state if sketched else without_sketch(state))


def test_an_index_that_erase_never_saw_cannot_part_ranks(tmp_path, monkeypatch):
    cache, index = tmp_path / "c", tmp_path / "index"
    built(cache, records(300))
    expected = batches(scored(cache, transforms=[Exclude(range(0, 300, 3))], index_dir=index))
    state = without_sketch(scored(cache, index_dir=index).state_dict())
    new_machine(monkeypatch, tmp_path)
    erase(cache, range(0, 300, 3))
    monkeypatch.setattr("tokenmill.cache.views.erased_copies._MOST_BRANCHES", 1000)
    with pytest.raises(TokenmillError, match=r"cannot tell which of 100 erased.*--index-dir"):
        scored(cache).load_state_dict(state)

    assert batches(scored(cache, index_dir=index)) == expected
    rank = scored(cache, index_dir=index, rank=0, world_size=2)
    with pytest.raises(TokenmillError, match="ranks on other machines could get another order"):
        rank[0]
    rank.load_state_dict(state)
    assert rank[0]["input_ids"].tolist() == expected[0]["input_ids"][:2]

    new_machine(monkeypatch, tmp_path)
    erase(cache, [], index_dir=index)
    assert batches(scored(cache)) == expected
    reworded = Loader(open_cache(cache).where("0.5 < score"), steps=6, **RUN)
    reworded.load_state_dict(state)
    assert batches(reworded) == expected
    assert len(json.loads((cache / "manifest.json").read_text())["erased"]["erasures"]) == 1
    scored(cache, index_dir=index, rank=0, world_size=2)[0]


def test_a_loaders_own_index_folder_is_found(untouched, tmp_path, monkeypatch):
    cache = copies(untouched, tmp_path) / "a"
    new_machine(monkeypatch, tmp_path)
    expected = batches(scored(cache, transforms=[Exclude(range(20))], index_dir=tmp_path / "own"))
    erase(cache, range(20))
    new_machine(monkeypatch, tmp_path)
    assert batches(scored(cache)) == expected


@pytest.mark.parametrize("erased_here", [False, True])
def test_a_mixture_that_excluded_them_first_goes_on(untouched, tmp_path, monkeypatch, erased_here):
    def loader(folder):
        a, b = opened(folder)
        excluded = Exclude("url LIKE '%site1%' OR url LIKE '%site2%'", cache=a)
        topics = Mixture(a.groups("topic"), weights=tokenmill.Temperature(2))
        mixture = Mixture({"topics": topics, "other": b.where("score > 0.2")})
        return Loader(mixture, steps=12, transforms=[excluded], **RUN)

    folder = copies(untouched, tmp_path)
    new_machine(monkeypatch, tmp_path)
    expected, before = batches(loader(folder)), loader(folder)
    before.seek(5)
    state = before.state_dict()
    if not erased_here:
        new_machine(monkeypatch, tmp_path)
    erase(folder / "a", "url LIKE '%site1%'")
    new_machine(monkeypatch, tmp_path)
    resumed = loader(folder)
    resumed.load_state_dict(state)
    assert batches(resumed) == expected[5:]


@pytest.mark.parametrize(
    "options",
    [
        {"packing": tokenmill.SentencePairs(whole_words=True), "objective": tokenmill.MaskedLM()},
        {"transforms": [tokenmill.SkipRepetitive(repeats=8), tokenmill.Goldfish(context=3)]},
        {"layout": "shifted"},
    ],
    ids=["whole words", "transforms", "shifted"],
)
def test_what_reads_the_tokens_is_not_moved_by_the_padding(
    untouched, tmp_path, monkeypatch, options
):
    cache, run = copies(untouched, tmp_path) / "a", {"seq_len": 20, "global_batch_size": 4}
    transforms = [*options.get("transforms", []), Exclude(range(0, 60, 4))]
    expected = batches(Loader(cache, epochs=1, **run, **options | {"transforms": transforms}))
    erased = erase(cache, range(0, 60, 4))
    new_machine(monkeypatch, tmp_path)
    loader = Loader(cache, epochs=1, **run, **options)
    assert batches(loader) == expected
    pieces = [piece for step in range(len(loader)) for row in loader.trace(step) for piece in row]
    assert all(p.erased == p.excluded == (p.document % 4 == 0) for p in pieces)
    assert not loader.find(4) and set(erased[4]) == {erased.pad_id}


def test_a_running_loader_gets_right_batches_or_an_error(untouched, tmp_path, monkeypatch):
    cache = copies(untouched, tmp_path) / "a"
    expected, running, stale = batches(scored(cache)), scored(cache), open_cache(cache)
    erase(cache, range(0, 60, 2))
    for step in range(6):
        try:
            assert batches([running[step]]) == [expected[step]]
        except TokenmillError as error:
            assert "erased" in str(error)
    with pytest.raises(TokenmillError, match="Open it again"):
        stale.where("score > 0.1")


def resumed_by_step(loader, step):
    loader.seek(step)
    return batches(loader)


@pytest.mark.parametrize("name", ["where", "group", "union of views"])
@pytest.mark.parametrize("seen_by", ["both erasures", "the first", "neither"])
def test_a_resume_by_step_is_right_or_refused(untouched, tmp_path, monkeypatch, name, seen_by):
    def loader(**options):
        return Loader(VIEWS[name](*opened(folder)), steps=8, **RUN, **options)

    folder, index = copies(untouched, tmp_path), tmp_path / "index"
    new_machine(monkeypatch, tmp_path)
    excluded = Exclude(range(20), cache=opened(folder)[0])
    expected = batches(loader(transforms=[excluded], index_dir=index))
    for numbers, sees in (range(10), seen_by != "neither"), (range(20), seen_by == "both erasures"):
        new_machine(monkeypatch, tmp_path)
        loader()  # an index from after an erasure proves nothing
        if not sees:
            new_machine(monkeypatch, tmp_path)
        erase(folder / "a", numbers, index_dir=index if sees else None)
    if seen_by != "both erasures":
        loader()
        erase(folder / "a", [])
        refused = pickle.loads(pickle.dumps(loader()))
        running = iter(refused)
        next(running)
        refused.seek(5)
        for resume in lambda: next(running), lambda: iter(refused):
            with pytest.raises(TokenmillError, match=r"step 5 .* erased .*load_state_dict"):
                resume()
        erase(folder / "a", [], index_dir=index)
    new_machine(monkeypatch, tmp_path)
    assert resumed_by_step(loader(), 5) == expected[5:]


def test_a_run_that_began_after_an_erasure_resumes(untouched, tmp_path, monkeypatch):
    def loader():
        views = [open_cache(cache).where(f"score > {least}") for least in (0.2, 0.4)]
        return Loader([Stage(view, steps=4) for view in views], **RUN)

    cache = copies(untouched, tmp_path) / "a"
    new_machine(monkeypatch, tmp_path)
    erase(cache, range(20))
    first, by_step = loader(), loader()
    expected = batches(first)
    assert resumed_by_step(first, 6) == expected[6:]
    assert batches(by_step[step] for step in (7, 3)) == [expected[7], expected[3]]
    first.seek(2)
    resumed = loader()
    resumed.load_state_dict(first.state_dict())
    assert resumed_by_step(resumed.for_rank(0, 1), 4) == expected[4:]
    with pytest.raises(TokenmillError, match="step 6"):  # the state knows only the first stage
        resumed_by_step(resumed, 6)
    resumed.load_state_dict(resumed.state_dict())
    assert batches(resumed) == expected[6:]

import copy
import itertools
import os
import pickle
import random
import shutil
import signal
import threading
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.commands import wait_until, wait_until_gone
from support.training import Job, all_plain, mixture_of, plain, stream_of
from support.training import unchecked as dataloader

import tokenmill
from tokenmill import TokenmillError

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

KINDS = {
    "concat": {},
    "varlen": {"layout": "varlen", "packing": "best_fit"},
    "shifted": {"layout": "shifted"},
    "masked": {"objective": tokenmill.MaskedLM(return_chosen=True), "packing": "best_fit"},
    "ramp": {"global_batch_size": {0: 2, 3: 10, 5: 6}},
    "blocks": {"shuffle": tokenmill.BlockShuffle(block_tokens=64, window_blocks=2)},
}


def loader_of(data, **options):
    return tokenmill.Loader(data, **{"seq_len": 32, "global_batch_size": 6, "steps": 11} | options)


def workers():
    return [child.pid for child in torch.multiprocessing.active_children()]


@contextmanager
def nothing_left():
    children, threads = set(psutil.Process().children()), set(threading.enumerate())
    yield
    assert set(psutil.Process().children()) <= children
    wait_until(lambda: set(threading.enumerate()) <= threads)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [0, 3])
def test_batches_are_the_loaders_for_any_workers(prose, kind, count):
    options = KINDS[kind] | {"rank": 1, "world_size": 2}
    data = dataloader(loader_of(prose, **options), num_workers=count)
    assert isinstance(data, torch.utils.data.DataLoader) and len(data) == 11
    for batch, expected in zip(data, loader_of(prose, **options), strict=True):
        assert plain(batch) == plain(expected)
        assert batch.pop("use_cache", None) is (None if kind in ("shifted", "masked") else False)
        for name, value in expected.items():
            tensor = isinstance(value, np.ndarray)
            assert batch[name].numpy().dtype == value.dtype if tensor else type(batch[name]) is int


def test_more_workers_than_steps_and_a_padded_last_batch(prose):
    options = {"split": "validation", "steps": None, "global_batch_size": 16, "drop_last": False}
    loader = loader_of(prose, **options)
    expected = all_plain(loader_of(prose, **options))
    assert all_plain(dataloader(loader, num_workers=len(loader) + 1)) == expected


def test_a_block_shuffle_has_one_worker_so_that_blocks_are_read_once(prose):
    for _ in dataloader(loader_of(prose, **KINDS["blocks"]), num_workers=3):
        assert len(workers()) == 1


@pytest.mark.parametrize("kind", ["mixture", "stream", "sharded stream"])
def test_mixtures_and_streams_resume_under_other_workers(prose, tmp_path, kind):
    def loader():
        data = mixture_of(prose) if kind == "mixture" else stream_of(tmp_path, shard="sh" in kind)
        return loader_of(data, global_batch_size={0: 4, 6: 8}, steps=30, rank=1, world_size=2)

    expected, data = all_plain(loader()), dataloader(loader(), num_workers=2)
    with nothing_left():
        for step, batch in enumerate(data):
            assert plain(batch) == expected[step]
            assert len(workers()) == (2 if kind == "mixture" else 0)
            if step == 19:
                break
    for state in (data.state_dict(), data.loader.state_dict()):
        resumed = dataloader(loader(), num_workers=3 * (kind != "mixture"))
        resumed.load_state_dict(state)
        assert all_plain(resumed) == expected[20:]


def test_a_stream_of_unknown_length_ends(tmp_path):
    loader = loader_of(stream_of(tmp_path), steps=None, drop_last=False)
    expected = all_plain(copy.copy(loader))
    with nothing_left():
        assert all_plain(dataloader(loader, num_workers=2)) == expected


def test_a_sharded_stream_refuses_another_ranks_state(tmp_path):
    ranks = [loader_of(stream_of(tmp_path, shard=True), rank=r, world_size=2) for r in range(2)]
    with pytest.raises(TokenmillError, match="This is rank_1_of_2, and the state is of rank_0"):
        dataloader(ranks[1]).load_state_dict(dataloader(ranks[0]).state_dict())


def test_state_counts_only_received_batches_and_loads_under_other_workers_and_ranks(prose):
    ramp = {"global_batch_size": {0: 6, 5: 12}}
    loader = loader_of(prose, **ramp, rank=1, world_size=2)
    data = dataloader(loader, num_workers=2, prefetch_factor=4)
    list(itertools.islice(data, 4))
    state = data.state_dict()
    assert state == loader.state_dict() and state["step"] == 4

    shares = []
    for rank in range(3):
        resumed = dataloader(loader_of(prose, **ramp, rank=rank, world_size=3), num_workers=rank)
        resumed.load_state_dict(state)
        next(iter(resumed))  # a peek
        shares.append([batch["input_ids"] for batch in resumed])
    expected = [batch["input_ids"].tolist() for batch in loader_of(prose, **ramp)]
    assert [torch.cat(parts).tolist() for parts in zip(*shares, strict=True)] == expected[4:]

    finished = dataloader(loader_of(prose, **ramp), num_workers=1)
    finished.load_state_dict(resumed.state_dict())
    assert list(finished) == []


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_brings_back_phases_that_a_fresh_object_lacks(prose, tmp_path):
    first = dataloader(loader_of(prose, global_batch_size=4))
    list(itertools.islice(first, 3))
    second = dataloader(loader_of(prose))
    second.load_state_dict(first.state_dict())
    list(itertools.islice(second, 2))
    dcp.save({"data": second}, checkpoint_id=tmp_path)

    fresh = dataloader(loader_of(prose))
    dcp.load({"data": fresh}, checkpoint_id=tmp_path)
    assert fresh.state_dict() == second.state_dict()
    rows = np.concatenate([batch["input_ids"] for batch in loader_of(prose, global_batch_size=22)])
    assert next(iter(fresh))["input_ids"].tolist() == rows[24:30].tolist()


@pytest.mark.parametrize("count", [0, 2])
def test_no_global_generator_is_drawn_from(prose, count):
    def generators():
        return torch.get_rng_state().tolist(), random.getstate(), repr(np.random.get_state())

    before = generators()
    data = dataloader(loader_of(prose, **KINDS["masked"]), count)
    data.load_state_dict(data.state_dict())
    assert len(list(data)) == 11 and generators() == before


def test_persistent_workers_follow_a_loaded_state_and_a_seek(prose):
    earlier = loader_of(prose, global_batch_size=4)
    earlier.seek(5)
    expected, later = all_plain(loader_of(prose)), loader_of(prose)
    later.load_state_dict(earlier.state_dict())

    with nothing_left():
        data = dataloader(loader_of(prose), num_workers=2, persistent_workers=True)
        next(iter(data))
        kept = workers()
        assert all_plain(data) == expected and len(kept) == 2 and set(workers()) == set(kept)

        data.seek(0)
        outer = iter(data)
        assert plain(next(outer)) == expected[0]
        assert all_plain(data) == expected and all_plain(outer) == expected[1:]

        data.seek(5)
        assert all_plain(data) == expected[5:]
        data.load_state_dict(earlier.state_dict())  # the same step, and other rows
        assert all_plain(data) == all_plain(later) != expected[5:]
        del data, outer


@pytest.mark.parametrize("count", [0, 2])
def test_a_running_loop_follows_a_seek(prose, count):
    data, seen = dataloader(loader_of(prose), count), []
    with nothing_left():
        for batch in data:
            seen.append(plain(batch))
            if data.step == 2:
                data.seek(8)
    expected = all_plain(loader_of(prose))
    assert seen == expected[:2] + expected[8:]


def test_an_endless_run_has_no_length_and_goes_on(prose):
    loader = loader_of(prose, steps=None, epochs=None)
    data = dataloader(loader, num_workers=2)
    with pytest.raises(TypeError, match="endless"):
        len(data)
    data.seek(10**9)
    assert data and all_plain(itertools.islice(data, 3)) == [
        plain(loader[10**9 + step]) for step in range(3)
    ]


def test_a_loader_in_use_is_forked_spawned_and_pickled(prose):
    loader = loader_of(prose)
    running, expected = iter(loader), all_plain(loader_of(prose))
    next(running)
    for method in ("fork", "spawn"):
        assert (
            all_plain(dataloader(copy.copy(loader), 1, multiprocessing_context=method)) == expected
        )
    assert all_plain(pickle.loads(pickle.dumps(dataloader(loader)))) == expected
    assert all_plain(running) == expected[1:]


@pytest.mark.parametrize("count", [0, 1])
def test_batches_are_pinned_where_there_is_a_gpu(prose, monkeypatch, count):
    """There is no GPU in the tests, so PyTorch is told of one, and pinning negates a tensor."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: -tensor)
    loader = loader_of(prose)
    with nothing_left():
        batch = next(iter(dataloader(loader, count)))
    assert np.array_equal(batch["labels"], -loader[0]["labels"]) and batch["use_cache"] is False
    assert plain(next(iter(dataloader(loader, count, pin_memory=False)))) == plain(loader[0])


@pytest.mark.parametrize("layout", ["transformers", "varlen"])
def test_a_workers_batches_stay_whole_while_it_reuses_its_memory(prose, layout):
    """The batches grow and shrink, and all are kept until the end."""
    options = {"global_batch_size": {0: 2, 9: 16, 20: 1}, "steps": 30, "layout": layout}
    loader = loader_of(prose, **options, objective=tokenmill.MaskedLM(return_chosen=True))
    batches = list(dataloader(loader, 2, prefetch_factor=3))
    assert all_plain(batches) == all_plain(loader[step] for step in range(30))
    assert batches[0]["chosen"].dtype == torch.bool and not batches[0]["labels"].is_shared()


def test_batches_go_to_the_given_device(prose):
    batch = next(iter(dataloader(loader_of(prose, layout="varlen"), device="meta")))
    assert batch["input_ids"].is_meta and batch["cu_seq_lens_q"].is_meta
    assert type(batch["max_length_q"]) is int


@pytest.mark.parametrize("kind", ["concat", "varlen", "shifted", "masked"])
def test_micro_batches_are_what_more_ranks_would_get(prose, kind):
    data = dataloader(loader_of(prose, **KINDS[kind]))
    ranks = [dataloader(loader_of(prose, **KINDS[kind], rank=r, world_size=3)) for r in range(3)]
    for batch, *shares in zip(data, *ranks, strict=True):
        parts = data.micro_batches(batch, rows=2)
        assert all_plain(parts) == all_plain(shares) and parts[0].keys() == batch.keys()
        assert plain(data.micro_batches(batch, rows=4)[1]) == plain(shares[2])
        assert all_plain(data.micro_batches(batch, rows=99)) == [plain(batch)]


def test_scored_tokens_are_every_token_with_one_before_it_in_its_document(prose):
    cache = tokenmill.open_cache(prose, "validation")
    options = {"steps": None, "drop_last": False}
    data = dataloader(loader_of(cache, **options, layout="shifted"))
    assert sum(map(data.scored_tokens, data)) == cache.num_tokens - len(cache)
    data = dataloader(loader := loader_of(cache, **options))
    for step, batch in enumerate(data):
        pieces = [piece for row in loader.trace(step) for piece in row]
        assert data.scored_tokens(batch) == sum(piece.length - 1 for piece in pieces)


def test_mistakes_are_named(prose):
    with pytest.raises(TokenmillError, match=r"takes a tokenmill\.Loader, not a Cache"):
        dataloader(tokenmill.open_cache(prose))
    with pytest.raises(TokenmillError, match="num_workers"):
        dataloader(loader_of(prose), -1)
    data = dataloader(loader_of(prose, rank=0, world_size=2))
    with pytest.raises(TokenmillError, match="init_process_group"):
        data.scored_tokens(next(iter(data)))
    for dataset in (data.loader, data, data.dataset):
        with pytest.raises(TokenmillError, match="whole batches"):
            next(iter(torch.utils.data.DataLoader(dataset, batch_size=2)))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_break_or_an_error_in_the_loop_leaves_nothing_behind(prose, error):
    data = dataloader(loader_of(prose, steps=10**6), num_workers=2)
    with nothing_left():
        for _ in data:
            break
    with nothing_left(), pytest.raises(error):
        for _ in data:
            raise error


@pytest.mark.parametrize("persistent", [False, True])
def test_an_error_in_a_worker_reaches_the_caller_and_leaves_nothing(prose, tmp_path, persistent):
    cache = shutil.copytree(prose, tmp_path / "cache")
    data = dataloader(loader_of(cache), num_workers=2, persistent_workers=persistent)
    shard = next(cache.glob("train/*.ds"))
    os.truncate(shard, 10)
    with nothing_left(), pytest.raises(TokenmillError, match=shard.name):
        list(data)
    assert data.step == 0


def test_a_killed_worker_is_an_error_and_leaves_nothing(prose):
    data = dataloader(loader_of(prose, steps=10**9), num_workers=2)
    with nothing_left(), pytest.raises((RuntimeError, OSError, EOFError)):
        for _ in data:
            if data.step == 3:
                os.kill(workers()[0], signal.SIGKILL)


def test_ctrl_c_inside_a_queues_lock_does_not_hang(prose):
    program = f"""
import multiprocessing.queues, tokenmill
loader = tokenmill.Loader({str(prose)!r}, seq_len=32, global_batch_size=6, epochs=None)
put = multiprocessing.queues.Queue.put
def interrupted(queue, *arguments):
    multiprocessing.queues.Queue.put = put
    queue._notempty.acquire()
    raise KeyboardInterrupt
for batch in tokenmill.integrations.torch.dataloader(loader, 2, check_isolation=False):
    if loader.step == 5:
        multiprocessing.queues.Queue.put = interrupted
"""
    with Job("-c", program) as job:
        assert job.process.wait(120) != 0 and "KeyboardInterrupt" in job.communicate()


def test_ctrl_c_ends_the_program_and_its_workers(prose):
    program = f"""
import signal, tokenmill
signal.signal(signal.SIGINT, signal.default_int_handler)
loader = tokenmill.Loader({str(prose)!r}, seq_len=32, global_batch_size=6, epochs=None)
for batch in tokenmill.integrations.torch.dataloader(loader, 2, check_isolation=False):
    if loader.step == 5:
        print("running", flush=True)
"""
    with Job("-c", program) as job:
        wait_until(lambda: "running" in job.communicate(), job)
        children = job.process.children(recursive=True)
        os.killpg(job.process.pid, signal.SIGINT)  # as a terminal does
        assert job.process.wait(120) != 0 and "KeyboardInterrupt" in job.communicate()
        assert len(children) == 2
        wait_until_gone(children)


@pytest.mark.parametrize("workers", [0, 2])
def test_only_a_stage_of_next_tokens_turns_the_models_cache_off(prose, workers):
    objectives = "masked_lm", "causal_lm", "masked_lm"
    stages = [tokenmill.Stage(prose, objective=each, steps=1) for each in objectives]
    batches = dataloader(tokenmill.Loader(stages, seq_len=16, global_batch_size=2), workers)
    assert [batch.get("use_cache") for batch in batches] == [None, False, None]


@pytest.mark.parametrize(
    "option",
    [{"pin_memory": "false"}, {"persistent_workers": 2}, {"group": 1}, {"device": "gpu"}],
)
def test_an_option_of_the_wrong_type_is_refused_by_name(prose, option):
    loader = tokenmill.Loader(prose, seq_len=16, global_batch_size=2)
    with pytest.raises(tokenmill.TokenmillError, match=next(iter(option))):
        dataloader(loader, **option)

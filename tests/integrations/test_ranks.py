"""A bare loader takes its ranks from a process group that no variables describe."""

from types import SimpleNamespace

import pytest
import torch
from support.spawn_job import SHAPE
from support.training import Job, all_plain, journals, stream_of

import tokenmill
from tokenmill.integrations._tensors import _collective_device


@pytest.fixture(scope="module")
def spawned(prose, tmp_path_factory):
    folder = tmp_path_factory.mktemp("spawned")
    with Job("-m", "support.spawn_job", folder, prose) as job:
        job.finish()
    return SimpleNamespace(notes=journals(folder, 2), folder=folder)


def batches_of(data, rank=0, world_size=1):
    return all_plain(tokenmill.Loader(data, **SHAPE, rank=rank, world_size=world_size))


def test_each_spawned_rank_gets_its_own_rows(spawned, prose):
    for rank, notes in enumerate(spawned.notes):
        own, (shares,) = batches_of(prose, rank, 2), notes["shares"]
        assert len(shares) == 8 and shares == dict.fromkeys(shares, own)
        assert notes["first"] == [own[0]] * 3
        assert notes["streams"] == [batches_of(stream_of(spawned.folder, shard=True), rank, 2)] * 2


def test_given_ranks_overrule_the_group(spawned, prose):
    for notes in spawned.notes:
        assert notes["whole"] == [batches_of(prose)] * 3


def test_what_contradicts_the_group_is_refused(spawned):
    for rank, notes in enumerate(spawned.notes):
        causes = f"rank={1 - rank}", "world_size=4", "WORLD_SIZE is 1"
        for message, cause in zip(notes["refused"], causes, strict=True):
            assert f"rank {rank} of 2" in message and cause in message


def test_tokens_are_counted_under_a_backend_that_was_not_named(spawned, prose):
    scored = int((tokenmill.Loader(prose, **SHAPE)[0]["labels"] != -100).sum())
    for notes in spawned.notes:
        assert notes["counted"] == [["undefined", scored]]


def test_the_dataloader_tells_accelerate_this_ranks_batch_size(spawned):
    assert [notes["batch size"] for notes in spawned.notes] == [[3], [3]]


@pytest.mark.parametrize(
    ("backends", "held", "expected"),
    [
        ("cuda:nccl", "cpu", "cuda"),  # what "undefined" means on a machine with GPUs
        ("cuda:nccl", "cuda:1", "cuda:1"),
        ("cpu:gloo,cuda:nccl", "cpu", "cpu"),
        ("cpu:gloo", "cuda:1", "cpu"),
        ("xpu:xccl", "cpu", "xpu"),
    ],
)
def test_a_count_goes_to_a_device_of_the_backend(monkeypatch, backends, held, expected):
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda group: backends)
    assert _collective_device(None, torch.device(held)) == torch.device(expected)

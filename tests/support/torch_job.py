"""The GPT example under observation: FOLDER STALL_AT CACHE [the example's options]."""

import itertools
import os
import sys
from pathlib import Path
from unittest import mock

import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import tokenmill
from support.training import Journal, all_plain, load_example, refusal, stream_of
from support.training import unchecked as dataloader

SHAPE = {"seq_len": 16, "global_batch_size": 6, "steps": 3}


def observed_gpt(journal, stall_at=None):
    """It notes the rows of each forward pass, and waits to be killed before pass `stall_at`."""
    example = load_example("gpt")
    forward, passes = example.GPT.forward, []

    def noting(self, batch):
        if len(passes) == stall_at:
            journal.stall()
        passes.append(journal.note("rows", batch["input_ids"].tolist()))
        return forward(self, batch)

    example.GPT.forward = noting
    return example


def try_groups(journal, cache):
    """Of three processes, 0 and 2 are a data-parallel group, and 1 is a group alone."""
    group = [dist.new_group([0, 2]), dist.new_group([1])][dist.get_rank() % 2]
    data = dataloader(tokenmill.Loader(cache, **SHAPE | {"global_batch_size": 4}), group=group)
    journal.note("group", all_plain(data))
    data.seek(0)
    journal.note("group's tokens", [int(data.scored_tokens(batch)) for batch in data])
    other = tokenmill.Loader(cache, **SHAPE, rank=0, world_size=6)
    journal.note("conflict", refusal(lambda: dataloader(other, group=group)))
    ramp = dataloader(tokenmill.Loader(cache, **SHAPE | {"global_batch_size": {0: 3, 9: 4}}))
    journal.note("ramp", refusal(lambda: next(iter(ramp))))


def sharded_stream(folder):
    return tokenmill.Loader(stream_of(folder, shard=True), **SHAPE | {"steps": 60})


def try_sharded_stream(journal, folder):
    data = dataloader(sharded_stream(folder))
    before = all_plain(itertools.islice(data, 50))
    dcp.save({"data": data}, checkpoint_id=folder / "stream-state")
    resumed = dataloader(sharded_stream(folder))
    dcp.load({"data": resumed}, checkpoint_id=folder / "stream-state")
    journal.note("stream", before + all_plain(resumed))


if __name__ == "__main__":
    folder, stall_at, *sys.argv[1:] = sys.argv[1:]
    journal = Journal(folder, os.environ["RANK"])
    with mock.patch.object(dist, "destroy_process_group"):
        observed_gpt(journal, int(stall_at)).main()
    try_groups(journal, sys.argv[1])
    try_sharded_stream(journal, Path(folder).parent)
    dist.barrier()
    dist.destroy_process_group()

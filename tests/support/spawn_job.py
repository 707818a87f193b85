"""Two ranks that no launcher's variables describe. As a program: FOLDER CACHE."""

import os
import sys
from unittest import mock

import torch.distributed as dist
import torch.multiprocessing
import torch.utils.data

import tokenmill
from support.training import Journal, all_plain, plain, refusal, stream_of
from support.training import unchecked as dataloader

SHAPE = {"seq_len": 16, "global_batch_size": 4, "steps": 3}


class Wrapped(torch.utils.data.IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


def main(rank, folder, cache, from_the_parent):
    def loader(data=cache, **options):
        return tokenmill.Loader(data, **SHAPE | options)

    journal = Journal(folder, rank)
    early, early_stream = loader(), loader(stream_of(folder, shard=True))
    early[0], next(iter(early_stream))
    dist.init_process_group(init_method=f"file://{folder}/group", rank=rank, world_size=2)

    sent = [loader()]
    sent[0][0]
    dist.broadcast_object_list(sent)
    shares = {
        "bare": loader(),
        "peeked at before": early,
        "from the parent": from_the_parent,
        "from rank 0": sent[0],
        "rank alone": loader(rank=rank),
        "world size alone": loader(world_size=2),
    }
    for method in ("fork", "spawn"):
        options = {"batch_size": None, "num_workers": 1, "multiprocessing_context": method}
        shares[method] = torch.utils.data.DataLoader(Wrapped(loader()), **options)
    journal.note("shares", {name: all_plain(batches) for name, batches in shares.items()})
    journal.note("streams", all_plain(loader(stream_of(folder, shard=True))))
    journal.note("streams", all_plain(early_stream))
    for options in ({"world_size": 1}, {"rank": 0, "world_size": 1}):
        journal.note("whole", all_plain(loader(**options)))

    for options in ({"rank": 1 - rank}, {"world_size": 4}):
        journal.note("refused", refusal(lambda: loader(**options)[0]))  # noqa: B023
    with mock.patch.dict(os.environ, RANK="0", WORLD_SIZE="1"):  # as if they counted machines
        journal.note("refused", refusal(lambda: loader()[0]))
        journal.note("whole", all_plain(loader(rank=0, world_size=1)))
    for variables in ({"RANK": str(rank), "WORLD_SIZE": "2"}, {"SLURM_NTASKS": "2"}):
        with mock.patch.dict(os.environ, variables):
            journal.note("first", plain(loader()[0]))

    data = dataloader(loader(global_batch_size={0: 4, 1: 6}))
    journal.note("counted", [dist.get_backend(), int(data.scored_tokens(next(iter(data))))])
    journal.note("batch size", data.batch_size)
    dist.barrier()
    dist.destroy_process_group()
    journal.note("first", plain(early[0]))


if __name__ == "__main__":
    folder, cache = sys.argv[1:]
    stream_of(folder)  # writes its files
    peeked = tokenmill.Loader(cache, **SHAPE)
    peeked[0]
    torch.multiprocessing.spawn(main, (folder, cache, peeked), nprocs=2)

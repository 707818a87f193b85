"""The JAX adapter on four devices: FOLDER CACHE PROCESS PROCESSES PORT.

It has processes of its own, since one that has started JAX cannot safely fork.
"""

import functools
import itertools
import sys
import threading
from pathlib import Path

import jax
import numpy as np
from jax._src import xla_bridge
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import tokenmill
from support.training import (
    SHIFTED,
    Journal,
    load_example,
    mixture_of,
    plain,
    refusal,
    run_example,
    stream_of,
    two_stages,
)
from tokenmill.integrations.jax import dataloader


def join(process, processes, port):
    gloo = xla_bridge._jax.make_gloo_tcp_collectives
    xla_bridge._jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        processes,
        process,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )


def sharding(order, shape, *axes):
    mesh = Mesh(np.array(jax.devices())[order].reshape(shape), ("data", "model"))
    return NamedSharding(mesh, PartitionSpec(*axes))


def gathered(batches):
    return [plain(process_allgather(batch, tiled=True)) for batch in batches]


def main(journal, cache):
    def loader(data=cache, **options):
        return tokenmill.Loader(data, **SHIFTED | options)

    by_rows = sharding([0, 1, 2, 3], (4, 1), "data")
    shardings = {
        "by rows": by_rows,
        "processes interleaved": sharding([2, 0, 3, 1], (4, 1), "data"),
        "model axis across processes": sharding([0, 2, 1, 3], (2, 2), "data"),
        "rows and columns": sharding([0, 2, 1, 3], (2, 2), "data", "model"),
        "both axes on rows": sharding([0, 1, 2, 3], (2, 2), ("model", "data")),
        "replicated": sharding([0, 1, 2, 3], (4, 1)),
    }
    for name, chosen in shardings.items():
        batches = list(dataloader(loader(), chosen))
        placed = all(array.sharding == chosen for batch in batches for array in batch.values())
        journal.note("shardings", [name, placed, gathered(batches)])

    sharded = stream_of(Path(cache).parent, shard=True)
    for source in (cache, mixture_of(cache), stream_of(Path(cache).parent), sharded):
        threads = threading.active_count()
        data = dataloader(loader(source, steps=20), by_rows, prefetch=3)
        before = gathered(itertools.islice(data, 14))
        journal.note("threads left", threading.active_count() - threads)
        resumed = dataloader(loader(source, steps=20), by_rows, prefetch=0)
        resumed.load_state_dict(data.state_dict())
        journal.note("resumed", before + gathered(resumed))
    journal.note("shared", refusal(lambda: dataloader(loader(sharded), shardings["replicated"])))

    for options in ({"global_batch_size": {0: 4, 9: 6}}, {"layout": "varlen"}):
        journal.note("refused", refusal(functools.partial(dataloader, loader(**options), by_rows)))
    journal.note("refused", refusal(lambda: dataloader(loader(), by_rows.mesh)))
    by_both = shardings["rows and columns"]
    staged = loader(two_stages(cache), steps=None, balance_attention=True)
    journal.note("stages", gathered(dataloader(staged, by_both)))
    journal.note(
        "stages", refusal(lambda: dataloader(loader(two_stages(cache, 33), steps=None), by_both))
    )
    journal.note("example", run_example(load_example("jax_decoder"), cache, "--steps", 12))


if __name__ == "__main__":
    folder, cache, *numbers = sys.argv[1:]
    process, processes, port = map(int, numbers)
    jax.config.update("jax_num_cpu_devices", 4 // processes)
    jax.config.update("jax_disable_most_optimizations", True)  # compiles sooner
    if processes > 1:
        join(process, processes, port)
    for started in (False, True):
        Journal(folder, process).note("bare", plain(tokenmill.Loader(cache, **SHIFTED)[0]))
        assert xla_bridge.backends_are_initialized() == started
        jax.devices()
    main(Journal(folder, process), cache)

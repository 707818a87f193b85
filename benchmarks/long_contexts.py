"""The slowest rank's attention work over the mean, with and without balancing, and what that costs.

Sections: work, speed.
"""

import harness
from loading import rate

SEQ_LEN, RANKS, STEPS = 32_768, 8, 100


def _loader(cache, packing, rows, balance, rank, **length):
    import tokenmill

    shape = {"seq_len": SEQ_LEN, "global_batch_size": rows, "packing": packing, "layout": "varlen"}
    ranks = {"rank": rank, "world_size": RANKS}
    return tokenmill.Loader(cache, **shape, **ranks, **length, balance_attention=balance)


def slowest_over_mean(cache, packing, rows, balance):
    """The mean over the steps, from the boundaries in each rank's own batches."""
    import numpy as np

    loaders = [_loader(cache, packing, rows, balance, rank, steps=STEPS) for rank in range(RANKS)]
    lengths = ((np.diff(b["cu_seq_lens_q"]).astype(float) for b in each) for each in loaders)
    work = np.array([[(each**2).sum() for each in rank] for rank in lengths])
    return float((work.max(axis=0) / work.mean(axis=0)).mean())


def one_ranks_rate(cache, balance):
    return rate(_loader(cache, "best_fit", 64, balance, 0, epochs=None), lambda b: b["input_ids"])


def work(bench):
    cache = bench.cache("code")
    print(f"\n### The slowest of {RANKS} ranks' attention work over the mean, at {SEQ_LEN:,}\n")
    print("| packing | rows a step | unbalanced | balanced |\n|---|--:|--:|--:|")
    found = {}
    for packing in ("best_fit", "concat"):
        for rows in (16, 32, 64, 128):
            pair = [slowest_over_mean(cache, packing, rows, each) for each in (False, True)]
            print(f"| {packing} | {rows} | {pair[0]:.3f} | {pair[1]:.3f} |", flush=True)
            found[packing, rows] = pair[1]
    print()
    bench.target("balanced, at 64 rows of best_fit", found["best_fit", 64], at_most=1.05)


def speed(bench):
    cache = bench.cache("code")
    contenders = {
        name: lambda balance=balance: bench.call(one_ranks_rate, cache, balance).value[0]
        for name, balance in {"unbalanced": False, "balanced": True}.items()
    }
    bench.compare(f"One rank of {RANKS}, 64 rows of {SEQ_LEN:,} a step", "M tokens/s", contenders)


def main(bench):
    for section in (work, speed):
        if bench.wants(section.__name__):
            section(bench)


if __name__ == "__main__":
    harness.run(main)

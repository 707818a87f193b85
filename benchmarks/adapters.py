"""What the framework adapters cost beside the bare loader, and how soon the GPT example learns.

Sections: torch, jax, example.
"""

import re
import subprocess
import sys
import time
from pathlib import Path

import harness
from loading import SHAPES, rate

EXAMPLE = Path(__file__).parents[1] / "examples" / "gpt.py"


def _loader(cache, rows, length, layout="transformers"):
    import tokenmill

    shape = {"seq_len": length, "global_batch_size": rows}
    return tokenmill.Loader(cache, **shape, layout=layout, epochs=None)


def bare(cache, rows, length, layout, key):
    return rate(_loader(cache, rows, length, layout), lambda batch: batch[key])


def through_torch(cache, rows, length, workers):
    from tokenmill.integrations.torch import dataloader

    data = dataloader(_loader(cache, rows, length), workers, check_isolation=False)
    return rate(data, lambda batch: batch["input_ids"])


def through_jax(cache, rows, length):
    import jax

    from tokenmill.integrations.jax import dataloader

    sharding = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    data = dataloader(_loader(cache, rows, length, "shifted"), sharding)
    return rate(map(jax.block_until_ready, data), lambda batch: batch["inputs"])


def _compare(bench, title, calls):
    first_rows = []

    def contender(call):
        run = bench.call(*call)
        first_rows.append(run.value[1])
        return run.value[0]

    contenders = {name: lambda call=call: contender(call) for name, call in calls.items()}
    found = bench.compare(title, "M tokens/s", contenders)
    bench.agree("their first row", *first_rows)
    return list(found.values())


def torch(bench):
    cache = bench.cache("prose")
    for rows, length in SHAPES:
        calls = {
            "the bare loader": (bare, cache, rows, length, "transformers", "input_ids"),
            "dataloader, defaults": (through_torch, cache, rows, length, 0),
            "dataloader, 1 worker": (through_torch, cache, rows, length, 1),
        }
        alone, default, worker = _compare(bench, f"PyTorch, {rows} rows of {length:,}", calls)
        bench.target("defaults over the bare loader", default / alone, at_least=0.8)
        bench.target("a worker over the bare loader", worker / alone, at_least=0.3)


def jax(bench):
    cache = bench.cache("prose")
    for rows, length in SHAPES:
        calls = {
            "the bare loader, shifted": (bare, cache, rows, length, "shifted", "inputs"),
            "dataloader": (through_jax, cache, rows, length),
        }
        alone, placed = _compare(bench, f"JAX on one device, {rows} rows of {length:,}", calls)
        bench.target("JAX over the bare loader", placed / alone, at_least=0.5)


def seconds_to_learn(cache):
    """From starting the example until its loss has been 2 below the first for 3 steps running."""
    started, losses = time.perf_counter(), []
    with subprocess.Popen([sys.executable, EXAMPLE, cache], stdout=subprocess.PIPE) as process:
        for line in process.stdout:
            losses.append(float(re.search(rb"loss (\S+)", line)[1]))
            if max(losses[-3:]) < losses[0] - 2:
                process.terminate()
                return time.perf_counter() - started
    sys.exit(f"The example's loss did not fall: {losses}")


def example(bench):
    cache = bench.cache("prose")
    contenders = {"examples/gpt.py": lambda: seconds_to_learn(cache)}
    (seconds,) = bench.compare("Until the loss has fallen by 2", "seconds", contenders).values()
    bench.target("seconds to a falling loss", seconds, at_most=60)


def main(bench):
    for section in (torch, jax, example):
        if bench.wants(section.__name__):
            section(bench)


if __name__ == "__main__":
    harness.run(main)

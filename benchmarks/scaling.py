"""How building and curating the code speed up with more cores. It suits a large machine."""

import os
import sys
from functools import partial

import harness
from curation import questions
from harness import CORES, GPT2


def seconds(bench, cores, words):
    """One whole command, which sees only so many cores."""
    bench.scratch("out")
    allowed = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    return bench.command(
        "taskset", "-c", allowed, sys.executable, "-m", "tokenmill", *words
    ).seconds


def main(bench):
    cache, size, out = bench.cache("code"), bench.megabytes("code"), bench.work / "out"
    annotate = "annotate", "--attributes-dir", out, cache
    jobs = {
        "build": ("build", bench.corpus("code"), "--out", out, "--tokenizer", GPT2),
        "quality rules": (*annotate, "quality"),
        "near-duplicates": (*annotate, "near-duplicates"),
        "contamination": (*annotate, "contamination", questions(bench)[1], "--fields", "question"),
        "dedup --min-span 50": ("dedup", cache, "--out", out, "--min-span", 50),
    }
    counts = [count for count in (2, 4, 8, 16, 32, 64) if count < CORES] + [CORES]
    for name, words in jobs.items():
        seconds(bench, CORES, words)  # compiles, if that is needed
        contenders = {f"{n} cores": partial(seconds, bench, n, words) for n in counts}
        times = list(bench.compare(f"{name}, {size:,.0f} MB", "seconds", contenders).values())
        print(f"- the speed of {counts[-1]} cores over {counts[0]}: {times[0] / times[-1]:.2f}")


if __name__ == "__main__":
    harness.run(main)

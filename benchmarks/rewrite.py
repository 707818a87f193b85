"""Removing repeats, reordering, and Cramming's whole preparation.

Sections: spans, documents, reorder, shards, cramming.
"""

import os
import re
import shlex
import sys
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path
from string import Template

import harness
from harness import GPT2, Sample

SPAN = 50
RECIPE = Path(__file__).parents[1] / "docs" / "cramming.md"


def opened(path):
    import tokenmill

    return tokenmill.open_cache(path)


def with_peak_size(folder, action):
    """An action's result, and the most bytes that a folder held meanwhile."""
    peak, over = [0], threading.Event()

    def watch():
        while not over.wait(0.25):
            total = 0
            for parent, _, names in os.walk(folder):
                for name in names:
                    with suppress(FileNotFoundError):
                        total += os.stat(os.path.join(parent, name)).st_size
            peak[0] = max(peak[0], total)

    threading.Thread(target=watch, daemon=True).start()
    try:
        return action(), peak[0]
    finally:
        over.set()


def spans(bench):
    code, tenth = bench.cache("code"), bench.work / "caches" / "code-tenth"
    cap = ["--max-tokens", opened(code).num_tokens // 10, "--overwrite"]
    bench.tokenmill("build", *bench.files("code"), "--out", tenth, "--tokenizer", GPT2, *cap)
    caches = {"code": code, "a tenth of the code": tenth, "prose": bench.cache("prose")}
    spilled, left = {}, {}

    def remove(name):
        out, spill, tokens = (
            bench.scratch(),
            bench.scratch("spill"),
            opened(caches[name]).num_tokens,
        )
        words = "dedup", caches[name], "--out", out, "--min-span", SPAN, "--spill-dir", spill
        run, peak = with_peak_size(spill, lambda: bench.tokenmill(*words))
        spilled[name] = max(spilled.get(name, 0), peak / tokens)
        left[name] = opened(out).num_tokens / tokens
        return Sample(tokens / run.seconds / 1e6, run.total_memory)

    contenders = {name: lambda name=name: remove(name) for name in caches}
    speeds = bench.compare(f"Removing spans of {SPAN} tokens", "M tokens/s", contenders)
    for name in caches:
        print(f"- {name}: {left[name]:.1%} of tokens stay, {spilled[name]:.1f} bytes of spill each")
    bench.target("M tokens/s on the code", speeds["code"], at_least=5)
    bench.target("MB in all processes", bench.memory["code"], at_most=2000)
    bench.target("bytes of spill a token", spilled["code"], at_most=20)
    slowdown = speeds["a tenth of the code"] / speeds["code"]
    bench.target("time a token, against a tenth", slowdown, at_most=2)

    again = bench.scratch("again")
    bench.tokenmill("dedup", bench.work / "scratch", "--out", again, "--min-span", SPAN)
    fingerprints = (opened(path).fingerprint for path in (bench.work / "scratch", again))
    bench.agree("their fingerprints after one run and two, on the prose", *fingerprints)


def timed(bench, *words):
    run = bench.tokenmill(*words, "--out", bench.scratch())
    return Sample(run.seconds, run.total_memory)


def documents(bench):
    for name in "prose", "code":
        cache, files = bench.cache(name), bench.files(name)
        seconds = bench.compare(
            f"Removing duplicate documents from the {name}",
            "seconds",
            {
                "build": lambda files=files: timed(bench, "build", *files, "--tokenizer", GPT2),
                "dedup": lambda cache=cache: timed(bench, "dedup", cache),
            },
        )
        bench.target("time against the build", seconds["dedup"] / seconds["build"], at_most=1)


def reorder(bench):
    cache = bench.cache("code")
    keys = "random", "length", "unigram", "random --seq-len 128", "unigram --seq-len 128"
    contenders = {
        f"--by {key}": lambda key=key: timed(bench, "reorder", cache, "--by", *key.split())
        for key in keys
    }
    bench.compare("Reordering the code", "seconds", contenders)


def opens_in_reorder(cache, out, shards):
    import tokenmill

    events = Counter()
    sys.addaudithook(lambda event, _: event == "open" and events.update([event]))
    size = -(-opened(cache).num_tokens // shards)
    tokenmill.reorder(cache, out, by="random", shard_tokens=size, workers=1, progress=False)
    return events["open"]


def shards(bench):
    cache = bench.cache("prose")
    contenders = {
        f"{n:,} shards": lambda n=n: bench.call(opens_in_reorder, cache, bench.scratch(), n).value
        for n in (100, 1000)
    }
    bench.compare("Reordering the prose into more shards", "files opened", contenders, repeats=1)


def cramming(bench):
    """The commands and the loop of docs/cramming.md, as they are written there."""
    blocks = dict(re.findall(r"^```(\w+)\n(.*?)^```$", RECIPE.read_text(), re.M | re.S))
    folder = bench.work / "cramming"
    printed = {}

    def step(number, line):
        if number == 0:
            bench.scratch("cramming")
        places = {"data": bench.corpus("prose")}
        words = [
            bench.work / word if word.startswith("cramming/") else places.get(word, word)
            for word in shlex.split(line)[1:]
        ]
        run = bench.tokenmill(*words)
        printed[number] = run.value
        return Sample(run.seconds, run.total_memory)

    def load():
        code = blocks["python"].replace('"cramming/', f'"{folder}/')
        run = bench.command(sys.executable, "-c", code)
        return Sample(run.seconds, run.total_memory)

    script = blocks["sh"].replace("\\\n", " ")
    variables = dict(re.findall(r"^(\w+)=(.*)$", script, re.M))
    lines = re.findall(r"^tokenmill .*$", Template(script).substitute(variables), re.M)
    steps = {line.split()[1]: lambda n=n, line=line: step(n, line) for n, line in enumerate(lines)}
    bench.compare("Cramming's preparation of the prose", "seconds", steps | {"one epoch": load})
    print("```\n" + "".join(printed.values()).replace(f"{bench.work}/", "") + "```")
    bench.agree("the size of the vocabulary", opened(folder / "rows").vocab_size, 32_768)


def main(bench):
    for section in spans, documents, reorder, shards, cramming:
        if bench.wants(section.__name__):
            section(bench)


if __name__ == "__main__":
    harness.run(main)

"""Removing repeats, reordering, and Cramming's whole preparation.

Sections: spans, others, cramming.
"""

import os
import re
import shlex
import sys
import threading
from contextlib import suppress
from pathlib import Path
from string import Template

import harness
from harness import GPT2, Sample

SPAN = 50
RECIPE = Path(__file__).parents[1] / "docs/guides/migrating.md"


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
    spilled, fingerprints = {}, {code: set(), tenth: set()}

    def remove(cache):
        out, spill, tokens = bench.scratch(), bench.scratch("spill"), opened(cache).num_tokens
        words = "dedup", cache, "--out", out, "--min-span", SPAN, "--spill-dir", spill
        run, peak = with_peak_size(spill, lambda: bench.tokenmill(*words))
        spilled.setdefault(cache, peak / tokens)
        fingerprints[cache].add(opened(out).fingerprint)
        return Sample(tokens / run.seconds / 1e6, run.total_memory)

    remove(tenth)  # so that compiling the kernels is not timed
    contenders = {"a tenth of the code": lambda: remove(tenth)}
    contenders |= bench.beside_release("code", lambda: remove(code))
    speeds = bench.compare(f"Removing spans of {SPAN} tokens", "M tokens/s", contenders)
    bench.against_release(speeds, "code", at_least=2)
    bench.target("M tokens/s on the code", speeds["code"], at_least=5)
    bench.target("MB in all processes", bench.memory["code"], at_most=2000)
    bench.target("bytes of spill a token", spilled[code], at_most=20)
    slowdown = speeds["a tenth of the code"] / speeds["code"]
    bench.target("time a token, against a tenth", slowdown, at_most=2)
    bench.agree("the number of distinct results on the code", len(fingerprints[code]), 1)


def others(bench):
    def timed(command, *flags):
        run = bench.tokenmill(command, bench.cache("code"), *flags, "--out", bench.scratch())
        return Sample(run.seconds, run.total_memory)

    commands = "dedup", "reorder --by random", "reorder --by unigram --seq-len 128"
    contenders = {line: lambda line=line: timed(*line.split()) for line in commands}
    bench.compare("Rewriting the code", "seconds", contenders)


def cramming(bench):
    """The commands and the loop of docs/guides/migrating.md, as they are written there."""
    blocks = dict(re.findall(r"^```(\w+)\n(.*?)^```$", RECIPE.read_text(), re.M | re.S))
    folder = bench.work / "cramming"
    printed = {}

    def step(number, line):
        if number == 0:
            bench.scratch("cramming")
        places = {"data/web": bench.corpus("prose")}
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
    steps["one epoch"] = load
    bench.compare("Cramming's preparation of the prose", "seconds", steps, repeats=1)
    print("```\n" + "".join(printed.values()).replace(f"{bench.work}/", "") + "```")
    bench.agree("the size of the vocabulary", opened(folder / "rows").vocab_size, 32_768)


def main(bench):
    for section in spans, others, cramming:
        if bench.wants(section.__name__):
            section(bench)


if __name__ == "__main__":
    harness.run(main)

"""What every benchmark shares: corpora, peers' environments, timing and reporting.

A job is a script in this folder whose `main(bench)` is started by `harness.run(main)`:

    def main(bench):
        cache = bench.cache("prose")
        grain = bench.peer("grain")
        results = bench.compare(
            "Shuffled loading", "M tokens/s",
            {"tokenmill": lambda: bench.call(ours, cache).value,
             "Grain": lambda: bench.call(theirs, cache, python=grain).value},
        )
        bench.target("against Grain", results["tokenmill"] / results["Grain"], at_least=3)

`bench.call` runs one of the script's own functions in a new process, under any interpreter, so a
script imports only the standard library and this module at its top. `--only WORD` is for the
script to honour, through `bench.wants`.

`--release PATH` names the `src` folder of another version. `bench.beside_release` then adds a
contender that runs the same commands and calls from there:

    bench.compare("Quality", "MB/s", bench.beside_release("tokenmill", time_quality))
"""

import argparse
import inspect
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

GPT2 = "openai-community/gpt2"
BERT = "google-bert/bert-base-uncased"
CORES = len(os.sched_getaffinity(0))
PEERS = {
    "builders": (
        *("datatrove[io]==0.10.1", "datasets==5.2.0", "litdata==0.2.78"),
        *("tokenizers==1.0.1", "regex", "torch==2.13.0"),
    ),
    "curation": ("datatrove[io]==0.10.1", "spacy==3.8.21", "regex", "tokenizers<1", "xxhash<4"),
    "decontaminate": ("decontaminate==0.3.0.post4",),
    "dolma": ("--no-deps", "dolma==1.2.1"),  # only its Rust library is used
    # tokenmill as a user installs it. The tests' environment has the older, slower tokenizers.
    "fresh": ("--editable", f"{Path(__file__).resolve().parents[1]}[fast]", "tokenizers==1.0.1"),
    "grain": ("grain==0.2.19",),
    "megatron": ("megatron-core==0.21.0", "torch==2.13.0"),
    "minhash": ("daft==0.7.26", "rensa==0.5.0", "marin-dupekit==0.1.1", "numpy", "orjson"),
    "olmo-core": ("ai2-olmo-core==3.0.0", "torch==2.13.0"),
    "trl": ("trl==1.21.0", "torch==2.13.0"),
    "zephon": ("zephon==0.2.0",),
}


@dataclass
class Run:
    """One process tree. Memory is peak resident MB, sampled 20 times a second."""

    seconds: float
    memory: float  # of the largest process
    total_memory: float  # of all its processes at once
    value: object = None  # what the function returned, or the command's output


@dataclass
class Sample:
    """One repetition's figure, with the memory to show beside it."""

    value: float
    memory: float | None = None


class Bench:
    def __init__(self, options):
        self.options = options
        self.work = options.work.resolve()
        self.work.mkdir(parents=True, exist_ok=True)
        self.memory = {}  # of the latest comparison, by contender
        self._env = {}  # of the contender that is running
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every start would compile its imports
        os.environ["TOKENMILL_HOME"] = str(self.work / "home")

    def wants(self, section):
        return not self.options.only or section in self.options.only

    def corpus(self, name):
        """The folder of `prose` or `code`: JSON Lines files with a `text` field."""
        if given := getattr(self.options, name):
            return given.resolve()
        import corpus

        return corpus.make(name, self.work / "corpus" / name)

    def files(self, name):
        return sorted(self.corpus(name).glob("*.jsonl"))

    def megabytes(self, name):
        return sum(file.stat().st_size for file in self.files(name)) / 1e6

    def cache(self, name, tokenizer=GPT2):
        """The path of a cache of a corpus, built once, without what the tokenizer cannot spell."""
        import tokenmill

        path = self.work / "caches" / f"{name}-{tokenizer.rpartition('/')[2]}"
        options = {"on_error": "skip", "overwrite": True, "progress": False}
        tokenmill.build(self.files(name), path, tokenizer=tokenizer, **options)
        return path

    def spellable(self, name, tokenizer):
        """The name of a corpus of just the records that the tokenizer's cache holds."""
        import tokenmill

        path = self.cache(name, tokenizer)
        origins = tokenmill.open_cache(path).attributes(["file", "record"]).to_pylist()
        held = {(origin["file"], origin["record"]) for origin in origins}
        (folder := self.work / "corpus" / path.name).mkdir(parents=True, exist_ok=True)
        for file in self.files(name):
            lines = enumerate(file.read_bytes().splitlines(keepends=True), 1)
            kept = (line for number, line in lines if (file.name, number) in held)
            (folder / file.name).write_bytes(b"".join(kept))
        setattr(self.options, path.name, folder)
        return path.name

    def scratch(self, name="scratch"):
        """A path at which nothing exists."""
        shutil.rmtree(self.work / name, ignore_errors=True)
        return self.work / name

    def peer(self, name, base=sys.executable):
        """The interpreter of one of the environments in PEERS, installed once."""
        folder, requirements = self.work / "peers" / name, PEERS[name]
        python, stamp = folder / "bin" / "python", folder / "installed"
        if not stamp.exists() or stamp.read_text() != repr(requirements):
            print(f"Installing {' '.join(requirements)}", file=sys.stderr)
            subprocess.run([base, "-m", "venv", "--clear", folder], check=True)
            pip = [python, "-m", "pip", "-q"]
            subprocess.run([*pip, "install", *requirements], check=True)
            # LitData brings it, doesn't need it, and it fails beside a CPU build of torch.
            subprocess.run([*pip, "-q", "uninstall", "-y", "torchvision"], check=True)
            stamp.write_text(repr(requirements))
        return python

    def command(self, *words, one_core=False, env=None):
        """Run a command to its end, and measure it with all its children."""
        words = [str(word) for word in words]
        if one_core:
            words = ["taskset", "-c", str(max(os.sched_getaffinity(0))), *words]
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as log:
            started = time.perf_counter()
            env = os.environ | self._env | (env or {})
            process = subprocess.Popen(words, stdout=out, stderr=log, env=env)
            peaks = [0.0, 0.0]
            threading.Thread(target=_watch_memory, args=(process, peaks), daemon=True).start()
            process.wait()
            seconds = time.perf_counter() - started
            out.seek(0), log.seek(0)
            if process.returncode:
                sys.exit(f"{' '.join(words)} failed:\n{log.read()[-4000:]}")
            return Run(seconds, *peaks, out.read())

    def tokenmill(self, *words, python=sys.executable):
        return self.command(python, "-m", "tokenmill", *words)

    def call(self, function, *arguments, python=sys.executable, **how):
        """Run a script's function in a new process. Arguments and result travel as JSON."""
        with tempfile.NamedTemporaryFile("r") as result:
            request = json.dumps([function.__name__, arguments, result.name], default=str)
            run = self.command(python, inspect.getfile(function), "--call", request, **how)
            run.value = json.load(result)
        return run

    def beside_release(self, name, contender):
        """The contender by name and, with `--release`, its twin named "NAME, release".

        Every process that the twin starts imports tokenmill from the other source tree.
        """
        if not self.options.release:
            return {name: contender}

        def from_release():
            self._env = {
                "PYTHONPATH": str(self.options.release.resolve()),
                "TOKENMILL_HOME": str(self.work / "home-release"),
            }
            try:
                return contender()
            finally:
                self._env = {}

        return {name: contender, f"{name}, release": from_release}

    def against_release(self, medians, name, *, at_least):
        """With `--release`, report a contender's figure over its twin's."""
        if self.options.release:
            ratio = medians[name] / medians[f"{name}, release"]
            self.target(f"{name} against the release", ratio, at_least=at_least)

    def compare(self, title, unit, contenders, repeats=None):
        """Run the contenders in turn, several times over. Print a table and return the medians.

        A contender returns a number or a Sample.
        """
        samples = {name: [] for name in contenders}
        for _ in range(repeats or self.options.repeats):
            for name, contender in contenders.items():
                found = contender()
                samples[name].append(found if isinstance(found, Sample) else Sample(found))
        print(f"\n### {title}\n\n| | {unit}, median | range | MB |\n|---|--:|--:|--:|")
        medians, self.memory = {}, {}
        for name, found in samples.items():
            values = [sample.value for sample in found]
            medians[name] = statistics.median(values)
            self.memory[name] = max(sample.memory or 0 for sample in found)
            spread = f"{short(min(values))} to {short(max(values))}"
            memory = f"{self.memory[name]:,.0f}" if self.memory[name] else ""
            print(f"| {name} | {short(medians[name])} | {spread} | {memory} |")
        print(flush=True)
        record = self.work / "medians.json"  # for the chart
        earlier = json.loads(record.read_text()) if record.exists() else {}
        record.write_text(json.dumps(earlier | {title: medians}))
        return medians

    def target(self, what, value, *, at_least=None, at_most=None):
        met = value >= at_least if at_most is None else value <= at_most
        goal = f"at least {at_least:g}" if at_most is None else f"at most {at_most:g}"
        print(f"- {what}: {value:,.5g} (target {goal}: {'met' if met else 'MISSED'})", flush=True)

    def agree(self, what, *outputs):
        """Stop unless the contenders made the same thing."""
        if any(output != outputs[0] for output in outputs):
            sys.exit(f"The outputs differ in {what}: {outputs!s:.2000}")
        print(f"- the outputs agree in {what}", flush=True)


def run(main):
    if sys.argv[1:2] == ["--call"]:
        name, arguments, result = json.loads(sys.argv[2])
        Path(result).write_text(json.dumps(main.__globals__[name](*arguments)))
        return
    parser = argparse.ArgumentParser(description=main.__globals__["__doc__"])
    parser.add_argument("--prose", type=Path, help="a folder of JSON Lines files of prose")
    parser.add_argument("--code", type=Path, help="the same, of source code, and ten times larger")
    parser.add_argument("--work", type=Path, default=Path(__file__).parents[1] / "build" / "bench")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", help="the sections to run")
    parser.add_argument("--release", type=Path, help="another version's src, to time beside this")
    options = parser.parse_args()
    if options.release and not (options.release / "tokenmill" / "__init__.py").exists():
        parser.error(f"--release must be a folder that holds tokenmill/, not {options.release}")
    main(Bench(options))


def newer_python():
    """An interpreter of Python 3.12 or later, which some peers need, or None."""
    if sys.version_info >= (3, 12):
        return sys.executable
    for python in filter(None, (shutil.which(f"python3.{minor}") for minor in (12, 13, 14))):
        if not subprocess.run([python, "-V"], capture_output=True).returncode:  # a shim may fail
            return python
    return None


def short(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _watch_memory(process, peaks):
    while process.returncode is None:
        now = list(_tree_memory(process.pid))
        peaks[0] = max([peaks[0], *(peak for peak, _ in now)])
        peaks[1] = max(peaks[1], sum(resident for _, resident in now))
        time.sleep(0.05)


def _tree_memory(pid):
    with suppress(OSError, KeyError):  # it has just ended
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        status = dict(line.split(":", 1) for line in lines)
        yield tuple(int(status[key].split()[0]) * 1024 / 1e6 for key in ("VmHWM", "VmRSS"))
        for task in Path(f"/proc/{pid}/task").iterdir():
            for child in (task / "children").read_text().split():
                yield from _tree_memory(child)

"""Data, launchers and records for the tests of training. It imports no framework."""

import contextlib
import importlib.util
import io
import json
import os
import pydoc_data.topics
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

import tokenmill
from support.caches import write_jsonl

ROOT = Path(__file__).parents[2]
SHIFTED = {"seq_len": 16, "global_batch_size": {0: 4, 2: 8}, "steps": 5, "layout": "shifted"}


def paragraphs():
    """Real prose: the language reference that ships with Python."""
    text = "\n\n".join(pydoc_data.topics.topics.values())
    return list(dict.fromkeys(part for part in text.split("\n\n") if len(part.strip()) > 10))


def build_prose(folder, count=400, **options):
    source = write_jsonl(Path(folder) / "prose.jsonl", paragraphs()[:count])
    out = Path(folder) / "cache"
    tokenmill.build(source, out, tokenizer="bytes", workers=1, progress=False, **options)
    return out


def stream_of(folder, **options):
    """Two files, in windows of a few steps."""
    source, texts = Path(folder) / "stream", paragraphs()[:40]
    if not source.exists():
        for number in range(2):
            write_jsonl(source / f"{number}.jsonl", texts[number::2])
    return tokenmill.Stream(source, tokenizer="bytes", window_tokens=1024, **options)


def mixture_of(cache):
    splits = {split: tokenmill.open_cache(cache, split) for split in ("train", "validation")}
    return tokenmill.Mixture(splits, weights={"train": 2, "validation": 1})


def two_stages(cache, seq_len=32):
    shapes = [{"global_batch_size": 8}, {"global_batch_size": 4, "seq_len": seq_len}]
    return [tokenmill.Stage(cache, **shape, steps=2) for shape in shapes]


def plain(batch):
    """A batch of arrays or tensors, as lists."""
    return {k: np.asarray(v).tolist() for k, v in batch.items() if k != "use_cache"}


def all_plain(batches):
    return [plain(batch) for batch in batches]


def unchecked(loader, *arguments, **options):
    """PyTorch's dataloader, for batches that no model gets."""
    adapter = tokenmill.integrations.torch
    return adapter.dataloader(loader, *arguments, check_isolation=False, **options)


def refusal(action):
    """The message with which an action is refused, or None."""
    try:
        action()
    except tokenmill.TokenmillError as error:
        return str(error)
    return None


def load_example(name):
    spec = importlib.util.spec_from_file_location(name, ROOT / "examples" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_example(example, *arguments):
    """What an example prints, run in this process."""
    argv = mock.patch.object(sys, "argv", ["example", *map(str, arguments)])
    with argv, contextlib.redirect_stdout(io.StringIO()) as printed:
        example.main()
    return printed.getvalue()


def losses_in(printed):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)", printed)}


class Journal:
    """What a rank saw, written at once so that it outlives a kill."""

    def __init__(self, folder, rank):
        Path(folder).mkdir(parents=True, exist_ok=True)
        self.path = Path(folder) / f"{rank}.jsonl"

    def note(self, key, value):
        with open(self.path, "a") as file:
            print(json.dumps([key, value]), file=file)

    def stall(self):
        """Wait to be killed."""
        self.path.with_suffix(".stalled").touch()
        while True:
            signal.pause()

    def read(self):
        notes = {}
        for line in self.path.read_text().splitlines():
            key, value = json.loads(line)
            notes.setdefault(key, []).append(value)
        return notes


def journals(folder, ranks):
    return [Journal(folder, rank).read() for rank in range(ranks)]


def wait_until_stalled(job, folder, ranks):
    while len(list(Path(folder).glob("*.stalled"))) < ranks:
        assert job.poll() is None, job.communicate()[-6000:]
        time.sleep(0.1)


def global_rows(notes, key, rows_a_step):
    """Each step's rows, from the ranks' notes of their forward passes."""
    share = rows_a_step // len(notes)
    rows = [[row for part in rank[key] for row in part] for rank in notes]
    starts = range(0, len(rows[0]), share)
    return [[row for own in rows for row in own[start : start + share]] for start in starts]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Job:
    """A Python process in a session of its own. It is killed, with its children, on leaving."""

    def __init__(self, *words):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        paths = [str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
        own = {"PYTHONPATH": os.pathsep.join(paths), "GLOO_SOCKET_IFNAME": "lo"}
        self.process = psutil.Popen(
            [sys.executable, *map(str, words)],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ | own | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self.poll() is None:
            kill([self.process, *self.process.children(recursive=True)])
        self.process.wait()
        self._log.close()

    def poll(self):
        return self.process.poll()

    def communicate(self):
        self._log.seek(0)
        return self._log.read()

    def finish(self):
        assert self.process.wait() == 0, self.communicate()[-6000:]
        return self.communicate()


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def torchrun(ranks, module, *arguments):
    loopback = "--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={free_port()}"
    launcher = "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *loopback
    program = [module] if module.endswith(".py") else ["-m", f"support.{module}"]
    return Job(*launcher, *program, *arguments)

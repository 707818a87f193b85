"""Running the real command, and stopping it part-way."""

import json
import subprocess
import sys
import time
from pathlib import Path

import psutil


def words(*arguments):
    return [sys.executable, "-m", "tokenmill", *map(str, arguments)]


def run(*arguments, ok=True, **how):
    done = subprocess.run(words(*arguments), capture_output=True, text=True, **how)
    assert (done.returncode == 0) == ok, done.stderr
    assert "Traceback" not in done.stderr
    return done


def start(*arguments, **how):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(words(*arguments), **pipes, **how)


def wait_until(condition, process=None):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return found


def wait_until_gone(processes):
    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(gone, processes)))


def receipts(out):
    """The receipts of an unfinished cache."""
    notes = (json.loads(path.read_bytes()) for path in Path(out).glob(".unfinished/*.json"))
    return [note for note in notes if isinstance(note, dict) and "shards" in note]


def written(out):
    """The token files of a cache, each with a mark that changes if it is written again."""
    stats = {path.name: path.stat() for path in Path(out).glob("*/*.ds")}
    return {(name, stat.st_ino, stat.st_mtime_ns) for name, stat in stats.items()}


def send_all(iterable, queue):
    """A target for `multiprocessing`, which must be able to import it."""
    queue.put(list(iterable))


def send_from_step_0(loader, queue):
    loader.seek(0)
    send_all(loader, queue)

"""When workers are forked, and what memory they share."""

import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from tokenmill.prepare.jobs.executors.processes import ProcessExecutor

SCRIPT = """
import os, sys, threading
os.environ["OPENBLAS_NUM_THREADS"] = "1"
from tokenmill.prepare.jobs.executors.processes import ProcessExecutor
{before}
sys.inherited = True
print("once")
executor = ProcessExecutor(2, "")
look = lambda _: (hasattr(sys, "inherited"), os.environ["RAYON_NUM_THREADS"], os.getpid())
found = [result for _, result in executor.run(look, [0, 1], print)]
executor.close()
assert not any(os.path.exists(f"/proc/{{pid}}") for *_, pid in found)
print(*{{(forked, threads) for forked, threads, _ in found}})
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
@pytest.mark.parametrize(
    ("before", "forks"),
    [
        ("", True),
        ("held = open(sys.executable, 'rb')", False),
        ("threading.Thread(target=threading.Event().wait, daemon=True).start()", False),
    ],
)
def test_a_thread_or_an_open_file_rules_out_forking(before, forks):
    command = [sys.executable, "-c", SCRIPT.format(before=before)]
    shown = subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True)
    assert shown == f"once\n({forks}, '1')\n"


def test_workers_map_one_copy_of_a_large_read_only_array():
    shared, own = np.arange(2**16), np.arange(2**16)
    shared.flags.writeable = False

    def look(_):
        own[0] = 1
        owner = shared
        while not isinstance(owner, memoryview):
            owner = owner.base
        return type(owner.obj).__name__, int(shared.sum())

    with closing(ProcessExecutor(2, "")) as executor:
        for _ in range(2):
            found = [result for _, result in executor.run(look, range(3), print)]
            assert found == [("mmap", int(shared.sum()))] * 3

"""Kernels are compiled once, kept on the disk, and imported only by what calls them."""

import os
import subprocess
import sys

import pytest

CALLEE = """
import numpy as np
from tokenmill.prepare.kernels import inline
TABLE = np.arange(2000)
TABLE[1000] = {entry}
@inline
def scaled(value):
    return value * {factor} + TABLE[1000]
"""
CALLER = """
import numpy as np
from callee import scaled
from tokenmill.prepare.kernels import kernel
@kernel
def each_scaled(values):
    found = np.empty(len(values), np.int64)
    for place in range(len(values)):
        found[place] = scaled(values[place])
    return found
"""
MAIN = """
import os
import numpy as np
from caller import each_scaled
from tokenmill.prepare.jobs.executors.processes import ProcessExecutor
from tokenmill.prepare.kernels import compiling
with compiling(progress=True):
    here = each_scaled(np.array([1]))
if not os.fork():
    os._exit(each_scaled(np.array([1]))[0])
assert os.waitstatus_to_exitcode(os.wait()[1]) == here[0]
workers = ProcessExecutor(1, "")
((_, there),) = workers.run(each_scaled, [np.array([2])], print)
workers.close()
print(*here, *there)
"""


def python(code, folder):
    changes = {"TOKENMILL_HOME": str(folder / "home"), "OPENBLAS_NUM_THREADS": "1"}
    changes |= {"HOME": str(folder / "home"), "XDG_CACHE_HOME": str(folder / "home")}
    changes |= {"NUMBA_CACHE_DIR": ""}
    command = [sys.executable, "-B", "-c", code]
    done = subprocess.run(command, cwd=folder, env=os.environ | changes, capture_output=True)
    assert not done.returncode, done.stderr.decode()
    return done.stdout.decode().strip(), done.stderr.decode().count("Compiling")


@pytest.fixture
def run(tmp_path):
    (tmp_path / "caller.py").write_text(CALLER)

    def run(factor=10, entry=0):
        (tmp_path / "callee.py").write_text(CALLEE.format(factor=factor, entry=entry))
        return python(MAIN, tmp_path)

    return run


def test_a_kernel_is_compiled_again_only_after_a_change_to_its_callee(run):
    assert run() == ("10 20", 1)
    assert run() == ("10 20", 0)
    assert run(factor=3, entry=1) == ("4 7", 1)


def test_an_install_that_cannot_be_written_uses_the_home_or_nothing(run, tmp_path):
    (tmp_path / "__pycache__").touch()  # a file in the folder's place stops even root
    (tmp_path / "home").touch()
    assert run() == ("10 20", 1)
    (tmp_path / "home").unlink()
    assert run() == ("10 20", 1)
    assert run() == ("10 20", 0)


def test_building_and_loading_do_not_import_numba(tmp_path):
    (tmp_path / "texts.jsonl").write_text('{"text": "one two three four"}\n' * 20)
    code = """
import sys, tokenmill
from tokenmill.cli.app import create_app
create_app()
cache = tokenmill.build("texts.jsonl", "cache", tokenizer="bytes", workers=1)
next(iter(tokenmill.Loader(cache, seq_len=8, global_batch_size=2)))
print([name for name in ("numba", "llvmlite") if name in sys.modules])
"""
    assert python(code, tmp_path) == ("[]", 0)


def test_the_sample_compiles_all_that_the_quality_rules_need(tmp_path):
    code = """
import gc, tokenmill
from tokenmill.prepare import kernels
from tokenmill.prepare.annotate import shared_pass

def signatures():
    found = (each for each in gc.get_objects() if type(each) is kernels._Kernel)
    return sum(len(each.dispatcher.signatures) for each in found)

def batches(*arguments, batches=shared_pass._batches):
    counts.append(signatures())
    return batches(*arguments)

counts, shared_pass._batches = [], batches
texts = iter(["a", "Café [1] is here.\\r\\n" * 60_000])
cache = tokenmill.build(texts, "cache", tokenizer="bytes", workers=1)
tokenmill.annotate(cache, tokenmill.Quality(), workers=1)
print(counts[0] == signatures() > 0)
"""
    assert python(code, tmp_path)[0] == "True"

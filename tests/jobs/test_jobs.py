"""What every command on the job loop promises: the same bytes, wherever and however it runs."""

import os
import signal
import subprocess
import sys

import pytest
from support import commands
from support.caches import cache_of, snapshot
from support.ray_cluster import confined
from support.token_files import EOS, exported, save, some_documents

import tokenmill
from tokenmill import TokenmillError

DOCUMENTS = some_documents(60) * 2
JOBS = {
    "import": ("import_tokens", "raw", {"format": "raw", "eos_id": EOS, "shard_tokens": 300}),
    "import parquet": ("import_tokens", "parquet", {"format": "parquet", "shard_tokens": 300}),
    "export": ("export_tokens", "cache", {"format": "llmc", "file_tokens": 300}),
    "export rows": (
        "export_tokens",
        "cache",
        {"format": "parquet", "file_tokens": 600, "seq_len": 16, "shuffle": True},
    ),
    "copy": ("copy_cache", "cache", {"where": "tokens > 3", "shard_tokens": 600}),
    "dedup": ("dedup", "cache", {"min_span": 5, "shard_tokens": 600}),
    "reorder": ("reorder", "cache", {"by": "unigram", "shard_tokens": 600}),
}
ONE_PASS = [name for name in JOBS if name.startswith(("import", "export", "copy"))]
pytestmark = pytest.mark.filterwarnings("ignore:The cache has no tokenizer")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    cache_of(folder / "cache", DOCUMENTS, eos_id=EOS, after=(EOS,))
    for format in ("raw", "parquet"):
        save(format, folder / format, DOCUMENTS)
    return folder


def run(name, inputs, out, **options):
    function, source, settings = JOBS[name]
    options = {"workers": 1, "progress": False, **settings, **options}
    return getattr(tokenmill, function)(inputs / source, out, **options)


def straight(name, inputs, folder):
    run(name, inputs, folder / f"straight {name}")
    return snapshot(folder / f"straight {name}")


@pytest.mark.parametrize("name", JOBS)
def test_workers_give_the_same_bytes(name, inputs, tmp_path):
    run(name, inputs, tmp_path / "out", workers=2)
    assert snapshot(tmp_path / "out") == straight(name, inputs, tmp_path)


@pytest.mark.parametrize("name", ONE_PASS)
def test_the_last_task_of_a_job_array_finishes(name, inputs, tmp_path):
    results = [run(name, inputs, tmp_path / "out", share=n, shares=3) for n in (2, 0, 1)]
    assert [result is None for result in results] == [True, True, False]
    assert os.listdir(tmp_path) == ["out"]
    assert snapshot(tmp_path / "out") == straight(name, inputs, tmp_path)


def test_an_array_may_have_more_tasks_than_an_export_has_files(inputs, tmp_path):
    for share in range(3):
        words = "--format=raw", "--out", tmp_path / "a.bin", "--share", share, "--shares=3"
        printed = commands.run("export", inputs / "cache", *words).stdout
        assert ("shares finishes the export" if share else "a.bin") in printed
    assert os.listdir(tmp_path) == ["a.bin"]


@pytest.mark.parametrize("name", ["dedup", "reorder"])
def test_what_cannot_work_is_refused_by_name(name, inputs, tmp_path):
    refusal = {"dedup": "that every task can reach", "reorder": "cannot run as a job array"}
    with pytest.raises(TokenmillError, match=refusal[name]):
        run(name, inputs, "memory://jobs/out", share=0, shares=2)
    with pytest.raises(TokenmillError, match="that every node can reach"):
        run(name, inputs, "memory://jobs/out", executor="ray")
    assert os.listdir(tmp_path) == []


def test_a_killed_export_keeps_its_whole_files(tmp_path):
    cache = cache_of(tmp_path / "cache", some_documents(300), eos_id=EOS)
    words = "export", tmp_path / "cache", "--format=llmc", "--out", tmp_path / "out"
    process = commands.start(*words, "--file-tokens=1")
    commands.wait_until(lambda: list(tmp_path.glob(".tokenmill-*/*.bin"))[3:], process)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    cut, *kept, _ = sorted(tmp_path.glob(".tokenmill-*/*.bin"))
    cut.write_bytes(cut.read_bytes()[:-2])
    times = {path.name: path.stat().st_mtime_ns for path in kept}
    exported(cache, tmp_path / "out", "llmc", file_tokens=1)
    assert {name: (tmp_path / "out" / name).stat().st_mtime_ns for name in times} == times
    exported(cache, tmp_path / "straight", "llmc", file_tokens=1)
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "straight")


@pytest.mark.alone
def test_ray_gives_the_same_bytes(inputs, tmp_path):
    script = f"""
import ray, tokenmill

ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=10**8)
for name, (function, source, settings) in {JOBS!r}.items():
    getattr(tokenmill, function)(f"{inputs}/{{source}}", name, executor="ray", **settings)
"""
    env = confined(tmp_path / "home")
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=env, check=True)
    for name in JOBS:
        assert snapshot(tmp_path / name) == straight(name, inputs, tmp_path)

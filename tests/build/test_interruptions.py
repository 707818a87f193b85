"""Real processes, killed part-way."""

import gzip
import os
import resource
import signal

import psutil
import pytest
from support.caches import sentences, snapshot, write_jsonl
from support.commands import receipts, run, start, wait_until, wait_until_gone, written

import tokenmill
from tokenmill import TokenmillError

SETTINGS = ("--tokenizer", "bytes", "--shard-bytes", 4000, "--no-progress")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("data") / "a.jsonl", sentences(5000))


@pytest.fixture(scope="module")
def expected(source, tmp_path_factory):
    out = tmp_path_factory.mktemp("straight")
    tokenmill.build(source, out, tokenizer="bytes", shard_bytes=4000, workers=1)
    return snapshot(out)


def ctrl_c(parent, workers):
    for process in (*workers, parent):
        process.send_signal(signal.SIGINT)


@pytest.mark.parametrize(
    ("interrupt", "message"),
    [
        (lambda parent, workers: parent.kill(), ""),
        (lambda parent, workers: parent.terminate(), ""),
        (lambda parent, workers: workers[0].kill(), "A worker process died, ended by SIGKILL"),
        (ctrl_c, ""),
    ],
    ids=["kill", "terminate", "dead worker", "ctrl-c"],
)
def test_a_rerun_keeps_the_work_and_gives_the_same_bytes(
    source, expected, tmp_path, interrupt, message
):
    command = ("build", source, "--out", tmp_path, *SETTINGS)
    process = start(*command, "--workers", 2, preexec_fn=answer_ctrl_c)
    wait_until(lambda: len(receipts(tmp_path)) >= 6, process)
    workers = psutil.Process(process.pid).children()
    assert len(workers) == 2
    interrupt(process, workers)
    _, errors = process.communicate()
    wait_until_gone(workers)
    assert process.returncode != 0
    assert message in errors
    assert "Traceback" not in errors
    with pytest.raises(TokenmillError, match="not finished"):
        tokenmill.open_cache(tmp_path)

    before, committed = written(tmp_path), len(receipts(tmp_path))
    tokenmill.build(source, tmp_path, tokenizer="bytes", shard_bytes=4000, workers=1)
    assert len(before & written(tmp_path)) == committed
    assert snapshot(tmp_path) == expected


def answer_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it


def test_another_plan_is_refused_while_one_is_unfinished(source, tmp_path):
    process = start("build", source, "--out", tmp_path, *SETTINGS, "--workers", 1)
    wait_until(lambda: receipts(tmp_path), process)
    process.kill()
    process.communicate()
    settings = {"tokenizer": "bytes", "shard_bytes": 4000, "workers": 1}
    with pytest.raises(TokenmillError, match=r"unfinished cache.*line_ends"):
        tokenmill.build(source, tmp_path, line_ends=True, **settings)
    with pytest.raises(TokenmillError, match="source files differ"):
        tokenmill.build(["other text"], tmp_path, **settings)
    assert len(tokenmill.build(["other text"], tmp_path, overwrite=True, **settings)) == 1
    assert len(written(tmp_path)) == 1


def test_one_compressed_file_resumes_at_its_last_shard(tmp_path):
    plain = write_jsonl(tmp_path / "a.jsonl", [text * 100 for text in sentences(2000)])
    (source := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(plain.read_bytes(), 1))
    command = ("build", source, "--out", out := tmp_path / "out", *SETTINGS)
    process = start(*command, "--workers", 1)
    wait_until(lambda: len(receipts(out)) >= 2, process)
    process.kill()
    process.communicate()
    before, committed = written(out), len(receipts(out))
    run(*command, "--workers", 2)
    assert len(before & written(out)) == committed < len(written(out))
    tokenmill.build(source, tmp_path / "straight", tokenizer="bytes", shard_bytes=4000, workers=1)
    assert snapshot(out) == snapshot(tmp_path / "straight")


def test_a_disk_that_takes_no_more(source, expected, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (7000, 7000))

    command = ("build", source, "--out", tmp_path, *SETTINGS, "--workers", 2)
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    failed = run(*command, ok=False, preexec_fn=limit, env=env)
    assert "Cannot write the cache" in failed.stderr
    with pytest.raises(TokenmillError, match="not finished"):
        tokenmill.open_cache(tmp_path)
    tokenmill.build(source, tmp_path, tokenizer="bytes", shard_bytes=4000, workers=1)
    assert snapshot(tmp_path) == expected


@pytest.mark.parametrize("flags", [(), ("--overwrite",)])
def test_eight_ranks_build_at_once_and_one_is_killed(source, expected, tmp_path, flags):
    if flags:
        tokenmill.build(["something older"], tmp_path, tokenizer="bytes")
    command = ("build", source, "--out", tmp_path, *SETTINGS, "--workers", 1, *flags)
    victim, *others = [start(*command) for _ in range(8)]
    wait_until(lambda: list(tmp_path.glob("train/*.ds"))[3:], others[0])
    victim.kill()
    victim.communicate()
    for process in others:
        output, errors = process.communicate()
        assert process.returncode == 0, errors
        assert "5,000 documents" in output
    assert snapshot(tmp_path) == expected


def test_a_job_array_with_a_task_killed_and_rerun(source, expected, tmp_path):
    def command(share):
        return ("build", source, "--out", tmp_path, *SETTINGS, "--share", share, "--shares", 3)

    victim = start(*command(1))
    wait_until(lambda: receipts(tmp_path), victim)
    victim.kill()
    victim.communicate()
    for process in [start(*command(share), "--workers", 1) for share in (0, 2)]:
        assert "The last of the 3 shares finishes" in process.communicate()[0]
    assert "5,000 documents" in run(*command(1)).stdout
    assert snapshot(tmp_path) == expected

import os

import pytest
from support.token_files import put

from tokenmill.prepare.jobs.executors.base import usable_cores


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("", {}, 64),
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/job/step", {"job/cpu.max": "400000 100000", "job/step/cpu.max": "max 100000"}, 4),
        ("3:cpu,cpuacct:/docker/unseen", v1("cpu,cpuacct", 200000), 2),
        ("3:cpuacct,cpu:/pod", v1("cpu", -1) | v1("cpu/pod", 50000), 1),
        ("3:cpu:/\n2:cpuset:/other", v1("cpu", -1) | v1("cpu/other", 50000), 64),
    ],
)
def test_a_cpu_quota_limits_the_workers(tmp_path, monkeypatch, own, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    put(tmp_path / "proc/self/cgroup", own.encode())
    for name, text in files.items():
        put(tmp_path / "sys/fs/cgroup" / name, text.encode())
    assert usable_cores(tmp_path) == cores

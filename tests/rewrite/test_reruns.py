"""What both rewrites promise: the input is safe, and a killed run goes on."""

import inspect
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest
from support.caches import cache_of, sentences, snapshot, write_jsonl

import tokenmill
from tokenmill import TokenmillError
from tokenmill.cli import making
from tokenmill.cli.flags import with_flags
from tokenmill.storage.home import home

SETTINGS = {
    "dedup": {"min_span": 24, "against_splits": True, "memory": 640_000, "shard_tokens": 10_000},
    "reorder": {"by": "unigram", "shard_tokens": 10_000},
}
OTHER = {"dedup": {"min_span": 25}, "reorder": {"descending": True}}


class Killed(BaseException):
    pass


def build(folder, name="text.jsonl"):
    path = write_jsonl(folder / name, sentences(200) + sentences(20))
    options = {"validation_fraction": 0.1, "workers": 1, "progress": False, "overwrite": True}
    tokenmill.build(path, folder / "cache", tokenizer="bytes", **options)
    return folder / "cache"


def run(command, source, out, **options):
    settings = {"workers": 1, "progress": False, **SETTINGS[command], **options}
    return getattr(tokenmill, command)(source, out, **settings)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = build(tmp_path_factory.mktemp("source"))
    before = snapshot(path)
    yield path
    assert snapshot(path) == before


@pytest.fixture(scope="module", params=SETTINGS)
def command(request):
    return request.param


@pytest.fixture(scope="module")
def expected(command, source, tmp_path_factory):
    run(command, source, out := tmp_path_factory.mktemp("expected"))
    assert not (out / ".unfinished").exists()
    return snapshot(out)


def renames(action, *, kill_at=None):
    """Run an action, and list the files that it puts in place. It may die before one of them."""
    done, real = [], os.replace

    def replace(old, new):
        if len(done) == kill_at:
            raise Killed
        done.append(os.fspath(new))
        real(old, new)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", replace)
        if kill_at is None:
            action()
        else:
            with pytest.raises(Killed):
                action()
    return done


def test_a_run_that_dies_at_any_stage_keeps_its_work(command, source, expected, tmp_path):
    total = len(renames(lambda: run(command, source, tmp_path / "whole")))
    for point in range(total - 1, 0, -9):
        out = tmp_path / str(point)
        renames(lambda out=out: run(command, source, out), kill_at=point)
        with pytest.raises(TokenmillError, match="not finished"):
            tokenmill.open_cache(out)
        rest = renames(lambda out=out: run(command, source, out))
        assert snapshot(out) == expected
        assert len(rest) <= total - point + 10


def test_sigkill_then_a_rerun_with_other_resources_leaves_no_spill(
    command, source, expected, tmp_path
):
    out, spill = tmp_path / "out", tmp_path / "spill"
    flags = [
        f"--{k.replace('_', '-')}={v}".removesuffix("=True") for k, v in SETTINGS[command].items()
    ]
    words = [sys.executable, "-m", "tokenmill", command, source, "--out", out, *flags]
    with subprocess.Popen([*words, "--workers=2", f"--spill-dir={spill}"]) as process:
        while not any(files for _, _, files in os.walk(spill)):
            assert process.poll() is None
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    done = subprocess.run([*words, "--workers=1"], capture_output=True, text=True, check=True)
    assert "train: " in done.stdout
    assert snapshot(out) == expected
    assert snapshot(spill) == {}


def test_a_damaged_spill_file_of_any_kind_is_made_again(command, source, expected, tmp_path):
    names = renames(lambda: run(command, source, tmp_path / "whole"))
    spilled = {os.path.dirname(name): n for n, name in enumerate(names) if name[-1].isdigit()}
    assert spilled
    for point in spilled.values():
        out = tmp_path / str(point)
        damaged = renames(lambda out=out: run(command, source, out), kill_at=point + 1)[-1]
        if os.path.exists(damaged):
            Path(damaged).write_bytes(b"\xff" * os.path.getsize(damaged))
        run(command, source, out)
        assert snapshot(out) == expected


def test_the_tasks_of_a_job_array_may_run_together_or_in_turn(source, tmp_path):
    def task(out, share):
        return run("dedup", source, tmp_path / out, share=share, shares=3)

    run("dedup", source, tmp_path / "alone")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(task, ["together"] * 3, range(3)))
    done = renames(lambda: task("in-turn", 1))
    assert renames(lambda: task("in-turn", 0)) == []
    assert snapshot(tmp_path / "together") == snapshot(tmp_path / "alone")
    assert snapshot(tmp_path / "in-turn") == snapshot(tmp_path / "alone")
    runs = [Path(name).name for name in done if "spans-0/10000/hashes" in name]
    own = [name for name in runs if name.isdigit() and int(name) % 3 == 1]
    assert own and runs[1 : len(own) + 1] == own  # its share comes first


def test_several_runs_at_once_make_one_cache(command, source, expected, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        caches = list(pool.map(lambda _: run(command, source, tmp_path / "out"), range(3)))
    assert len({cache.fingerprint for cache in caches}) == 1
    assert snapshot(tmp_path / "out") == expected


def test_a_finished_output_is_reused_or_refused(command, expected, tmp_path):
    source, out = build(tmp_path), tmp_path / "out"
    run(command, source, out)
    moved = source.rename(tmp_path / "moved")
    assert renames(lambda: run(command, moved, out)) == []
    assert snapshot(out) == expected

    with pytest.raises(
        TokenmillError, match=rf"{next(iter(OTHER[command]))} was .* overwrite=True"
    ):
        run(command, moved, out, **OTHER[command])
    renamed = build(tmp_path, "renamed.jsonl")  # the same tokens, from another origin
    with pytest.raises(TokenmillError, match="the input is another cache"):
        run(command, renamed, out)
    assert run(command, renamed, out, overwrite=True).origin(0).file == "renamed.jsonl"


def test_an_unfinished_run_can_be_overwritten_with_other_settings(
    command, source, expected, tmp_path
):
    renames(lambda: run(command, source, tmp_path, **OTHER[command]), kill_at=12)
    with pytest.raises(TokenmillError, match="unfinished cache that does not match"):
        run(command, source, tmp_path)
    run(command, source, tmp_path, overwrite=True)
    assert snapshot(tmp_path) == expected


def test_nothing_is_written_in_the_input(command, source, tmp_path):
    (tmp_path / "link").symlink_to(source)
    for out in source, source / "inner/out", tmp_path / "link", f"{source}/../cache/":
        with pytest.raises(TokenmillError, match="out= is, or lies inside"):
            run(command, source, out, overwrite=True)
    with pytest.raises(TokenmillError, match="spill_dir= is, or lies inside"):
        run(command, source, tmp_path / "out", spill_dir=source)


def test_an_evaluation_cache_is_an_input_too(source, tmp_path):
    with pytest.raises(TokenmillError, match="out= is, or lies inside"):
        run("dedup", build(tmp_path), source, against=source, overwrite=True)


def test_a_flipped_byte_in_the_input_is_not_copied(command, tmp_path):
    source = build(tmp_path)
    shard = next(source.glob("train/*.ds"))
    shard.write_bytes(b"?" + shard.read_bytes()[1:])
    with pytest.raises(TokenmillError, match=f"{shard.name} does not match its checksum"):
        run(command, source, tmp_path / "out")
    with pytest.raises(TokenmillError, match=f"{shard.name} does not match its checksum"):
        run(command, tokenmill.open_cache(source, verify_checksums=False), tmp_path / "out")


def test_a_spill_folder_that_cannot_be_written_is_named(command, source, expected, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(TokenmillError, match="spill_dir="):
        run(command, source, tmp_path / "out", spill_dir=tmp_path / "file")
    run(command, source, tmp_path / "out")
    assert snapshot(tmp_path / "out") == expected


def test_each_flag_is_a_keyword_with_the_same_default(command):
    def defaults(function):
        return {name: p.default for name, p in inspect.signature(function).parameters.items()}

    flags = with_flags(getattr(making, command))
    assert defaults(flags) == defaults(getattr(tokenmill, command))


def test_a_rerun_may_name_the_evaluation_caches_in_another_order(source, tmp_path):
    held_out = [
        cache_of(tmp_path / name, [document.tolist()[:-1] * times])
        for name, document, times in zip("ab", tokenmill.open_cache(source), (1, 300), strict=False)
    ]
    names = renames(lambda: run("dedup", source, tmp_path / "whole", against=held_out))
    point = next(
        i for i, name in enumerate(names) if name.endswith("spans-0/10000/hashes/level-0/1")
    )
    renames(lambda: run("dedup", source, tmp_path / "out", against=held_out), kill_at=point)
    run("dedup", source, tmp_path / "out", against=held_out[::-1])
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "whole")


def test_both_caches_may_be_at_urls(command, source, expected):
    files, root = fsspec.filesystem("memory"), f"/rewrite-{command}"
    files.put(str(source), f"{root}/in", recursive=True)
    run(command, f"memory:/{root}/in", f"memory:/{root}/out")
    found = {
        name.removeprefix(f"{root}/out/"): files.cat(name) for name in files.find(f"{root}/out")
    }
    assert found == {name: data for name, data in expected.items() if data is not None}
    assert not list(home().glob("*spill*"))
    with pytest.raises(TokenmillError, match="out= is, or lies inside"):
        run(command, f"memory:/{root}/in", f"memory:/{root}/in/out")

"""Two different commands that overwrite one folder at the same time."""

import os
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.caches import sentences, snapshot, write_jsonl
from support.token_files import EOS, put, save, some_documents

import tokenmill
from tokenmill import TokenmillError
from tokenmill.cache.writing.lease import LEASE, lease
from tokenmill.storage.local import LocalFolder

OPTIONS = {"overwrite": True, "workers": 1, "progress": False}
BUILD = {"tokenizer": "bytes", "shard_bytes": 1500, **OPTIONS}
IMPORT = {"format": "raw", "eos_id": EOS, **OPTIONS}
# Each takes the folder of inputs, the output, and which of three variants to make.
COMMANDS = {
    "settings": lambda at, out, n: tokenmill.build(
        at / "0/a.jsonl", out, clean=[f"min-length:{n + 1}0"], **BUILD
    ),
    "files of one name": lambda at, out, n: tokenmill.build(at / f"{n}/a.jsonl", out, **BUILD),
    "import": lambda at, out, n: tokenmill.import_tokens(
        at / "raw", out, shard_tokens=200 + 50 * n, **IMPORT
    ),
    "dedup": lambda at, out, n: tokenmill.dedup(at / "cache", out, min_span=20 + n, **OPTIONS),
    "reorder": lambda at, out, n: tokenmill.reorder(
        at / "cache", out, by="random", seed=n, shard_tokens=2000, **OPTIONS
    ),
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    for n in range(3):
        write_jsonl(folder / f"{n}/a.jsonl", sentences(30, seed=n))
    tokenmill.build(folder / "0/a.jsonl", folder / "cache", **BUILD)
    save("raw", folder / "raw", some_documents())
    return folder


class Turns:
    """Lets one thread run at a time, and picks the next at random at each change to a file."""

    def __init__(self, seed):
        self.random, self.changed = random.Random(seed), threading.Condition()
        self.odds = self.random.choice([0.03, 0.15, 0.5])
        self.turn, self.running, self.own = 0, {0, 1}, threading.local()

    def wait(self):
        self.changed.notify_all()
        self.changed.wait_for(lambda: self.turn == self.own.number)

    def before(self, function, *, always=False):
        def switching(*arguments, **keywords):
            if hasattr(self.own, "number"):
                with self.changed:
                    if len(self.running) == 2 and (always or self.random.random() < self.odds):
                        self.turn = 1 - self.turn
                    self.wait()
            return function(*arguments, **keywords)

        return switching

    def run(self, number, action):
        self.own.number = number
        with self.changed:
            self.wait()
        try:
            return action(number)
        except TokenmillError as error:
            return error
        finally:
            with self.changed:
                self.running.remove(number)
                self.turn = 1 - number
                self.changed.notify_all()


def race(seed, action):
    turns = Turns(seed)
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(2) as pool:
        for name in ("replace", "link", "unlink", "rmdir"):
            patch.setattr(os, name, turns.before(getattr(os, name)))
        patch.setattr("time.sleep", turns.before(lambda _: None, always=True))
        return list(pool.map(lambda number: turns.run(number, action), range(2)))


def finished(folder):
    return {k: v for k, v in snapshot(folder).items() if v and not k.startswith(".unfinished")}


@pytest.mark.parametrize("name", COMMANDS)
def test_one_wins_and_any_loser_is_told_why(name, inputs, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    command = COMMANDS[name]
    for n in range(3):
        command(inputs, tmp_path / f"alone-{n}", n)
    losses = 0
    for seed in range(15):
        out = tmp_path / str(seed)
        if seed % 3:  # over a third cache, or over the one that a rival wants
            shutil.copytree(tmp_path / f"alone-{seed % 3}", out)
        results = race(seed, lambda n, out=out: command(inputs, out, n))
        errors = [str(result) for result in results if isinstance(result, TokenmillError)]
        assert all("at the same time, and has taken it over" in e for e in errors), (seed, errors)
        winners = [n for n in range(2) if isinstance(results[n], tokenmill.Cache)]
        assert finished(out) in [finished(tmp_path / f"alone-{n}") for n in winners], seed
        losses += len(errors)
    assert losses


def test_ranks_that_overwrite_with_the_same_list_all_succeed(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    tokenmill.build(sentences(30), tmp_path / "alone", **BUILD)
    for seed in range(12):
        out = tmp_path / str(seed)
        results = race(seed, lambda _, out=out: tokenmill.build(sentences(30), out, **BUILD))
        assert [type(result) for result in results] == [tokenmill.Cache] * 2, (seed, results)
        assert finished(out) == finished(tmp_path / "alone")


def test_a_lease_outlasts_a_slow_holder_but_not_a_dead_one(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.cache.writing.lease._SECONDS_TO_EXPIRE", 1.0)
    with ThreadPoolExecutor(1) as pool, lease(LocalFolder(tmp_path)):
        waiting = pool.submit(tokenmill.build, ["some text"], tmp_path, **BUILD)
        with pytest.raises(TimeoutError):
            waiting.result(timeout=2.5)
    assert len(waiting.result()) == 1
    before = snapshot(tmp_path)
    put(tmp_path / LEASE, b"left by a kill")
    tokenmill.build(["some text"], tmp_path, **BUILD)
    assert snapshot(tmp_path) == before

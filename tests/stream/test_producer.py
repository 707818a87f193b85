"""The background thread: errors, warnings, memory, and ways of leaving a loop."""

import gc
import itertools
import os
import signal
import subprocess
import sys
import threading
import tracemalloc
import warnings
from collections import Counter

import numpy as np
import psutil
import pytest
from support.caches import sentences, write_jsonl
from support.streams import loader_of, one_pass, plain, producers, stream_of, write_corpus

import tokenmill
from tokenmill import TokenmillError, TokenmillWarning
from tokenmill.load.run import prefetch
from tokenmill.stream import inputs, sampler
from tokenmill.tokenization.backends.backend import Backend
from tokenmill.tokenization.encoder import Encoder, EngineMismatch


def open_sources(folder):
    return [file for file in psutil.Process().open_files() if str(folder) in file.path]


def test_the_next_window_is_made_while_this_one_is_used(data, texts):
    seen = []
    watch = tokenmill.CleaningFunction(
        lambda record: seen.append(len(record["text"])) or record["text"], name="watch", version=1
    )
    write_corpus(data, [4] * 26)
    batches = iter(loader_of(stream_of(data, clean=watch, window_tokens=2000)))
    next(batches)
    for thread in producers():
        thread.join()
    assert 4000 < sum(seen) < 9000  # two windows of six


def test_leaving_a_loop_leaves_no_thread_and_no_open_file(data):
    write_corpus(data, [1, 1])
    for name in ("a", "b"):
        write_jsonl(data / f"{name}.jsonl", ["some text " * 100] * 2500)
    loader = loader_of(stream_of(data, window_tokens=2**20, open_files=8), epochs=None)
    gc.disable()
    try:
        next(iter(loader))
        assert not producers() + open_sources(data)
        for _ in loader:
            assert producers() or open_sources(data)
            break
        assert not producers() + open_sources(data)
        loader.seek(0)
        with pytest.raises(ZeroDivisionError):
            for _ in loader:
                raise ZeroDivisionError
        assert not producers() + open_sources(data)
    finally:
        gc.enable()


@pytest.fixture
def ctrl_c():
    """A process that was started in the background ignores the signal."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: os.kill(os.getpid(), signal.SIGINT)
    signal.signal(signal.SIGINT, before)


def test_a_stuck_source_does_not_hold_up_the_caller(monkeypatch, ctrl_c):
    monkeypatch.setattr(prefetch, "_JOIN_SECONDS", 0.01)
    release = threading.Event()

    def documents():
        yield "some text"
        ctrl_c()
        release.wait()

    with pytest.raises(KeyboardInterrupt):
        list(loader_of(stream_of(documents())))
    release.set()
    for thread in producers():
        thread.join()


def test_ctrl_c_stops_a_window_that_would_never_be_full(ctrl_c):
    def documents():
        yield "some text"
        ctrl_c()
        yield from itertools.repeat(" " * 10**5)

    with pytest.raises(KeyboardInterrupt):
        list(loader_of(stream_of(documents())))
    assert not producers()


def test_a_process_exits_in_the_middle_of_a_loop(data):
    write_jsonl(data / "a.jsonl", ["some text " * 100] * 9000)
    script = f"""
import tokenmill
stream = tokenmill.Stream({str(data)!r}, tokenizer="bytes", window_tokens=2**22)
batches = iter(tokenmill.Loader(stream, seq_len=64, global_batch_size=4, epochs=None))
print(next(batches)["input_ids"].shape)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "(4, 64)\n", "")


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("threads", [1, 2])
def test_a_fork_in_the_middle_of_a_loop(data, monkeypatch, threads):
    monkeypatch.setattr(inputs, "_tokenizing_threads", lambda *_: threads)
    write_jsonl(data / "a.jsonl", [text * 20 for text in sentences(1400)])  # several blocks
    stream = stream_of(data, window_tokens=2**19, clean="join:2")  # the file stays open
    options = {"seq_len": 1024, "global_batch_size": 64}

    def digests(batches):
        return [hash(batch["input_ids"].tobytes()) for batch in batches]

    straight = digests(loader_of(stream, **options))
    batches = iter(loader_of(stream, **options))
    next(batches)
    if not (child := os.fork()):
        code = 1
        try:
            signal.alarm(60)
            code = int(
                [digests(batches), digests(loader_of(stream, **options))]
                != [straight[1:], straight]
            )
        finally:
            os._exit(code)
    assert os.waitpid(child, 0)[1] == 0
    assert digests(batches) == straight[1:]


def test_two_loops_over_one_stream(data, texts):
    stream = stream_of(data)
    for one, other in zip(loader_of(stream), loader_of(stream), strict=True):
        assert np.array_equal(one["input_ids"], other["input_ids"])


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_memory_stays_level_without_the_garbage_collector(data, packing):
    write_jsonl(data / "a.jsonl", ["some text " * 100] * 300)
    stream = stream_of(data, window_tokens=2**17)
    loader = loader_of(stream, seq_len=1024, epochs=12, packing=packing)
    gc.disable()
    tracemalloc.start()
    try:
        used = [tracemalloc.get_traced_memory()[0] for _ in loader]
    finally:
        tracemalloc.stop()
        gc.enable()
    assert min(used[-50:]) < max(used[:50]) + 2**20  # the windows add up to 7 MB


def with_a_bad_line(data, line=341):
    lines = write_jsonl(data / "a.jsonl", sentences(500)).read_text().splitlines()
    lines[line - 1] = lines[line - 1][:-4]
    (data / "a.jsonl").write_text("\n".join(lines))


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_bad_record_is_named_and_can_be_skipped_from_the_saved_state(data, shuffle):
    with_a_bad_line(data)
    loader, before = loader_of(stream_of(data), shuffle=shuffle), []
    with pytest.raises(TokenmillError, match=r"a\.jsonl, line 341: .*on_error='skip'"):
        for batch in loader:
            before.append(batch)
    stream = stream_of(data, on_error="skip")
    skipping = loader_of(stream, shuffle=shuffle)
    skipping.load_state_dict(loader.state_dict())
    with pytest.warns(TokenmillWarning, match=r"bad record of .*a\.jsonl"):
        after = plain(skipping)
        assert stream.dropped == {"bad record": 1}
        assert before
        assert plain(before) + after == plain(loader_of(stream, shuffle=shuffle))


@pytest.fixture
def two_threads(monkeypatch):
    """Makes the streams that follow tokenize on two threads, as large ones do."""
    return lambda: monkeypatch.setattr(inputs, "_tokenizing_threads", lambda *_: 2)


def test_two_threads_give_the_same_batches_and_states(data, texts, two_threads):
    def run():
        loader = loader_of(stream_of(data), epochs=2)
        return [(plain([batch]), loader.state_dict()) for batch in loader]

    expected = run()
    two_threads()
    assert run() == expected
    next(iter(loader_of(stream_of(data))))
    assert not producers() + open_sources(data)


@pytest.mark.parametrize("fault", ["record", "file"])
def test_two_threads_fail_at_the_same_step(data, two_threads, fault):
    with_a_bad_line(data, line=341 if fault == "record" else 500)
    if fault == "file":
        (data / "b.jsonl.gz").write_bytes(b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\x03\xab")

    def run():
        stream, batches = stream_of(data, on_error="stop" if fault == "record" else "skip"), []
        with warnings.catch_warnings(action="ignore"), pytest.raises(TokenmillError) as error:
            batches.extend(loader_of(stream, shuffle=False))
        return plain(batches), str(error.value)

    expected = run()
    two_threads()
    assert expected[0]
    assert run() == expected


def test_an_error_past_the_end_of_the_run_is_never_raised(data):
    with_a_bad_line(data, line=40)
    assert len(list(loader_of(stream_of(data), shuffle=False, steps=3))) == 3


def test_damage_is_never_skipped(data, texts):
    (data / "z.jsonl.gz").write_bytes(b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\x03\xab")
    with pytest.raises(TokenmillError, match=r"z\.jsonl\.gz: it is truncated"):
        list(loader_of(stream_of(data, on_error="skip")))


def test_an_error_of_the_callers_own_iterable_reaches_the_loop():
    def documents():
        yield "some text"
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        list(loader_of(stream_of(documents())))


def test_text_on_which_the_engines_differ_is_redone(data, texts, monkeypatch):
    encode = Encoder.encode

    def quarrel(self, texts, **options):
        if self._checked and any(text.startswith("B") for text in texts):
            raise EngineMismatch("They differ.")
        return encode(self, texts, **options)

    monkeypatch.setattr(Encoder, "encode", quarrel)
    with pytest.warns(TokenmillWarning, match="redone with the reference") as caught:
        assert one_pass(stream_of(data)) == Counter(texts)
    assert len(caught) == 1


@pytest.mark.parametrize(("training", "warned"), [(0, 1), (100, 0)])
def test_waiting_is_warned_about_once(data, texts, monkeypatch, training, warned):
    class Clock:
        """Each window takes a second to arrive."""

        now = 0

        def monotonic(self):
            self.now += 1
            return self.now

    clock = Clock()
    monkeypatch.setattr(sampler, "time", clock)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in loader_of(stream_of(data)):
            clock.now += training
    assert sum("has waited for the stream" in str(each.message) for each in caught) == warned


@pytest.mark.parametrize(
    ("stream", "loader", "message"),
    [
        ({"window_tokens": 0}, {}, "window_tokens must be"),
        ({"open_files": 1.5}, {}, "open_files must be"),
        ({"shard": 1}, {}, "shard must be"),
        ({"on_error": "ignore"}, {}, "on_error must be"),
        ({"validation_fraction": 1}, {}, "validation_fraction must be"),
        ({"tokenizer": None}, {}, "Name a tokenizer"),
        ({"tokenizer": None, "ids_field": "ids"}, {}, "vocab_size"),
        ({"ids_field": "ids", "clean": "lowercase"}, {}, "no text to clean"),
        ({"ids_field": "ids"}, {"packing": tokenmill.SentencePairs()}, "no lines"),
        ({"split": "test"}, {}, "no split 'test'"),
        ({"shard": True}, {}, "Pass steps=N"),
        ({"shard": True}, {"epochs": None}, "Pass steps=N"),
        ({}, {"packing": tokenmill.Windows(stride=64)}, "must overlap"),
    ],
)
def test_refusals_at_construction(data, texts, stream, loader, message):
    with pytest.raises(TokenmillError, match=message):
        loader_of(stream_of(data, **stream), **loader)


def test_refusals_before_the_first_batch(data):
    write_jsonl(data / "a.jsonl", ["", " ", "one short text"])
    with pytest.raises(TokenmillError, match=r"has 1 rows .* less than one global batch of 12"):
        next(iter(loader_of(stream_of(data))))
    with pytest.raises(TokenmillError, match=r"no document \(left out: empty: 2, min-length:99: 1"):
        next(iter(loader_of(stream_of(data, clean="min-length:99"), epochs=None)))
    with pytest.raises(TokenmillError, match="Rank 1's share of the source holds no document"):
        next(iter(loader_of(stream_of(data, shard=True), steps=1, rank=1, world_size=2)))
    (data / "a.jsonl").write_text("\n")
    with pytest.raises(TokenmillError, match="holds no document"):
        next(iter(loader_of(stream_of(data), steps=1)))


def test_a_stream_has_no_random_access(data, texts):
    loader = loader_of(stream_of(data))
    asks = (loader.__getitem__, loader.trace, loader.find, lambda _: loader.counts())
    for ask in (*asks, lambda step: loader.usage(before=step)):
        with pytest.raises(TokenmillError, match="read in order"):
            ask(0)
    with pytest.raises(TypeError, match="no known length"):
        len(loader)
    assert "3 files" in repr(loader)


def test_a_finished_stream_frees_its_tokenizer_without_a_garbage_collection(data, texts):
    def engines():
        return sum(issubclass(type(each), Encoder | Backend) for each in gc.get_objects())

    gc.collect()
    before = engines()
    gc.disable()
    try:
        one_pass(stream_of(data))
        assert engines() <= before
    finally:
        gc.enable()

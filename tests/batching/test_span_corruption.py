"""SpanCorruption, against T5's arithmetic and a slow reader that undoes it."""

import json
import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.caches import cache_of, sentences, write_jsonl
from support.commands import run

import tokenmill
from tokenmill import Loader, SpanCorruption, Stage, TokenmillError

PAD, EOS, FIRST = 0, 1, 100
SENTINELS = list(range(99, 1, -1))
OBJECTIVE = SpanCorruption(sentinels=SENTINELS)


def numbered(path, lengths, masked=False):
    documents = np.split(FIRST + np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    masks = [document % 3 > 0 for document in documents] if masked else None
    return cache_of(path, documents, masks=masks, eos_id=EOS, pad_id=PAD)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("t5"), np.random.RandomState(0).randint(1, 200, 200))


def undone(batch):
    """Each row's tokens, and the lengths of its corrupted spans."""
    for row, mask, labels in zip(
        *map(batch.get, ("input_ids", "attention_mask", "labels")), strict=True
    ):
        inputs, labels, spans = row[: mask.sum()].tolist(), labels[labels != -100].tolist(), {}
        assert (row[mask == 0] == PAD).all()
        assert inputs[-1:] == labels[-1:] == [EOS] * bool(inputs)
        for token in labels[:-1]:
            if token in SENTINELS:
                spans[token] = span = []
            else:
                span.append(token)
        assert list(spans) == [i for i in inputs if i in SENTINELS] == SENTINELS[: len(spans)]
        yield [i for t in inputs[:-1] for i in spans.get(t, [t])], list(map(len, spans.values()))


@given(
    lengths=st.lists(st.integers(1, 60), min_size=1, max_size=8),
    seq_len=st.integers(3, 40),
    density=st.sampled_from([0.01, 0.15, 0.5, 0.9]),
    mean=st.sampled_from([1, 3, 8.5]),
    packing=st.sampled_from(["concat", "best_fit", "split"]),
)
def test_undoing_an_epoch_gives_every_token_once(
    tmp_path_factory, lengths, seq_len, density, mean, packing
):
    cache = numbered(tmp_path_factory.mktemp("undo") / "c", lengths)
    objective = SpanCorruption(noise_density=density, mean_span_length=mean, sentinels=SENTINELS)
    options = {"objective": objective, "packing": packing, "drop_last": False}
    loader, seen = Loader(cache, seq_len=seq_len, global_batch_size=3, **options), []
    for step, batch in enumerate(loader):
        assert batch["input_ids"].shape == (3, seq_len) == (3, loader.seq_len)
        for (ids, spans), traced in zip(undone(batch), loader.trace(step), strict=True):
            assert ids == [i for p in traced for i in cache[p.document][p.start :][: p.length]]
            if (size := len(ids)) > 1:
                assert sum(spans) == min(max(round(size * density), 1), size - 1)
                assert min(spans) > 0
            seen += ids
    assert sorted(seen) == list(range(FIRST, FIRST + sum(lengths)))


def test_the_lengths_are_those_of_t5(cache):
    batch = Loader(cache, seq_len=512, global_batch_size=4, objective=OBJECTIVE, shuffle=False)[0]
    shapes = {name: array.shape[1] for name, array in batch.items()}
    assert shapes == {"input_ids": 512, "attention_mask": 512, "labels": 114}
    assert {(len(ids), len(s), sum(s)) for ids, s in undone(batch)} == {(568, 28, 85)}


def test_all_ways_to_cut_a_row_are_equally_likely(tmp_path):
    objective = SpanCorruption(noise_density=0.5, mean_span_length=1.6, sentinels=SENTINELS)
    options = {"seq_len": 9, "global_batch_size": 7200, "steps": 1, "objective": objective}
    rows = Loader(numbered(tmp_path, [10]), **options)[0]["input_ids"]
    counts = Counter(map(tuple, rows.tolist())).values()
    assert len(counts) == 6 * 6  # five kept tokens in three spans, and five corrupted ones
    assert 150 < min(counts) <= max(counts) < 250


def test_ranks_stages_and_states(cache):
    stages = [Stage(cache, seq_len=32, steps=20), Stage(cache, seq_len=64, epochs=1)]
    loader = Loader(stages, global_batch_size=4, objective=OBJECTIVE, drop_last=False)
    seen = [i for batch in loader for ids, _ in undone(batch) for i in ids]
    assert sorted(seen) == list(range(FIRST, FIRST + cache.num_tokens))
    for step in (3, -1):
        parts = [loader.for_rank(rank, 4)[step]["labels"] for rank in range(4)]
        assert (np.concatenate(parts) == loader[step]["labels"]).all()
    options = {"seq_len": 32, "global_batch_size": 4}
    pair = Loader(cache, **options), Loader(cache, objective=OBJECTIVE, **options)
    for saved, other in (pair, pair[::-1]):
        with pytest.raises(TokenmillError, match="row length for span corruption was"):
            other.load_state_dict(saved.state_dict())


def test_unscored_tokens_still_reach_the_decoder(tmp_path):
    options = {"seq_len": 32, "global_batch_size": 4, "objective": OBJECTIVE, "packing": "concat"}
    plain = Loader(numbered(tmp_path / "a", [50] * 9), **options)[0]["labels"]
    batch = Loader(numbered(tmp_path / "b", [50] * 9, masked=True), **options)[0]
    text = plain >= FIRST
    assert (batch["labels"][text] == np.where(plain % 3, plain, -100)[text]).all()
    assert (batch["decoder_input_ids"][:, 1:] == np.maximum(plain[:, :-1], PAD)).all()
    assert (batch["decoder_input_ids"][:, 0] == PAD).all()


def test_extras_follow_the_labels(cache):
    options = {"objective": OBJECTIVE, "extras": ["document_ids", "source_ids"], "packing": "split"}
    batch = Loader(cache, seq_len=128, global_batch_size=32, **options)[0]
    labels, ends = batch["labels"], FIRST + np.cumsum([len(ids) for ids in cache])
    text = labels >= FIRST
    assert (batch["document_ids"][text] == ends.searchsorted(labels[text], side="right")).all()
    assert (batch["source_ids"] == np.where(labels == -100, -1, 0)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "shifted"}, "are a decoder's"),
        ({"layout": "varlen"}, "are a decoder's"),
        ({"packing": tokenmill.Windows(stride=8)}, "Windows makes rows"),
        ({"packing": tokenmill.FillInTheMiddle(prefix=2, middle=3, suffix=4)}, "Middle makes rows"),
        ({"seq_len": 2048}, "114 spans, and SpanCorruption has 98"),
        ({"seq_len": 2}, "at least 3"),
        ({"objective": "span_corruption"}, "'<extra_id_0>', since this data has no tokenizer"),
        ({"objective": {"name": "span_corruption", "noise_density": 1}}, "below 1"),
    ],
)
def test_refusals(cache, options, message):
    with pytest.raises(TokenmillError, match=message):
        Loader(cache, **{"seq_len": 32, "global_batch_size": 2, "objective": OBJECTIVE} | options)


def test_a_pretrained_t5_knows_these_batches(tmp_path, hub):
    transformers = pytest.importorskip("transformers")
    from support.training import paragraphs

    from tokenmill.integrations.torch import dataloader

    name, source = hub("google-t5/t5-small"), write_jsonl(tmp_path / "a.jsonl", paragraphs()[:60])
    model = transformers.T5ForConditionalGeneration.from_pretrained(name).requires_grad_(False)

    def first(objective, **options):
        stream = tokenmill.Stream(source, tokenizer=name)
        loader = Loader(stream, seq_len=128, global_batch_size=4, objective=objective, **options)
        return next(iter(dataloader(loader)))

    loss = model(**first(SpanCorruption())).loss
    backwards = SpanCorruption(sentinels=[f"<extra_id_{99 - n}>" for n in range(100)])
    assert loss < 3.5 < model(**first(backwards)).loss
    assert model(**first(SpanCorruption(), transforms=[lambda rows: None])).loss == loss


def test_a_tokenizer_without_sentinels_is_refused(tmp_path):
    stream = tokenmill.Stream(write_jsonl(tmp_path / "a.jsonl", sentences(9)), tokenizer="bytes")
    with pytest.raises(TokenmillError, match="'<extra_id_0>', which is not among"):
        Loader(stream, seq_len=32, global_batch_size=2, objective=SpanCorruption())


def test_show_marks_the_corrupted_spans_of_a_saved_run(tmp_path, hub):
    source = write_jsonl(tmp_path / "a.jsonl", [" ".join(map(str, range(100)))] * 3)
    cache = tokenmill.build(source, tmp_path / "c", tokenizer=hub("google-t5/t5-small"), workers=1)
    loader = Loader(cache, seq_len=48, global_batch_size=1, objective="span_corruption")
    loader.seek(2)
    (state := tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    _, row = run("show", tmp_path / "c", "--state", state).stdout.split("Row 0")
    spans = re.split(r"<extra_id_\d+>", cache.decode(loader[1]["labels"][0, :-1]))[1:]
    assert len(spans) == 3
    assert [each.strip() for each in re.findall("⟦(.*?)⟧", row)] == [s.strip() for s in spans]

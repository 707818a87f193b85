"""Extras and `SourceLosses`, against counts made by decoding."""

import math

import numpy as np
import pytest
from support.caches import cache_of, sentences, write_jsonl

import tokenmill
from tokenmill import CausalLM, Loader, Mixture, SourceLosses, Stage, TokenmillError, Windows

EXTRAS = ["source_ids", "document_ids", "token_bytes"]
LAYOUTS = ["transformers", "varlen", "shifted"]


def built(path, texts, tokenizer="bytes", **options):
    source = write_jsonl(path.with_suffix(".jsonl"), texts)
    return tokenmill.build(source, path, tokenizer=tokenizer, workers=1, progress=False, **options)


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    folder = tmp_path_factory.mktemp("losses")
    return {name: built(folder / name, sentences(n, seed=n)) for name, n in (("b", 40), ("a", 9))}


def targets_of(batch):
    if "labels" in batch:
        return batch["labels"]
    return np.where(batch["targets_segmentation"] > 0, batch["targets"], -100)


def every_token(data, **options):
    """The manual's recipe for evaluation."""
    rows = {"seq_len": 64, "global_batch_size": 4, "packing": Windows(stride=63)}
    return Loader(data, **rows | options, drop_last=False, extras=EXTRAS)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("isolate", [True, False])
def test_the_recipe_for_evaluation_scores_every_token_that_can_be(caches, layout, isolate):
    objective = CausalLM(isolate_documents=isolate)
    loader = every_token(Mixture(caches), layout=layout, objective=objective, shuffle=False)
    found = {}
    for batch in loader:
        scored = (labels := targets_of(batch)) != -100
        assert [set(batch[key][~scored].tolist()) - {-1} for key in EXTRAS] == [set(), set(), {0}]
        assert (batch["token_bytes"][scored] == (labels[scored] < 256)).all()
        columns = batch["source_ids"][scored], batch["document_ids"][scored], labels[scored]
        for source, document, label in np.stack(columns, axis=1).tolist():
            found.setdefault((loader.source_names[source], document), []).append(label)
    assert found == {
        (name, number): ids[int(isolate or not number) :].tolist()
        for name, cache in caches.items()
        for number, ids in enumerate(cache)
    }


@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-t5/t5-small"])
@pytest.mark.parametrize("world_size", [1, 2])
def test_bits_per_byte_equal_a_count_by_decoding(tmp_path, hub, name, world_size):
    texts = {"a": sentences(30), "b": sentences(7, seed=1)}
    if "t5" in name:  # it knows few letters, and no line breaks
        texts = {
            k: [" ".join(t.replace("水车", "é").replace("í", "ü").split()) for t in v]
            for k, v in texts.items()
        }
    caches = {source: built(tmp_path / source, texts[source], hub(name)) for source in texts}
    loader, totals = every_token(Mixture(caches), objective=CausalLM(isolate_documents=False)), []

    def sum_so_far(values):
        totals.append(values)
        return sum(totals)

    for rank in range(world_size):
        losses = SourceLosses(own := loader.for_rank(rank, world_size), sum_over_ranks=sum_so_far)
        for batch in own:
            labels = batch["labels"][:, 1:]
            losses.add(np.where(labels == -100, np.nan, labels % 7), batch)
        found = losses.compute()
    for source, cache in caches.items():
        ids = np.concatenate(list(cache))[1:]
        decoded = [cache.decode(document[:-1]) for document in cache]
        assert decoded == texts[source]
        size = len("".join(decoded).encode()) - len(cache.decode(cache[0][:1]).encode())
        nats = int((ids % 7).sum())
        mean = nats / len(ids)
        expected = mean, math.exp(mean), nats / math.log(2) / size, len(ids), size
        assert found[source] == pytest.approx(expected)


def test_word_pieces_have_the_bytes_of_their_decoded_text(tmp_path, hub):
    texts = ["first", "well, is it unbelievable? yes! (see - twice.)", "... so it goes."]
    cache = built(tmp_path / "c", texts, hub("google-bert/bert-base-uncased"))
    batch = every_token(cache, packing="split", shuffle=False)[0]
    decoded = [len(cache.decode(ids[1:-1]).encode()) for ids in cache]
    assert batch["token_bytes"].sum(axis=1).tolist() == [*decoded, 0]


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("layout", ["transformers", "varlen"])
@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("place", ["label", "input", "cut"])
def test_next_token_losses_count_alike_wherever_they_stand(caches, place, masked, layout, library):
    options = {"layout": layout, "extras": ["source_ids"], "transforms": [tokenmill.Goldfish()]}
    loader = Loader(Mixture(caches), seq_len=32, global_batch_size=4, steps=5, **options)
    losses, expected = SourceLosses(loader), {name: [] for name in loader.source_names}
    for batch in loader:
        each = batch["input_ids"] % 7 + 1.0
        for number, name in enumerate(loader.source_names):
            expected[name] += each[batch["source_ids"] == number].tolist()
        each = (each * (batch["labels"] != -100) if masked else each)[:, 1:]
        each = np.pad(each, [(0, 0), {"label": (1, 0), "input": (0, 1), "cut": (0, 0)}[place]])
        convert = pytest.importorskip("torch").from_numpy if library == "torch" else np.asarray
        losses.add(convert(each.ravel()), batch)
    found = {name: figures.loss for name, figures in losses.compute().items()}
    assert found == pytest.approx({name: np.mean(own) for name, own in expected.items()})


def test_sentinels_have_no_bytes(caches):
    packing = tokenmill.FillInTheMiddle(rate=1, prefix=1, middle=2, suffix=3)
    spans = tokenmill.SpanCorruption(sentinels=range(1, 9))
    for options in ({"packing": packing}, {"objective": spans}):
        batch = Loader(caches["b"], seq_len=64, global_batch_size=8, extras=EXTRAS, **options)[0]
        assert (batch["labels"] == 2).any()
        assert (batch["token_bytes"] == (batch["labels"] > 8) & (batch["labels"] < 256)).all()


def test_source_ids_hold_across_stages(caches):
    stages = [Stage(Mixture({"b": caches["b"]}), steps=2), Stage(Mixture(caches), steps=20)]
    loader = Loader(stages, seq_len=32, global_batch_size=4, extras=["source_ids"])
    assert loader.source_names == ("b", "a")
    for step, batch in enumerate(loader):
        named = [loader.source_names[number] for number in batch["source_ids"].max(axis=1)]
        assert named == [row[0].source for row in loader.trace(step)]


def test_refusals(tmp_path, caches):
    rows = {"seq_len": 8, "global_batch_size": 2}
    stream = tokenmill.Stream(write_jsonl(tmp_path / "a.jsonl", sentences(9)), tokenizer="bytes")
    plain, half = Loader(caches["a"], **rows), every_token(caches["a"], rank=0, world_size=2)
    for message, action in {
        "must be one of": lambda: Loader(caches["a"], extras=["bytes"], **rows),
        "must be a list": lambda: Loader(caches["a"], extras="source_ids", **rows),
        "no document_ids": lambda: Loader(stream, extras=EXTRAS, **rows),
        "only ids": lambda: Loader(cache_of(tmp_path / "c", [[1] * 99]), extras=EXTRAS, **rows),
        "no source_ids": lambda: SourceLosses(plain).add(np.zeros((2, 8)), plain[0]),
        "a loss for each token": lambda: SourceLosses(half).add(np.float32(1), half[0]),
        "2 ranks": SourceLosses(half).compute,
    }.items():
        with pytest.raises(TokenmillError, match=message):
            action()

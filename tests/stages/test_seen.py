"""`loader.seen` and `tokenmill seen`, against a count from `trace`."""

import json

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.caches import cache_of, sentences, write_jsonl
from support.commands import run

import tokenmill
from tokenmill import Exclude, Loader, Mixture, Stage, TokenmillError

pytestmark = pytest.mark.filterwarnings("ignore::tokenmill.TokenmillWarning")
QUIET = {"workers": 1, "progress": False}


class Backwards(tokenmill.Packing):
    def pack(self, lengths, seq_len):
        return [(-n, n, 0, min(length, seq_len)) for n, length in enumerate(lengths)]


PACKINGS = [
    *("concat", "best_fit", "split", "truncate"),
    tokenmill.Concat(drop_cls=True),
    tokenmill.Windows(stride=5),
    tokenmill.FillInTheMiddle(prefix=4, middle=5, suffix=6),
    Backwards(),
]


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("seen"), np.random.RandomState(0)
    ids = {"before": (1,), "after": (2,), "eos_id": 2, "pad_id": 0}
    return [
        cache_of(folder / name, [[1, *random.randint(9, 99, n), 2] for n in lengths], **ids)
        for name, lengths in zip("abc", random.randint(1, 25, (3, 14)), strict=True)
    ]


def traced(loader, before=None):
    found = {}
    for step in range(len(loader) if before is None else min(before, len(loader))):
        for piece in (piece for row in loader.trace(step) for piece in row):
            if piece.length and not piece.excluded:
                tokens, first = found.get(piece[:2], (0, step))
                found[piece[:2]] = tokens + piece.length, first
    return found


def seen(loader, before=None):
    rows = loader.seen(before=before).to_pylist()
    found = {(r["source"], r["document"]): (r["tokens"], r["first_step"]) for r in rows}
    assert len(found) == len(rows)
    return found


@settings(max_examples=60)
@given(data=st.data())
def test_it_equals_a_count_from_trace(caches, monkeypatch, data):
    monkeypatch.setattr("tokenmill.load.run.seen._PIECES_AT_ONCE", 16)

    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    a, b, c = caches
    union, mixed, stages = tokenmill.open_cache([a, b]), pick(True, False), []
    for _ in range(pick(1, 2, 3)):
        web = pick(a, union)
        web = pick(web, web.where("tokens > 9"), web.repeat(1.5), web.sample(0.6).repeat(3))
        weights = {"web": pick(1, 3), "code": pick(0, 1, 2)}
        options = {"seq_len": pick(8, 13), "packing": pick(*PACKINGS), "steps": pick(1, 4, 9, 40)}
        stages.append(Stage(Mixture({"web": web, "code": c}, weights) if mixed else web, **options))
    exclusions = [
        Exclude(
            pick([0, 3, 4], a.where("tokens % 2 = 0")),
            from_step=(first := pick(0, 2, 7)),
            until_step=pick(None, first + 6),
            cache=a,
        )
        for _ in range(pick(0, 1, 2))
    ]
    loader = Loader(
        stages,
        global_batch_size=pick(1, 3, {0: 2, 3: 5}),
        shuffle=pick(True, False, tokenmill.BlockShuffle(block_tokens=30)),
        transforms=exclusions,
    )
    before = pick(None, 0, 1, 5, 12, 45)
    assert seen(loader, before) == traced(loader, before)


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_many_blocks(caches, monkeypatch, tmp_path, packing):
    for module in "run.seen", "stages.remainder", "packing.best_fit":
        monkeypatch.setattr(f"tokenmill.load.{module}.BLOCK_DOCUMENTS", 4)
    monkeypatch.setattr("tokenmill.cache.views.view_index.BLOCK_DOCUMENTS", 4)
    union = tokenmill.open_cache(caches)
    stages = [Stage(caches[0], steps=5), Stage(union.repeat(1.5), steps=100, packing=packing)]
    loader = Loader(stages, seq_len=16, global_batch_size=2, index_dir=tmp_path)
    assert seen(loader, 30) == traced(loader, 30)
    assert seen(loader) == traced(loader)


def test_a_resumed_run_has_its_own_past(caches):
    a, _, c = caches
    options = {"seq_len": 8, "steps": 30}
    first = Loader(Mixture({"a": a, "c": c}, {"a": 1, "c": 3}), global_batch_size=2, **options)
    first.seek(7)
    mixture = Mixture({"a": a, "c": c}, {"a": 1, "c": 0}, allow_changes=True)
    gone = [Exclude(range(7), source="a")]
    loader = Loader(mixture, global_batch_size=4, transforms=gone, **options)
    loader.load_state_dict(first.state_dict())
    assert seen(loader, 7) == seen(first, 7)
    assert seen(loader.for_rank(1, 2)) == traced(loader)

    without = Loader(Mixture({"a": a}, allow_changes=True), global_batch_size=2, **options)
    without.load_state_dict(first.state_dict())
    with pytest.raises(TokenmillError, match="'c' was removed"):
        without.seen()


def test_stages_of_different_caches_are_told_apart(caches):
    stages = [Stage(cache, seq_len=cache.num_tokens, steps=1) for cache in caches[:2]]
    table = Loader(stages, global_batch_size=1).seen()
    found = table.select(["cache", "document", "tokens"]).to_pylist()
    assert [tuple(row.values()) for row in found] == [
        (name, number, len(ids))
        for name, cache in zip("ab", caches, strict=False)
        for number, ids in enumerate(cache)
    ]


def test_sentence_pairs_and_a_padded_last_batch(tmp_path):
    documents = [[1, *range(10, 10 + length), 2] for length in range(6, 60, 3)]
    lines = [sorted({*range(4, len(ids) - 1, 4), len(ids) - 1}) for ids in documents]
    ids = {"before": (1,), "after": (2,), "cls_id": 1, "sep_id": 2, "pad_id": 0, "mask_id": 3}
    cache = cache_of(tmp_path, documents, line_ends=lines, **ids)
    options = {"packing": tokenmill.SentencePairs(), "objective": tokenmill.MaskedLM()}
    loader = Loader(cache, seq_len=24, global_batch_size=7, epochs=2, drop_last=False, **options)
    assert seen(loader) == traced(loader)


@pytest.fixture
def folder(tmp_path):
    records = [
        {"text": text, "source": f"site {n % 3}", "score": n}
        for n, text in enumerate(sentences(60))
    ]
    for name, fields in {"web": ["source", "score"], "code": None}.items():
        source = write_jsonl(tmp_path / f"{name}.jsonl", records)
        tokenmill.build(source, tmp_path / name, tokenizer="bytes", fields=fields, **QUIET)
    (tmp_path / "run.toml").write_text(
        "seq_len = 64\nglobal_batch_size = 4\nsteps = 50\n"
        '[sources]\nweb = "web"\ncode = "code"\n[weights]\nweb = 1\ncode = 1\n'
    )
    return tmp_path


def test_origins_attributes_and_the_command(folder):
    loader = tokenmill.load_recipe(folder / "run.toml")
    table = loader.seen(before=9, attributes=["source", "score"])
    assert set(table["source"].to_pylist()) == {"web", "code"}
    for row in table.to_pylist():
        name, number = row["source"], row["document"]
        assert (row["cache"], row["file"], row["record"]) == (name, f"{name}.jsonl", number + 1)
        values = (f"site {number % 3}", number) if name == "web" else (None, None)
        assert (row["source_attribute"], row["score"]) == values
    assert loader.seen(before=0, attributes="source, score").schema == table.schema

    loader.seek(9)
    (folder / "state.json").write_text(json.dumps(loader.state_dict()))
    flags = "--state", "state.json", "--attributes", "source,score", "--out", "new/seen.parquet"
    done = run("seen", "run.toml", *flags, cwd=folder)
    assert f"{len(table):,} documents and {9 * 4 * 64:,} tokens" in done.stdout
    assert pq.read_table(folder / "new/seen.parquet") == table
    assert loader.seen(out=folder / "all.parquet") is None
    assert pq.read_table(folder / "all.parquet") == loader.seen()


def test_refusals(folder):
    loader = Loader(folder / "web", seq_len=64, global_batch_size=4, epochs=None)
    for options, message in [
        ({}, "endless"),
        ({"before": -1}, "before must be"),
        ({"before": 5, "attributes": "scor"}, "Did you mean 'score'"),
        ({"before": 5, "attributes": 3}, "list of names"),
        ({"before": 5, "out": folder / "run.toml"}, "must name a .parquet file"),
        ({"out": folder / "seen.parquet"}, "endless"),
    ]:
        with pytest.raises(TokenmillError, match=message):
            loader.seen(**options)
    assert not list(folder.glob("*.parquet"))
    stream = tokenmill.Stream(folder / "web.jsonl", tokenizer="bytes")
    with pytest.raises(TokenmillError, match="A stream is read in order"):
        Loader(stream, seq_len=64, global_batch_size=4).seen(before=3)


def test_nested_mixtures_and_a_bucket(folder):
    web = tokenmill.open_cache(folder / "web")
    sites = Mixture(web.groups("source"))
    loader = Loader(
        Mixture({"web": sites, "code": folder / "code"}), seq_len=64, global_batch_size=4, steps=70
    )
    found = seen(loader)
    assert found == traced(loader)
    loader.seen(out="memory://audits/seen.parquet")
    with fsspec.open("memory://audits/seen.parquet") as file:
        assert pq.read_table(file) == loader.seen()


def test_erased_documents_are_not_listed(folder):
    tokenmill.erase(folder / "web", "score % 4 = 0", **QUIET)
    loader = Loader(folder / "web", seq_len=64, global_batch_size=4, epochs=2)
    assert seen(loader) == traced(loader)
    assert loader.seen(attributes="score")["score"].to_pylist() == [n for n in range(60) if n % 4]


def test_the_command_replaces_only_its_own_file(tmp_path):
    tokenmill.build(["some text"], tmp_path / "cache", tokenizer="bytes")
    out = tmp_path / "corpus.parquet"
    words = "seen", tmp_path / "cache", "--seq-len", 2, "--global-batch-size", 1, "--out", out
    run(*words)
    run(*words)
    pq.write_table(pa.table({"text": ["precious"]}), out)
    assert "not a list of seen documents" in run(*words, ok=False).stderr
    assert pq.read_table(out)["text"].to_pylist() == ["precious"]


def test_the_folder_that_gets_the_file_is_not_taken_for_a_cache(folder):
    (inner := folder / "data/inner").mkdir(parents=True)
    write_jsonl(inner / "a.jsonl", [{"text": "inner"}])
    write_jsonl(folder / "data/b.jsonl", [{"text": "outer"}])
    run("seen", folder / "run.toml", "--out", inner / "seen.parquet")
    assert sorted(path.name for path in inner.iterdir()) == ["a.jsonl", "seen.parquet"]
    cache = tokenmill.build(folder / "data/**/*.jsonl", folder / "new", tokenizer="bytes", **QUIET)
    assert len(cache) == 2
    run("export", folder / "new", "--format", "megatron", "--out", inner / "exported")

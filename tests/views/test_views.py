"""A view reads as a cache built from just its documents would."""

import json
import pickle
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.caches import sentences, snapshot, texts_of, write_jsonl
from support.rows import lengths_around, listed, numbered, stored
from support.seeing import command

import tokenmill
from tokenmill import Loader, TokenmillError, TokenmillWarning
from tokenmill.cache.views import view as view_module

PACKINGS = [
    "concat",
    "best_fit",
    "split",
    "truncate",
    tokenmill.Windows(stride=5),
    tokenmill.Concat(drop_cls=True),
    tokenmill.SentencePairs(),
]
STEPS = st.one_of(
    st.tuples(st.just("where"), st.integers(2, 4)),
    st.tuples(st.just("select"), st.sets(st.integers(0, 19), min_size=8)),
    st.tuples(st.just("sample"), st.floats(0.4, 1)),
    st.tuples(st.just("without"), st.integers(3, 9)),
    st.tuples(st.just("repeat"), st.sampled_from([2, 1.5, "1 + document % 3"])),
)


def follow(cache, chain):
    """The view, and how often it should hold each document: a least and a most."""
    view, held = cache, dict.fromkeys(range(len(cache)), (1, 1))
    for seed, (name, value) in enumerate(chain):
        kept = set(held)
        if name == "where":
            view = view.where(f"(document + tokens) % {value} > 0")
            kept = {d for d in held if (d + len(cache[d])) % value}
        elif name == "select":
            kept = {d for d in value if d < len(cache)}
            view = view.select(kept)
        elif name == "sample":
            view, kept = (
                view.sample(value, seed=seed),
                set(cache.sample(value, seed=seed).documents),
            )
        elif name == "without":
            view = view.without(cache.where(f"tokens < {value}"))
            kept = {d for d in held if len(cache[d]) >= value}
        else:
            view = view.repeat(value)
            times = {d: 1 + d % 3 if isinstance(value, str) else value for d in held}
            held = {d: (a * times[d] // 1, -(-b * times[d] // 1)) for d, (a, b) in held.items()}
        held = {d: counts for d, counts in held.items() if d in kept}
    return view, held


@settings(max_examples=80)
@given(
    lengths=lengths_around(8, 20),
    chain=st.lists(STEPS, min_size=1, max_size=3),
    packing=st.sampled_from(PACKINGS),
    layout=st.sampled_from(["transformers", "varlen", "shifted"]),
    shuffle=st.sampled_from([True, False, tokenmill.BlockShuffle(block_tokens=16)]),
    ranks=st.sampled_from([(0, 1), (1, 2), (2, 3)]),
    block=st.sampled_from([4, 2**18]),
)
def test_a_view_gives_the_batches_of_a_cache_of_its_documents(
    tmp_path, monkeypatch, lengths, chain, packing, layout, shuffle, ranks, block
):
    monkeypatch.setattr(view_module, "BLOCK_DOCUMENTS", block)
    monkeypatch.setenv("TOKENMILL_HOME", str(tmp_path / f"home-{block}"))
    documents = numbered(lengths, encoder=True)
    ends = [[*range(3, len(d) - 1, 3), len(d) - 1] for d in documents]
    cache = stored(tmp_path, documents, encoder=True, line_ends=ends, per_shard=3)
    view, held = follow(cache, chain)
    counts = Counter(view.documents.tolist())
    assert counts.keys() == held.keys()
    assert all(least <= counts[d] <= most for d, (least, most) in held.items())
    if not held:
        with pytest.raises(TokenmillError, match="is empty"):
            Loader(view, seq_len=8, global_batch_size=1)
        return
    own = [[each[d] for d in view.documents] for each in (documents, ends)]
    twin = stored(tmp_path, own[0], encoder=True, line_ends=own[1])
    assert [d.tolist() for d in view] == own[0] and view.num_tokens == twin.num_tokens
    options = {"seq_len": 8, "global_batch_size": 6, "steps": 9, "shuffle": shuffle}
    options |= {"packing": packing, "layout": layout, "rank": ranks[0], "world_size": ranks[1]}
    if isinstance(packing, tokenmill.SentencePairs):
        options |= {"objective": "masked_lm", "layout": "transformers"}
    ours, theirs = Loader(view, **options), Loader(twin, **options)
    assert list(map(listed, ours)) == list(map(listed, theirs))
    assert ours.counts() == theirs.counts()
    assert ours.trace(3) == [
        [piece._replace(document=view.documents[piece.document]) for piece in row]
        for row in theirs.trace(3)
    ]
    for document in range(len(cache)):
        copies = np.flatnonzero(view.documents == document)
        assert ours.find(document) == sorted({use for c in copies for use in theirs.find(c)})


RECORDS = [
    {
        "text": text,
        "score": None if i % 50 == 7 else i % 5,
        "meta": {"url": f"https://s{i % 7}.org/"},
    }
    for i, text in enumerate(sentences(400))
]


@pytest.fixture
def web(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", RECORDS)
    web = tokenmill.build(tmp_path / "a.jsonl", tmp_path / "web", tokenizer="bytes", progress=False)
    columns = {"score": [r["score"] for r in RECORDS], "url": [r["meta"]["url"] for r in RECORDS]}
    tokenmill.annotate(web, columns, progress=False)
    return web


def good_texts():
    return [r["text"] for r in RECORDS if (r["score"] or 0) >= 3 and "s2." not in r["meta"]["url"]]


GOOD = "score >= 3 AND url NOT LIKE '%s2.%'"


def test_a_condition_reads_attributes_and_a_null_is_not_true(web):
    good = web.where(GOOD)
    assert texts_of(good) == good_texts()
    assert good.origin(0) == web.origin(good.documents[0])
    assert good.attributes(["document"]).column(0).to_pylist() == good.documents.tolist()
    assert texts_of(pickle.loads(pickle.dumps(good))) == good_texts()
    assert len(web.where("NOT (score >= 3)")) + len(web.where("score >= 3")) == 400 - 8
    listed_in = "list_contains(list_transform([1, 2], lambda x: x + 2), SCORE) -- three or four"
    assert web.where(listed_in).fingerprint == web.where("nullif(score, 0) > 2").fingerprint


def test_a_view_is_known_by_its_documents(web):
    good = web.where(GOOD)
    assert web.select(good.documents[::-1]).fingerprint == good.fingerprint != web.fingerprint
    assert web.where("tokens > 0").fingerprint == web.fingerprint
    assert len({each.fingerprint for each in (good, good.repeat(2), web.without(good))}) == 3


def test_samples_nest_and_fractions_come_out_even(tmp_path):
    cache = stored(tmp_path, [[1]] * 20_000)
    small, large = (set(cache.sample(share).documents) for share in (0.1, 0.3))
    assert small < large and abs(len(small) - 2000) < 150 and abs(len(large) - 6000) < 250
    assert abs(len(large & set(cache.sample(0.3, seed=1).documents)) - 1800) < 150
    assert abs(len(cache.repeat(2.25)) - 45_000) < 250
    assert abs(len(cache.repeat(0.5).repeat(0.5).sample(0.5)) - 2500) < 200
    with pytest.warns(TokenmillWarning, match="another seed"):
        cache.without(cache.sample(0.5)).sample(0.5)


def test_copies_of_a_document_lie_apart(web):
    assert web.select([1, 5, 9]).repeat("1 + (document > 1)::INT").documents.tolist() == [
        1,
        5,
        9,
        5,
        9,
    ]


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("scor > 3", "Did you mean 'score'"),
        ('url = "en"', "single quotes"),
        ("score", "must give true or false"),
        ("score >", "not an SQL expression"),
        ("url > 3", "cannot be evaluated"),
        ("random() < 0.5", "differ between ranks"),
        ("now() > '2020-01-01'", "differ between ranks"),
        ("ago(INTERVAL 1 DAY) > '2020-01-01'", "differ between ranks|no attribute"),
        ("current_date > '2020-01-01'", "no attribute"),
        ("current_setting('threads') > 1", "differ between ranks"),
        ("score > avg(score)", "one document"),
        ("row_number() OVER () < 5", "one document"),
        ("url IN (SELECT * FROM 'a.csv')", "one document"),
        ("read_text('a.txt') IS NULL", "none of DuckDB's"),
        ("true FROM 'a.csv'", "one expression"),
        ("true; SELECT 1", "one expression"),
        ("true) FROM documents UNION ALL SELECT (true", "not an SQL expression"),
        ([1, 2], "use select"),
    ],
)
def test_a_wrong_condition_is_refused_at_once(web, condition, message):
    with pytest.raises(TokenmillError, match=message):
        web.where(condition)


def test_other_wrong_steps_are_refused(web, tmp_path):
    for step, message in [
        (lambda: web.select([400]), "no document 400"),
        (lambda: web.select(np.ones(400, bool)), "flatnonzero"),
        (lambda: web.sample(1.5), "from 0 to 1"),
        (lambda: web.repeat(-1), "from 0 to"),
        (lambda: len(web.repeat("score")), "null for document 7"),
        (lambda: web.without(stored(tmp_path, [[1]])), "same cache"),
    ]:
        with pytest.raises(TokenmillError, match=message):
            step()


def test_an_empty_view_names_the_step_that_emptied_it(web):
    empty = web.where("score >= 3").where("score < 2").sample(0.5)
    assert len(empty) == 0 and len(web.without(empty)) == 400
    with pytest.raises(
        TokenmillError, match=r"where\('score < 2'\) keeps none of the remaining 160"
    ):
        Loader(empty, seq_len=8, global_batch_size=1)


def test_a_state_is_tied_to_the_documents(web):
    def load(view):
        return Loader(view, seq_len=32, global_batch_size=4)

    tokenmill.annotate(web, {"edu": np.arange(400)}, progress=False)
    first = load(web.where("edu < 200"))
    first.seek(5)
    load(web.select(range(200))).load_state_dict(first.state_dict())
    tokenmill.annotate(web, {"edu": np.arange(400)[::-1]}, overwrite=True, progress=False)
    with pytest.raises(TokenmillError, match="an attribute that it reads"):
        load(web.where("edu < 200")).load_state_dict(first.state_dict())
    assert listed(pickle.loads(pickle.dumps(first))[7]) == listed(first[7])


def test_a_mixture_warns_of_views_that_overlap(web, recwarn):
    def mix(high):
        sources = {"high": web.where(high), "low": web.where("score < 3")}
        return Loader(tokenmill.Mixture(sources), seq_len=32, global_batch_size=4, steps=9)

    mix("score >= 3")
    assert not recwarn
    with pytest.warns(TokenmillWarning, match="'high' and 'low' overlap"):
        mix("score >= 2")


def test_a_built_index_is_read_without_duckdb(web, tmp_path):
    code = (
        "import sys, tokenmill\n"
        f"view = tokenmill.open_cache(sys.argv[1]).where({GOOD!r})\n"
        "tokenmill.Loader(view, seq_len=32, global_batch_size=4)[0]\n"
        "print(sorted({'duckdb', 'pyarrow'} & set(sys.modules)))"
    )
    words = [sys.executable, "-c", code, tmp_path / "web"]
    found = [subprocess.check_output(words, text=True).strip() for _ in range(2)]
    assert found[1] == "[]"


def test_rewrites_and_exports_take_a_view(web, tmp_path):
    good, quiet = web.where(GOOD), {"progress": False, "workers": 1}
    twin = tokenmill.build(good_texts(), tmp_path / "twin", tokenizer="bytes", **quiet)
    copy = tokenmill.copy_cache(good, tmp_path / "copy", **quiet)
    assert copy.fingerprint == twin.fingerprint and copy.origin(3) == good.origin(3)
    assert copy.attributes(["score", "url"]) == good.attributes(["score", "url"])
    assert f"{400 - len(good)} documents outside the view" in command("info", tmp_path / "copy")
    with pytest.raises(TokenmillError, match="does not match"):
        tokenmill.copy_cache(web.where("score >= 3"), tmp_path / "copy", **quiet)
    unique = tokenmill.dedup(good.repeat(2), tmp_path / "unique", **quiet)
    assert unique.fingerprint == twin.fingerprint
    for name, options in {"dedup": {"min_span": 9}, "reorder": {"by": "length"}}.items():
        ours, theirs = (
            getattr(tokenmill, name)(each, tmp_path / f"{name}{n}", **options, **quiet)
            for n, each in enumerate((good, twin))
        )
        assert ours.fingerprint == theirs.fingerprint
    for format in ("megatron", "raw", "datatrove"):
        for name, each in {"ours": good, "theirs": twin}.items():
            tokenmill.export_tokens(each, f"{tmp_path}/{name}/{format}/", format=format, **quiet)
    assert snapshot(tmp_path / "ours") == snapshot(tmp_path / "theirs")


def test_commands_and_recipes_take_a_condition(web, tmp_path):
    good, where = web.where(GOOD), ("--where", GOOD)
    for name, flags in {"copy": (), "dedup": (), "reorder": ("--by", "random")}.items():
        command(name, tmp_path / "web", "--out", tmp_path / name, *where, *flags)
        assert sorted(texts_of(tokenmill.open_cache(tmp_path / name))) == sorted(good_texts())
    command("export", tmp_path / "web", "--out", tmp_path / "a.bin", "--format", "raw", *where)
    assert (tmp_path / "a.bin").stat().st_size == 2 * good.num_tokens
    assert f"{len(good)} documents" in command("info", tmp_path / "web", *where)
    run = "--seq-len", 32, "--global-batch-size", 4, *where
    plan = json.loads(command("plan", tmp_path / "web", *run, "--json"))
    assert plan["sources"]["web"]["stored_tokens"] == good.num_tokens
    assert "document 3 " in command("show", tmp_path / "web", *run, "--no-shuffle")
    command("report", tmp_path / "web", *run, "--out", tmp_path / "report.html")
    (tmp_path / "run.toml").write_text(
        "seq_len = 32\nglobal_batch_size = 4\nsteps = 9\n[sources]\n"
        f'a = {{path = "web", where = "{GOOD}", repeat = 2, without = {{sample = 0.2}}}}\n'
        'b = {path = "web", where = "score < 2", sample = {fraction = 0.5, seed = 3}}\n'
    )
    sources = {
        "a": good.without(web.sample(0.2)).repeat(2),
        "b": web.where("score < 2").sample(0.5, seed=3),
    }
    twin = Loader(tokenmill.Mixture(sources), seq_len=32, global_batch_size=4, steps=9)
    assert [*map(listed, tokenmill.load_recipe(tmp_path / "run.toml"))] == [*map(listed, twin)]

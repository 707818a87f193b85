"""Conditions, samples and repeats, and views wherever a cache goes."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
from support.caches import sentences, snapshot, texts_of, write_jsonl
from support.rows import listed, stored
from support.seeing import command

import tokenmill
from tokenmill import Loader, TokenmillError, TokenmillWarning
from tokenmill.cache.views import steps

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


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_nan_passes_no_threshold(web, dtype):
    tokenmill.annotate(web, {"edu": np.array([np.nan, 1, 4, np.inf] * 100, dtype)}, progress=False)
    assert web.where("edu >= 3").documents.tolist() == [n for n in range(400) if n % 4 > 1]
    assert len(web.where("edu IS NULL")) == 100


def test_a_step_sees_only_what_the_earlier_ones_kept(web):
    values = [json.dumps({"year": 2000 + n}) if n % 2 else "unknown" for n in range(400)]
    tokenmill.annotate(web, {"meta": values}, progress=False)
    recent = web.where("json_valid(meta)").where("(meta -> 'year')::INT > 2395")
    assert recent.documents.tolist() == [397, 399]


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
        assert not len(cache.without(cache.sample(0.5, seed=7)).sample(0.5, seed=7))


def test_each_sample_is_independent_of_those_before_it(tmp_path):
    cache = stored(tmp_path, [[1]] * 20_000)
    half = cache.sample(0.5)
    assert half.fingerprint == cache.sample(0.5, seed=0).fingerprint
    for view, share in [
        (half.sample(0.5), 1 / 4),
        (half.sample(0.5).sample(0.5, seed=1).sample(0.5), 1 / 16),
        (cache.sample(0.5, seed=0).sample(0.5), 1 / 4),
        (cache.without(cache.sample(0.1)).sample(0.1), 0.09),
        (cache.without(half.without(half.sample(0.5))).sample(0.5), 3 / 8),
    ]:
        assert abs(len(view) - 20_000 * share) < 250
    assert set(half.sample(0.1).documents) < set(half.sample(0.3).documents)


def test_views_built_on_each_other_apply_each_step_once(tmp_path, monkeypatch):
    cache, applied, apply = stored(tmp_path, [[1]] * 400), [], steps.Select.apply
    monkeypatch.setattr(steps.Select, "apply", lambda *given: applied.append(1) or apply(*given))
    rest, groups = cache, []
    for number in range(60):
        rest = rest.without(rest.select([number, 100 + number]))
        group = cache.select(range(number + 1))
        for earlier in groups:
            group = group.without(earlier)
        groups.append(group)
    assert rest.documents.tolist() == [*range(60, 100), *range(160, 400)]
    assert pickle.loads(pickle.dumps(groups[-1])).documents.tolist() == [59]
    assert len(applied) <= 120 and len(repr(rest) + repr(groups[-1])) < 5000


@pytest.mark.parametrize("times", [0.5, 1.5])
def test_without_a_view_that_shares_its_first_steps(tmp_path, times):
    base = stored(tmp_path, [[1]] * 400).sample(0.8).repeat(times).sample(0.9)
    for other in (base, base.sample(0.5), base.repeat(0.4), base.without(base.repeat(0.4))):
        gone = set(other.documents)
        assert sorted(base.without(other).documents) == sorted(
            number for number in base.documents if number not in gone
        )


@pytest.mark.filterwarnings("ignore:This view has already used")
def test_the_change_that_continues_a_run_is_named(web):
    def load(view):
        return Loader(view, seq_len=32, global_batch_size=4)

    one_seed = web.without(web.sample(0.8).sample(0.2, seed=0)).sample(0.5, seed=0)
    for saved, now, advice in [
        (one_seed, web.without(web.sample(0.8).sample(0.2)).sample(0.5), "seed=0"),
        (web.where("score > 1"), web.where("score < 4").where("score > 1"), "out where.'score < 4"),
    ]:
        with pytest.raises(TokenmillError, match=f"To continue that run, .*{advice}"):
            load(now).load_state_dict(load(saved).state_dict())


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
        ("meta.url = 'x'", "named by its last part"),
        ("score", "must give true or false"),
        ("score >", "not an SQL expression"),
        ("url > 3", "cannot be evaluated"),
        ("random() < 0.5", "differ between ranks"),
        ("now() > '2020-01-01'", "differ between ranks"),
        ("ago(INTERVAL 1 DAY) > '2020-01-01'", "differ between ranks"),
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
        sources["none"] = web.where("score IS NULL")
        return Loader(tokenmill.Mixture(sources), seq_len=32, global_batch_size=4, steps=9)

    mix("score >= 3")
    assert not recwarn
    with pytest.warns(TokenmillWarning, match="'high' and 'low' overlap: both hold 72 documents"):
        mix("score >= 2")


def test_one_shared_document_is_found_in_a_large_cache(tmp_path):
    np.ones(count := 6 * 2**18, np.uint16).tofile(tmp_path / "a.bin")
    options = {"format": "raw", "dtype": "uint16", "eos_id": 1, "vocab_size": 2, "workers": 1}
    cache = tokenmill.import_tokens(tmp_path / "a.bin", tmp_path / "cache", pad_id=-1, **options)
    sources = {"a": cache.select([0, count - 1]), "b": cache.select([1, count - 1])}
    with pytest.warns(TokenmillWarning, match="both hold 1 document of"):
        Loader(tokenmill.Mixture(sources), seq_len=2, global_batch_size=1, steps=2)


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
            named = {"tokenizer_name": "bytes"} if format == "datatrove" else {}
            out = f"{tmp_path}/{name}/{format}/"
            tokenmill.export_tokens(each, out, format=format, **named, **quiet)
    assert snapshot(tmp_path / "ours") == snapshot(tmp_path / "theirs")


def test_commands_and_recipes_take_a_condition(web, tmp_path):
    good, where = web.where(GOOD), ("--where", GOOD)
    for name, flags in {"copy": (), "dedup": (), "reorder": ("--by", "random")}.items():
        command(name, tmp_path / "web", "--out", tmp_path / name, *where, *flags)
        assert sorted(texts_of(tokenmill.open_cache(tmp_path / name))) == sorted(good_texts())
    command("export", tmp_path / "web", "--out", tmp_path / "a.bin", "--format", "raw", *where)
    assert (tmp_path / "a.bin").stat().st_size == 2 * good.num_tokens
    assert f"{len(good)} documents" in command("info", tmp_path / "web", *where)
    info = json.loads(command("info", tmp_path / "web", *where, "--json"))
    assert info["view"] == {"documents": len(good), "tokens": good.num_tokens}
    assert info["attributes"]["train"][0]["quantiles"]["documents"]["min"] == 3
    run = "--seq-len", 32, "--global-batch-size", 4, *where
    plan = json.loads(command("plan", tmp_path / "web", *run, "--json"))
    assert plan["sources"]["web"]["stored_tokens"] == good.num_tokens
    assert "document 3 " in command("show", tmp_path / "web", *run, "--no-shuffle")
    for asked, number in [((), 3), (("--document", 8), 8), (("--document", 1), 1)]:
        shown = command("show", tmp_path / "web", *where, *asked)
        assert f"document {number} " in shown and repr(RECORDS[number]["meta"]["url"]) in shown
    command("report", tmp_path / "web", *run, "--out", tmp_path / "report.html")
    assert "score &gt;= 3 AND" in (tmp_path / "report.html").read_text()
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

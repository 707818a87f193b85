"""Samples that choose by an attribute."""

import json
import pickle

import pytest
import xxhash
from support.commands import run

import tokenmill
from tokenmill import TokenmillError

QUIET = {"progress": False, "workers": 1}
ROWS = [
    {"text": f"text {n}", "id": n, "site": f"s{n % 50}", "odd": n % 2 or None} for n in range(2000)
]


def build(rows, out):
    return tokenmill.build(rows, out, tokenizer="bytes", fields="id,site,odd", **QUIET)


def ids(view):
    return {int(each) for each in view.attributes("id")["id"].to_pylist()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    build(ROWS, (folder := tmp_path_factory.mktemp("keys")) / "web")
    return folder


@pytest.fixture
def web(folder):
    return tokenmill.open_cache(folder / "web")


def is_chosen(value, fraction, seed):
    """The frozen rule, with Python's own integers."""
    key = xxhash.xxh64_intdigest(f"{seed}\0sample".encode())
    x = (key + xxhash.xxh3_64_intdigest(str(value).encode()) * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return ((x ^ x >> 31) >> 11) / 2**53 < fraction


def test_it_follows_the_rule(web):
    view = web.sample(0.3, key="id", seed=4)
    assert ids(view) == {n for n in range(2000) if is_chosen(n, 0.3, 4)}
    assert 530 < len(view) < 670
    assert ids(pickle.loads(pickle.dumps(view))) == ids(view)
    sites = web.sample(0.3, key="site")
    assert ids(sites) == {n for n in range(2000) if is_chosen(f"s{n % 50}", 0.3, 0)}


def test_it_picks_the_same_documents_in_any_cache(web, tmp_path):
    chosen = ids(web.sample(0.2, key="id"))
    other = build([row | {"id": str(row["id"])} for row in ROWS[::-3]], tmp_path / "other")
    assert ids(other.sample(0.2, key="ID")) == chosen & ids(other)
    half = web.sample(0.5)
    assert ids(half.sample(0.2, key="id")) == chosen & ids(half)
    clean = tokenmill.build(web, tmp_path / "clean", clean="keep:id>700", **QUIET)
    for key in ("id", "file, record", ["site", "id"]):
        assert ids(clean.sample(0.2, key=key)) == ids(web.sample(0.2, key=key)) & ids(clean)


def test_a_second_sample_by_the_same_key_is_independent(web):
    first = web.sample(0.5, key="id")
    assert 420 < len(first.sample(0.5, key="id")) < 580
    assert 420 < len(web.without(first).sample(0.5, key="id")) < 580
    union = tokenmill.open_cache([web.where("id < 0"), first])
    assert ids(union.sample(0.5, key="id")) == ids(first.sample(0.5, key="id"))


def test_keys_that_cannot_work_are_refused(web):
    with pytest.raises(TokenmillError, match="null for document 0"):
        len(web.sample(0.5, key="odd"))
    assert len(web.where("odd IS NOT NULL").sample(1.0, key="odd")) == 1000
    for key, message in (
        ("idd", "Did you mean"),
        ("tokens", "differs from one cache"),
        (3, "key must"),
    ):
        with pytest.raises(TokenmillError, match=message):
            web.sample(0.5, key=key)


def test_a_recipe_and_a_flag_take_it(web, folder):
    view, table = web.sample(0.25, key="site"), '{fraction = 0.25, key = "site"}'
    (folder / "run.toml").write_text(
        f'data = "web"\nseq_len = 8\nglobal_batch_size = 2\nsample = {table}'
    )
    wanted = tokenmill.Loader(view, seq_len=8, global_batch_size=2)
    assert tokenmill.load_recipe(folder / "run.toml").state_dict() == wanted.state_dict()
    flags = ["--seq-len", 8, "--global-batch-size", 2, "--sample", table, "--no-compare", "--json"]
    assert json.loads(run("plan", folder / "web", *flags).stdout)["steps"] == len(wanted)

"""Pins the batches, through public names and stored caches alone.

Runs are resumed across releases, so no value here may ever change.
"""

import json
import shutil

import numpy as np
import pytest
import xxhash
from support.golden import GOLDEN, digest, listed

from tokenmill import (
    BestFit,
    BlockShuffle,
    CausalLM,
    Concat,
    Loader,
    MaskedLM,
    Mixture,
    SentencePairs,
    Windows,
    import_tokens,
)

LARGE, SMALL, WORDS = (GOLDEN / name for name in ("large", "small", "words"))
RUNS = {
    "concat": ({}, "244053bf49b770d4"),
    "seed": ({"seed": 2**40}, "de25fa3c9baff9ab"),
    "unbroken": ({"objective": CausalLM(isolate_documents=False)}, "e83dfeb48b2ab22c"),
    "varlen": ({"layout": "varlen"}, "96b42a24eec81eae"),
    "shifted": ({"layout": "shifted"}, "d6533b1e984886fd"),
    "no cls": ({"packing": Concat(drop_cls=True)}, "6a5c5a4327763015"),
    "best_fit": ({"packing": "best_fit"}, "60cb700cb8af5394"),
    "capped": ({"packing": BestFit(max_pieces=2)}, "0dff9a3fde68989d"),
    "split": ({"packing": "split"}, "2fae4758b8ab321b"),
    "truncate": ({"packing": "truncate"}, "0cf46b5a9d28e598"),
    "windows": ({"packing": Windows(stride=20)}, "d6032ab8bcb66b7f"),
    "pairs": ({"packing": SentencePairs(), "objective": MaskedLM()}, "40d00d8f4b6ca8c0"),
    "masked": ({"objective": MaskedLM()}, "5ee94fd94dce2da8"),
    "exact count": (
        {"objective": MaskedLM(exact_count=True, return_chosen=True)},
        "149097cd481a60ea",
    ),
    "blocks": ({"shuffle": BlockShuffle(block_tokens=160, window_blocks=2)}, "43d559456786d3cc"),
}


def load(data, **options):
    return Loader(data, **{"seq_len": 32, "global_batch_size": 8, "steps": 60} | options)


def mixed(**options):
    sources = {"web": LARGE, "code": SMALL, "more": SMALL}
    weights = {"web": 0.7, "code": 0.2, "more": 0.1}
    return load(Mixture(sources, weights, schedule={40: {"code": 1, "more": 2}}), **options)


@pytest.mark.parametrize("name", RUNS)
def test_batches(name):
    options, expected = RUNS[name]
    assert digest(load(LARGE, **options)) == expected


def test_whole_words():
    assert digest(load(WORDS, objective=MaskedLM(whole_words=True))) == "f1dfd0e6658cab8a"


def test_mixtures():
    assert digest(mixed(packing="split")) == "811fecfcad5891da"
    assert digest(mixed(shuffle=BlockShuffle(block_tokens=96))) == "39eb4d1a260092d2"


def test_more_documents_than_a_block_of_the_index(tmp_path):
    lengths = 1 + np.arange(2**20 + 50_000) ** 2 % 11
    ids = np.ones(lengths.sum(), np.uint16)
    ids[lengths.cumsum() - 1] = 0
    ids.tofile(tmp_path / "ids.bin")
    cache = import_tokens(tmp_path / "ids.bin", tmp_path / "cache", format="raw", eos_id=0)
    runs = {"packing": "best_fit"}, {"shuffle": BlockShuffle()}
    traces = [{"pieces": load(cache, **options).trace(59)[0]} for options in runs]
    assert digest(traces) == "c1f9004f11209edc"


def test_the_order_of_more_rows_than_a_test_can_store(tmp_path):
    """The cache lists its one shard a million times, as the format's page allows."""
    folder = shutil.copytree(LARGE, tmp_path / "cache")
    table = (folder / "train/shards.bin").read_bytes() * 10**6
    (folder / "train/shards.bin").write_bytes(table)
    manifest = json.loads((folder / "manifest.json").read_text()) | {"checksum": ""}
    manifest["files"]["train/shards.bin"] = xxhash.xxh3_128_hexdigest(table)
    for count in ("documents", "tokens", "shards"):
        manifest["splits"]["train"][count] *= 10**6
    canonical = json.dumps(manifest, separators=(",", ":")).encode()
    manifest["checksum"] = xxhash.xxh3_128_hexdigest(canonical)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    loader = load(folder, seq_len=2, steps=10**12)
    assert digest({"pieces": loader.trace(step)[0]} for step in (0, 10**11)) == "2392b1bfddf54837"


@pytest.mark.parametrize(("kind", "make"), [("cache", lambda: load(LARGE)), ("mixture", mixed)])
def test_a_state_of_the_first_release_loads(kind, make):
    loader = make()
    expected = listed(loader[33])
    loader.load_state_dict(json.loads((GOLDEN / "states.json").read_text())[kind])
    assert listed(next(iter(loader))) == expected


@pytest.mark.parametrize("name", RUNS)
def test_a_state_of_each_kind_of_run_loads(name):
    options, _ = RUNS[name]
    loader = load(LARGE, **options)
    loader.load_state_dict(json.loads((GOLDEN / "states-by-run.json").read_text())[name])
    assert listed(next(iter(loader))) == listed(loader[33])

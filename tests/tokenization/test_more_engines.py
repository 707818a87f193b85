"""The engines of the `fast` extra, and gigatoken on SmolLM2, against the reference.

TOKENMILL_ALL_CODE_POINTS=1 tries every code point.
"""

import functools
import itertools
import json
import os
import random
import sys

import pytest
from support.tokenizers import AWKWARD, added, encode, is_fast, save, split

from tokenmill.tokenization.checked_engine import CheckedEngine
from tokenmill.tokenization.encoder import Encoder
from tokenmill.tokenization.loading import load_tokenizer

BERT, T5 = "google-bert/bert-base-uncased", "google-t5/t5-small"
ENGINES = {
    BERT: "nanotoken",
    "google-bert/bert-base-multilingual-cased": "nanotoken",
    T5: "splintr",
    "FacebookAI/xlm-roberta-base": "splintr",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "gigatoken",
}
PARTS = [
    *AWKWARD,
    *"\r\x01\x04\x0b\x7f0-=^{¨Σ½٣\u0301\u0323\u1100\u1161\ufe0f\u200bｶﾞकि\u093c\u094dำก\u0600🇦",
    *("\U00050000", "\U0010fffd", "##", "a" * 50, "<unk>", "<un\x01k>", "\uff1cunk\uff1e"),
    *("</s>", "\uff1c/s>", "[SEP]", "[UNK]", "<mask>", "<extra_id_7>", "<|im_end|>"),
]
CONTEXTS = "{0}x{0}'s e\u0301{0}\u0323 \ufb01{0} 7{0}{0}!\n {0}"
EVERY = bool(os.environ.get("TOKENMILL_ALL_CODE_POINTS"))
loaded = functools.cache(load_tokenizer)


@pytest.fixture(autouse=True)
def no_spot_checks(monkeypatch):
    monkeypatch.setattr(CheckedEngine, "_agrees", lambda *_: True)


def awkward(count):
    draw = random.Random(0)
    return ["".join(draw.choices(PARTS, k=draw.randint(1, 6))) for _ in range(count)]


def differing(encoder, texts):
    """The reference is the encoder's own, as some take seconds to load."""
    head, tail = len(encoder._vocabulary.before), len(encoder._vocabulary.after)
    found = zip(texts, split(encoder.encode(texts)), encoder._reference(texts), strict=True)
    return [ascii(text) for text, ids, theirs in found if ids[head:-tail] != theirs.tolist()]


@pytest.mark.parametrize("name", ENGINES)
def test_awkward_text_and_the_scripts_get_the_references_ids(hub, name):
    pytest.importorskip(ENGINES[name])
    encoder = Encoder(loaded(hub(name)))
    codes = itertools.chain(range(0x1200), range(0x1200, 0x20000, 23))
    codes = [c for c in (range(sys.maxunicode + 1) if EVERY else codes) if c >> 11 != 27]
    assert differing(encoder, awkward(5000)) == []
    for start in range(0, len(codes), 20_000):
        assert differing(encoder, [CONTEXTS.format(chr(c)) for c in codes[start:][:20_000]]) == []
    assert encoder.engine.startswith(ENGINES[name])


@pytest.mark.parametrize("name", list(ENGINES)[::2])
def test_special_tokens_can_be_allowed_and_plain_text_stays_fast(hub, name, monkeypatch):
    pytest.importorskip(ENGINES[name])
    encoder = Encoder(loaded(hub(name)), allow_special=True)
    assert differing(encoder, awkward(3000)) == []
    monkeypatch.setattr(encoder._checked, "_reference", None)
    assert differing(encoder, ["In 1867, the café's 水车 turned.\r\n\tПривет"]) == []


@pytest.mark.parametrize(
    ("name", "changes", "fast"),
    [
        (BERT, {"pre_tokenizer": {"type": "Whitespace"}, "normalizer": {"type": "NFD"}}, True),
        (BERT, {"pre_tokenizer": {"type": "WhitespaceSplit"}, "normalizer": None}, True),
        (BERT, {"normalizer": {"type": "NFKC"}}, False),
        (BERT, {"added_tokens": [added(30522, "lla", special=False) | {"lstrip": True}]}, True),
        (
            BERT,
            {"added_tokens": [added(30522, "lla", special=False) | {"normalized": True}]},
            False,
        ),
        (T5, {"normalizer": None}, True),
        (T5, {"pre_tokenizer": {"type": "Metaspace", "replacement": "▁"}}, False),
    ],
)
def test_only_listed_pipelines_are_fast(hub, tmp_path, name, changes, fast):
    pytest.importorskip(ENGINES[name])
    spec = json.loads(loaded(hub(name)).files["tokenizer.json"]) | changes
    encoder = Encoder(load_tokenizer(save(tmp_path, spec)))
    assert is_fast(encoder) == fast
    assert differing(encoder, awkward(2000)) == []


@pytest.mark.parametrize("name", [BERT, T5])
def test_without_the_extra_the_reference_runs(hub, name, monkeypatch):
    expected = encode(loaded(hub(name)), ["The mill turns."], reference=True)
    monkeypatch.setitem(sys.modules, ENGINES[name], None)
    encoder = Encoder(loaded(name))
    assert split(encoder.encode(["The mill turns."])) == expected
    assert not is_fast(encoder)

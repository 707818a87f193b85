"""What keeps the fast engine from giving other ids than the reference, or stopping a build."""

import base64
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import gigatoken
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from support.caches import sentences, write_jsonl
from support.commands import run
from support.tokenizers import added, encode, is_fast, library, save, split

import tokenmill
from tokenmill.tokenization.backends import gigatoken_engine, tiktoken_encoding
from tokenmill.tokenization.backends.characters import SPLIT_PROBE
from tokenmill.tokenization.backends.tokenizer_json import bpe_of_ranks
from tokenmill.tokenization.checked_engine import CheckedEngine
from tokenmill.tokenization.encoder import Encoder
from tokenmill.tokenization.loading import load_tokenizer

# The text that these make is too rare for a sample or a probe to meet.
PARTS = [
    "q",
    "z",
    "qz",
    " ",
    "  ",
    "\n",
    "7",
    "²",
    "<",
    ">",
    "K",
    "\u212a",
    "é",
    "e\u0301",
    "\u0338",
    "▁",
]
rare_texts = st.lists(st.sampled_from(PARTS), max_size=7).map("".join)
ALPHABET = sorted(set("".join(PARTS)) | {"≯"})


def byte_level(**changes):
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    return step | {"use_regex": True} | changes


def sequence(*steps):
    return {"type": "Sequence", "pretokenizers": steps}


def split_by(pattern, behavior="Isolated", invert=False):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}


def byte_level_model():
    used = sorted(set("".join(ALPHABET).encode()))
    tokens = [*zip(range(256)), *itertools.product(used, used)]
    return bpe_of_ranks({bytes(token): id_ for id_, token in enumerate(tokens)})


def byte_fallback_model():
    letters = [letter for letter in ALPHABET if letter not in " é"]
    merges = list(itertools.product(letters, letters))
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *letters, *map("".join, merges)]
    vocab = {token: id_ for id_, token in enumerate(tokens)}
    return {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": True}


SPLIT, RAW = split_by(tiktoken_encoding.LLAMA3_PATTERN), byte_level(use_regex=False)
DIGITS = {"type": "Digits", "individual_digits": True}
MARKS = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
LEADING = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, MARKS]}
# tokenizers 1 refuses to load these.
PREFIXED = (
    sequence(SPLIT, RAW | {"add_prefix_space": True}),
    sequence(DIGITS, byte_level(add_prefix_space=True)),
)
BYTE_LEVEL = st.fixed_dictionaries(
    {
        "model": st.just(byte_level_model()),
        "normalizer": st.sampled_from([None, {"type": "NFC"}]),
        "pre_tokenizer": st.sampled_from(
            [
                byte_level(),
                byte_level(add_prefix_space=True),
                RAW,
                sequence(SPLIT, RAW),
                sequence(SPLIT | {"behavior": "Removed", "invert": True}, RAW),
                sequence(SPLIT, byte_level()),
                sequence(SPLIT, DIGITS, RAW),
                sequence(DIGITS, byte_level()),
                *(() if tokenizers.__version__.startswith("1.") else PREFIXED),
                sequence(DIGITS | {"individual_digits": False}, byte_level()),
            ]
        ),
    }
)
BYTE_FALLBACK = st.fixed_dictionaries(
    {
        "model": st.just(byte_fallback_model()),
        "normalizer": st.sampled_from([None, MARKS, LEADING]),
        "pre_tokenizer": st.none()
        | st.fixed_dictionaries(
            {
                "type": st.just("Metaspace"),
                "replacement": st.just("▁"),
                "prepend_scheme": st.sampled_from(["first", "always", "never"]),
                "split": st.booleans(),
            }
        ),
    }
)
ADDED = st.lists(
    st.tuples(
        st.lists(st.sampled_from(PARTS), min_size=1, max_size=3).map("".join),
        st.sets(st.sampled_from(["single_word", "lstrip", "rstrip", "normalized"]), max_size=1),
    ),
    max_size=3,
    unique_by=lambda token: token[0],
)


@settings(max_examples=int(os.environ.get("TOKENMILL_EXAMPLES", 120)))
@given(spec=BYTE_LEVEL | BYTE_FALLBACK, tokens=ADDED, texts=st.lists(rare_texts, min_size=20))
def test_any_pipeline_gives_the_librarys_ids_without_the_help_of_probes(
    spec, tokens, texts, monkeypatch
):
    monkeypatch.setattr(CheckedEngine, "_agrees", lambda *_: True)
    spec = spec | {"version": "1.0", "post_processor": None, "decoder": None}
    spec["added_tokens"] = [
        added(9000 + index, content, special=False) | dict.fromkeys(flags, True)
        for index, (content, flags) in enumerate(tokens)
    ]
    texts += [a + content + b for content, _ in tokens for a in PARTS for b in PARTS]
    with tempfile.TemporaryDirectory() as folder:
        path = save(Path(folder), spec) / "tokenizer.json"
        tokenizer = load_tokenizer(path, add_eos=False)
        assert encode(tokenizer, texts) == encode(tokenizer, texts, reference=True)


def test_a_repeated_merge_has_the_librarys_rank(tmp_path):
    spec = json.loads(load_tokenizer("bytes").files["tokenizer.json"])
    spec["model"]["vocab"] |= {"qz": 260, "zj": 261}
    spec["model"]["merges"] = ["q z", "z j", "q z"]
    tokenizer = load_tokenizer(save(tmp_path, spec), add_eos=False)
    texts = ["the mill"] * 99 + ["qzj"]
    assert encode(tokenizer, texts)[-1] == library(tmp_path / "tokenizer.json").encode("qzj").ids


DEEPSEEK = (
    r"\p{N}{1,3}|[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN35 = tiktoken_encoding.LLAMA3_PATTERN.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(
    r"[^\s\p{L}", r"[^\s\p{L}\p{M}"
)


@pytest.mark.parametrize("pattern", [*tiktoken_encoding._FAST_PATTERNS, DEEPSEEK, QWEN35], ids=len)
def test_the_probe_tells_apart_all_classes_that_a_pattern_does(pattern):
    regex = pytest.importorskip("regex")
    # One of each general category, and the letters that fold to ASCII ones.
    classes = "Ééǅʰאَः҈٣Ⅷ²‿–（）«»¡±€˚©\xa0\u2028\u2029\x85\x80\u200b\ue000\u0378ſ\u212a"
    sides = ["".join(two) for two in itertools.product(["", *"aAs1. \n'אَ"], repeat=2)]

    def cuts(text):
        return {at for match in regex.finditer(pattern, text) for at in match.span()}

    behaviours = {}
    for character in classes:
        probe = SPLIT_PROBE.format(character)
        beside = {at for match in re.finditer(character, probe) for at in match.span()}
        everywhere = [cuts(left + character + right) for left in sides[::2] for right in sides[::3]]
        assert behaviours.setdefault(frozenset(cuts(probe) & beside), everywhere) == everywhere
    assert len(behaviours) >= 4


def panic(*_):
    """A real one: gigatoken's reader of rank files cannot take a token that no merge makes."""
    tokens = [*map(bytes, zip(range(256))), b"abc"]
    with tempfile.NamedTemporaryFile() as file:
        file.writelines(b"%s %d\n" % (base64.b64encode(t), i) for i, t in enumerate(tokens))
        file.flush()
        gigatoken.Tokenizer.from_tiktoken(file.name, "gpt2")


def fail(*_):
    raise OverflowError


@pytest.mark.parametrize("failure", [panic, fail])
def test_a_failure_while_loading_leaves_the_reference_in_silence(failure, monkeypatch, capfd):
    monkeypatch.setattr(gigatoken.Tokenizer, "from_json", failure)
    encoder = Encoder(load_tokenizer("bytes"))
    assert split(encoder.encode(["mill"])) == [[*b"mill", 256]]
    assert encoder.engine == f"tokenizers {tokenizers.__version__}"
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("failure", [panic, fail])
def test_a_failure_on_some_text_leaves_the_reference_in_silence(failure, monkeypatch, capfd):
    encoder = Encoder(load_tokenizer("bytes"))
    assert is_fast(encoder)
    monkeypatch.setattr(gigatoken_engine.Gigatoken, "__call__", failure)
    assert split(encoder.encode(["mill", "é"])) == [[*b"mill", 256], [*"é".encode(), 256]]
    assert not is_fast(encoder)
    assert capfd.readouterr().err == ""


def test_other_messages_and_interruptions_get_through(monkeypatch, capfd):
    def load(data):
        os.write(2, b"a message\n")
        return original(data)

    def interrupt(data):
        raise KeyboardInterrupt

    original = gigatoken.Tokenizer.from_json
    monkeypatch.setattr(gigatoken.Tokenizer, "from_json", load)
    assert is_fast(Encoder(load_tokenizer("bytes")))
    assert "a message" in capfd.readouterr().err
    monkeypatch.setattr(gigatoken.Tokenizer, "from_json", interrupt)
    with pytest.raises(KeyboardInterrupt):
        Encoder(load_tokenizer("bytes"))


@pytest.mark.parametrize("reference", [False, True])
def test_info_says_which_engine_ran(tmp_path, reference):
    options = {"tokenizer": "bytes", "reference_engine": reference, "progress": False}
    tokenmill.build(["the mill"], tmp_path, workers=1, **options)
    shown = subprocess.check_output(
        [sys.executable, "-m", "tokenmill", "info", tmp_path], text=True
    )
    fast = f"gigatoken {metadata.version('gigatoken')}, checked against " * (not reference)
    assert f"  engine: {fast}tokenizers {tokenizers.__version__}\n" in shown


def test_an_untested_gigatoken_is_not_run(tmp_path, hub):
    """Only its metadata is new here, and that decides."""
    record = tmp_path / "site/gigatoken-0.11.0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: gigatoken\nVersion: 0.11.0\n")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(record.parent), *sys.path])}
    source = write_jsonl(tmp_path / "a.jsonl", sentences(3000))
    hub("openai-community/gpt2")
    flags = ["--tokenizer", "openai-community/gpt2", "--workers", 1]
    assert "warning" not in run("build", source, "--out", tmp_path / "old", *flags).stderr
    done = run("build", source, "--out", tmp_path / "new", *flags, env=env)
    assert done.stderr.count("`pip install 'gigatoken==0.10.*'`") == 1
    assert "gigatoken 0." in run("info", tmp_path / "old").stdout
    assert "gigatoken 0." not in run("info", tmp_path / "new").stdout
    old, new = (tokenmill.open_cache(tmp_path / name) for name in ("old", "new"))
    assert old.fingerprint == new.fingerprint

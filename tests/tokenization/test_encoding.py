import functools
import itertools
import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.tokenizers import (
    added,
    awkward_texts,
    encode,
    is_fast,
    library,
    save,
    split,
    word_spec,
)

from tokenmill import TokenmillError
from tokenmill.tokenization import encoder as encoder_module
from tokenmill.tokenization.backends.backend import FastEngine
from tokenmill.tokenization.backends.huggingface import HuggingFace
from tokenmill.tokenization.encoder import Encoder, EngineMismatch
from tokenmill.tokenization.loading import load_tokenizer

GPT2, BERT, T5 = "openai-community/gpt2", "google-bert/bert-base-uncased", "google-t5/t5-small"
REAL = [GPT2, BERT, T5, "HuggingFaceTB/SmolLM2-135M-Instruct"]


class Real:
    """A Hub tokenizer, beside the library's own reading of the Hub's file."""

    def __init__(self, name):
        from huggingface_hub import hf_hub_download

        self.tokenizer = load_tokenizer(name)
        self.encoder = Encoder(self.tokenizer)
        self.library = library(hf_hub_download(name, "tokenizer.json"))

    def body(self, text):
        return self.library.encode(text, add_special_tokens=False).ids

    def expected(self, text):
        return [
            *self.tokenizer.vocabulary.before,
            *self.body(text),
            *self.tokenizer.vocabulary.after,
        ]


@pytest.fixture(scope="module")
def real(hub):
    return functools.cache(lambda name: Real(hub(name)))


@pytest.fixture(scope="module")
def byte_encoder():
    return Encoder(load_tokenizer("bytes"))


@given(texts=awkward_texts)
def test_bytes_are_their_own_ids(byte_encoder, texts):
    texts = [*texts, "<eos><mask>"]
    assert split(byte_encoder.encode(texts)) == [[*text.encode(), 256] for text in texts]


def test_bytes_is_a_real_tokenizer_json(tmp_path):
    tokenizer = load_tokenizer("bytes")
    (tmp_path / "tokenizer.json").write_bytes(tokenizer.files["tokenizer.json"])
    text = "".join(
        map(chr, [*range(0x800), *range(0x800, 0xD000, 0x400), *range(2**16, 0x110000, 2**16)])
    )
    assert library(tmp_path / "tokenizer.json").encode(text + "<mask>").ids == [*text.encode(), 259]
    assert tokenizer.decode(list(text.encode())) == text


@pytest.mark.parametrize("name", REAL)
@given(texts=awkward_texts)
def test_ids_are_the_references_with_or_without_line_ends(real, name, texts):
    expected = list(map(real(name).expected, texts))
    assert split(real(name).encoder.encode(texts)) == expected
    assert split(real(name).encoder.encode(texts, line_ends=True)) == expected


def test_characters_of_recent_unicode_releases_get_the_references_ids(real):
    texts = [f"x{chr(code)}'s" for code in (*range(0x860, 0x900), *range(0x32390, 0x323D0))]
    assert split(real(GPT2).encoder.encode(texts)) == list(map(real(GPT2).expected, texts))


@pytest.mark.parametrize(
    ("name", "token"),
    list(zip(REAL, ["<|endoftext|>", "[SEP]", "</s>", "<|im_end|>"], strict=True)),
)
def test_a_spelled_special_token_stays_text_unless_allowed(real, name, token):
    tokenizer, texts = real(name).tokenizer, [token, f"one {token} two{token}"]
    eos = tokenizer.vocabulary.eos_id
    for ids in split(real(name).encoder.encode(texts)):
        assert ids.count(eos) == 1
        assert token.strip("<").lower() in tokenizer.decode(ids[:-1]).replace(" ", "")
    allowed = encode(tokenizer, texts, allow_special=True)
    assert allowed == list(map(real(name).expected, texts))
    assert allowed[1].count(eos) == 3


VOCAB = {token: id_ for id_, token in enumerate(["<unk>", "<s>", "</s>", *"</s>", "</", "s>"])}
MODELS = {
    "merges": {"type": "BPE", "vocab": VOCAB, "merges": ["< /", "s >", "</ s>"]},
    "whole words": {"type": "BPE", "vocab": VOCAB, "merges": ["< /", "s >"], "ignore_merges": True},
    "unigram": {"type": "Unigram", "unk_id": 0, "vocab": [[token, -1.0] for token in VOCAB]},
}


@pytest.mark.parametrize("model", MODELS)
def test_no_model_finds_a_special_token_in_its_own_vocabulary(tmp_path, model):
    spec = word_spec(model=MODELS[model])
    spec["added_tokens"] += [added(9, "<tool>"), added(10, "plain", special=False)]
    tokenizer = load_tokenizer(save(tmp_path, spec), eos="</s>")
    assert encode(tokenizer, ["</s> plain"]) == [[7, 8, 10, 2]]


def test_an_end_token_of_one_character_loses_no_text():
    assert encode(load_tokenizer("bytes", eos="!"), ["a!b"]) == [list(b"a!b!")]


def test_added_tokens_after_a_special_one_keep_their_ids_in_both_engines(tmp_path):
    spec = json.loads(load_tokenizer("bytes").files["tokenizer.json"])
    spec["added_tokens"] += [added(260, "<tool>"), added(261, "mill", special=False)]
    tokenizer = load_tokenizer(save(tmp_path, spec), eos="<eos>")
    for reference in (False, True):
        assert encode(tokenizer, ["mill<tool>"], reference=reference) == [[261, *b"<tool>", 256]]


@pytest.mark.parametrize("name", REAL)
@given(texts=awkward_texts, longest=st.sampled_from([1, 12]))
def test_cutting_long_texts_changes_no_id(real, name, texts, longest, monkeypatch):
    monkeypatch.setattr(encoder_module, "_LONG_TEXT", longest)
    assert split(real(name).encoder.encode(texts)) == list(map(real(name).expected, texts))


@pytest.mark.parametrize(
    "changes",
    [
        {"pre_tokenizer": None},
        {"normalizer": {"type": "Replace", "pattern": {"String": "a b"}, "content": "c"}},
        {"normalizer": {"type": "Prepend", "prepend": "c "}},
        {"added_tokens": [added(6, "a b", special=False)]},
    ],
)
def test_text_is_not_cut_where_that_would_change_ids(tmp_path, changes, monkeypatch):
    monkeypatch.setattr(encoder_module, "_LONG_TEXT", 1)
    encoder = Encoder(load_tokenizer(save(tmp_path, word_spec(**changes)), eos="</s>"))
    text = "a b\na b a\nc"
    expected = [*library(tmp_path / "tokenizer.json").encode(text).ids, 2]
    for line_ends in (False, True):
        assert encoder.encode([text], line_ends=line_ends).tokens.tolist() == expected


def test_a_document_of_50_mb(real):
    sentence = " The mill turns slowly, à 3 km.\nIt grinds 水 and grain."
    copies = 50_000_000 // len(sentence.encode())
    tokens = real(GPT2).encoder.encode([sentence * copies]).tokens
    assert (tokens[:-1].reshape(copies, -1) == real(GPT2).body(sentence)).all()


@pytest.mark.parametrize(("name", "character"), [(GPT2, " "), (GPT2, "a"), (BERT, "a")])
def test_5_mb_of_one_character(real, name, character):
    """The library takes long over so much, and repeats the ids of a shorter run."""
    short, longer = real(name).body(character * 400), real(name).body(character * 800)
    assert longer in (short, short * 2)
    tokens = real(name).encoder.encode([character * 5_000_000]).tokens
    body = tokens[len(real(name).tokenizer.vocabulary.before) : -1]
    assert np.array_equal(body, short if longer == short else np.tile(short, 12_500))


def spoil_the_fast_engine(monkeypatch, when):
    def fast_engine(self, hidden):
        return FastEngine(
            lambda texts: [np.array([*t.encode()][when(t) :], np.uint32) for t in texts]
        )

    monkeypatch.setattr(HuggingFace, "fast_engine", fast_engine)


def test_the_sample_check_catches_an_engine_that_differs(monkeypatch):
    spoil_the_fast_engine(monkeypatch, when=lambda text: "mill" in text)
    tokenizer = load_tokenizer("bytes")
    with pytest.raises(EngineMismatch, match="the mill"):
        encode(tokenizer, ["the mill"])
    assert encode(tokenizer, ["the mill"], reference=True) == [[*b"the mill", 256]]


def test_an_engine_that_differs_on_awkward_text_is_never_used(monkeypatch):
    spoil_the_fast_engine(monkeypatch, when=lambda text: "\r" in text)
    assert encode(load_tokenizer("bytes"), ["a\r"]) == [[*b"a\r", 256]]


@pytest.mark.parametrize("name", ["bytes", GPT2])
def test_gigatoken_runs_where_it_loads(real, byte_encoder, name):
    assert is_fast(byte_encoder if name == "bytes" else real(name).encoder)


def test_a_failure_of_the_library_is_a_tokenmill_error(tmp_path):
    spec = word_spec()
    spec["model"]["unk_token"] = "<absent>"
    with pytest.raises(TokenmillError, match=r"failed on some text|cannot load"):
        encode(load_tokenizer(save(tmp_path, spec), eos="</s>"), ["unheard"])


def lines_of(tokenizer, encoded):
    """The text between line ends, without the ids around documents."""
    bounds = [0, *encoded.lengths.cumsum()]
    lines = []
    for start, stop in itertools.pairwise(bounds):
        ends = [end for end in encoded.line_ends if start < end <= stop]
        cuts = itertools.pairwise([start + len(tokenizer.vocabulary.before), *ends])
        lines.append([tokenizer.decode(encoded.tokens[a:b]) for a, b in cuts])
    return lines


@pytest.mark.parametrize("name", REAL)
def test_line_ends_follow_each_line_that_has_text(real, name):
    texts = ["\n\nthe mill.  \r\n\n \n  turns\nslowly\n", "", "one line", "a\xa0\nb"]
    lines = lines_of(real(name).tokenizer, real(name).encoder.encode(texts, line_ends=True))
    assert [[line.strip() for line in own] for own in lines] == [
        ["the mill.", "turns", "slowly"],
        [],
        ["one line"],
        ["a", "b"],
    ]


def test_a_line_that_gives_no_tokens_has_no_end(real):
    encoded = real(BERT).encoder.encode(["\x00\na\n\u200b\nb\n\x00"], line_ends=True)
    assert encoded.line_ends.tolist() == [2, 3]


def test_line_ends_where_a_line_alone_would_get_other_ids(tmp_path):
    spec = json.loads(load_tokenizer("bytes").files["tokenizer.json"])
    spec["pre_tokenizer"]["add_prefix_space"] = True
    tokenizer = load_tokenizer(save(tmp_path, spec), eos="<eos>")
    encoded = Encoder(tokenizer).encode(["ab\ncd\n\ne\nfg"], line_ends=True)
    assert lines_of(tokenizer, encoded) == [[" ab", "\ncd", "\n\ne", "\nfg"]]


def test_all_cores_give_the_same_ids_also_after_a_fork():
    script = """if True:
        import os, tokenizers
        from tokenmill.tokenization.encoder import Encoder
        from tokenmill.tokenization.loading import load_tokenizer
        tokenizer, texts = load_tokenizer("bytes"), [f"text {i}" for i in range(300)]
        theirs = tokenizers.Tokenizer.from_str(tokenizer.files["tokenizer.json"].decode())
        (theirs.compile() if hasattr(theirs, "compile") else theirs).encode_batch(texts)
        encoders = [Encoder(tokenizer, reference=r, parallel=True) for r in (False, True)]
        def check():
            expected = [i for text in texts for i in (*text.encode(), 256)]
            return all(e.encode(texts).tokens.tolist() == expected for e in encoders)
        assert check()
        if not os.fork():
            import signal; signal.alarm(60)
            os._exit(0 if check() else 1)
        assert os.wait()[1] == 0
    """
    environment = {"TOKENIZERS_PARALLELISM": "true", "OPENBLAS_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)


@pytest.mark.parametrize("name", [GPT2, BERT, T5])
def test_word_starts(real, name):
    ids = real(name).body("the unsplittability of mills, they say")
    words = np.split(ids, np.flatnonzero(real(name).tokenizer.word_starts()[ids][1:]) + 1)
    spelled = [real(name).tokenizer.decode(word).strip() for word in words]
    assert spelled == ["the", "unsplittability", "of", "mills", ",", "they", "say"]


def test_word_starts_are_refused_where_tokens_do_not_show_them(tmp_path):
    tokenizer = load_tokenizer(save(tmp_path, word_spec(model=MODELS["merges"])), eos="</s>")
    with pytest.raises(TokenmillError, match="where a word starts"):
        tokenizer.word_starts()


def test_text_can_be_cut_exactly_at_character_starts(real):
    tokenizer, ids = real(GPT2).tokenizer, real(GPT2).expected("a 水车 😀 río")
    clean = ["\ufffd" not in tokenizer.decode(ids[at:]) for at in range(len(ids))]
    assert tokenizer.character_starts()[ids].tolist() == clean
    assert not all(clean)


@pytest.mark.parametrize("ids", [[-100], [260], [[1, 2]], [1.5]])
def test_decode_refuses_what_is_not_a_row_of_ids(ids):
    with pytest.raises(TokenmillError, match="ecode"):
        load_tokenizer("bytes").decode(ids)

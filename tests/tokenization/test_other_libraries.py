import functools
import io
import json

import gigatoken
import pytest
from hypothesis import given
from support.caches import sentences
from support.tokenizers import AWKWARD, awkward_texts, encode, is_fast, split

from tokenmill import TokenmillError
from tokenmill.tokenization.backends import byte_alphabet, gigatoken_engine, tiktoken_encoding
from tokenmill.tokenization.encoder import Encoder
from tokenmill.tokenization.loading import load_tokenizer

sentencepiece = pytest.importorskip("sentencepiece")
tiktoken = pytest.importorskip("tiktoken")

BPE = {"model_type": "bpe", "byte_fallback": True, "vocab_size": 350}
LLAMA = BPE | {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
SETTINGS = {
    "unigram": {"vocab_size": 50, "hard_vocab_limit": False},
    "bpe": BPE,
    "llama": LLAMA,
    "user symbols": LLAMA | {"user_defined_symbols": ["...", "mill"]},
}
PATTERNS = [*tiktoken_encoding._FAST_PATTERNS, r"\w+|\W"]


@functools.cache
def trained(name):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences(200)), model_writer=model, minloglevel=2, **SETTINGS[name]
    )
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return theirs, Encoder(load_tokenizer(theirs))


@functools.cache
def encoding(pattern):
    """Any two bytes of awkward text merge, so that where a text is split shows in its ids."""
    used = sorted(set("".join(AWKWARD).encode()))
    tokens = [bytes([byte]) for byte in range(256)] + [bytes([a, b]) for a in used for b in used]
    theirs = tiktoken.Encoding(
        "test",
        pat_str=pattern,
        mergeable_ranks={token: rank for rank, token in enumerate(tokens)},
        special_tokens={"<|endoftext|>": 70_000, "<|fim|>": 70_005},
    )
    return theirs, Encoder(load_tokenizer(theirs))


@pytest.mark.parametrize("name", SETTINGS)
@given(texts=awkward_texts)
def test_sentencepiece_ids_are_its_own(name, texts):
    theirs, encoder = trained(name)
    texts = [*texts, "a </s> b<s><unk>", "<0x41>", *sentences(3, seed=1)]
    expected = theirs.encode(texts, add_eos=True)
    assert split(encoder.encode(texts)) == expected
    assert split(encoder.encode(texts, line_ends=True)) == expected


def test_gigatoken_runs_only_where_it_is_exact():
    assert [name for name in SETTINGS if is_fast(trained(name)[1])] == ["llama", "user symbols"]
    assert [pattern for pattern in PATTERNS if not is_fast(encoding(pattern)[1])] == PATTERNS[-1:]


@pytest.mark.parametrize("kind", ["tokenizers", "sentencepiece", "tiktoken"])
def test_gigatoken_gives_the_same_ids_after_it_is_loaded_anew(kind, monkeypatch):
    others = {"sentencepiece": trained("llama")[0], "tiktoken": encoding(PATTERNS[0])[0]}
    tokenizer, texts = load_tokenizer(others.get(kind, "bytes")), sentences(20)
    expected = encode(tokenizer, texts, reference=True)
    encoder, loads, library = Encoder(tokenizer), [], gigatoken.Tokenizer

    class Counted:
        def __getattr__(self, name):
            loads.append(name)
            return getattr(library, name)

    monkeypatch.setattr(gigatoken, "Tokenizer", Counted())
    monkeypatch.setattr(gigatoken_engine, "_CHARACTERS_BETWEEN_CHECKS", 0)
    assert split(encoder.encode(texts)) == expected
    assert not loads
    monkeypatch.setattr(gigatoken_engine, "_MOST_GROWTH", -1)
    assert split(encoder.encode(texts)) == expected
    assert loads


def test_a_sentencepiece_file_with_switches_and_special_tokens(tmp_path):
    theirs, _ = trained("llama")
    path = tmp_path / "llama.model"
    path.write_bytes(theirs.serialized_model_proto())
    tokenizer = load_tokenizer(path, add_bos=True, add_eos=False)
    (ids,) = encode(tokenizer, ["mill ☃"])
    assert ids == theirs.encode("mill ☃", add_bos=True)
    assert tokenizer.decode([*ids, 2]) == "<s>mill ☃</s>"
    assert tokenizer.character_starts()[ids[-3:]].tolist() == [True, False, False]
    allowed = encode(tokenizer, ["mill</s>"], allow_special=True)
    assert allowed == [theirs.encode("mill", add_bos=True, add_eos=True)]


def test_t5s_own_model_file(hub):
    from huggingface_hub import hf_hub_download

    path = hf_hub_download(hub("google-t5/t5-small"), "spiece.model")
    texts = [" ".join(AWKWARD), "The mill.\nIt turns </s>."]
    expected = sentencepiece.SentencePieceProcessor(path).encode(texts, add_eos=True)
    assert encode(load_tokenizer(path), texts) == expected


@pytest.mark.parametrize("pattern", PATTERNS, ids=range(len(PATTERNS)))
@given(texts=awkward_texts)
def test_tiktoken_ids_are_its_own(pattern, texts):
    theirs, encoder = encoding(pattern)
    texts = [*texts, "a<|endoftext|>"]
    assert split(encoder.encode(texts)) == [[*theirs.encode_ordinary(t), 70_000] for t in texts]


def test_gpt2_as_a_tiktoken_encoding(hub):
    gpt2 = load_tokenizer(hub("openai-community/gpt2"))
    vocab = json.loads(gpt2.files["tokenizer.json"])["model"]["vocab"]
    ranks = {byte_alphabet.to_bytes(token): id_ for token, id_ in vocab.items() if id_ < 50256}
    theirs = tiktoken.Encoding(
        "gpt2", pat_str=PATTERNS[1], mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 50256}
    )
    tokenizer, text = load_tokenizer(theirs), "Hello world<|endoftext|> 水车"
    (ids,) = encode(tokenizer, [text], allow_special=True)
    assert ids == [*theirs.encode(text, allowed_special="all"), 50256]
    assert ids[:3] == [15496, 995, 50256]
    assert tokenizer.decode(ids[:-1]) == text
    assert tokenizer.vocabulary.digest == gpt2.vocabulary.digest  # so their caches can be mixed


def test_a_published_encoding_by_name(monkeypatch):
    theirs, _ = encoding(PATTERNS[0])
    monkeypatch.setattr(tiktoken, "get_encoding", {"cl100k_base": theirs}.get)
    assert load_tokenizer("tiktoken:cl100k_base") == load_tokenizer(theirs)
    with pytest.raises(TokenmillError, match=r"knows only.*cl100k_base"):
        load_tokenizer("tiktoken:cl100k")


@pytest.mark.parametrize("make", [lambda: trained("bpe"), lambda: encoding(PATTERNS[0])])
def test_the_stored_files_load_again(tmp_path, make):
    tokenizer = load_tokenizer(make()[0])
    for name, data in tokenizer.files.items():
        (tmp_path / name).write_bytes(data)
    assert load_tokenizer(tmp_path) == tokenizer


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.model", b"", "damaged"),
        ("a.model", b"words\n", "damaged"),
        ("a.tiktoken", b"", "pattern"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TokenmillError, match=f"{name}.*{message}"):
        load_tokenizer(tmp_path / name)

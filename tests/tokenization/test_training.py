import json
import subprocess
import sys

import pytest
import tokenizers
from support.caches import sentences, write_jsonl
from support.tokenizers import AWKWARD, encode, library, split

import tokenmill
from tokenmill import TokenmillError, TokenmillWarning
from tokenmill.prepare.tokenizer_training.sampling import sample_texts
from tokenmill.prepare.tokenizer_training.trainers import NORMALIZERS
from tokenmill.prepare.tokenizer_training.training import train_tokenizer
from tokenmill.tokenization.encoder import Encoder
from tokenmill.tokenization.loading import load_tokenizer

HAS_TRAINERS = hasattr(tokenizers, "trainers")
needs_trainers = pytest.mark.skipif(not HAS_TRAINERS, reason="tokenizers 1.x has no trainers")
SIZES = {"byte-bpe": 320, "sentencepiece-bpe": 340, "unigram": 50, "wordpiece": 110, "word": 30}
# Unigram's trainer learns only what several different words share.
TEXTS = [
    f"{text} grain{'s' * (i % 4)} mill{'s' * (i % 4)}" for i, text in enumerate(sentences(200))
]


@pytest.fixture
def train(tmp_path):
    def run(model="wordpiece", texts=TEXTS, out="tokenizer", **options):
        source = write_jsonl(tmp_path / "data.jsonl", texts)
        options = {"vocab_size": SIZES.get(model, 100), "progress": False} | options
        return train_tokenizer(source, tmp_path / out, model=model, **options)

    return run


@pytest.mark.skipif(HAS_TRAINERS, reason="this line of tokenizers has trainers")
def test_without_trainers_the_extra_is_named(train):
    with pytest.raises(TokenmillError, match=r"`pip install 'tokenizers<1'`.*\[train\]"):
        train()


@needs_trainers
@pytest.mark.parametrize("model", SIZES)
def test_each_model_loads_in_build_and_in_transformers(train, tmp_path, model):
    transformers = pytest.importorskip("transformers")
    report = train(model)
    theirs = transformers.AutoTokenizer.from_pretrained(report.folder)
    cache = tokenmill.build(TEXTS, tmp_path / "cache", tokenizer=report.folder, workers=1)
    assert len(theirs) == cache.vocab_size == report.vocab_size == SIZES[model]
    assert (theirs.pad_token_id, theirs.mask_token) == (cache.pad_id, "<mask>")
    end = [] if model == "wordpiece" else [theirs.eos_token_id]
    assert [ids.tolist() for ids in cache] == [[*ids, *end] for ids in theirs(TEXTS).input_ids]
    ids = theirs("grain mill", add_special_tokens=False).input_ids
    assert len(ids) < 9
    assert theirs.decode(ids) == cache.decode(ids) == "grain mill"


@needs_trainers
@pytest.mark.parametrize("model", ["byte-bpe", "sentencepiece-bpe"])
def test_bpe_loses_no_text(train, model):
    tokenizer = load_tokenizer(train(model).folder, add_eos=False)
    text = "Unseen ☃ <eos> <0x41>\t\x00  text\n"
    assert tokenizer.decode(encode(tokenizer, [text])[0]) == text


@needs_trainers
@pytest.mark.parametrize("model", SIZES)
def test_the_same_text_gives_the_same_file_in_any_order(train, model):
    first, second = train(model), train(model, TEXTS[::-1], out="again")
    assert len({(r.folder / "tokenizer.json").read_bytes() for r in (first, second)}) == 1


@needs_trainers
@pytest.mark.parametrize("model", SIZES)
def test_a_corpus_that_spells_special_tokens_does_not_learn_them_again(train, model):
    spelled = ["<unk>", "<eos>", "<0x41>", "END"]
    texts = [
        " ".join([text, *(f"{word} {chr(97 + i % 26)}{word}{i % 7}" for word in spelled)])
        for i, text in enumerate(TEXTS)
    ]
    report = train(model, texts, vocab_size=SIZES[model] + 20, special_token="END")
    theirs = tokenizers.Tokenizer.from_file(str(report.folder / "tokenizer.json"))
    assert sorted(theirs.get_vocab().values()) == list(range(report.vocab_size))
    assert sorted(theirs.get_added_tokens_decoder()) == list(range(8))
    if model.endswith("bpe"):
        tokenizer = load_tokenizer(report.folder, add_eos=False)
        assert tokenizer.decode(encode(tokenizer, texts[:1])[0]) == texts[0]


@needs_trainers
def test_cramming_normalizers_tokens_and_template(train):
    report = train(
        "byte-bpe",
        normalize="ascii,collapse-spaces,strip-accents,lowercase,nfkc,quotes",
        special_token=["sep=[SEP]", "pad=<eos>", "<tool>"],
        template="sep",
    )
    tokenizer = load_tokenizer(report.folder)
    assert tokenizer.decode(encode(tokenizer, ["``RÍO''   ﬁne水"])[0]) == '"rio" fine[SEP]'
    specials = tokenizer.decode(tokenizer.vocabulary.special_ids)
    assert specials == "<bos><eos><cls>[SEP]<mask><unk><tool>"
    assert tokenizer.decode([tokenizer.vocabulary.pad_id]) == "<eos>"


@needs_trainers
def test_cramming_normalizers_give_the_same_ids_line_by_line(train):
    folder = train(normalize=list(NORMALIZERS), vocab_size=80).folder
    encoder, theirs = Encoder(load_tokenizer(folder)), library(folder / "tokenizer.json")
    texts = [f"mill{a}\n{b}grain`\n`" for a in AWKWARD for b in AWKWARD]
    assert split(encoder.encode(texts, line_ends=True)) == [theirs.encode(t).ids for t in texts]


@needs_trainers
def test_the_figures_come_from_text_that_was_not_trained_on(train):
    """Each document is one word of its own, which only training on it could teach."""
    with pytest.warns(TokenmillWarning, match="only 102 of the 500"):
        report = train("word", [f"word{i:04}" for i in range(100)] * 2, vocab_size=500)
    assert (report.documents, report.held_out_documents) == (95, 5)
    assert (report.tokens_per_character, report.unknown_share) == (1 / 8, 1.0)


@needs_trainers
def test_other_splits_and_dropped_records_are_not_trained_on(tmp_path):
    write_jsonl(tmp_path / "data/train.jsonl", ["a b", "b a", "a a", "far too long", "", {"x": 1}])
    write_jsonl(tmp_path / "data/test.jsonl", [f"secret {i}" for i in range(9)])
    options = {"model": "word", "vocab_size": 10, "clean": "max-length:9", "progress": False}
    with pytest.raises(TokenmillError, match=r"train.jsonl, line 6: .*on_error='skip'"):
        train_tokenizer(tmp_path / "data", tmp_path / "out", **options)
    with pytest.warns(TokenmillWarning, match="only 9"):
        report = train_tokenizer(tmp_path / "data", tmp_path / "out", on_error="skip", **options)
    assert report.dropped == {"bad record": 1, "empty": 1, "max-length:9": 1}


def test_the_sample_is_bounded_seeded_and_spread_over_the_source():
    texts = [f"{i:084}" for i in range(10_000)]
    sample = sample_texts(texts, size=50_000, seed=1)
    assert len(sample) == 500
    assert sample == sample_texts(texts[::-1] * 2, size=50_000, seed=1)
    assert len(set(sample) & set(sample_texts(texts, size=50_000, seed=2))) < 60
    assert 200 < sum(int(text) < 5000 for text in sample) < 300


def test_a_sample_of_uneven_texts_does_not_depend_on_their_order():
    samples = [sample_texts(order, size=3000, seed=0) for order in (TEXTS, sorted(TEXTS, key=len))]
    assert samples[0] == samples[1]


@needs_trainers
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "bpe"}, "byte-bpe"),
        ({"model": "byte-bpe", "vocab_size": 100}, "alone take 263"),
        ({"normalize": ["lower"]}, "lowercase"),
        ({"special_token": {"end": "<end>"}}, "eos"),
        ({"special_token": "pad="}, "two or more"),
        ({"clean": "tokens-per-character:0.3"}, "needs a tokenizer"),
        ({"texts": ["one"]}, "documents='paragraph'"),
        ({"out": "data.jsonl"}, "must be a folder"),
    ],
)
def test_mistakes(train, tmp_path, options, message):
    with pytest.raises(TokenmillError, match=message):
        train(**options)
    assert not (tmp_path / "tokenizer").exists()


@needs_trainers
def test_the_command(train, tmp_path):
    folder = train().folder
    words = [sys.executable, "-m", "tokenmill", "train-tokenizer", tmp_path / "data.jsonl"]
    words += ["--out", folder, "--vocab-size", "300", "--normalize", "lowercase"]
    refused = subprocess.run(words, capture_output=True, text=True)
    assert refused.returncode and "--overwrite" in refused.stderr
    assert "tokens a character" in subprocess.check_output([*words, "--overwrite"], text=True)
    assert len(json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]) == 300
    theirs = library(folder / "tokenizer.json")
    assert theirs.encode("MILL").ids == theirs.encode("mill").ids


@needs_trainers
@pytest.mark.parametrize("model", ["wordpiece", "word"])
def test_the_pre_tokenizer_decides_whether_punctuation_joins(train, model):
    for name, expected in {"whitespace": ["mill", "..."], "bert": ["mill", *"..."]}.items():
        report = train(model, [f"{text} mill..." for text in TEXTS], name, pre_tokenizer=name)
        theirs = tokenizers.Tokenizer.from_file(str(report.folder / "tokenizer.json"))
        assert theirs.encode("mill...", add_special_tokens=False).tokens == expected
    with pytest.raises(TokenmillError, match="keeps spaces"):
        train("unigram", pre_tokenizer="whitespace")

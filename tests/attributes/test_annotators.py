"""Users' own annotators, and several annotators in one pass."""

import dataclasses
import datetime
import types
from pathlib import Path

import numpy as np
import pytest
from support.attributes import build, values
from support.caches import cache_of, write_jsonl
from support.prose import passages
from support.seeing import command

import tokenmill
from tokenmill import Annotator, Contamination, NearDuplicates, Quality, TokenmillError
from tokenmill.prepare.annotate import annotator, shared_pass

TEXTS = passages(60, 7)[:20] * 2


def annotate(*arguments, workers=1, **options):
    return tokenmill.annotate(*arguments, workers=workers, progress=False, **options)


class Letter(Annotator):
    names = ("letters", "last_id")
    version = 1

    def __init__(self, letter):
        self.letter = letter

    def annotate(self, batch):
        return {
            "last_id": batch.tokens[np.cumsum(batch.lengths) - 1],
            "letters": [text.count(self.letter) for text in batch.texts],
        }


@pytest.fixture
def cache(tmp_path):
    return build(write_jsonl(tmp_path / "web.jsonl", TEXTS), tmp_path / "cache")


@pytest.fixture
def decoded(monkeypatch):
    """The number of documents in each batch that is decoded, but for the sample that compiles."""
    counts, decode = [], annotator.decode

    def counting(split, documents):
        if len(documents.tokens) > 64:
            counts.append(len(documents))
        return decode(split, documents)

    monkeypatch.setattr(annotator, "decode", counting)
    return counts


def test_an_annotator_is_reused_until_its_fields_change(cache, decoded, monkeypatch):
    monkeypatch.setattr(shared_pass, "_BATCH_DOCUMENTS", 3)
    for _ in range(2):
        annotate(cache, Letter("e"))
    assert sum(decoded) == len(TEXTS)
    assert values(cache, "letters") == [text.count("e") for text in TEXTS]
    assert values(cache, "last_id") == [document[-1] for document in cache]
    with pytest.raises(TokenmillError, match="already has an attribute 'letters'"):
        annotate(cache, Letter("a"))
    annotate(cache.select([1]), {"a": Letter("a")})
    assert values(cache, "a_letters")[:3] == [None, TEXTS[1].count("a"), None]


def test_an_annotator_of_ids_needs_no_tokenizer(tmp_path):
    class Highest(Annotator):
        names = ("highest",)

        def annotate(self, batch):
            starts = np.cumsum(batch.lengths) - batch.lengths
            return {"highest": np.maximum.reduceat(batch.tokens, starts)}

    ids = cache_of(tmp_path / "ids", [[1, 7, 2], [3]])
    assert values(annotate(ids, {"top": Highest()}), "top") == [max(each) for each in ids]
    with pytest.raises(TokenmillError, match="holds only ids"):
        annotate(ids, Letter("e"))


@pytest.mark.parametrize(
    ("names", "result", "problem"),
    [
        ("n", lambda batch: {}, "Mine.names must be a list"),
        (["n"], lambda batch: {"m": batch.lengths}, r"\['n'\], not one with \['m'\]"),
        (["n"], lambda batch: batch.texts, "not a list"),
        (["n"], lambda batch: {"n": [1] * 99}, "99 values for"),
        (["n"], lambda batch: 1 / 0, r"Mine.annotate raised Zero.* at test_annotators.py:\d+"),
        (["n"], lambda batch: batch.tokens.fill(0), "read-only"),
        (["tokens"], lambda batch: {"tokens": batch.lengths}, "'tokens'"),
    ],
)
def test_a_faulty_annotator_stores_nothing(cache, names, result, problem):
    mine = type("Mine", (Annotator,), {"names": names, "annotate": staticmethod(result)})
    with pytest.raises(TokenmillError, match=problem):
        annotate(cache, [Letter("e"), mine()])
    assert cache.attributes().num_columns == 4


def test_a_list_holds_only_instances_of_annotators(cache):
    with pytest.raises(TokenmillError, match=r"not its class: Quality\(\)"):
        annotate(cache, Quality)
    with pytest.raises(TokenmillError, match="name each in a dict"):
        annotate(cache, [Quality(), len])
    with pytest.raises(TokenmillError, match="Two attributes would be called 'letters'"):
        annotate(cache, [Letter("a"), Letter("b")])


def test_one_pass_gives_what_separate_calls_do(cache, tmp_path, decoded):
    exam = write_jsonl(tmp_path / "exam.jsonl", TEXTS[3:4])
    other = build(TEXTS[:5], tmp_path / "other")
    several = [Quality(), Contamination(exam), Letter("e"), NearDuplicates(against=other)]
    for each in several:
        annotate(cache, each)
    expected = cache.attributes()
    assert expected["contaminated"].to_pylist().count(True) == 2
    assert expected["duplicate"].to_pylist().count(True) == 25

    decoded.clear()
    once = annotate(build(tmp_path / "web.jsonl", tmp_path / "once"), several[:3])
    assert sum(decoded) == len(TEXTS)
    assert once.attributes() == expected.select(once.attributes().column_names)

    array = build(tmp_path / "web.jsonl", tmp_path / "array")
    assert annotate(array, several, share=1, shares=2) is None
    assert annotate(array, several, share=0, shares=2).attributes() == expected


def test_the_command_takes_several_annotators(cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "quality" / "exam.jsonl", TEXTS[3:4])  # named like an annotator
    words = "annotate", "cache", "contamination", "quality", "quality", "c4", "near-duplicates"
    printed = command(*words, "--name", "v2", "--threshold", 0.9)
    assert cache.where("v2_contaminated").documents.tolist() == [3, 23]
    assert cache.where("v2_duplicate").documents.tolist() == list(range(20, 40))
    assert all(f".where('{each}')" in printed for each in ("v2_c4", "NOT v2_duplicate"))
    with pytest.raises(TokenmillError, match="--ngram would be for both contamination and near"):
        command(*words, "--ngram", 9)


class Spelled(tokenmill.Annotator):
    names, version = ("spelled",), 1

    def __init__(self, field):
        self.field = field

    def annotate(self, batch):
        self.loaded = True
        return {"spelled": [str(self.field)] * len(batch.lengths)}


@dataclasses.dataclass(slots=True)
class Limit:
    most: int


@pytest.mark.parametrize(
    "field_of",
    [
        *(int, np.float32, Limit, datetime.date.fromordinal),
        lambda n: np.full(3, n),
        lambda n: Path(f"v{n}/model.bin"),
        lambda n: types.SimpleNamespace(words={"a", str(n)}),
    ],
)
def test_a_changed_field_is_noticed(tmp_path, field_of):
    quiet = {"workers": 1, "progress": False}
    cache = tokenmill.build(iter(["text"]), tmp_path / "cache", tokenizer="bytes", **quiet)
    annotator = Spelled(field_of(1))
    for same in (annotator, annotator, Spelled(field_of(1))):
        tokenmill.annotate(cache, same, **quiet)
    annotator.field = field_of(2)
    with pytest.raises(tokenmill.TokenmillError, match="already has an attribute"):
        tokenmill.annotate(cache, annotator, **quiet)

"""`Contamination`: planted items are all found, and nothing else is."""

import calendar
import csv
import html
import json
import random
import re
import warnings
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.attributes import build, values
from support.caches import write_jsonl
from support.commands import run
from support.prose import passages
from support.source_files import WITH_FIELDS, save

import tokenmill
from tokenmill import Contamination, TokenmillError, TokenmillWarning
from tokenmill.prepare.annotate import shared_pass
from tokenmill.prepare.annotate.texts import Texts
from tokenmill.prepare.annotators.contamination import patterns, sets
from tokenmill.prepare.annotators.contamination.escapes import unescaped
from tokenmill.prepare.annotators.contamination.pattern_index import PatternIndex
from tokenmill.prepare.annotators.words import split_words

PROSE = passages(40, 6)
QUESTIONS = [" ".join(text.split()[: 8 + n % 25]) + "?" for n, text in enumerate(PROSE[:60])]
CORPUS = PROSE[60:260]
PROMPT = "The following is a multiple choice question, so please think step by step and answer it:"
DISGUISES = [
    str,
    str.upper,
    str.title,
    lambda text: text.replace(" ", " \n\t"),
    lambda text: text.replace(" ", "\xa0"),
    lambda text: re.sub(r"[^\w\s]", "", text),
    lambda text: re.sub(r"(\w+)", r"*\1*,", text),
    lambda text: text.replace(" ", ""),
    " ".join,
]


def cache_with(path, texts, **options):
    return build(write_jsonl(path.with_suffix(".jsonl"), texts), path, **options)


def annotate(cache, found, **options):
    options = {"workers": 1, "progress": False, "overwrite": True} | options
    return tokenmill.annotate(cache, found, **options)


def found_items(cache, *sets, **options):
    return values(annotate(cache, Contamination(*sets, **options)), "contaminated_item")


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """A cache with the third question, with nothing, and with the first."""
    texts = [f"{CORPUS[0]} {QUESTIONS[2]}", CORPUS[1], f"{QUESTIONS[0]} {CORPUS[2]}"]
    return cache_with(tmp_path_factory.mktemp("three") / "c", texts)


@pytest.mark.parametrize("tokenizer", ["bytes", "google-bert/bert-base-uncased"])
def test_planted_questions_are_all_found_and_nothing_else(tmp_path, hub, tokenizer):
    texts, expected = list(CORPUS), [None] * len(CORPUS)
    # WordPiece has no token for a very long word.
    disguises = DISGUISES if tokenizer == "bytes" else DISGUISES[:-2]
    for n, place in enumerate(random.Random(0).sample(range(len(texts)), 45)):
        words = texts[place].split()
        words.insert(n % 41, disguises[n % len(disguises)](QUESTIONS[n]))
        texts[place], expected[place] = " ".join(words), n + 1
    name = tokenizer if tokenizer == "bytes" else hub(tokenizer)
    cache = cache_with(tmp_path / "c", texts, tokenizer=name)
    write_jsonl(tmp_path / "evals/quiz.jsonl", [{"question": each} for each in QUESTIONS])
    assert found_items(cache, tmp_path / "evals") == expected
    assert values(cache, "contaminated") == [each is not None for each in expected]
    assert values(cache, "contaminated_set") == [each and "quiz.jsonl" for each in expected]
    assert len(cache.where("NOT contaminated")) == len(texts) - 45


@given(st.data())
def test_the_search_equals_a_slow_one(monkeypatch, data):
    monkeypatch.setattr("tokenmill.prepare.annotators.words._WINDOW_BYTES", 4)
    word = st.sampled_from(["a", "b", "ab", "ba", "abababa", "bbbbbbbbbbbb"])
    texts = st.lists(st.lists(word, max_size=12), min_size=1, max_size=5)
    items, documents, n = data.draw(texts), data.draw(texts), data.draw(st.integers(1, 7))
    least = data.draw(st.integers(1, n))
    documents += [each[1:] for each in items] + [[*each, "a"] for each in items[:1]]

    def runs(words, sizes):
        return {"".join(words[a : a + k]) for k in sizes for a in range(len(words) - k + 1)}

    sought = [runs(item, [n, len(item)] if len(item) >= least else []) for item in items]
    held = [runs(document, range(1, 14)) for document in documents]
    expected = {(d, i) for d, has in enumerate(held) for i, own in enumerate(sought) if has & own}
    words, owners = split_words(Texts.of(map(" ".join, items))), np.arange(len(items))
    chosen, _ = patterns.unshared_patterns(words, owners, ngram=n, min_words=least, max_shared=9)
    found = PatternIndex.of(words, *chosen).find(Texts.of(map(" ".join, documents)))
    assert set(zip(*(each.tolist() for each in found), strict=True)) == expected


@given(st.lists(st.lists(st.sampled_from("abc"), max_size=12), min_size=1, max_size=7))
def test_boilerplate_is_left_out_as_by_a_slow_twin(items):
    def holders(run):
        return {text for text in map("".join, items) if "".join(run) in text}

    expected, first = set(), 0
    for number, item in enumerate(items):
        own = [True] * len(item)
        for at in range(len(item) - 2):
            if len(holders(item[at : at + 3])) > 2:
                own[at : at + 3] = [False] * 3
        spans = [(at, at + 5) for at in range(len(item) - 4) if sum(own[at : at + 5]) >= 3]
        spans += [each.span() for each in re.finditer(b"\1+", bytes(own))]
        spans.append((0, len(item)))
        expected |= {(first + a, first + b, number) for a, b in spans if b - a >= 3}
        first += len(item)
    words, owners = split_words(Texts.of(map(" ".join, items))), np.arange(len(items))
    chosen, _ = patterns.unshared_patterns(words, owners, ngram=5, min_words=3, max_shared=2)
    assert set(zip(*chosen, strict=True)) == expected


def test_where_a_match_begins(tmp_path):
    long = [f"w{n}" for n in range(20)]
    eight, seven = "one two three four five six seven eight", "do re mi fa sol la ti"
    texts = [long[3:16], long[3:15], [eight], eight.split()[1:], [eight + "y"], [seven]]
    texts += [long[:7], long[7:14]]  # no match runs from one document into the next
    cache, items = cache_with(tmp_path / "c", map(" ".join, texts)), [" ".join(long), eight, seven]
    with pytest.warns(TokenmillWarning, match="fewer than 8 words.*1 of 3 items.*min_words="):
        assert found_items(cache, items) == [1, None, 2, None, None, None, None, None]
    assert found_items(cache, items, ngram=12, min_words=7) == [1, 1, 2, None, None, 3, None, None]


def test_chinese_and_thai(tmp_path):
    items = ["中华人民共和国的首都是哪一座城市？", "เมืองหลวงของประเทศไทยมีชื่อเต็มว่าอะไรและตั้งอยู่ที่ใด"]
    texts = [
        "请问中华人民共和国的首都，是哪一座城市呢",
        "中华人民共和国很大",
        f"คำถาม {items[1]}",
        items[1][:20],
    ]
    assert found_items(cache_with(tmp_path / "c", texts), iter(items)) == [1, None, 2, None]


@pytest.mark.parametrize("apart", [False, True])
def test_boilerplate_makes_no_match_and_hides_none(tmp_path, apart):
    questions = [f"Item{n} {question}" for n, question in enumerate(QUESTIONS[:30])]
    items = [{"prompt": PROMPT, "q": q} if apart else {"q": f"{PROMPT} {q}"} for q in questions]
    near = f"{PROMPT} {' '.join(questions[5].split()[:3])} {CORPUS[0]}"
    texts = [PROMPT, near, questions[0], f"{PROMPT} {questions[1]}", questions[24]]
    cache = cache_with(tmp_path / "c", texts)
    assert found_items(cache, items) == [None, None, 1, 2, 25]
    assert all(found_items(cache, items, max_shared=30)[:2])


def test_copies_of_an_item_and_items_from_a_template_are_not_boilerplate(tmp_path):
    sums = [f"If a farmer has a basket with some apples, what is {n} plus {n}?" for n in range(30)]
    cache = cache_with(tmp_path / "c", [QUESTIONS[0], sums[7], sums[7].replace("7", "77")])
    assert found_items(cache, QUESTIONS[:1] * 20 + sums) == [1, 28, None]
    assert len(values(cache, "contaminated_items")[0]) == 20
    shared = [{"id": f"n{n}", "q": QUESTIONS[0]} for n in range(20)]
    with pytest.warns(TokenmillWarning, match="only boilerplate.*20 of 21"):
        assert not any(found_items(cache, [*shared, {"q": QUESTIONS[1]}]))
    with pytest.raises(TokenmillError, match=r"No item of .*'same'.*only boilerplate"):
        found_items(cache, {"good": QUESTIONS[1:3], "same": shared})


SERIES = [
    " ".join(map(str, range(1, 15))),
    ", ".join(map(str, range(1990, 2010))),
    " ".join(str(2**n) for n in range(16)),
    " ".join("abcdefghijklmnop"),
    "0 1 1 0 1 0 0 1 1 0 0 1 0 1 1 0",
    "True, False, " * 8,
    " ".join(calendar.month_name),
    "I II III IV V VI VII VIII IX X XI XII XIII XIV",
]


def test_a_series_alone_is_no_match_and_its_question_is(tmp_path):
    questions = [f"Continue: {series}" for series in SERIES]
    pages = [f"Pages: {series} Next" for series in SERIES]
    cache = cache_with(tmp_path / "c", [*pages, *(f"Quiz. {q} Good luck!" for q in questions)])
    expected = [None] * len(pages) + list(range(1, len(questions) + 1))
    assert found_items(cache, questions) == expected
    choices = [{"q": q, "answer": series} for q, series in zip(questions, SERIES, strict=True)]
    assert found_items(cache, choices) == expected
    with pytest.raises(TokenmillError, match="only numbers, lists or repeats"):
        found_items(cache, iter(SERIES))


def test_data_and_arithmetic_are_still_found(tmp_path):
    data = " ".join(map(str, random.Random(0).sample(range(10**5), 20)))
    items = [f"Sort {data}", "Simplify (x + 1)(x - 2)(x + 3)(x - 4)"]
    cache = cache_with(tmp_path / "c", [f"Put in order: {data}", f"7. {items[1]}"])
    assert found_items(cache, items) == [1, 2]


@given(st.lists(st.lists(st.sampled_from(["aa", "bb", "cc", "dd", "x", "7"])), min_size=1))
def test_the_informative_patterns_equal_a_slow_choice(items):
    words, owners = split_words(Texts.of(map(" ".join, items))), np.arange(len(items))
    flat = [word for item in items for word in item]
    every, is_whole = patterns.unshared_patterns(words, owners, ngram=6, min_words=5, max_shared=99)

    def is_informative(start, stop, text):
        different = set(flat[start:stop])
        keys = len(different - {"x", "7"})
        return (keys and len(different) >= 3) if stop - start == len(items[text]) else keys >= 3

    expected = [bool(is_informative(*each)) for each in zip(*every, strict=True)]
    assert patterns.are_informative(words, every, is_whole, 5).tolist() == expected


CODE = [
    "total = 0\nfor item in items:\n\tif item < limit:\n\t\ttotal += item\nreturn total",
    'names = text.split("\\n")\nnames.sort()\nreturn "\\t".join(names)\n# all done',
    "Café für\nZoë & René:\n$a \\times b < \\frac{c}{d}$\nisn't 𠀀 naïve",
]
ESCAPES = {
    "none": str,
    "JSON": json.dumps,
    "JSON with its own characters": partial(json.dumps, ensure_ascii=False),
    "JSON in JSON": lambda text: json.dumps({"arguments": json.dumps({"code": text})}),
    "Windows line ends in JSON": lambda text: json.dumps(text.replace("\n", "\r\n")),
    "JSON that is safe in HTML": lambda text: json.dumps(text).replace("<", "\\u003c"),
    "Python": lambda text: ascii(text.replace("𠀀", "\0")).replace("\\x00", "𠀀"),
    "HTML": html.escape,
}


@pytest.mark.parametrize("escape", ESCAPES)
def test_escaped_text_is_found(tmp_path, escape):
    cache = cache_with(tmp_path / "c", [f"Run: {ESCAPES[escape](code)} ok" for code in CODE])
    assert found_items(cache, iter(CODE), ngram=50) == [1, 2, 3]
    assert found_items(cache, map(json.dumps, CODE), ngram=50) == [1, 2, 3]


def slow_unescaped(text):
    backslashes = r"\\(?<!\\\\)\\*+ ?"
    text = re.sub(backslashes + "[nrt]", " ", text)
    character = backslashes + "(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2}))"
    text = re.sub(character, lambda found: chr(int(found[1] or found[2], 16)), text)
    text = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    entity = r"&#?\w{1,8};|& (?:# )?\w{1,8} ?;"
    return re.sub(entity, lambda found: html.unescape(found[0].replace(" ", "")), text)


ESCAPE_PARTS = [
    *"\\\\ nux&#;é1",
    "amp",
    "lt",
    "\\ud83d",
    "\\uDE42",
    "\\u0026",
    "00e9",
    "&#32;",
    "5c",
]


@given(st.lists(st.lists(st.sampled_from(ESCAPE_PARTS), max_size=15).map("".join), max_size=4))
def test_escapes_are_undone_as_by_regular_expressions(texts):
    found = unescaped(Texts.of(["&amp\\", *texts, "n;"])[1:-1])
    assert found.strings() == list(map(slow_unescaped, texts))


def test_text_that_has_lost_its_backslashes_or_is_all_backslashes(tmp_path):
    cache = cache_with(tmp_path / "c", [CODE[2].replace("\\", ""), "\\" * 10**6])
    assert found_items(cache, iter(CODE), ngram=50) == [3, None]


def test_unknown_tokens_are_no_words(tmp_path, hub):
    item = "Let S = {a, b} and T = {c}. Is the size of S < 3?"
    cache = cache_with(tmp_path / "c", [f"Quiz: {item}"], tokenizer=hub("google-t5/t5-small"))
    assert "<unk>" in cache.decode(cache[0])
    assert found_items(cache, iter([item])) == [1]


@pytest.mark.parametrize("fields", [None, "question", ["problem", "Question"]])
@pytest.mark.parametrize("suffix", [*WITH_FIELDS, "jsonl.gz"])
def test_every_format(three, tmp_path, suffix, fields):
    save(tmp_path / f"a.{suffix}", [{"id": n, "question": q} for n, q in enumerate(QUESTIONS[:4])])
    save(tmp_path / "b.jsonl", [{"problem" if isinstance(fields, list) else "question": PROMPT}])
    assert found_items(three, tmp_path, fields=fields) == [3, None, 1]


def test_other_shapes_of_sets(three, tmp_path):
    some, expected = QUESTIONS[:3], [3, None, 1]
    assert found_items(three, save(tmp_path / "a.txt", "\r\n".join(some))) == expected
    assert found_items(three, tmp_path / "a.txt", fields="text") == expected
    assert found_items(three, pa.table({"n": [1, 2, 3], "q": some})) == expected
    nested = [{"id": "x", "choices": {"text": ["no", each]}} for each in some]
    assert found_items(three, nested) == found_items(three, nested, fields="choices") == expected
    task = save(tmp_path / "a.json", json.dumps({"examples": [{"in": q} for q in some]}, indent=2))
    assert found_items(three, task, fields="examples.in") == expected
    halves = [{"q": " ".join(q.split()[:5]), "a": " ".join(q.split()[5:])} for q in some]
    assert found_items(three, halves, fields="q,a") == expected
    table = "My export\nid;question\n" + "".join(
        f'{n};"{q}"\n' for n, q in enumerate(map(plain, some))
    )
    assert found_items(three, save(tmp_path / "a.csv", table)) == expected
    save(tmp_path / "quiz/train.jsonl", some[:1])
    save(tmp_path / "quiz/test.jsonl", some[1:])
    assert found_items(three, tmp_path / "quiz", eval_split="test") == [2, None, None]
    assert found_items(three, {"quiz": tmp_path / "quiz"}) == [2, None, 3]
    assert values(three, "contaminated_set") == ["quiz", None, "quiz"]


@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize(
    "first",
    [
        ["Which, of these; is it?", "one", "two", "B"],
        ["Gravity is", "weak", "strong", "A"],  # like a header, but for its answer
        ["Two squared", "2", "4", "B"],
        ['Read "this".\nid,question\n' + "On and on, it goes.\n" * 300, "yes", "no", "B"],
    ],
    ids=["question", "names", "numbers", "passage"],
)
def test_a_table_without_a_header_as_in_mmlu(three, tmp_path, separator, first):
    rows = [first, *([question, "1", "same", "A"] for question in QUESTIONS[:3])]
    rows[1][:2] = "Pick one.", QUESTIONS[0]
    suffix = "tsv" if separator == "\t" else "csv"
    if separator == ";":
        rows[0] = [cell[:400] for cell in first]  # a separator must show in the first 4 KiB
    with open(path := tmp_path / f"law_test.{suffix}", "w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(rows)
    with warnings.catch_warnings(action="ignore"):  # of the items that are too short
        assert found_items(three, path) == [4, None, 2]
        assert found_items(three, path, fields="1") == [4, None, None]


def plain(text):
    return text.replace('"', "")


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.jsonl", '{"q": "a"}\n{"q": ', {}, "a.jsonl, line 2: it is not valid JSON"),
        ("a.jsonl", '{"q": "café"}'.encode("cp1252"), {}, "line 1: it is not valid UTF-8"),
        ("a.csv", "id,q\n1,café".encode("cp1252"), {}, "row 1: it is not valid UTF-8"),
        (
            "a.csv",
            "Why?,a\nHow?,b\nWell, who?,c",
            {},
            "line 3 has 3 cells, but the first row has 2",
        ),
        ("a.csv", "Why?,a\nHow?,b", {"fields": "question"}, "Its fields are '1', '2'"),
        ("a.jsonl", '{"q": "a"}', {"fields": "question"}, "no text in 'question'.*are 'q'"),
        ("a.jsonl", '{"q": "a"}', {"fields": "q,anser"}, "No evaluation set has .*'anser'"),
        ("a.jsonl", '{"ids": [1, 2]}', {}, "no text in any field"),
        ("a.jsonl", "\n", {}, "holds no item"),
        ("a.txt", "word " * 300, {}, "pass the limit of 1,000"),
        ("a.txt", "word", {"fields": 3}, "fields must be"),
        ("a.txt", "word", {"min_words": 0}, "at least 1"),
    ],
)
def test_refusals(three, tmp_path, monkeypatch, name, content, options, message):
    monkeypatch.setattr(sets, "_MOST_CHARACTERS", 1000)
    with pytest.raises(TokenmillError, match=message):
        found_items(three, save(tmp_path / name, content), **options)


def test_the_command_reports_each_set(tmp_path):
    save(tmp_path / "evals/one.csv", [{"q": q} for q in ["Why?", *QUESTIONS[:3]]])
    save(tmp_path / "evals/two.jsonl", [{"q": q} for q in QUESTIONS[20:25]])
    texts = [CORPUS[0], " ".join([QUESTIONS[0], QUESTIONS[24], QUESTIONS[1]])]
    cache = cache_with(tmp_path / "c", texts)
    words = "annotate", "c", "contamination", "evals", "--fields", "q"
    done = run(*words, cwd=tmp_path)
    tokens = f"{len(texts[1]) + 1} of {cache.num_tokens} tokens"
    assert f"1 of 2 documents (50.00%), {tokens}" in done.stdout
    assert "one.csv: 2 of 4 items (50.00%); not looked for: 1 with fewer than 8" in done.stdout
    assert "two.jsonl: 1 of 5 items (20.00%)\n" in done.stdout
    assert "--where 'NOT contaminated'" in done.stdout
    assert "lower --min-words" in done.stderr
    assert values(cache, "contaminated_items") == [[], ["two.jsonl:5", "one.csv:2", "one.csv:3"]]
    assert run(*words, cwd=tmp_path).stdout == done.stdout
    save(tmp_path / "evals/two.jsonl", [{"q": q} for q in QUESTIONS[21:26]])
    assert "--overwrite" in run(*words, cwd=tmp_path, ok=False).stderr


def test_workers_shards_and_job_arrays_change_nothing(tmp_path, monkeypatch):
    texts = [f"{text} {QUESTIONS[n % 60] * (n % 7 == 6)}" for n, text in enumerate(CORPUS)]
    found = Contamination(QUESTIONS)
    expected = annotate(cache_with(tmp_path / "plain", texts), found).attributes(found.names)
    monkeypatch.setattr(shared_pass, "_LEAST_UNIT", 1000)
    monkeypatch.setattr("tokenmill.prepare.annotate.annotate._TOKENS_FOR_A_WORKER", 1)
    cache = cache_with(tmp_path / "c", texts, shard_bytes=4000)
    assert annotate(cache, found, share=0, shares=2, overwrite=False) is None
    done = annotate(cache, found, share=1, shares=2, workers=2, overwrite=False)
    assert done.attributes(found.names) == expected


def test_a_clean_corpus_has_attributes_that_a_condition_can_read(three):
    annotate(three, Contamination([PROMPT]))
    clean = "contaminated_set IS DISTINCT FROM 'a' AND NOT list_contains(contaminated_items, 'a:1')"
    assert len(three.where(f"{clean} AND contaminated_item IS NULL")) == 3


@pytest.mark.parametrize(("min_span", "warns"), [(None, True), (20, False)])
def test_dedup_warns_of_evaluation_text_that_it_cannot_find(three, tmp_path, min_span, warns):
    against = cache_with(tmp_path / "eval", QUESTIONS[:4])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        options = {"min_span": min_span, "workers": 1, "progress": False}
        tokenmill.dedup(three, tmp_path / "out", against=against, **options)
    said = " ".join(str(each.message) for each in caught)
    assert bool(re.search("Of 4 evaluation documents, 4 are shorter.*Contamination", said)) == warns


def test_escapes_under_a_tokenizer_that_puts_spaces_around_marks(tmp_path):
    lines = PROSE[0].split()[:20]
    texts = [json.dumps("\n".join(lines)), json.dumps(json.dumps("\r\n\t".join(lines)))]
    texts += ["&nbsp;".join(lines), "&#32;".join(lines), PROSE[1]]
    cache = cache_with(tmp_path / "cache", texts, tokenizer="google-bert/bert-base-uncased")
    annotate(cache, Contamination([{"question": " ".join(lines)}]))
    assert values(cache, "contaminated") == [True] * 4 + [False]


def test_fields_by_number_when_the_first_row_looks_like_a_header(tmp_path):
    rows = [["Mitosis", "growth", "death", "A"], [QUESTIONS[10], "yes", "no", "B"]]
    with (tmp_path / "biology.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    cache = cache_with(tmp_path / "cache", [QUESTIONS[10], CORPUS[0]])
    with pytest.warns(TokenmillWarning, match="fewer than 8 words"):
        annotate(cache, Contamination(tmp_path / "biology.csv", fields="1"))
    assert values(cache, "contaminated_item") == [2, None]

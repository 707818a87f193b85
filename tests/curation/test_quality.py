import re
import sys
from pathlib import Path
from pydoc_data.topics import topics
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.attributes import build, values
from support.caches import cache_of, snapshot, texts_of, write_jsonl
from support.quality import slow_signals, words_of
from support.seeing import HOSTILE_TEXTS, command

import tokenmill
from tokenmill import Quality, TokenmillError
from tokenmill.prepare.annotate import shared_pass
from tokenmill.prepare.annotate.texts import Texts
from tokenmill.prepare.annotators.quality import quality
from tokenmill.prepare.annotators.quality import texts as quality_texts

GOOD = (
    "The old mill stands at the bend of the river, where the water runs fastest in spring.\n"
    "Farmers used to bring their grain by cart and wait all day for the flour.\n"
    "Its wheel was rebuilt twice, first with oak from the valley and later with iron.\n"
    "Nobody grinds there now. Visitors can still climb to the loft on summer weekends.\n"
    "A small museum next door explains how the stones were dressed by hand."
)
MANUAL = [part for text in topics.values() for part in re.split(r"\n\n\n+", text) if part.strip()]
C4_SAMPLES = [
    *("c4-sample.02.json.gz", "c4-train-00000-of-01637.parquet"),
    "c4-validation.tfrecord-00000-of-00002",
]


def judged(texts, folder, *rules):
    return tokenmill.annotate(build(texts, folder / "c"), Quality(*rules), progress=False)


def signals(texts, *rules):
    """As `judged`, without the cache."""
    return Quality(*rules)._judge(Texts.of(texts))


def assert_equal_the_slow_twin(texts, found):
    for number, text in enumerate(texts):
        expected = slow_signals(text)
        assert {name: found[name][number] for name in expected} == expected, text
    assert found.keys() - expected.keys() == {"gopher", *quality.RULE_SETS}


WORDS = ["the", "of", "with", "mill", "wheel", "水车", "Río", "42", "#", "-", "...", "…", "!"]
phrases = st.lists(st.sampled_from(WORDS), min_size=1, max_size=12).map(" ".join)
gaps = st.sampled_from([" ", " ", "\n", "\n", "\n\n", " \n", "\n\t", "\n \n", "\xa0"])
repetitive = st.lists(phrases, min_size=1, max_size=4).flatmap(
    lambda few: st.lists(st.tuples(st.sampled_from(few), gaps).map("".join), max_size=12)
)
PIECES = [
    *" \n\r\t\xa0\x1c.-~'’,:/+*^<=%$#_([]{\"!?…•—😀´。水éÉntsdaA1",
    *("ll", "the", "Dr", "e.g", "U.S", "Sept", "http://", "n't", ". ", ".\n", "\r\n", "x" * 501),
    *("[1]", "[edit]", "[citation needed]", "[citation\xa0needed]", "Lorem ipsum", "javaScript"),
    *("use cookies", "uses cookies", "use of cookies", "terms of use", "Privacy policy"),
]


@given(st.lists(st.tuples(repetitive.map("".join), st.booleans()), min_size=1, max_size=6))
def test_repetitive_texts_equal_the_slow_twin(drawn):
    texts = [text.rstrip() if strip else text for text, strip in drawn]
    assert_equal_the_slow_twin(texts, signals(texts))


def test_texts_of_a_few_tricky_pieces_equal_the_slow_twin():
    random = Random(0)
    alphabets = ([" ", *random.sample(PIECES, random.randint(2, 12))] for _ in range(2000))
    texts = ["".join(random.choices(each, k=random.randrange(40))) for each in alphabets]
    assert_equal_the_slow_twin(texts, signals(texts))


def test_invalid_utf8_is_judged_as_it_decodes(tmp_path):
    data = [b"caf\xc3 \xff\xfe and\r\nmore.\xe2\x82", b"\x82\xac of \xed\xa0\x80 \xf0\x9f", b"ok"]
    probe = build(iter("a"), tmp_path / "probe")
    ids = [{"ids": [byte + int(probe[0][0]) - ord("a") for byte in each]} for each in data]
    cache = build(write_jsonl(tmp_path / "ids.jsonl", ids), tmp_path / "c", ids_field="ids")
    found = tokenmill.annotate(cache, Quality(), progress=False).attributes(Quality().names)
    assert_equal_the_slow_twin([each.decode(errors="replace") for each in data], found.to_pydict())


@given(st.lists(st.text(max_size=30) | st.text(" \n\r.-'[]1a/:nt", max_size=30), min_size=1))
def test_a_text_is_judged_the_same_among_any_others(texts):
    together = signals(texts)
    for number, text in enumerate(texts[:4]):
        alone = signals([text])
        assert all(together[name][number] == alone[name][0] for name in alone)


def test_words_are_split_as_spacy_splits_them():
    import spacy

    text = (
        '"Don\'t," said Dr. Lee (e.g., in the U.S. on Jan. 3-4); '
        "it's a well-known fact... "
        "See https://example.com/a-b?c=d, x/y or this--that. "
        "They’re “quoted”—twice! $5.50, 20% off. "
        "C++ costs 1,000€; end.Next NASA. #tag 😀ok 水车。"
    )
    assert words_of(text) == [token.text for token in spacy.blank("en")(text)]
    assert_equal_the_slow_twin([text], signals([text]))


@pytest.mark.parametrize("corpus", ["manual", "c4"])
def test_verdicts_agree_with_datatroves(corpus, sample, tmp_path):
    from datatrove.data import Document
    from datatrove.pipeline import filters

    texts = MANUAL
    if corpus == "c4":
        texts = [t for name in C4_SAMPLES for t in texts_of(build(sample(name), tmp_path / name))]
    cache = judged(texts, tmp_path)
    theirs = {
        "gopher_quality": filters.GopherQualityFilter(),
        "gopher_repetition": filters.GopherRepetitionFilter(),
        "c4": filters.C4QualityFilter(),
        "fineweb": filters.FineWebQualityFilter(),
    }
    passes = [
        {n: f.filter(Document(text, "")) is True for n, f in theirs.items()} for text in texts
    ]
    for name in theirs:
        same = [a == b[name] for a, b in zip(values(cache, name), passes, strict=True)]
        assert sum(same) / len(same) >= 0.97, name
        if corpus == "manual":  # so a verdict that never varied would not do
            assert 0.03 < sum(each[name] for each in passes) / len(passes) < 0.97


@pytest.mark.parametrize(
    ("added", "sentences", "passes"),
    [
        ("", 6, True),
        ("Mr. Lee left at 5 p.m. today. Did he?[12]", 8, True),
        ("Only two.\nNo stop at the end\nIt trails off...", 6, True),
        ("Please enable JavaScript {now}.\nRead our Privacy Policy today.", 6, True),
        (f"A word of {'x' * 1001} letters.", 6, True),
        ("Lorem Ipsum is no prose\nint main() {", 6, True),
        ("Lorem Ipsum dolor sit amet.", 7, False),
        ("Dear {name}, thank you.", 7, False),
    ],
)
def test_c4_judges_the_lines_that_it_would_keep(added, sentences, passes):
    found = signals([f"{GOOD}\n{added}", "Too short. It has only three. That's all."], "c4")
    assert found["c4_sentences"].tolist() == [sentences, 3]
    assert found["c4"].tolist() == [passes, False]
    assert (found["c4_kept_characters"][0] < 1) == (sentences != 7 and added != "")


def test_the_manuals_limits_give_the_verdicts(tmp_path):
    cache = judged([GOOD, *MANUAL], tmp_path)
    page = (Path(__file__).parents[2] / "docs/reference/quality.md").read_text()
    for name in quality.RULE_SETS:
        table = page.partition(f"### `{name}`")[2].partition("\n#")[0]
        rows = re.findall(r"^\| `(\w+)` \| `([^`]+)` \|", table, re.MULTILINE)
        assert [signal for signal, _ in rows] == list(quality.RULE_SETS[name].limits)
        view = cache.where(" AND ".join(map(" ".join, rows)))
        assert view.fingerprint == cache.where(name).fingerprint
        assert view.documents[0] == 0
        assert len(view) < len(cache)
    both = cache.where("gopher_quality AND gopher_repetition")
    assert both.fingerprint == cache.where("gopher").fingerprint


def test_line_endings_and_parts_change_no_count(monkeypatch):
    expected = signals([GOOD])
    windows = signals([GOOD.replace("\n", "\r\n")])
    assert {n: v.tolist() for n, v in windows.items()} == {
        n: v.tolist() for n, v in expected.items()
    }
    monkeypatch.setattr(quality_texts, "LONGEST_PART", 200)
    parted = signals([GOOD.replace("\n", "\r\n"), "é" * 450])
    assert all(parted[name][0] == expected[name][0] for name in expected if "_top_" not in name)
    assert parted["gopher_words"][1] == 3


def test_any_workers_shards_and_job_array_store_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_pass, "_LEAST_UNIT", 2**16)
    one = judged(MANUAL, tmp_path)
    many = build(MANUAL, tmp_path / "many", shard_bytes=20_000)
    assert tokenmill.annotate(many, Quality(), share=1, shares=2, progress=False) is None
    tokenmill.annotate(many, Quality(), share=0, shares=2, workers=2, progress=False)
    names = Quality().names
    assert many.attributes(names) == one.attributes(names)
    before = snapshot(tmp_path / "many")
    tokenmill.annotate(many, Quality("fineweb, c4, gopher"), progress=False)
    assert snapshot(tmp_path / "many") == before


def test_languages(tmp_path):
    texts = {
        GOOD * 9: "en",
        "Home | About | Contact\n" + "Die alte Mühle steht am Ufer des Flusses. " * 50: "de",
        "El viejo molino está junto al río, donde el agua corre más rápido.": "es",
        "古老的水车位于河湾处，春天那里的水流最急。": "zh",
        "12 345 --- 678": None,
    }
    build(list(texts), tmp_path / "c")
    printed = command("annotate", tmp_path / "c", "quality", "language")
    cache = tokenmill.open_cache(tmp_path / "c")
    assert values(cache, "language") == list(texts.values())
    assert [score > 0.65 for score in values(cache, "language_score")] == [True] * 4 + [False]
    assert "train: language de: 1 of 5 documents (20.00%)" in printed


@pytest.mark.parametrize(
    "disguise",
    [
        lambda text: f"{text.upper()} www.example.org",
        str.title,
        lambda text: f"{text} " + "https://example.org/de/produkte/index.php?id=12&x=ab " * 40,
        lambda text: f"INFO@EXAMPLE.ORG {text[:50].upper()}{text[50:]} example.com/a",
    ],
)
def test_capitals_and_addresses_change_no_language(tmp_path, disguise):
    texts = {
        "en": "The old mill stands on the bank of the river and still grinds wheat.",
        "de": "Die alte Mühle steht am Ufer des Flusses und mahlt noch immer Weizen.",
        "ru": "Старая мельница стоит на берегу реки уже сто лет.",
        "zh": "古老的水车位于河湾处，春天那里的水流最急。",
        None: "",
    }
    cache = judged((disguise(text) or "123" for text in texts.values()), tmp_path, "language")
    assert values(cache, "language") == list(texts)
    assert min(values(cache, "language_score")[:-1]) > 0.65


def test_the_command_prints_what_fails_and_the_report_shows_it(tmp_path):
    texts = [GOOD, GOOD.replace("mill", "barn"), HOSTILE_TEXTS[0], f"{GOOD}\n" * 3]
    cache = build(texts, tmp_path / "c")
    printed = command("annotate", tmp_path / "c", "quality", "gopher", "c4")
    tokens = len(cache[2]) + len(cache[3])
    assert f"fail gopher: 2 of 4 documents (50.00%), {tokens:,} of {cache.num_tokens:,}" in printed
    assert "1 miss the limit c4_sentences >= 5" in printed
    condition = re.search(r"\.where\('(.*?)'\)", printed)[1]
    assert cache.where(condition).documents.tolist() == [0, 1]

    tokenmill.annotate(cache, {"duplicate": [False, True, False, False]}, progress=False)
    flags = "--seq-len", 64, "--global-batch-size", 2, "--where", "c4", "--show-text"
    command("report", tmp_path / "c", *flags, "--out", tmp_path / "page.html")
    section = re.search(r'id="removals".*?</section>', (tmp_path / "page.html").read_text(), re.S)[
        0
    ]
    rows = [re.findall(r"<t[hd]>(.*?)<", row) for row in re.findall(r"<tr>.*?</tr>", section, re.S)]
    assert {row[0]: (row[1], row[3], row[5]) for row in rows[1:]}.items() >= {
        "NOT duplicate": ("1", f"{len(cache[1]):,}", f"{len(cache[1]):,}"),
        "gopher": ("2", f"{tokens:,}", f"{len(cache[3]):,}"),
        "c4": ("1", f"{len(cache[2]):,}", "0"),
    }.items()
    assert "c4_sentences 0 (needs &gt;= 5)" in section
    assert "&lt;script&gt;" in section
    assert "<script" not in section


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("google-bert/bert-base-uncased", "line breaks, capitals, punctuation"),
        ("google-t5/t5-small", "line breaks, punctuation"),
    ],
)
def test_rules_refuse_a_lossy_tokenizer_and_verdicts_can_be_joined(tmp_path, hub, name, lost):
    file = write_jsonl(tmp_path / "a.jsonl", [GOOD, "Too short.", "{} ~ ^ 12"])
    cache = build(file, tmp_path / "lossy", tokenizer=hub(name))
    for rules in "gopher_quality", "gopher_repetition", "c4", "fineweb":
        with pytest.raises(TokenmillError, match=f"does not keep {lost}"):
            tokenmill.annotate(cache, Quality(rules), progress=False)
    verdicts = judged(file, tmp_path, "c4").attributes(["file", "record", "c4"])
    assert values(tokenmill.annotate(cache, verdicts, progress=False), "c4") == [True, False, False]
    tokenmill.annotate(cache, Quality("language"), progress=False)
    assert values(cache, "language")[::2] == ["en", None]


@pytest.mark.parametrize("name", ["openai-community/gpt2", "FacebookAI/roberta-base"])
def test_a_byte_level_tokenizer_gives_the_same_signals(tmp_path, hub, name):
    texts, names = [GOOD, *MANUAL[:5]], Quality().names
    cache = build(texts, tmp_path / "other", tokenizer=hub(name))
    tokenmill.annotate(cache, Quality(), progress=False)
    assert cache.attributes(names) == judged(texts, tmp_path).attributes(names)


def test_refusals(tmp_path, monkeypatch):
    for rules in "gofer", [], [3], None:
        with pytest.raises(TokenmillError, match=r"rules must .*gopher"):
            Quality(rules)
    with pytest.raises(TokenmillError, match="holds only ids"):
        tokenmill.annotate(cache_of(tmp_path / "ids", [[1, 2]]), Quality())
    monkeypatch.setitem(sys.modules, "py3langid.langid", None)
    with pytest.raises(TokenmillError, match=r"`pip install py3langid`.*\[language\]"):
        judged([GOOD], tmp_path, "language")

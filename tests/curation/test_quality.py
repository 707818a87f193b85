import re
import sys
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.attributes import build, values
from support.caches import cache_of, snapshot, texts_of, write_jsonl
from support.seeing import HOSTILE_TEXTS, command

import tokenmill
from tokenmill import Quality, TokenmillError
from tokenmill.prepare.annotate import shared_pass
from tokenmill.prepare.annotators.quality import quality
from tokenmill.prepare.annotators.quality.texts import TextArray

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


def repeats(items):
    return [item for place, item in enumerate(items) if item in items[:place]]


def slow_signals(text):
    """The definitions, for text whose words and marks all have spaces around them."""
    words, lines = text.split(), text.split("\n")
    real = [word for word in words if any(c.isalnum() for c in word)]
    filled, stripped = [line for line in lines if line.strip()], [line.strip() for line in lines]

    def share(part, whole):
        return part / max(whole, 1)

    def size(items):
        return sum(map(len, items))

    signals = {
        "gopher_words": len(real),
        "gopher_word_length": share(size(real), len(real)),
        "gopher_hashes": share(text.count("#"), len(words)),
        "gopher_ellipses": share(text.count("...") + text.count("…"), len(words)),
        "gopher_bullet_lines": share(sum(s[:1] == "-" for s in stripped), len(text.splitlines())),
        "gopher_ellipsis_lines": share(
            sum(s.endswith(("...", "…")) for s in stripped), len(text.splitlines())
        ),
        "gopher_alphabetic_words": share(sum(map(str.isalpha, words)), len(words)),
        "gopher_stop_words": len({"the", "of", "with"} & {*words}),
        "fineweb_punctuated_lines": share(sum(s[-1] in ".!?" for s in filled), len(filled)),
        "fineweb_short_lines": share(sum(len(s) <= 30 for s in filled), len(filled)),
        "fineweb_repeated_line_characters": share(size(repeats(filled)), size(lines)),
        "fineweb_line_breaks": share(text.count("\n"), len(words)),
    }
    for unit, gap in {"line": r"\n+", "paragraph": r"\n\n+"}.items():
        own = [each for each in re.split(gap, text.strip("\n")) if each]
        signals[f"gopher_repeated_{unit}s"] = share(len(repeats(own)), len(own))
        signals[f"gopher_repeated_{unit}_characters"] = share(size(repeats(own)), len(text))
    for n in range(2, 11):
        grams = [" ".join(words[at : at + n]) for at in range(len(words) - n + 1)]
        if n < 5:
            top = sum(len(gram) * copies for gram, copies in Counter(grams).most_common(1))
            signals[f"gopher_top_{n}gram"] = share(top, len(text))
            continue
        stretches = []
        for at in (at for at, gram in enumerate(grams) if gram in grams[:at]):
            if stretches and at < stretches[-1][1]:
                stretches[-1][1] = at + n
            else:
                stretches.append([at, at + n])
        covered = sum(size(words[a : b - (b - a) % n]) for a, b in stretches)
        signals[f"gopher_repeated_{n}grams"] = share(covered, len(text))
    return signals


WORDS = ["the", "of", "with", "mill", "wheel", "水车", "Río", "42", "#", "-", "...", "…", "!"]
phrases = st.lists(st.sampled_from(WORDS), min_size=1, max_size=12).map(" ".join)
gaps = st.sampled_from([" ", " ", "\n", "\n", "\n\n", " \n", "\n\t", "\n \n", "\xa0"])
repetitive = st.lists(phrases, min_size=1, max_size=4).flatmap(
    lambda few: st.lists(st.tuples(st.sampled_from(few), gaps).map("".join), max_size=12)
)


@given(st.lists(st.tuples(repetitive.map("".join), st.booleans()), min_size=1, max_size=6))
def test_signals_equal_their_definitions(drawn):
    texts = [text.rstrip() if strip else text for text, strip in drawn]
    found = Quality(["gopher", "fineweb"])._judge(texts)
    for number, text in enumerate(texts):
        expected = slow_signals(text)
        assert {name: found[name][number] for name in expected} == expected
    assert found.keys() - expected.keys() == {"gopher", *quality.RULE_SETS} - {"c4"}


@given(st.lists(st.text(max_size=30) | st.text(" \n\r.-'[]1a/:nt", max_size=30), min_size=1))
def test_a_text_is_judged_the_same_among_any_others(texts):
    together = Quality()._judge(texts)
    for number, text in enumerate(texts[:4]):
        alone = Quality()._judge([text])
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
    array = TextArray([text])
    assert array.strings(array.words) == [token.text for token in spacy.blank("en")(text)]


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
    found = Quality("c4")._judge([f"{GOOD}\n{added}", "Too short. It has only three. That's all."])
    assert found["c4_sentences"].tolist() == [sentences, 3]
    assert found["c4"].tolist() == [passes, False]
    assert (found["c4_kept_characters"][0] < 1) == (sentences != 7 and added != "")


def test_the_manuals_limits_give_the_verdicts(tmp_path):
    cache = judged([GOOD, *MANUAL], tmp_path)
    page = (Path(__file__).parents[2] / "docs" / "quality.md").read_text()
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
    expected = Quality()._judge([GOOD])
    windows = Quality()._judge([GOOD.replace("\n", "\r\n")])
    assert {n: v.tolist() for n, v in windows.items()} == {
        n: v.tolist() for n, v in expected.items()
    }
    monkeypatch.setattr(quality, "_LONGEST_PART", 200)
    parted = Quality()._judge([GOOD, "x" * 450])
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
    with pytest.raises(TokenmillError, match=r"\.\[language\]"):
        judged([GOOD], tmp_path, "language")

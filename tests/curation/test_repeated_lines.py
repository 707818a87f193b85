import random
from collections import Counter

import pytest
from support.caches import write_jsonl
from support.commands import run
from support.tokenizers import save, word_spec

import tokenmill
from tokenmill import RepeatedLines, TokenmillError
from tokenmill.prepare.annotate import shared_pass
from tokenmill.prepare.annotators.lines import repeated_lines
from tokenmill.prepare.jobs import partitioned_sort, spill

MENU = "Home | About us | Contact | Imprint"


def expected_spans(texts, max_count=None, min_length=20):
    """The slow twin."""
    lines = [[line + "\n" for line in text.split("\n")] for text in texts]
    counts = Counter(line.strip(" \t\r\n") for own in lines for line in own)
    seen, spans = set(), []
    for text, own in zip(texts, lines, strict=True):
        spans.append([])
        start = 0
        for line in own:
            key, end = line.strip(" \t\r\n"), min(start + len(line), len(text))
            is_marked = key in seen if max_count is None else counts[key] > max_count
            if is_marked and len(key) >= min_length:
                spans[-1].append([start, end, counts[key]])
            seen.add(key)
            start = end
    return spans


def corpus(count, seed=0):
    rng = random.Random(seed)
    stem = "".join(random.Random(0).choices("ab é水😀\0", k=40))
    lines = [
        stem[: rng.randrange(41)] + rng.choice(["", "a", "\0", "é", "b."]) for _ in range(count)
    ]

    def line():
        chosen = rng.choice([MENU, "", "}", *rng.choices(lines, k=3), str(rng.random()) * 2])
        return rng.choice(["", "", "\t "]) + chosen + rng.choice(["", "", "\r"])

    texts = ("\n".join(line() for _ in range(rng.randrange(8))) for _ in range(count))
    return [text for text in texts if text.strip()]


def build(folder, texts, **options):
    source = write_jsonl(folder.with_suffix(".jsonl"), texts)
    return tokenmill.build(source, folder, **{"tokenizer": "bytes", "workers": 1} | options)


def spans_of(cache, name="repeated_lines"):
    return cache.attributes([name])[name].to_pylist()


@pytest.fixture
def many_runs(monkeypatch):
    monkeypatch.setattr(shared_pass, "_LEAST_UNIT", 2**12)
    monkeypatch.setattr(repeated_lines, "_RUN_FILES", 2)
    monkeypatch.setattr(repeated_lines, "_TABLE_DOCUMENTS", 16)
    monkeypatch.setattr(partitioned_sort, "_FAN_OUT", 4)


@pytest.mark.usefixtures("many_runs")
@pytest.mark.parametrize("options", [{}, {"max_count": 1}, {"max_count": 6}, {"min_length": 1}])
def test_the_spans_are_the_slow_twins(tmp_path, options):
    texts = corpus(800)
    cache = tokenmill.annotate(build(tmp_path / "c", texts), RepeatedLines(**options), workers=1)
    assert spans_of(cache) == expected_spans(texts, **options)


def test_workers_give_the_same_spans(tmp_path):
    texts = corpus(3000) * 40
    build(tmp_path / "c", texts)
    done = run("annotate", tmp_path / "c", "repeated-lines", "--max-count", 40, "--workers", 2)
    expected = expected_spans(texts, 40)
    assert spans_of(tokenmill.open_cache(tmp_path / "c")) == expected
    assert f"{sum(map(len, expected)):,} in {sum(map(bool, expected)):,} of" in done.stdout
    again = run("annotate", tmp_path / "c", "repeated-lines", "--max-count", 40)
    assert again.stdout == done.stdout


@pytest.mark.usefixtures("many_runs")
def test_an_interrupted_run_goes_on(tmp_path, monkeypatch):
    texts, write = corpus(500), spill.SpillFolder.write
    cache, written = build(tmp_path / "c", texts), []

    def failing(self, name, arrays):
        written.append(name)
        if len(written) % 7 == 0:
            raise KeyboardInterrupt
        write(self, name, arrays)

    monkeypatch.setattr(spill.SpillFolder, "write", failing)
    while len(written) < 1000:
        try:
            cache = tokenmill.annotate(cache, RepeatedLines(), workers=1)
            break
        except KeyboardInterrupt:
            continue
    assert spans_of(cache) == expected_spans(texts)


def test_a_view_counts_only_its_own_documents_and_each_once(tmp_path):
    texts = corpus(200)
    cache = build(tmp_path / "c", texts)
    tokenmill.annotate(cache.where("document % 3 = 1").repeat(2), {"menus": RepeatedLines()})
    expected = [None] * len(texts)
    expected[1::3] = expected_spans(texts[1::3])
    assert spans_of(tokenmill.open_cache(tmp_path / "c"), "menus") == expected


@pytest.mark.usefixtures("many_runs")
def test_a_new_member_of_a_union_comes_after_those_that_have_spans(tmp_path):
    parts = {name: corpus(150, seed) for seed, name in enumerate("abc")}
    caches = {name: build(tmp_path / name, texts) for name, texts in parts.items()}
    old = tokenmill.open_cache([caches["b"], caches["c"]])
    tokenmill.annotate(old, RepeatedLines(), workers=1)
    union = tokenmill.open_cache([tmp_path / name for name in "abc"])
    found = spans_of(tokenmill.annotate(union, RepeatedLines(), workers=1))
    earlier, new = parts["b"] + parts["c"], len(parts["a"])
    assert found[new:] == expected_spans(earlier)
    assert found[:new] == expected_spans(earlier + parts["a"])[-new:]


def test_the_training_split_comes_first_and_keeps_a_line(tmp_path):
    texts = [f"{MENU}\n{number}" for number in range(40)]
    write_jsonl(tmp_path / "data" / "test.jsonl", texts[:20])
    write_jsonl(tmp_path / "data" / "train.jsonl", texts[20:])
    tokenmill.build(tmp_path / "data", tmp_path / "c", tokenizer="bytes")
    tokenmill.annotate(tmp_path / "c", RepeatedLines())
    splits = [tokenmill.open_cache(tmp_path / "c", split=name) for name in ("train", "test")]
    assert [spans for split in splits for spans in spans_of(split)] == expected_spans(texts)


def test_a_job_array_gives_the_same_spans(tmp_path, many_runs):
    texts = corpus(300)
    cache = build(tmp_path / "c", texts)
    for share in range(3):
        tokenmill.annotate(cache, RepeatedLines(), share=share, shares=3, workers=1)
    assert spans_of(tokenmill.open_cache(tmp_path / "c")) == expected_spans(texts)


def test_an_erased_document_is_not_the_first_to_have_a_line(tmp_path):
    build(tmp_path / "c", [MENU] * 3)
    tokenmill.erase(tmp_path / "c", [0], keep_copies=True)
    cache = tokenmill.annotate(tmp_path / "c", RepeatedLines())
    assert spans_of(cache) == [None, [], [[0, len(MENU), 2]]]


def test_a_corpus_without_long_lines_has_no_spans(tmp_path):
    cache = build(tmp_path / "c", ["}\n\nelse:\n    return None\n"] * 3)
    assert spans_of(tokenmill.annotate(cache, RepeatedLines())) == [[], [], []]


def test_caches_without_lines_to_remove_are_refused(tmp_path):
    save(tmp_path / "words", word_spec())
    with pytest.raises(TokenmillError, match="loses line breaks"):
        tokenmill.annotate(
            build(tmp_path / "w", ["a"], tokenizer=tmp_path / "words", eos="</s>"), RepeatedLines()
        )
    prompts = build(tmp_path / "p", [{"prompt": "a", "text": "b"}], prompt_field="prompt")
    with pytest.raises(TokenmillError, match="conversations or prompts"):
        tokenmill.annotate(prompts, RepeatedLines())

import json

import pyarrow as pa
import pytest
from support.caches import sentences, texts_of
from support.source_files import parquet, save
from support.tokenizers import word_spec

import tokenmill
from tokenmill import TokenmillError
from tokenmill.cache.cache import open_dataset
from tokenmill.prepare.cleaning.function import CleaningFunction
from tokenmill.prepare.cleaning.transforms import TRANSFORMS


def dropped(cache):
    return open_dataset(cache).part.manifest.dropped


def records_of(cache):
    return [cache.origin(i).record for i in range(len(cache))]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("nfc", "e\u0301 ﬁ", "\xe9 ﬁ"),
        ("nfd", "\xe9 ﬁ", "e\u0301 ﬁ"),
        ("nfkc", "e\u0301 ﬁ", "\xe9 fi"),
        ("nfkd", "\xe9 ﬁ", "e\u0301 fi"),
        ("lowercase", "RÍO Straße", "río straße"),
        ("strip-accents", "Río Việt e\u0301 한 水", "Rio Viet e 한 水"),
        ("ascii", "río 水\n", "ro \n"),
        ("quotes", "``so'' it's", '"so" it\'s'),
        ("collapse-spaces", "a   b \n\n c", "a b \n\n c"),
        ("remove-whitespace", " a b\tc\n\xa0d\u3000", "abcd"),
        ("electra-lines", " one () two \r\n\r\n()\n \nthree\n", "one  two\nthree"),
        ("wikitext", " = = Mills = = \n Text", " == Mills ==\nText"),
        ("wikitext", "1 @,@ 200 @.@ 5 well @-@ known", "1,200.5 well-known"),
        ("wikitext", "a : b ; c . d ! e ? f , g", "a: b; c. d! e? f, g"),
        ("wikitext", "( a ) [ b ] { c } \" d \" x ' e ' ( f", "(a) [b] {c} \"d\" x 'e' ( f"),
        ("wikitext", "20 ° C in N days", "20°C in 1 days"),
        ("wikitext", "Tom 's and the boys ' mill", "Tom's and the boys' mill"),
    ],
)
def test_transforms(name, text, expected):
    assert TRANSFORMS[name](text) == expected


def test_brackets_that_never_close_do_not_hang():
    assert TRANSFORMS["wikitext"]("()" + "([{" * 300_000) == "()" + "([{" * 300_000


def test_steps_run_in_order_and_each_drop_is_counted_once(build):
    records = ["RÍO Ancho", "水车", "", "ab", "Much too long a text", {"text": None}, "Mill é"]
    steps = ["strip-accents", "ascii", "lowercase", "min-length:6", "max-length:9"]
    cache = build(records, steps)
    assert texts_of(cache) == ["rio ancho", "mill e"]
    assert records_of(cache) == [1, 7]
    assert dropped(cache) == {
        "empty": 2,
        "empty after ascii": 1,
        "min-length:6": 1,
        "max-length:9": 1,
    }
    assert open_dataset(cache).part.manifest.settings["clean"] == steps
    assert texts_of(build(["río"], ["ascii", "strip-accents"])) == ["ro"]


def test_short_lines_go_as_in_electra(build):
    cache = build(["Title\n" + "x" * 80 + "\n" + "y" * 79, "short"], "electra-lines:80")
    assert texts_of(cache) == ["x" * 80]
    assert dropped(cache) == {"empty after electra-lines:80": 1}


VALUES = ["en", "de", 3, 0.5, "0.75", True, ["fr", "en"], None, 2**60 + 1]


@pytest.mark.parametrize(
    ("condition", "kept"),
    [
        ("=en", [0, 6]),
        (" == de | en", [0, 1, 6]),
        ("!=en", [1, 2, 3, 4, 5, 8]),
        ("=3", [2]),
        ("=.50", [3]),
        ("=true", [5]),
        (f"={2**60}|de", [1]),
        (">=0.75", [2, 4, 5, 8]),
        ("<0.75", [3]),
    ],
)
def test_keep(build, condition, kept):
    records = [{"text": str(i), "meta": {"x": value}} for i, value in enumerate(VALUES)]
    cache = build([*records, {"text": "bare"}], f"keep:meta.x{condition}")
    assert texts_of(cache) == list(map(str, kept))
    assert dropped(cache)["no field meta.x"] == 2
    assert sum(dropped(cache).values()) == 10 - len(kept)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_keep_means_the_same_in_every_format(tmp_path, suffix):
    rows = [{"text": str(value), "spam": value} for value in (True, False, None)]
    source = save(tmp_path / f"a.{suffix}", rows)
    cache = tokenmill.build(source, tmp_path / "out", tokenizer="bytes", clean="keep:spam!=true")
    assert texts_of(cache) == ["False"]
    assert dropped(cache) == {"keep:spam!=true": 1, "no field spam": 1}


def test_a_date_that_python_cannot_hold_does_not_block_the_text(tmp_path):
    table = pa.table({"text": ["a"], "n": [1], "when": pa.array([2**60], pa.timestamp("us"))})
    source = save(tmp_path / "a.parquet", parquet(table))
    cache = tokenmill.build(source, tmp_path / "out", tokenizer="bytes", clean="keep:n=1")
    assert texts_of(cache) == ["a"]


def test_a_misspelt_field_is_named(build):
    with pytest.raises(TokenmillError, match="1 no field lnag"):
        build([{"text": "a", "lang": "en"}], "keep:lnag=en")


def test_the_cutoff_is_strict_and_ignores_the_template(build):
    """With `bytes`, these have 1.0, 1.1, 1.05 and 3.0 tokens a character."""
    texts = ["a", "é" + "a" * 9, "é" + "a" * 19, "水"]
    cache = build(texts, "tokens-per-character:1.1", add_bos=True, line_ends=True)
    assert records_of(cache) == [1, 3]
    assert dropped(cache) == {"tokens-per-character:1.1": 2}


def test_the_cap_on_tokens_counts_what_cleaning_leaves(build):
    cache = build(["aaaa", "x", "bbbb", "y", "cccc", "z"], "min-length:2", max_tokens=12)
    assert texts_of(cache) == ["aaaa", "bbbb"]
    assert dropped(cache) == {"min-length:2": 2}


def test_a_function_sees_the_record_with_the_text_so_far(build):
    def titled(record):
        return record["title"] and f"{record['title']}: {record['body']['words']}"

    records = [{"title": title, "body": {"words": "TEXT"}} for title in ("A", None, "", "B")]
    steps = ["lowercase", CleaningFunction(titled, name="titled", version=2)]
    cache = build(records, steps, text_field="body.words")
    assert texts_of(cache) == ["A: text", "B: text"]
    assert dropped(cache) == {"function:titled@2": 1, "empty after function:titled@2": 1}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: 1 / 0, r"ZeroDivisionError.* at test_steps.py:\d+"),
        (lambda: True, "returned a bool"),
        (lambda: "\ud83d", "lone surrogate"),
    ],
)
def test_a_function_that_fails_makes_a_bad_record(build, fault, message):
    step = CleaningFunction(lambda r: fault() if r["text"] == "b" else "ok", name="f", version=1)
    with pytest.raises(TokenmillError, match=f"data.jsonl, line 2: function:f@1 .*{message}"):
        build(["a", "b", "c"], step)
    with pytest.warns(tokenmill.TokenmillWarning):
        assert records_of(build(["a", "b", "c"], step, on_error="skip")) == [1, 3]


def test_a_functions_io_error_is_never_skipped(build, tmp_path):
    step = CleaningFunction(lambda _: (tmp_path / "model").read_text(), name="f", version=1)
    with pytest.raises(TokenmillError, match="FileNotFoundError"):
        build(["a"], step, on_error="skip")


def test_steps_and_versions_are_part_of_the_caches_identity(build):
    def step(version, result):
        return CleaningFunction(lambda _: result, name="f", version=version)

    build(["a"], [step(1, "one"), "join:02"])
    assert texts_of(build(["a"], [step("1", "one"), "Join: 2"], overwrite=False)) == ["one"]
    for other in (None, [step(2, "two"), "join:2"], ["join:2", step(1, "one")]):
        with pytest.raises(TokenmillError, match=r"clean was \['function:f@1', 'join:2'\]"):
            build(["a"], other, overwrite=False)
    assert texts_of(build(["a"], [step(2, "two"), "join:2"])) == ["two"]


@pytest.mark.parametrize(
    ("clean", "message"),
    [
        ("lower", "The steps are .*lowercase"),
        ("lowercase:yes", "The steps are"),
        ("join", "whole number"),
        ("min-length:-1", "whole number"),
        ("keep:lang", "FIELD=VALUE"),
        ("keep:score>high", "compares with a number"),
        ("tokens-per-character:nan", "number above 0"),
        (["tokens-per-character:0.3", "ascii"], "once, and last"),
        ([str.lower], "CleaningFunction"),
        ("function:textwrap:dedent", "NAME@VERSION"),
        ("function:absent.py:f@1", "Cannot read absent.py"),
        ("function:textwrap:absent@1", "has no function absent"),
        ("function:absent_module:f@1", "ModuleNotFoundError"),
    ],
)
def test_a_wrong_step_is_refused_before_any_work(build, tmp_path, clean, message):
    with pytest.raises(TokenmillError, match=message):
        build(["a"], clean)
    assert not (tmp_path / "cache").exists()


def test_ready_made_ids_are_not_cleaned(build):
    with pytest.raises(TokenmillError, match="Leave out clean="):
        build([{"ids": [1]}], "lowercase", ids_field="ids")


@pytest.mark.parametrize("workers", [1, 2])
def test_a_cutoff_with_its_own_tokenizer_counts_cls_and_sep(build, hub, workers):
    name = hub("google-bert/bert-base-uncased")
    theirs = pytest.importorskip("tokenizers").Tokenizer.from_pretrained(name)
    texts = ["the mill", "a [SEP] mill", "information", "information mill", *sentences(200)]
    kept = [text for text in texts if len(theirs.encode(text).ids) < 0.27 * len(text)]
    assert 20 < len(kept) < 180
    cache = build(["", *texts], [f"tokens-per-character:0.27:{name}", "quotes"], workers=workers)
    assert texts_of(cache) == kept
    assert sorted(dropped(cache).values()) == [1, len(texts) - len(kept)]


def test_a_cutoff_knows_its_tokenizer_by_content(build, tmp_path):
    def reasons(folder, words):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "tokenizer.json").write_text(json.dumps(word_spec(words)))
        (tmp_path / folder / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
        return dropped(build(["a", "a" * 20], f"tokens-per-character:0.5:{tmp_path / folder}"))

    assert reasons("one", "ab") == reasons("other", "ab") != reasons("other", "ac")

import csv
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.caches import texts_of
from support.commands import run

import tokenmill
from tokenmill import TokenmillError


def edited_one_character_at_a_time(text, steps):
    """The slow twin. Each step is its spans, a least score and a replacement."""
    chosen = [
        (start, end, number)
        for number, (spans, least, _) in enumerate(steps)
        for start, end, score in spans
        if score >= least
    ]
    groups = []  # for each run of characters that spans tie together: their steps, or the character
    for place, character in enumerate(text):
        covering = {number for start, end, number in chosen if start <= place < end}
        if any(start < place < end for start, end, _ in chosen):
            groups[-1] |= covering
        else:
            groups.append(covering or character)
    return "".join(each if isinstance(each, str) else steps[min(each)][2] for each in groups)


def test_steps_in_a_row_all_count_in_the_original_text(build):
    rng, records = random.Random(0), []
    for _ in range(400):
        text = "".join(rng.choices("ab é水😀\n", k=rng.randrange(30))) + "."
        records.append({"text": text})
        for name in "abc":
            places = [sorted(rng.choices(range(len(text)), k=2)) for _ in range(rng.randrange(3))]
            records[-1][name] = [[*each, rng.choice([0, 0.5, 1])] for each in places]
    cache = build(
        records, ["replace-spans:a>=0.5: <A:> ", "remove-spans:b", "replace-spans:c>=1:C"]
    )
    assert texts_of(cache) == [
        edited_one_character_at_a_time(
            r["text"], [(r["a"], 0.5, " <A:> "), (r["b"], 0, ""), (r["c"], 1, "C")]
        )
        for r in records
    ]


@pytest.mark.parametrize(
    ("spans", "problem"),
    [
        ([[1, 4, 1]], "ends at character 4 of a text of 3"),
        ([[0, 6, 1]], "counts bytes"),
        ([[2, 1, 1]], "no range"),
        ([[-1, 1, 1]], "no range"),
        ([[0.5, 1, 1]], "no range"),
        ([0, 1, 1], "not a list of spans"),
        ([[0, 1]], "not a list of spans"),
        ("menu", "not a list of spans"),
        (True, "not a list of spans"),
    ],
)
def test_a_value_that_is_not_spans_of_the_text_is_a_bad_record(build, spans, problem):
    records = [{"text": "é水c", "s": [[0, 1, 1]]}, {"text": "é水c", "s": spans}]
    with pytest.raises(TokenmillError, match=f"line 2: its 's' .*{problem}"):
        build(records, "remove-spans:s>=2")
    with pytest.warns(tokenmill.TokenmillWarning, match="Bad records left out: 1"):
        assert texts_of(build(records, "remove-spans:s", on_error="skip")) == ["水c"]


@pytest.mark.parametrize(
    "before", [["nfc"], ["join:2"], ["remove-spans:s", "min-length:3"], ["electra-lines"]]
)
def test_a_step_that_changes_the_text_first_is_refused(build, before):
    with pytest.raises(TokenmillError, match="would change it first"):
        build(["text"], [*before, "remove-spans:t"])


def test_only_dolmas_span_of_a_last_line_may_end_one_too_late(build):
    assert texts_of(build([{"text": "水\nab", "s": [[2, 5, 1]]}], "remove-spans:s")) == ["水\n"]
    with pytest.raises(TokenmillError, match="ends at character 5 of a text of 4"):
        build([{"text": "é\nab", "s": [[2, 5, 1]]}], "remove-spans:s")


def test_filters_may_come_first_and_transforms_after(build):
    records = [{"text": text, "s": [[0, 2, 1]], "n": 1} for text in ("ab", "abCD")]
    steps = ["keep:n=1", "min-length:3", "remove-spans:s", "lowercase"]
    assert texts_of(build(records, steps)) == ["cd"]


@pytest.mark.parametrize(
    "step",
    [
        "remove-spans",
        "remove-spans:s:0.5",
        "remove-spans:s>0.5",
        "remove-spans:s>=high",
        "replace-spans:s",
        "replace-spans:s:0.5:X",
    ],
)
def test_a_misspelled_step_is_refused(build, step):
    with pytest.raises(TokenmillError, match=r"SCORE|A score is a number"):
        build(["text"], step)


def test_records_without_spans_stay_unless_none_has_the_field(build):
    records = [{"text": "abc", "m": {"s": [[0, 1, 1]]}}, {"text": "abc", "m": None}, "abc"]
    assert texts_of(build(records, "remove-spans:m.s")) == ["bc", "abc", "abc"]
    with pytest.raises(TokenmillError, match="no record has a value for 's'"):
        build(records, "remove-spans:s")


def test_every_format_gives_the_same_text(tmp_path):
    spans = [[[0, 1, 0.7], [2, 3, 0.6]], None, []]
    kind = pa.list_(pa.list_(pa.float32()))
    table = pa.table({"text": ["abc"] * 3, "s": pa.array(spans, kind)})
    pq.write_table(table, tmp_path / "data.parquet")
    with open(tmp_path / "data.csv", "w", newline="") as file:
        rows = [("abc", "" if each is None else json.dumps(each)) for each in spans]
        csv.writer(file).writerows([("text", "s"), *rows])
    sources = tmp_path / "data.parquet", tmp_path / "data.csv", table.to_pandas().to_dict("records")
    for number, source in enumerate(sources):
        cache = tokenmill.build(
            source, tmp_path / f"c{number}", tokenizer="bytes", clean="remove-spans:s>=0.7"
        )
        assert texts_of(cache) == ["bc", "abc", "abc"]


def test_info_counts_what_each_step_removed(build, tmp_path):
    records = [
        {"text": "menu|Text  here", "a": [[0, 4, 1]], "b": [[4, 5, 1]]},
        {"text": "menu", "a": [[0, 4, 1]]},
        {"text": "plain"},
    ]
    build(records, ["remove-spans:a", "replace-spans:b:>>", "collapse-spaces"])
    info = json.loads(run("info", tmp_path / "cache", "--json").stdout)
    assert info["dropped"] == {"empty after remove-spans:a and replace-spans:b:>>": 1}
    assert [each["characters removed"] for each in info["edits"].values()] == [1, 8, 1]
    line = "remove-spans:a: characters removed 8, records changed 2, records with the field 2"
    assert line in run("info", tmp_path / "cache").stdout

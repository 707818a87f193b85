"""Files of attributes reach the documents that they were made for, or are refused."""

import json
import resource
import shutil

import numpy as np
import pytest
from support import commands, source_files
from support.attributes import build, values

import tokenmill
from tokenmill import TokenmillError, TokenmillWarning, annotate
from tokenmill.prepare.annotate import joining

QUIET = {"workers": 1, "progress": False}
LINED_UP = {"on": "file,record"}
ROWS = [{"id": f"d{n}", "text": f"Text {n}, déjà vu.", "n": n} for n in range(12)]
SCORES = [{"score": n} for n in range(12)]
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"


def save(path, rows):
    """Also under a name with more dots than its extension's."""
    extension = "".join(path.suffixes[-2:]) if path.suffix == ".gz" else path.suffix
    return source_files.save(path.with_name(f"new{extension}"), rows).replace(path)


@pytest.fixture
def parts(tmp_path):
    for n, row in enumerate(ROWS):
        save(tmp_path / f"data/part-{n}.jsonl", [row])
        save(tmp_path / f"scores/part-{n}.jsonl", [SCORES[n]])
    return build(tmp_path / "data", tmp_path / "cache", fields="n")


@pytest.fixture
def cache(tmp_path):
    return build(save(tmp_path / "data/c4-train.00000.jsonl", ROWS), tmp_path / "cache")


@pytest.mark.parametrize("keys", [{}, LINED_UP])
def test_files_follow_the_sources_that_they_are_named_after(parts, tmp_path, keys):
    annotate(parts, tmp_path / "scores", **keys)
    assert values(parts, "score") == values(parts, "n") != list(range(12))


def test_files_without_keys_whose_order_is_in_doubt(parts, tmp_path):
    for n in range(12):
        save(tmp_path / f"other/{n}.jsonl", [SCORES[n]])
    with pytest.raises(TokenmillError, match="in doubt"):
        annotate(parts, tmp_path / "other")
    shuffled = tokenmill.reorder(parts, tmp_path / "shuffled", by="random", **QUIET)
    with pytest.raises(TokenmillError, match="another order"):
        annotate(shuffled, tmp_path / "scores")
    annotate(shuffled, tmp_path / "scores", **LINED_UP)
    assert values(shuffled, "score") == values(shuffled, "n")
    save(tmp_path / "scores/part-3.jsonl", SCORES[3:5])
    save(tmp_path / "scores/part-4.jsonl", [])
    with pytest.raises(TokenmillError, match=r"part-3\.jsonl has 2 rows"):
        annotate(parts, tmp_path / "scores")


def test_files_without_keys_in_a_plain_order(cache, tmp_path):
    files = [save(tmp_path / f"out/{n}.jsonl", [SCORES[n]]) for n in range(12)]
    with pytest.raises(TokenmillError, match="in doubt"):
        annotate(cache, files[::-1])
    assert values(annotate(cache, tmp_path / "out"), "score") == list(range(12))


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("c4-train.00000.jsonl", SCORES[1:], "11 rows, and its source .* 12 records"),
        ("c4-train.00000.parquet", SCORES + SCORES[:1], "13 rows"),
        ("c4-train.00001.jsonl", SCORES, "does not end like"),
        ("c4-train.00000.1.jsonl", SCORES, "does not end like"),
        ("c4-train.jsonl", SCORES, "does not end like"),
        ("c4-train.00000.signals.json.gz", SCORES, None),
        ("c4-train.00000.jsonl.parquet", SCORES, None),
    ],
)
def test_a_file_must_line_up(cache, tmp_path, name, rows, message):
    side = save(tmp_path / "side" / name, rows)
    if message:
        with pytest.raises(TokenmillError, match=message):
            annotate(cache, side, **LINED_UP)
    else:
        assert values(annotate(cache, side, **LINED_UP), "score") == list(range(12))


def test_a_folder_must_be_whole_and_a_glob_need_not(parts, tmp_path):
    (tmp_path / "scores/part-11.jsonl").unlink()
    with pytest.raises(TokenmillError, match=r"lacks a file .*part-11"):
        annotate(parts, tmp_path / "scores", **LINED_UP)
    with pytest.warns(TokenmillWarning, match="1 of 12 documents have no row"):
        annotate(parts, f"{tmp_path}/scores/part-[0-9]*.jsonl", **LINED_UP)
    assert values(parts, "score") == [None if n == 11 else n for n in values(parts, "n")]


def test_blank_lines_are_no_rows(tmp_path):
    def write(name, rows, between="\n", end="\n"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(between.join(map(json.dumps, rows)) + end)
        return tmp_path / name

    plain = build(write("plain/a.jsonl", ROWS), tmp_path / "0")
    ending = build(write("ending/a.jsonl", ROWS, end="\n\n\n"), tmp_path / "1")
    spaced = build(write("spaced/a.jsonl", ROWS, between="\n\n"), tmp_path / "2")
    for each, between in (plain, "\n\n"), (ending, "\n"), (spaced, "\n\n"):
        annotate(each, write("side/a.jsonl", SCORES, between), **LINED_UP)
        assert values(each, "score") == list(range(12))
    for each, rows, end in (
        (plain, SCORES[1:], "\n\n"),
        (ending, SCORES[1:], ""),
        (spaced, SCORES, ""),
    ):
        with pytest.raises(TokenmillError, match="do not line up"):
            annotate(each, write("side/a.jsonl", rows, end=end), overwrite=True, **LINED_UP)


@pytest.mark.filterwarnings("ignore:.*matched no document")
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"clean": ["lowercase", "keep:n>=0"], "shard_bytes": 1},
        {"clean": "ascii", "fields": "m=n"},
        {"messages_field": "messages", "chat_template": TEMPLATE},
        {"ids_field": "ids"},
        {"clean": ["keep:n>=0", "join:2"]},
    ],
)
def test_a_source_that_was_reordered(tmp_path, suffix, options):
    def turns(row):
        return [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": row["text"]}]

    rows = [row | {"ids": [5, row["n"] + 5], "messages": turns(row)} for row in ROWS]
    source = save(tmp_path / f"a.{suffix}", rows)
    cache = build(source, tmp_path / "cache", **options)
    annotate(cache, source, fields="n", **LINED_UP)
    assert [n + 1 for n in values(cache, "n")] == values(cache, "record")
    save(source, [*rows[:4], rows[5], rows[4], *rows[6:]])
    with pytest.raises(TokenmillError, match="not as it was"):
        annotate(cache, source, fields="again=n", **LINED_UP)


def test_a_copy_of_the_source_is_compared_by_its_texts(cache, tmp_path):
    copy = tokenmill.copy_cache(cache, tmp_path / "copy", **QUIET)
    scored = [row | {"score": row["n"]} for row in ROWS]
    for each in (cache, copy):
        for rows, keys in [
            (scored[::-1], {}),
            (scored[::-1], LINED_UP),
            ([scored[0] | {"text": "Another."}, *scored[1:]], LINED_UP),
        ]:
            side = save(tmp_path / "c4-train.00000.parquet", rows)
            with pytest.raises(TokenmillError, match="not as it was"):
                annotate(each, side, fields="score", **keys)
        annotate(each, save(side, scored), fields="score", **LINED_UP)
        assert values(each, "score") == list(range(12))


@pytest.mark.parametrize("keys", [{}, LINED_UP, {"fields": "score"}, {"overwrite": True}])
def test_ids_that_both_have_must_agree(tmp_path, keys):
    cache = build(save(tmp_path / "data/a.jsonl", ROWS), tmp_path / "cache", fields="id")
    rows = [{"id": f"d{n}", "score": n} for n in range(12)]
    with pytest.raises(TokenmillError, match=r"has the id 'd\d+', but its document has"):
        annotate(cache, save(tmp_path / "side/a.jsonl", rows[::-1]), **keys)
    annotate(cache, save(tmp_path / "side/a.jsonl", rows), **keys)
    assert values(cache, "score") == list(range(12))


@pytest.mark.parametrize(
    "keys",
    [
        {"document": range(1, 13)},
        {"file": ["c4-train.00000.jsonl"] * 12, "record": range(12)},
        {"file": ["c4-train.00000.jsonl"] * 12, "record": range(2, 14)},
    ],
)
def test_numbers_that_the_cache_never_had(cache, keys):
    with pytest.raises(TokenmillError, match="never had"):
        annotate(cache, keys | {"score": range(12)})


def test_several_caches_need_keys_that_tell_them_apart(cache, tmp_path):
    other = build(save(tmp_path / "more/c4-train.00000.jsonl", ROWS[::-1]), tmp_path / "other")
    side = save(tmp_path / "side/c4-train.00000.jsonl", SCORES)
    for keys, message in ({}, "one at a time"), (LINED_UP, "just one of"):
        with pytest.raises(TokenmillError, match=message):
            annotate([cache, other], side, **keys)


@pytest.fixture
def dolma(tmp_path):
    """Three taggers. Like Dolma's, they leave out what they do not find."""
    taggers = {
        "lang": lambda n: {"lang__en": [[0, 9, n / 20]]},
        "pii": lambda n: {"pii__email": [[2, 4, 1.0]] if n == 7 else [], "pii__phone": []},
        "dedupe": lambda n: {"duplicate": [[0, 9, 1]]} if n == 2 else {},
    }
    for name, numbers in ("2019-08/a.jsonl.gz", range(5)), ("2019-09/a.jsonl.gz", range(5, 12)):
        save(tmp_path / "documents" / name, [ROWS[n] | {"source": "web"} for n in numbers])
        for tagger, tag in taggers.items():
            rows = [{"id": f"d{n}", "source": "web", "attributes": tag(n)} for n in numbers]
            save(tmp_path / "attributes" / tagger / name, rows)
    return tmp_path / "attributes"


@pytest.mark.parametrize(
    ("fields", "keys"),
    [
        ("id", {"on": "id"}),
        ("id,source", {"on": "id"}),
        ("id,source", {"on": "source,id"}),
        ("id", {"on": "id", "fields": "lang__en,pii__email,pii__phone,duplicate"}),
        ("id", LINED_UP),
        (None, LINED_UP),
    ],
)
def test_several_taggers(dolma, tmp_path, monkeypatch, fields, keys):
    monkeypatch.setattr(joining, "_ROWS", 5)
    cache = annotate(
        build(tmp_path / "documents", tmp_path / "cache", fields=fields), dolma, **keys
    )
    assert values(cache, "lang__en") == [[[0, 9, n / 20]] for n in range(12)]
    assert values(cache, "pii__email") == [[[2, 4, 1]] if n == 7 else [] for n in range(12)]
    assert values(cache, "pii__phone") == [[]] * 12
    assert cache.where("duplicate IS NOT NULL").documents.tolist() == [2]


def test_taggers_that_disagree_or_fall_short(dolma, tmp_path):
    cache = build(tmp_path / "documents", tmp_path / "cache", fields="id")
    save(dolma / "again/a.jsonl", [{"id": "d3", "attributes": {"lang__en": [[0, 9, 1.0]]}}])
    with pytest.raises(TokenmillError, match="several rows for id 'd3'"):
        annotate(cache, dolma, on="id")
    shutil.rmtree(dolma / "again")
    shutil.rmtree(dolma / "pii/2019-08")
    for keys in LINED_UP, {"on": "id"}:
        with pytest.raises(TokenmillError, match=r"lacks a file .*2019-08"):
            annotate(cache, dolma, **keys)
    with pytest.warns(TokenmillWarning, match="only some of the files have a row for: 5"):
        annotate(cache, f"{dolma}/*/2019-*/a.*", on="id")


@pytest.mark.parametrize("key", ["D3", "d3\r", " d3"])
def test_a_key_that_is_spelled_another_way(tmp_path, key):
    cache = build(ROWS, tmp_path / "cache", fields="id")
    with pytest.raises(TokenmillError, match="id 'd3' has no row, but there is one for"):
        annotate(cache, {"id": ["d2", key], "score": [1, 2]}, on="id")


@pytest.mark.filterwarnings("ignore:.*matched no document")
def test_a_view_takes_only_its_own_rows(parts, tmp_path):
    odd = parts.where("n % 2 = 1")
    annotate(odd, tmp_path / "scores", **LINED_UP)
    annotate(odd, tmp_path / "data", fields="again=n", **LINED_UP)
    annotate(odd, {"document": range(12), "keyed": values(parts, "n")})
    annotate(odd, save(tmp_path / "own.jsonl", [{"listed": n} for n in values(odd, "n")]))
    wanted = [n if n % 2 else None for n in values(parts, "n")]
    assert [values(parts, name) for name in ("score", "again", "keyed", "listed")] == [wanted] * 4


def test_rows_too_large_to_join(cache, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.prepare.annotate.side_files._VECTOR_BYTES", 2**16)
    side = save(tmp_path / "side.parquet", [row | {"page": "x" * 2**13} for row in SCORES])
    with pytest.raises(TokenmillError, match="most of it in 'page'"):
        annotate(cache, side)
    assert values(annotate(cache, side, fields="score"), "score") == list(range(12))


def test_a_full_disk_in_a_join(tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))

    build(save(tmp_path / "a.jsonl", ROWS), tmp_path / "cache", fields="n")
    numbers = np.random.default_rng(0).random(80_000).tolist()
    side = save(tmp_path / "side.jsonl", [{"n": n, "x": x} for n, x in enumerate(numbers)])
    words = "annotate", tmp_path / "cache", side, "--on", "n"
    done = commands.run(*words, ok=False, preexec_fn=limit_files)
    assert "The join failed" in done.stderr and "--spill-dir" in done.stderr
    assert not list(tmp_path.rglob("*.duckdb*"))


@pytest.fixture
def splits(tmp_path):
    """Both splits number their ids from 0."""
    for split, rows in ("train", ROWS[:8]), ("validation", ROWS[8:]):
        rows = [row | {"id": n, "site": n % 2} for n, row in enumerate(rows)]
        save(tmp_path / f"data/{split}.jsonl", rows)
    build(tmp_path / "data", tmp_path / "cache", fields="id,site")
    return tmp_path / "cache"


def test_ids_that_start_again_in_each_split(splits):
    scores = {"id": range(8), "score": range(8)}
    with pytest.raises(TokenmillError, match="train and validation splits each have"):
        annotate(splits, scores, on="id")
    assert values(annotate(splits, scores, on="id", split="train"), "score") == list(range(8))
    annotate(splits, {"site": [0, 1], "rank": [5, 6]}, on="site")  # a key of many documents
    assert values(tokenmill.open_cache(splits, split="validation"), "rank") == [5, 6, 5, 6]


def test_document_numbers_of_another_split(splits, tmp_path):
    side = save(tmp_path / "validation.jsonl", [{"document": n, "score": n} for n in range(4)])
    with pytest.raises(TokenmillError, match="named after the validation split"):
        annotate(splits, side)
    assert values(annotate(splits, side, split="validation"), "score") == [0, 1, 2, 3]


@pytest.mark.parametrize("in_file", [False, True])
@pytest.mark.parametrize("numbered", [False, True])
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_kept_id_checks_rows_that_go_by_number(tmp_path, in_file, numbered, overwrite):
    def given(order):
        rows = [{"id": f"d{n}", "label_id": n} for n in order]
        rows = [row | {"document": n} for n, row in enumerate(rows)] if numbered else rows
        return save(tmp_path / "side.jsonl", rows) if in_file else rows

    cache = build(ROWS, tmp_path / "cache", fields="id")
    if overwrite:
        annotate(cache, {"label_id": [0] * 12})
    with pytest.raises(TokenmillError, match="but its document has"):
        annotate(cache, given(range(11, -1, -1)), overwrite=overwrite)
    annotate(cache, given(range(12)), overwrite=overwrite)
    assert values(cache, "label_id") == list(range(12))


def test_large_ids_that_have_become_floats(tmp_path):
    rows = [row | {"big": 2**60 + row["n"]} for row in ROWS]
    cache = build(rows, tmp_path / "cache", fields="big,n")
    with pytest.raises(TokenmillError, match="cannot tell the cache's large integers apart"):
        annotate(cache, {"big": [2.0**60], "score": [1]}, on="big")
    annotate(cache, {"n": np.arange(12.0), "score": range(12)}, on="n")
    assert values(cache, "score") == list(range(12))


@pytest.mark.parametrize("in_file", [False, True])
@pytest.mark.parametrize("fields", [None, "score"])
def test_the_caches_own_table_with_another_column(cache, tmp_path, in_file, fields):
    rows = [row | {"score": row["record"] - 1} for row in cache.attributes().to_pylist()]
    given = save(tmp_path / "side.parquet", rows) if in_file else rows
    shuffled = tokenmill.reorder(cache, tmp_path / "shuffled", by="random", **QUIET)
    with pytest.raises(TokenmillError, match="but its document has"):
        annotate(shuffled, given, fields=fields)
    assert values(annotate(cache, given, fields=fields), "score") == list(range(12))


@pytest.mark.parametrize("between", ["\r\n", "\r", "\n\n \n", "\n\ufeff"])
def test_json_lines_as_editors_and_cat_leave_them(cache, tmp_path, between):
    lines = [json.dumps({"document": n, "score": n}) for n in range(12)]
    (path := tmp_path / "scores.jsonl").write_bytes(between.join(lines).encode("utf-8-sig"))
    assert values(annotate(cache, path), "score") == list(range(12))


def test_a_broken_line_is_named(cache, tmp_path):
    (path := tmp_path / "scores.jsonl").write_text('{"document": 0, "score": 1}\n\n{"document": 1,')
    with pytest.raises(TokenmillError, match=r"scores\.jsonl, line 3: it is not valid JSON"):
        annotate(cache, path)

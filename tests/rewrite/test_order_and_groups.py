"""`reorder` by attributes, and `join`, against Python's own sort and a plain loop."""

import functools
import itertools
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import conversations
from support.caches import cache_of, snapshot, texts_of, write_jsonl
from support.commands import run
from support.rewriting import dropped, listed

import tokenmill
from tokenmill import TokenmillError, TokenmillWarning

QUIET = {"workers": 1, "progress": False}
BOS, EOS, SEP = 258, 256, 259
reorder = functools.partial(tokenmill.reorder, **QUIET)

RECORDS = st.lists(
    st.fixed_dictionaries(
        {
            "text": st.text("ab\n", max_size=12).map("x".__add__),
            "repo": st.sampled_from([None, "", "a", "a\0", "ab", "B", "é"]),
            "score": st.sampled_from([None, -(2**62), -1, 0, 2**62, 2**62 + 1]),
        }
    ),
    max_size=25,
).map(lambda records: [{"text": "first", "repo": "a", "score": 1}, *records])


def built(folder, records, **options):
    source = write_jsonl(Path(folder, "files.jsonl"), records)
    fields = [name for name in records[0] if name != "text"]
    options = {"tokenizer": "bytes", "fields": fields, **QUIET, **options}
    return tokenmill.build(source, Path(folder, "in"), **options)


def in_order(records, *keys):
    """The records' numbers from 1, sorted by each (name, descending, nulls first)."""
    numbers = list(range(1, len(records) + 1))
    for name, descending, nulls_first in reversed(keys):
        values = {n: records[n - 1][name] for n in numbers}
        nulls = [n for n in numbers if values[n] is None]
        rest = sorted((n for n in numbers if n not in nulls), key=values.get, reverse=descending)
        numbers = nulls + rest if nulls_first else rest + nulls
    return numbers


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    records = [
        {"text": f"file {n}\n" * (1 + n % 5), "repo": f"r{n % 7}", "path": f"{n * 37 % 101}.py"}
        for n in range(100)
    ]
    return built(tmp_path_factory.mktemp("code"), records, validation_fraction=0.2)


@settings(max_examples=20)
@given(
    records=RECORDS,
    names=st.permutations(["repo", "score"]),
    ways=st.tuples(*[st.tuples(st.booleans(), st.booleans())] * 2),
    shard_tokens=st.sampled_from([20, None]),
)
def test_attributes_sort_as_in_python(records, names, ways, shard_tokens):
    keys = [(name, *way) for name, way in zip(names, ways, strict=True)]
    by = [f"{name}{' DESC' * down}{' NULLS FIRST' * first}" for name, down, first in keys]
    with tempfile.TemporaryDirectory() as folder:
        result = reorder(built(folder, records), f"{folder}/out", by=by, shard_tokens=shard_tokens)
        expected = [records[number - 1] for number in in_order(records, *keys)]
        assert texts_of(result) == [record["text"] for record in expected]
        assert result.attributes("record")[0].to_pylist() == in_order(records, *keys)
        assert result.attributes("score")[0].to_pylist() == [each["score"] for each in expected]


@settings(max_examples=30)
@given(
    records=RECORDS,
    limit=st.sampled_from([1, 12, 30, None]),
    shard_tokens=st.sampled_from([9, 40, None]),
    add_bos=st.booleans(),
    many=st.sampled_from([3, 256]),
)
def test_join_equals_a_plain_loop(monkeypatch, records, limit, shard_tokens, add_bos, many):
    monkeypatch.setattr("tokenmill.prepare.jobs.partitioned_sort._FAN_OUT", many)
    monkeypatch.setattr("tokenmill.prepare.reorder.joining._TOKENS_AT_ONCE", 25)
    with tempfile.TemporaryDirectory() as folder:
        source = built(folder, records, add_bos=add_bos, line_ends=True)
        files, groups = listed(source), []
        for number in in_order(records, ("repo", False, False), ("score", True, False)):
            repo, last = records[number - 1]["repo"], groups[-1] if groups else []
            size = add_bos + sum(len(files[n - 1].ids) + 1 for n in [*last, number])
            same = last and repo is not None and repo == records[last[0] - 1]["repo"]
            if same and size <= (limit or 2**20):
                last.append(number)
            else:
                groups.append([number])
        options = {"max_group_tokens": limit, "shard_tokens": shard_tokens, "separator": "<mask>"}
        result = reorder(source, f"{folder}/out", by="repo, score DESC", join="repo", **options)
        rows = result.attributes().to_pylist()
        for index, (text, row, group) in enumerate(zip(listed(result), rows, groups, strict=True)):
            ids, lines, starts = [], [], []
            for number in group:
                starts.append(len(ids) and len(ids) + add_bos)
                lines += [len(ids) + end for end in files[number - 1].lines]
                ids += [*files[number - 1].ids, SEP]
                assert result.origin(index, token=starts[-1]) == ("files.jsonl", number)
            assert text == (tuple(ids[:-1]), group[0], tuple(lines))
            assert (row["joined_records"], row["joined_starts"]) == (group, starts)
            assert row["repo"] == records[group[0] - 1]["repo"]
            assert row["score"] == [records[number - 1]["score"] for number in group]
        gone = dropped(result).get("tokens around joined files", 0)
        assert result.num_tokens == source.num_tokens - gone + len(files) - len(groups)


def test_expressions_scores_and_views_go_together(code, tmp_path):
    view = code.where("repo != 'r3'").repeat(2)
    rows = view.attributes().to_pylist()
    by = "substr(repo, 2)::INT % 2 ASC, length, string_split(path, '.')"
    result = reorder(view, tmp_path / "a", by=by, descending=True, shard_tokens=300)
    rows.sort(key=lambda row: (-(int(row["repo"][1]) % 2), row["tokens"], row["path"].split(".")))
    assert result.attributes("path")[0].to_pylist() == [row["path"] for row in rows[::-1]]

    shuffled = reorder(code, tmp_path / "b", by="repo, random", seed=3).attributes().to_pylist()
    plain = reorder(code, tmp_path / "c", by="random", seed=3).attributes().to_pylist()
    plain.sort(key=lambda row: row["repo"])
    assert [row["path"] for row in shuffled] == [row["path"] for row in plain]


def test_a_row_has_the_key_of_its_first_token(code, tmp_path):
    result = reorder(code, tmp_path / "out", by="repo DESC", seq_len=16, shard_tokens=300)
    stream, repos = np.concatenate(list(code)).tolist(), code.attributes("repo")[0].to_pylist()
    repos = np.repeat(repos, [len(ids) for ids in code])
    *starts, short = range(0, len(stream), 16)
    assert len(stream) % 16
    starts = [*sorted(starts, key=repos.__getitem__, reverse=True), short]
    assert [ids.tolist() for ids in result] == [stream[start : start + 16] for start in starts]


def test_an_attribute_with_the_name_of_a_score(tmp_path):
    source = built(tmp_path, [{"text": "a", "position": 2}, {"text": "b", "position": 1}])
    with pytest.warns(TokenmillWarning, match="own score"):
        assert texts_of(reorder(source, tmp_path / "a", by="position")) == ["a", "b"]
    assert texts_of(reorder(source, tmp_path / "b", by='"position"')) == ["b", "a"]
    assert texts_of(reorder(source, tmp_path / "c", by="tokens, position")) == ["b", "a"]


def test_the_command_joins_every_split_alike_for_any_workers(code, tmp_path):
    folder = Path(code._dataset.location)
    flags = ["--by", "repo", "--by", "path", "--join", "repo", "--separator", SEP]
    run("reorder", folder, "--out", tmp_path / "a", *flags, "--shard-tokens", 500, "--workers", 2)
    options = {"by": "repo, path", "join": "repo", "separator": "<mask>"}
    repos = reorder(code, tmp_path / "b", shard_tokens=500, **options)
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")
    for split in "train", "validation":
        rows = tokenmill.open_cache(folder, split).attributes(["repo", "path"]).to_pylist()
        pairs = sorted((row["repo"], row["path"]) for row in rows)
        groups = itertools.groupby(pairs, lambda pair: pair[0])
        joined = tokenmill.open_cache(tmp_path / "b", split).attributes(["repo", "path"])
        assert joined.to_pylist() == [{"repo": r, "path": [p for _, p in g]} for r, g in groups]
    with pytest.raises(TokenmillError, match="max_group_tokens was"):
        reorder(code, tmp_path / "b", shard_tokens=500, max_group_tokens=99, **options)

    record = repos.attributes("joined_records")[0][2].as_py()[-1]
    hits = json.loads(run("search", tmp_path / "b", f"file {record - 1}\n", "--json").stdout)
    assert f'"record": {record}' in json.dumps(hits)
    shown = run("show", tmp_path / "b", "--file", "files.jsonl", "--record", record)
    assert "document 2" in shown.stdout.lower()
    last = repos.attributes("path")[0][2].as_py()[-1]
    assert repos.where(f"list_contains(path, '{last}')").documents.tolist() == [2]
    with pytest.raises(TokenmillError):  # it is not taken for the first file's
        repos.where("path = '37.py'").num_tokens  # noqa: B018
    for call in (
        functools.partial(tokenmill.dedup, min_span=20, **QUIET),
        functools.partial(reorder, by="random", seq_len=8),
        functools.partial(reorder, join="repo"),
    ):
        with pytest.raises(TokenmillError, match="joined from several files"):
            call(repos, tmp_path / "c")


def test_a_group_spans_a_unions_members_and_any_attribute_becomes_a_list(tmp_path):
    records = [
        {"text": "one", "repo": "a", "spans": [[0, 1, 0.5]]},
        {"text": "two", "repo": "b", "spans": None},
    ]
    members = [built(tmp_path / "x", records), built(tmp_path / "y", records[::-1])]
    for member in members:
        tokenmill.annotate(member, {"nothing": [None, None]})
    joined = reorder(members, tmp_path / "out", join="repo", shard_tokens=4)
    assert texts_of(joined) == ["oneone", "twotwo"]
    assert joined.origin(1, token=4) == ("member-2/files.jsonl", 1)
    assert joined.attributes(["spans", "nothing"]).to_pydict() == {
        "spans": [[[[0, 1, 0.5]]] * 2, [None, None]],
        "nothing": [[None, None]] * 2,
    }
    assert "unknown" not in run("info", tmp_path / "out").stdout
    shuffled = reorder(joined, tmp_path / "later", by="repo DESC")
    assert shuffled.origin(0, token=4) == joined.origin(1, token=4)


def test_an_erased_file_is_left_out_of_its_group(tmp_path):
    built(tmp_path, [{"text": text, "repo": "a"} for text in ("one", "two", "six")])
    tokenmill.erase(tmp_path / "in", [1], **QUIET)
    assert texts_of(reorder(tmp_path / "in", tmp_path / "out", join="repo")) == ["onesix"]


def test_imported_ids_lose_only_the_end_tokens_that_they_have(tmp_path):
    source = cache_of(tmp_path / "in", [[1, 5, 2], [6], [2], [1, 7, 2]], bos_id=1, eos_id=2)
    (joined,) = reorder(source, tmp_path / "out", join="file", separator=9)
    assert joined.tolist() == [1, 5, 9, 6, 9, 9, 7, 2]


def test_conversations_keep_their_tokens_and_masks(tmp_path):
    turns = [[conversations.user(f"q{n}"), conversations.assistant(f"a{n}")] for n in range(3)]
    chat = conversations.build(turns, tmp_path / "in")
    joined = reorder(chat, tmp_path / "out", join="file", separator="<mask>")
    kept = joined[0] != SEP
    assert joined[0][kept].tolist() == np.concatenate(list(chat)).tolist()
    assert (joined.loss_mask(0)[kept] == np.concatenate([*map(chat.loss_mask, range(3))])).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Say what to sort by"),
        ({"by": 3}, "takes text"),
        ({"by": "repo, pth"}, "Did you mean 'path'"),
        ({"by": "repo,, path"}, "ORDER BY"),
        ({"by": "repo LIMIT 3"}, "holds more"),
        ({"by": "'repo'"}, "reads no attribute"),
        ({"by": "random()"}, "could differ"),
        ({"by": "repo COLLATE NOCASE"}, "Use lower"),
        ({"join": "random"}, "no attribute 'random'"),
        ({"by": "path, repo", "join": "repo"}, "files of one group apart"),
        ({"by": "repo", "separator": "<mask>"}, "only for join"),
        ({"join": "repo", "separator": "<|file_sep|>"}, "not one token"),
        ({"join": "repo", "separator": 260}, "ids end at 259"),
        ({"join": "repo", "max_group_tokens": 0}, "max_group_tokens must be"),
        ({"join": "repo", "seq_len": 8}, "Rows cannot be joined"),
    ],
)
def test_refusals_come_before_anything_is_written(code, tmp_path, options, message):
    with pytest.raises(TokenmillError, match=message):
        reorder(code, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()

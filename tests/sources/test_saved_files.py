"""Text formats as people and their programs really save them."""

import codecs
import json

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.caches import sentences, texts_of
from support.source_files import COMPRESSORS, encoded, parquet, read_values, save, tar, zipped

from tokenmill.prepare.sources import lines
from tokenmill.prepare.sources.formats import csv
from tokenmill.prepare.sources.formats import json as json_reader
from tokenmill.prepare.sources.records import BadRecord

pytestmark = pytest.mark.filterwarnings("ignore:Bad records left out")

TEXTS = ["first one", "café crème", "third"]
CLEAN = {
    "jsonl": (encoded("jsonl", TEXTS), {}),
    "json": (encoded("json", TEXTS) + b"\n", {}),
    "csv": ("id,text\n1,first one\n2,café crème\n3,third\n".encode(), {}),
    "tsv": ("text\tid\nfirst one\t1\ncafé crème\t2\nthird\t3\n".encode(), {}),
    "txt": ("\n".join([*TEXTS, ""]).encode(), {"documents": "line"}),
    "text": ("\n\n".join([*TEXTS, ""]).encode(), {"documents": "paragraph"}),
}
HABITS = {
    "mark": lambda data: codecs.BOM_UTF8 + data,
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "blank lines": lambda data: b"\n" + data.replace(b"\n", b"\n\n \n"),
    "no last newline": lambda data: data.rstrip(),
}


@pytest.mark.parametrize("suffix", CLEAN)
def test_line_ends_marks_and_blank_lines_change_nothing(tmp_path, build, suffix):
    data, options = CLEAN[suffix]
    for number, habit in enumerate(HABITS.values()):
        save(tmp_path / f"{number}.{suffix}", habit(data))
        save(tmp_path / f"{number}z.{suffix}.gz", COMPRESSORS["gz"](habit(data)))
    assert build.texts(tmp_path, **options) == TEXTS * 2 * len(HABITS)
    assert build.texts(tmp_path, shard_bytes=20, **options) == TEXTS * 2 * len(HABITS)


def test_a_whole_text_file_loses_only_its_mark_and_carriage_returns(tmp_path, build):
    save(tmp_path / "a.txt", "\ufeff one\r\n\r\ntwo\u2028\x85\0\r\n")
    assert build.texts(tmp_path) == [" one\n\ntwo\u2028\x85\0\n"]


def test_lines_and_paragraphs_are_numbered_by_line(tmp_path, build):
    path = save(tmp_path / "a.txt", "\na\u2028\x85\0b\n c\n \t\n\nd")
    for documents, expected in {
        "line": {"a\u2028\x85\0b": 2, " c": 3, "d": 6},
        "paragraph": {"a\u2028\x85\0b\n c": 2, "d": 6},
    }.items():
        cache = build(path, documents=documents)
        assert {t: cache.origin(i).record for i, t in enumerate(texts_of(cache))} == expected


@pytest.mark.parametrize("suffix", CLEAN)
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-16-be"])
def test_another_encoding_is_refused_until_it_is_named(tmp_path, build, suffix, encoding):
    data, options = CLEAN[suffix]
    path = save(tmp_path / f"a.{suffix}", data.decode().encode(encoding))
    message = build.error(path, **options)
    assert path.name in message and "encoding=" in message
    assert build.texts(path, encoding=encoding, **options) == TEXTS


@pytest.mark.parametrize("suffix", [*CLEAN, "parquet", "arrow", "tfrecord", "tar"])
def test_invalid_bytes_spoil_only_their_own_record(tmp_path, build, suffix):
    data, options = CLEAN.get(suffix) or (encoded(suffix, TEXTS), {})
    if suffix == "parquet":
        data = parquet(pa.table({"text": TEXTS}), compression="none", write_statistics=False)
    data = data.replace("é".encode(), b"\xe9 ")
    if suffix == "tfrecord":
        data = encoded(suffix, [text.encode("cp1252") for text in TEXTS])
    path = save(tmp_path / f"a.{suffix}", data)
    message = build.error(path, **options)
    assert f" {3 if suffix == 'text' else 2}: " in message and "encoding=" in message
    assert build.texts(path, on_error="skip", **options) == [TEXTS[0], TEXTS[2]]
    assert build.texts(path, encoding="cp1252", **options)[1].startswith("café")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_with_no_mark_does_not_pass_for_utf8(tmp_path, build, encoding):
    path = save(tmp_path / "a.txt", "only ASCII in here".encode(encoding))
    assert f"encoding='{encoding}'" in build.error(path, on_error="skip")


def test_a_file_that_is_marked_as_utf8_is_read_as_that(tmp_path, build):
    for encoding in ("cp1252", "utf-8-sig"):
        save(tmp_path / f"{encoding}.txt", "café".encode(encoding))
    assert build.texts(tmp_path, encoding="cp1252") == ["café", "café"]


def test_bytes_that_the_named_encoding_rejects_are_a_bad_record(tmp_path, build):
    path = save(tmp_path / "a.txt", b"caf\xe9\nbad \x81\n")
    assert "line 2: it is not valid CP1252" in build.error(
        path, encoding="cp1252", documents="line"
    )


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "jsonl.zst", "csv"])
@pytest.mark.parametrize("shard_bytes", [None, 500])
def test_line_41_is_cut_short(tmp_path, build, suffix, shard_bytes):
    texts = [f"text, number {n}" for n in range(100)]
    format, _, compression = suffix.partition(".")
    rows = encoded(format, [{"id": n, "text": text} for n, text in enumerate(texts)]).splitlines()
    rows[40] = rows[40][:-5]
    data = COMPRESSORS.get(compression, bytes)(b"\n".join(rows))
    path = save(tmp_path / f"data.{suffix}", data)
    message = build.error(path, shard_bytes=shard_bytes)
    assert path.name in message and "line 41" in message and "on_error='skip'" in message
    del texts[39 if format == "csv" else 40]
    assert build.texts(path, on_error="skip", shard_bytes=shard_bytes) == texts
    assert build.manifest["dropped"] == {"bad record": 1}


ODD_JSON = {
    rb'{"text": "a \ud83d b"}': "a \ufffd b",
    rb'{"text": "\ude00\ud83d\ude00"}': "\ufffd😀",
    rb'{"text": "nan", "score": NaN, "most": -Infinity}': "nan",
    rb'{"meta": {"a": [1]}, "text": "object"}': "object",
    rb'{"meta": "\ud83d", "text": "string"}': "string",
    b'{"meta": "\xff", "score": NaN, "text": "bytes"}': "bytes",
    b'{"text": "raw\0and\ttab"}': "raw\0and\ttab",
    b'{"text": "huge", "score": NaN, "n": 1e999, "m": ' + b"9" * 5000 + b"}": "huge",
}


def test_other_fields_never_block_the_text(tmp_path, build):
    save(tmp_path / "a.jsonl", b"\n".join(ODD_JSON))
    save(tmp_path / "b.json", b"[" + b",".join(ODD_JSON) + b"]")
    assert build.texts(tmp_path) == [*ODD_JSON.values()] * 2


@pytest.mark.parametrize("line", [b'"text"', b"null", b"[1]", b'{"text":"a"}{"text":"b"}', b"{"])
def test_a_line_that_is_not_one_object_is_a_bad_record(tmp_path, build, line):
    assert "line 2" in build.error(save(tmp_path / "a.jsonl", b'{"text":"a"}\n' + line))


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.json.gz", "a.ndjson"])
def test_the_shape_of_json_is_found_from_its_content(tmp_path, build, name):
    shapes = [
        '{"text": "a"}\n\ufeff{"text": "b"}\n',
        '[{"text": "a"}, {"text": "b"}]',
        '\n[\n"a",\nnull,\n"b",\n]\n',
        '{\n  "text": "a",\n  "meta": {}\n}\n{\n  "text": "b"\n}',
    ]
    for number, shape in enumerate([*shapes, "[]", "\n"]):
        data = shape.encode()
        save(tmp_path / f"{number}{name}", COMPRESSORS["gz"](data) if "gz" in name else data)
    assert build.texts(tmp_path, shard_bytes=16) == ["a", "b"] * len(shapes)


def test_nothing_may_follow_an_array(tmp_path, build):
    path = save(tmp_path / "a.json", '[{"text": "a"}]\n[{"text": "b"}]')
    assert "more follows" in build.error(path, on_error="skip")


MARKS = st.text('a"\\[]{},\n é', max_size=12)
JSON = st.recursive(
    MARKS, lambda inner: st.lists(inner) | st.dictionaries(MARKS, inner), max_leaves=6
)


def depth_of(value):
    if isinstance(value, str):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


@given(
    st.lists(st.tuples(JSON, MARKS, JSON), min_size=1, max_size=4),
    st.integers(1, 40),
    st.integers(1, 3),
)
def test_json_is_read_as_json_loads_reads_it_wherever_it_is_cut(
    tmp_path, monkeypatch, triples, piece, max_depth
):
    monkeypatch.setattr(json_reader, "READ_BYTES", piece)
    monkeypatch.setattr(lines, "BLOCK_BYTES", piece)
    rows = [{"before": a, "text": text * 9, "after": b} for a, text, b in triples]
    expected = [row["text"] if depth_of(row) <= max_depth else BadRecord for row in rows]
    for data in (
        json.dumps(rows),
        "".join(json.dumps(row, indent=1) for row in rows),
        "\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
    ):
        values = read_values(save(tmp_path / "a.json", data), unit_bytes=piece, max_depth=max_depth)
        assert [
            BadRecord if isinstance(value, BadRecord) else value for value in values
        ] == expected


@given(st.lists(st.integers(0, 60)), st.integers(1, 70), st.integers(1, 70), st.integers(1, 50))
def test_byte_ranges_hold_each_line_once(tmp_path, monkeypatch, lengths, piece, unit_bytes, limit):
    monkeypatch.setattr(lines, "BLOCK_BYTES", piece)
    texts = [chr(97 + n % 26) * length for n, length in enumerate(lengths)]
    path = save(tmp_path / "a.txt", "\ufeff" + "\r\n".join(texts))
    values = read_values(path, unit_bytes=unit_bytes, documents="line", max_document_bytes=limit)
    expected = [text if len(text) <= limit else BadRecord for text in texts if text]
    assert [BadRecord if isinstance(value, BadRecord) else value for value in values] == expected


@pytest.mark.parametrize(
    "data",
    [
        'id;text\n1;a, b\n2;"c\nd"\n',
        'price, net;text\n1,5;a, b\n2;"c\nd"\n',
        '"a;b;c",text\n1,"a, b"\n2,"c\nd"\n',
        'id|text\n1|a, b\n2|"c\nd"\n',
        'id\ttext\n1\ta, b\n2\t"c\nd"\n',
        'sep=;\n"Id";"Text "\n1;a, b\n;\n2;"c\nd"\n',
        'Exported texts,,\n,,\nid,text,\n1,"a, b",\n2,"c\nd"\n',
        'id, text\n1, "a, b"\n2, "c\nd"\n',
        'id,text\n1,"a, b"\nid,text\n2,"c\nd",,\n',
        'text\n"a, b"\n\n"c\nd"\n',
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, build, data):
    assert build.texts(save(tmp_path / "a.csv", data)) == ["a, b", "c\nd"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("id,text\n1,a, b\n", "needs quotes"),
        ("text\na, b\n", "needs quotes"),
        ("id,text,url\n1,a\n", "has 2 cells"),
        ('id,text\n1,"a\n', "not closed"),
        ("text,text\na,b\n", "more than one column"),
        ("a, b, c;text\n1;x\n", "'c;text'"),
        ("1,hello\n2,world\n", "needs its header"),
        ("kind,content\nimage,a\ntext,b\ntext,c\n", "'kind', 'content'"),
        ('id,body\n1,"a\ntext\nb"\n', "'id', 'body'"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(tmp_path, build, data, cause):
    assert cause in build.error(save(tmp_path / "a.csv", data))


@given(st.lists(st.tuples(*[st.text('a,"\r\né', min_size=1)] * 2), min_size=1), st.integers(1, 30))
def test_cells_survive_wherever_a_table_is_cut(tmp_path, monkeypatch, pairs, piece):
    monkeypatch.setattr(csv, "READ_BYTES", piece)
    rows = [{"note": note, "text": f"{text}a"} for note, text in pairs]
    data = encoded("csv", rows).removesuffix(b"\r\n" * (piece % 2))
    assert read_values(save(tmp_path / "a.csv", data)) == [row["text"] for row in rows]


def test_tsv_whose_quotes_are_text(tmp_path, build):
    path = save(tmp_path / "a.tsv", 'id\ttext\n1\t"Yes," she said\n2\t"No\n')
    assert "format='tsv-unquoted'" in build.error(path)
    assert build.texts(path, format="tsv-unquoted") == ['"Yes," she said', '"No']


def test_archives_as_openwebtext_ships_them(tmp_path, build):
    texts = sentences(6)
    subsets = {
        f"openwebtext/urlsf_subset00-{n}_data.xz": COMPRESSORS["xz"](
            tar({f"{i:07}-ab.txt": texts[i].encode() for i in range(3 * n, 3 * n + 3)})
        )
        for n in range(2)
    }
    assert build.texts(save(tmp_path / "a.tar.xz", COMPRESSORS["xz"](tar(subsets)))) == texts
    assert build.texts(save(tmp_path / "b.zip", zipped(subsets))) == texts
    for name, data in subsets.items():
        save(tmp_path / name, data)
    assert build.texts(tmp_path / "openwebtext") == texts


@pytest.mark.parametrize(("suffix", "pack"), [("tar", tar), ("zip", zipped)])
def test_members_are_read_by_their_names_and_clutter_is_counted(tmp_path, build, suffix, pack):
    members = {
        "./corpus/a.txt": b"a\nb",
        "corpus/b.jsonl": encoded("jsonl", ["c"]),
        "corpus/c.parquet": encoded("parquet", ["d"]),
        "corpus/README.md": b"about",
        "corpus/logo.png": b"\x89PNG",
        "__MACOSX/corpus/._a.txt": b"\0\5",
    }
    path = save(tmp_path / f"a.{suffix}", pack(members))
    assert build.texts(path, documents="line") == ["a", "b", "c", "d"]
    assert sum(build.manifest["dropped"].values()) == 3
    assert "'odd.txt'" in build.error(save(path, pack({"odd.txt": b"\xff"})))
    save(path, pack({"a.json": b"{}", "b.py": b"pass"}))
    assert build.texts(path, format="text") == ["{}", "pass"]


def test_an_archive_never_mixes_splits_silently(tmp_path, build):
    path = save(tmp_path / "a.zip", zipped({"wiki.test.raw": b"a", "wiki.train.raw": b"b"}))
    assert "split='all'" in build.error(path)
    assert build.texts(path, split="all") == ["a", "b"]
    rows = encoded("jsonl", ["a"])
    assert "split='all'" in build.error(save(path, zipped({"0.jsonl": rows, "test.jsonl": rows})))

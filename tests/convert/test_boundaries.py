"""Where documents start and end in files of bare ids, and how wide the ids are."""

import gzip
import json
from itertools import accumulate, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.token_files import EOS, exported, flat, imported, lists, put, save_llmc, save_raw

from tokenmill import TokenmillError, TokenmillWarning
from tokenmill.cache.cache import open_dataset

pytestmark = pytest.mark.filterwarnings("error::tokenmill.TokenmillWarning")
texts = st.lists(st.lists(st.integers(10, 12), max_size=30), max_size=12)
SAVE = {"raw": save_raw, "llmc": save_llmc}


@settings(max_examples=15)
@given(texts=texts, format=st.sampled_from(list(SAVE)))
def test_a_token_that_starts_and_ends_each_document(fresh, texts, format):
    folder, documents = fresh(), [[EOS, *text, EOS] for text in [[11, 12], [13, 14], *texts]]
    source = SAVE[format](folder / "a.bin", flat(documents))
    cache = imported(source, folder / "out", format, eos_id=EOS, shard_tokens=40)
    assert lists(cache) == documents
    assert open_dataset(cache).vocabulary.before == open_dataset(cache).vocabulary.after == (EOS,)


def test_such_documents_come_back_from_llmc(tmp_path):
    source = save_raw(tmp_path / "a.bin", [9, 1, 2, 9, 9, 3, 4, 9])
    exported(imported(source, tmp_path / "a", "raw", eos_id=9), tmp_path / "b.bin", "llmc")
    back = imported(tmp_path / "b.bin", tmp_path / "b", "llmc", eos_id=9)
    assert lists(back) == [[9, 1, 2, 9], [9, 3, 4, 9]]


def test_an_empty_text_does_not_start_the_next_document(tmp_path):
    documents = [[9], [1, 2, 9], [3, 9], [4, 9], [5, 9]]
    source = save_raw(tmp_path / "a.bin", flat(documents))
    assert lists(imported(source, tmp_path / "out", "raw", eos_id=9)) == documents


@settings(max_examples=15)
@given(texts=texts, format=st.sampled_from(list(SAVE)))
def test_a_token_that_only_starts_each_document(fresh, texts, format):
    folder, documents = fresh(), [[EOS, *text] for text in [[11] * 22, *texts, [12]]]
    source = SAVE[format](folder / "a.bin", flat(documents))
    options = {"eos_id": EOS, "documents": "bos", "shard_tokens": 40}
    if 4 * texts.count([]) < len(documents):
        assert lists(imported(source, folder / "out", format, **options)) == documents


def test_a_file_that_only_starts_with_the_end_token_must_say_what_that_means(tmp_path):
    source = save_raw(tmp_path / "a.bin", [9, 1, 2, 9, 3, 4])
    with pytest.raises(TokenmillError, match=r"documents='bos'.*documents='eos'"):
        imported(source, tmp_path / "out", "raw", eos_id=9)
    ended = imported(source, tmp_path / "out", "raw", eos_id=9, documents="eos")
    assert lists(ended) == [[9], [1, 2, 9], [3, 4]]


@pytest.mark.parametrize(
    ("row", "pad_id"),
    [([1, 2, 9, 9, 9, 9], 9), ([1, 2, 9, 0, 0, 0, 0], 0), ([7, 7, 7, 1, 2, 9], 7)],
)
@pytest.mark.parametrize("format", list(SAVE))
def test_padding_in_bare_ids_is_refused_until_it_is_named(tmp_path, row, pad_id, format):
    source = SAVE[format](tmp_path / "a.bin", row * 30)
    with pytest.raises(TokenmillError, match=f"drop it with pad_id={pad_id}"):
        imported(source, tmp_path / "out", format, eos_id=9)
    options = {"eos_id": 9, "shard_tokens": 40}
    assert (
        lists(imported(source, tmp_path / "a", format, pad_id=pad_id, **options))
        == [[1, 2, 9]] * 30
    )
    dropped = json.loads((tmp_path / "a/manifest.json").read_text())["dropped"]
    assert dropped["padding tokens"] == 30 * (len(row) - 3)
    assert flat(lists(imported(source, tmp_path / "b", format, pad_id=-1, **options))) == row * 30


def test_a_file_that_was_not_written_to_its_end(tmp_path):
    source = save_raw(tmp_path / "a.bin", [1, 2, 9, 3, 4, 9] + [0] * 2000)
    with pytest.raises(TokenmillError, match="may be unfinished"):
        imported(source, tmp_path / "out", "raw", eos_id=9)
    assert lists(imported(source, tmp_path / "out", "raw", eos_id=9, pad_id=0)) == [
        [1, 2, 9],
        [3, 4, 9],
    ]


def save_olmo(path, documents, edit=lambda rows: rows):
    bounds = pairwise(accumulate(map(len, documents), initial=0))
    rows = [f'{start},{end},"an id,\nquoted",s3://b/a.json.gz,7\r\n' for start, end in bounds]
    put(path.with_suffix(".csv.gz"), gzip.compress("".join(edit(rows)).encode()))
    return save_raw(path, flat(documents))


DOCUMENTS = [[n + 10, EOS] * (n % 4) + [7] for n in range(23)]


@pytest.mark.parametrize("options", [{}, {"eos_id": EOS}])
def test_olmos_list_of_documents_decides(tmp_path, options):
    source = save_olmo(tmp_path / "in/part-0-00000.npy", DOCUMENTS)
    for name, named in ("folder", source.parent), ("file", source):
        cache = imported(named, tmp_path / name, "raw", shard_tokens=20, **options)
        assert lists(cache) == DOCUMENTS


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda rows: rows[:-1], "do not belong together"),
        (lambda rows: [*rows, "89,99\n"], "the list has 99 tokens, not 89"),
        (lambda rows: rows[:3] + rows[4:], "do not follow each other"),
        (lambda rows: [*rows[:-1], "84\n"], "two whole numbers"),
    ],
)
def test_a_list_that_does_not_fit_is_refused(tmp_path, edit, problem):
    with pytest.raises(TokenmillError, match=rf"a\.csv\.gz.*{problem}"):
        imported(save_olmo(tmp_path / "a.npy", DOCUMENTS, edit), tmp_path / "out", "raw")


def test_a_list_that_is_cut_short_or_is_no_list(tmp_path):
    source, index = save_olmo(tmp_path / "a.npy", [[1, EOS], [2, EOS]]), tmp_path / "a.csv.gz"
    index.write_bytes(index.read_bytes()[:-9])
    with pytest.raises(TokenmillError, match=r"a\.csv\.gz"):
        imported(source, tmp_path / "out", "raw")
    index.write_bytes(gzip.compress(b"text,label\nhello,1\n"))
    with pytest.warns(TokenmillWarning, match=r"Passed over 'a\.csv\.gz'"):
        assert len(imported(source, tmp_path / "out", "raw", eos_id=EOS)) == 2


@pytest.mark.parametrize(
    ("stored", "largest", "read", "options"),
    [
        ("uint32", 50_000, "uint16", {}),
        ("uint32", 500_000, "uint16", {}),
        ("int64", 50_000, "uint16", {}),
        ("int64", 100_000, "uint32", {"vocab_size": 100_001}),
    ],
)
def test_ids_read_in_halves_are_noticed(tmp_path, stored, largest, read, options):
    tokens = [*range(largest - 6, largest + 1), EOS] * 2
    source, options = save_raw(tmp_path / "a.bin", tokens, stored), {"eos_id": EOS, **options}
    with pytest.raises(TokenmillError, match=f"look like {stored}"):
        imported(source, tmp_path / "out", "raw", **options)
    with pytest.raises(TokenmillError, match=f"look like {stored}"):
        imported(source, tmp_path / "halves", "raw", dtype=read, **options)
    np.save(tmp_path / "halves.npy", halves := np.fromfile(source, read))
    assert (
        flat(lists(imported(tmp_path / "halves.npy", tmp_path / "halves", "raw", **options)))
        == halves.tolist()
    )
    assert flat(lists(imported(source, tmp_path / "out", "raw", dtype=stored, **options))) == tokens

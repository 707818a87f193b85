"""The stored format changes only by addition, and a batch treats all its columns alike."""

import sys

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.caches import cache_of, snapshot

from tokenmill.cache.cache import open_dataset
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.documents import LINE_ENDS, LOSS_MASK, ORIGINS, Column, Documents
from tokenmill.cache.parts.part import Part
from tokenmill.cache.stored import format
from tokenmill.cache.stored.manifest import Manifest, Split, checksum, to_json
from tokenmill.cache.stored.shards import ShardTable, fingerprint
from tokenmill.cache.stored.verify import find_damage
from tokenmill.cache.writing.shard_writer import ShardWriter
from tokenmill.storage.local import LocalFolder
from tokenmill.tokenization.vocabulary import Vocabulary

WEIGHTS = Column("weights", "token", "<f2")
STORED_WEIGHTS = format.StoredColumn(".weights", "tokens", "<f2", WEIGHTS, version=3)


class LaterVocabulary(Vocabulary, frozen=True, kw_only=True):
    tool_id: int | None = None


class LaterManifest(Manifest, frozen=True, kw_only=True):
    vocabulary: LaterVocabulary
    weights: bool = False


def small_cache(path):
    return cache_of(path, [[1, 2, 3], [4, 5], [6]], per_shard=2, line_ends=[[1, 3], [2], []])


def test_new_fields_and_columns_change_no_stored_byte(tmp_path, monkeypatch):
    small_cache(tmp_path / "now")
    monkeypatch.setattr("support.caches.Vocabulary", LaterVocabulary)
    monkeypatch.setattr(format, "STORED_COLUMNS", [*format.STORED_COLUMNS, STORED_WEIGHTS])
    for name, module in list(sys.modules.items()):
        if name.startswith("tokenmill.cache.") and vars(module).get("Manifest") is Manifest:
            monkeypatch.setattr(module, "Manifest", LaterManifest)
    later = open_dataset(small_cache(tmp_path / "later")).part.manifest
    assert isinstance(later.vocabulary, LaterVocabulary)
    assert snapshot(tmp_path / "later") == snapshot(tmp_path / "now")
    assert later.encode() == (tmp_path / "now/manifest.json").read_bytes()


def test_a_new_field_is_in_keys_only_when_it_is_used_and_never_in_fingerprints():
    now, unused, used = Vocabulary(size=9), *(LaterVocabulary(size=9, tool_id=i) for i in (None, 3))
    assert to_json([1, {"v": unused}]) == msgspec.json.encode([1, {"v": now}])
    assert msgspec.json.decode(to_json(used), type=LaterVocabulary) == used
    assert fingerprint([], used) == fingerprint([], now)


def test_every_column_is_stored_and_checked(tmp_path):
    documents = batch([[(i % 250, i % 3 == 0, i % 7 == 0) for i in range(n)] for n in (9, 40_000)])
    folder, vocabulary = LocalFolder(tmp_path), Vocabulary(size=256)
    with ShardWriter(folder, "train", vocabulary.dtype) as writer:
        writer.add(documents[:1]), writer.add(documents[1:])
        table = ShardTable.of("train", [(writer.commit(), 0)], vocabulary.dtype).rows.tobytes()
    folder.write("train/shards.bin", table)
    manifest = Manifest(
        version=2,
        settings={},
        vocabulary=vocabulary,
        dropped={},
        line_ends=True,
        loss_mask=True,
        skipped=[],
        splits={"train": Split(documents=2, tokens=40_009, shards=1, fingerprint="")},
        files={"train/shards.bin": checksum(table)},
    )
    reader = Dataset.of(Part(folder, manifest, "train"))
    assert listed(reader.store.documents(0, 2, reader.columns)) == listed(documents)
    (mask,) = tmp_path.glob("train/*.mask")
    mask.write_bytes(bytes(40_009))
    assert list(find_damage(folder, manifest, thorough=True)) == [f"train/{mask.name}"]


def batch(documents):
    """From a list of (id, scored, ends a line) for each document."""
    ids, mask, marked = np.array([t for d in documents for t in d], np.uint16).reshape(-1, 3).T
    columns = {ORIGINS: np.arange(len(documents)), LINE_ENDS: np.flatnonzero(marked) + 1}
    lengths = np.array([len(document) for document in documents], np.int64)
    return Documents(ids, lengths, columns | {LOSS_MASK: mask.astype(bool)})


def listed(documents):
    """Each document's origin and tokens, in the form that `batch` takes."""
    marks = documents.columns[LINE_ENDS].tolist()
    assert marks == sorted(set(marks)) and all(0 < m <= len(documents.tokens) for m in marks)
    marked = np.isin(np.arange(len(documents.tokens)) + 1, marks).tolist()
    flat = zip(
        documents.tokens.tolist(), documents.columns[LOSS_MASK].tolist(), marked, strict=True
    )
    both = zip(documents.columns[ORIGINS].tolist(), documents.lengths, strict=True)
    return [(origin, [next(flat) for _ in range(length)]) for origin, length in both]


TOKEN = st.tuples(st.integers(0, 99), st.booleans(), st.booleans())


@given(st.lists(st.lists(TOKEN, min_size=1, max_size=6), min_size=1, max_size=6), st.randoms())
def test_every_column_follows_its_tokens(rows, random):
    documents, plain = batch(rows), list(enumerate(rows))
    order = random.choices(range(len(rows)), k=random.randrange(8))
    assert listed(documents.take(np.array(order, np.int64))) == [plain[i] for i in order]
    cut = random.randrange(len(rows) + 1)
    assert listed(Documents.concatenate([documents[cut:], documents[:cut]])) == (
        plain[cut:] + plain[:cut]
    )
    assert listed(documents.insert(np.cumsum(documents.lengths), 7)) == [
        (i, [*row, (7, row[-1][1], False)]) for i, row in plain
    ]
    singly = documents.recut(np.arange(len(documents.tokens)) + 1)
    assert listed(singly) == [(i, [token]) for i, row in plain for token in row]

    expected = [(i, []) for i, _ in plain]
    for row, (_, kept) in zip(rows, expected, strict=True):
        for token in row:
            if token[0] % 2:
                kept.append(token)
            elif kept and token[2]:  # a removed token leaves its mark to the one before it
                kept[-1] = (*kept[-1][:2], True)
    assert listed(documents.without_tokens(documents.tokens % 2 == 0)) == expected


def test_batches_with_other_columns_are_not_joined():
    documents = batch([[(1, True, True)]])
    with pytest.raises(ValueError, match="same columns"):
        Documents.concatenate([Documents(documents.tokens, documents.lengths), documents])

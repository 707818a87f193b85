import tempfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.caches import cache_of, write_jsonl
from support.rows import CLS, PAD, SEP, joined, numbered, stored, traced, whole_run

import tokenmill
from tokenmill import MaskedLM, SentencePairs, TokenmillError
from tokenmill.randomness import hashes, key_for
from tokenmill.tokenization.loading import load_tokenizer


def lined(folder, lines, **options):
    """A cache from the lengths of each document's lines."""
    documents = numbered([sum(lengths) for lengths in lines], encoder=True)
    ends = [(1 + np.cumsum(lengths)).tolist() for lengths in lines]
    return documents, stored(folder, documents, encoder=True, line_ends=ends, **options)


def pairs(cache, seq_len, batch=3, **options):
    packing = SentencePairs(**options)
    return whole_run(cache, seq_len, packing=packing, objective=MaskedLM(), global_batch_size=batch)


def twin_rows(lines, seq_len, short_probability, single_probability, truncate=False, words=None):
    """Line by line, with the same four draws for each row. `words` has each word's start."""
    rows, offset = [], 0
    for document, lengths in enumerate(lines):
        left, start = list(lengths), 1
        while left:
            key = hashes(key_for(0, "sentence pairs"), np.array([offset + start]))
            short, length, single, coin = (int(h) / 2**64 for h in hashes(key, np.arange(4)))
            target = 5 + int(length * (seq_len - 4)) if short < short_probability else seq_len
            gathered = []
            while left and sum(gathered) < target:
                gathered.append(left.pop(0))
            a, aim = gathered[0], np.inf if single < single_probability else (target - 3) // 2
            for line in gathered[1:]:
                if a + line >= aim:
                    a += line * (a < aim and coin >= 0.5)
                    break
                a += line
            a = min(a, seq_len - 2)
            b = max(min(sum(gathered), seq_len - 3) - a, 0)
            if words and a + b < sum(gathered):
                size = max(
                    (w - start for w in words[document] if 0 < w - start <= a + b), default=0
                )
                a, b = (min(a, size), max(size - a, 0)) if size else (a, b)
            rows.append([(document, start, a), (document, start + a, b)][: 1 + (b > 0)])
            start += sum(gathered) if truncate else a + b
            ends = [end for end in 1 + np.cumsum(lengths) if end > start]
            left = np.diff([start, *ends]).tolist()
        offset += sum(lengths) + 2
    return rows


@given(
    st.lists(
        st.lists(st.integers(1, 4) | st.integers(1, 45), min_size=1, max_size=12),
        min_size=1,
        max_size=4,
    ),
    st.sampled_from([5, 12, 20]),
    st.sampled_from([None, 1]),
)
def test_rows_equal_the_twin_and_lose_nothing(tmp_path, lines, seq_len, per_shard):
    documents, cache = lined(tmp_path, lines, per_shard=per_shard)
    loader = pairs(cache, seq_len, short_probability=0.4, single_probability=0.2)
    rows = traced(loader)
    assert rows == twin_rows(lines, seq_len, 0.4, 0.2)
    texts = [[documents[d][start : start + length] for d, start, length in row] for row in rows]
    in_order = [token for row in texts for ids in row for token in ids]
    assert in_order == [token for ids in documents for token in ids[1:-1]]

    batch = joined(loader)
    unmasked = np.where(batch["labels"] >= 0, batch["labels"], batch["input_ids"])
    for number, (a, *b) in enumerate(texts):
        first, second = [CLS, *a, SEP], [*b[0], SEP] if b else []
        padding = seq_len - len(first) - len(second)
        assert unmasked[number].tolist() == first + second + [PAD] * padding
        types = [0] * len(first) + [1] * len(second) + [0] * padding
        assert batch["token_type_ids"][number].tolist() == types
        assert batch["attention_mask"][number].tolist() == [1] * (seq_len - padding) + [0] * padding
    counts, owners = loader.counts(), [row[0][0] for row in rows]
    assert (counts.rows, counts.tokens) == (len(rows), batch["attention_mask"].sum())
    assert counts.cut_documents == sum(owners.count(d) > 1 for d in range(len(lines)))
    for document in range(len(lines)):
        expected = [divmod(n, 3) for n, owner in enumerate(owners) if owner == document]
        assert loader.find(document) == expected


WORDS = st.lists(st.sampled_from([1, 2, 3, 9, 19, 30]), min_size=1, max_size=8)


@given(
    st.lists(st.lists(WORDS, min_size=1, max_size=5), min_size=1, max_size=4),
    st.sampled_from([5, 12, 28]),
    st.sampled_from([(True, False), (False, True), (True, True)]),
)
def test_whole_words_and_truncation_equal_the_twin(tmp_path, shapes, seq_len, switches):
    tokenizer, (whole_words, truncate) = load_tokenizer("bytes", add_bos=True), switches
    ids = tokenizer.vocabulary
    texts = [b"".join(b" ".ljust(n, b"a") for line in shape for n in line) for shape in shapes]
    lines = [[sum(line) for line in shape] for shape in shapes]
    cache = cache_of(
        tempfile.mkdtemp(dir=tmp_path),
        [[*ids.before, *text, *ids.after] for text in texts],
        per_shard=2,
        line_ends=[(1 + np.cumsum(lengths)).tolist() for lengths in lines],
        tokenizer=tokenizer,
    )
    words = [[1 + at for at, byte in enumerate(text) if byte == 32] for text in texts]
    shares = {"short_probability": 0.4, "single_probability": 0.2}
    traced(pairs(cache, seq_len, **shares))  # its stored index must not serve the next loader
    loader = pairs(cache, seq_len, whole_words=whole_words, truncate=truncate, **shares)
    rows = traced(loader)
    assert rows == twin_rows(lines, seq_len, 0.4, 0.2, truncate, words if whole_words else None)
    lost = sum(map(len, texts)) - sum(length for row in rows for *_, length in row)
    assert loader.counts().discarded_tokens == lost == lost * truncate
    whole = sum(sum(piece[2] for piece in row) == len(texts[row[0][0]]) for row in rows)
    assert loader.counts().cut_documents == len(texts) - whole
    packer = loader._cursor.run.stages[0].sampler.sources[None].packer
    assert sum(packer.totals(np.array([n])).discarded_tokens for n in range(len(rows))) == lost
    with pytest.raises(TokenmillError, match="SentencePairs"):
        pairs(cache, seq_len, **shares).load_state_dict(loader.state_dict())


def test_lengths_and_segments_match_their_settings(tmp_path):
    lines = [[1] * 2000] * 150
    ends = [list(range(2, 2002))] * 150
    documents = [[CLS, *[10] * len(lengths), SEP] for lengths in lines]
    cache = stored(tmp_path, documents, encoder=True, line_ends=ends)
    rows = [row for row in traced(pairs(cache, 64, batch=8000)) if row[0][1] < 1900]
    lengths = np.array([sum(piece[2] for piece in row) for row in rows])
    short = lengths[lengths < 61]

    def near(count, chance):
        return abs(count - chance * len(rows)) < 4 * (chance * (1 - chance) * len(rows)) ** 0.5

    assert near(len(short), 0.05 * 56 / 60)
    assert near(sum(len(row) == 1 for row in rows), 0.1)
    assert short.min() == 5
    assert abs(short.mean() - 32.5) < 4 * 16.2 / len(short) ** 0.5
    firsts = [row[0][2] for row in rows if len(row) == 2 and row[0][2] + row[1][2] == 61]
    assert abs(np.mean(firsts) - 29.5) < 0.1


def test_cuts_follow_their_own_seed_and_not_the_epoch(tmp_path):
    _, cache = lined(tmp_path, [[2, 3, 1, 4] * 30])
    loader = whole_run(
        cache, 16, packing=SentencePairs(), objective=MaskedLM(), shuffle=True, seed=7, epochs=2
    )
    assert sorted(traced(loader)) == sorted(2 * traced(pairs(cache, 16)))
    assert traced(pairs(cache, 16, seed=1)) != traced(pairs(cache, 16))


def test_a_built_cache_is_cut_at_its_lines(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", ["one\n\ntwo and more"])
    cache = tokenmill.build(source, tmp_path / "c", tokenizer="bytes", line_ends=True, workers=1)
    (row,) = traced(pairs(cache, 20, single_probability=0, short_probability=0))
    texts = [cache.decode(cache[0][start : start + length]) for _, start, length in row]
    assert texts in (["one", "\n\ntwo and more"], ["one\n\ntwo and more"])


def test_a_cache_that_cannot_give_pairs_is_refused(tmp_path):
    with pytest.raises(TokenmillError, match="line_ends=True"):
        pairs(stored(tmp_path, numbered([9], encoder=True), encoder=True), 8)
    with pytest.raises(TokenmillError, match="CLS and SEP"):
        pairs(stored(tmp_path, numbered([9]), line_ends=[[9]]), 8)
    with pytest.raises(TokenmillError, match="Leave out whole_words"):
        pairs(lined(tmp_path, [[9]])[1], 8, whole_words=True)
    with pytest.raises(TokenmillError, match="at least 5"):
        pairs(lined(tmp_path, [[9]])[1], 4)

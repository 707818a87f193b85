"""Every packer, in every layout, against its slow twin."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import rows as twin
from support.rows import FIRST, joined, listed, numbered, stored, traced, whole_run

from tokenmill import BestFit, CausalLM, Concat, Loader, TokenmillError, Windows

NAMES = ["concat", "no cls", "windows", "best_fit", "capped", "split", "truncate"]


class Case:
    def __init__(self, data, folder, name):
        self.name, self.encoder = name, name == "no cls" or data.draw(st.booleans())
        self.seq_len = data.draw(st.integers(3, 9))
        lengths = data.draw(twin.lengths_around(self.seq_len))
        self.documents = numbered(lengths, encoder=self.encoder)
        self.stride = self.seq_len
        if name == "windows":
            self.stride = data.draw(st.integers(1, self.seq_len - 1))
        options = {
            "no cls": Concat(drop_cls=True),
            "windows": Windows(stride=self.stride),
            "capped": BestFit(max_pieces=2),
        }
        self.packing = options.get(name, name)
        size, per_shard = data.draw(st.sampled_from([(2**16, None), (2**16, 2), (2**17, 5)]))
        self.cache = stored(
            folder, self.documents, encoder=self.encoder, per_shard=per_shard, size=size
        )

    def loader(self, **options):
        return whole_run(self.cache, self.seq_len, packing=self.packing, **options)

    def segments(self, row):
        reframe = self.encoder and self.name in ("split", "truncate")
        return [twin.ids_of(self.documents, piece, reframe) for piece in row]

    def check_rows(self, rows):
        documents, seq_len = self.documents, self.seq_len
        if self.name in ("concat", "no cls", "windows"):
            assert rows == twin.window_rows(documents, seq_len, self.stride, self.name == "no cls")
        elif self.name == "split":
            assert rows == twin.split_rows(documents, seq_len, self.encoder)
        elif self.name == "truncate":
            assert rows == twin.truncated_rows(documents, seq_len, self.encoder)
        else:
            pieces = [piece for (piece,) in twin.split_rows(documents, seq_len, False)]
            assert sorted(piece for row in rows for piece in row) == pieces
            most = 2 if self.name == "capped" else seq_len
            bins = twin.best_fit_bins([piece[2] for piece in pieces], seq_len, most)
            assert len(rows) == len(bins)
            assert max(map(len, rows)) <= most

    def following(self, row, isolated):
        """The target of a row's last token, in the shifted layout."""
        document, start, length = row[-1]
        rest = self.documents[document][start + length :]
        if self.name == "windows" or (self.encoder and self.name in ("split", "truncate")):
            return None
        if not isolated and self.name in ("concat", "no cls"):
            rest += [
                t for ids in self.documents[document + 1 :] for t in ids[self.name == "no cls" :]
            ]
        return rest[0] if rest else None


@pytest.mark.parametrize("name", NAMES)
@given(data=st.data(), isolated=st.booleans())
def test_rows_arrays_counts_and_look_up_equal_the_twin(tmp_path, name, data, isolated):
    case = Case(data, tmp_path, name)
    objective, seq_len = CausalLM(isolate_documents=isolated), case.seq_len
    loader = case.loader(objective=objective)
    rows = traced(loader)
    case.check_rows(rows)

    plain, shifted = [], []
    for number, row in enumerate(rows):
        segments = case.segments(row)
        segments = segments if isolated else [[token for ids in segments for token in ids]]
        context = (seq_len - case.stride) * (number > 0)
        plain.append(twin.causal_row(segments, seq_len, context))
        shifted.append(twin.shifted_row(segments, seq_len, case.following(row, isolated), context))
    plain += [twin.causal_row([], seq_len)] * (-len(rows) % 3)
    shifted += [twin.shifted_row([], seq_len, None)] * (-len(rows) % 3)
    for layout, expected in {"transformers": plain, "shifted": shifted}.items():
        found = joined(case.loader(objective=objective, layout=layout))
        assert listed(found) == {key: [row[key] for row in expected] for key in expected[0]}

    for flat, grid in zip(case.loader(objective=objective, layout="varlen"), loader, strict=True):
        assert all((flat[key] == grid[key].reshape(1, -1)).all() for key in grid)
        bounds = [*np.flatnonzero(grid["position_ids"] == 0), 3 * seq_len]
        assert flat["cu_seq_lens_q"].tolist() == flat["cu_seq_lens_k"].tolist() == bounds
        assert flat["max_length_q"] == flat["max_length_k"] == np.diff(bounds).max()

    counts, ids = loader.counts(), [t for row in rows for ids in case.segments(row) for t in ids]
    wholes = {(d, length) for row in rows for d, _, length in row}
    cut = [(d, len(ids) - (name == "no cls")) not in wholes for d, ids in enumerate(case.documents)]
    lost = sum(max(len(ids) - seq_len, 0) for ids in case.documents) * (name == "truncate")
    assert (counts.rows, counts.tokens) == (len(rows), len(ids))
    assert counts.padding == len(rows) * seq_len - len(ids)
    assert counts.cut_documents == sum(cut)
    assert counts.discarded_tokens == (len(case.documents) if name == "no cls" else lost)
    assert counts.tokens == case.cache.num_tokens - counts.discarded_tokens + counts.added_tokens
    for document in range(len(case.documents)):
        holding = [n for n, row in enumerate(rows) if document in [piece[0] for piece in row]]
        assert loader.find(document) == [divmod(number, 3) for number in holding]


@pytest.mark.parametrize("packing", ["concat", "best_fit", "split", Windows(stride=3)], ids=str)
@given(lengths=twin.lengths_around(8), seed=st.integers(0, 9))
def test_a_shuffled_epoch_scores_each_token_once(tmp_path, packing, lengths, seed):
    documents = numbered(lengths)
    loader = whole_run(
        stored(tmp_path, documents), 8, packing=packing, layout="shifted", shuffle=True, seed=seed
    )
    batch = joined(loader)
    scored = batch["targets_segmentation"] > 0
    assert sorted(batch["targets"][scored]) == [token for ids in documents for token in ids[1:]]
    assert (batch["inputs"][scored] + 1 == batch["targets"][scored]).all()
    inputs = Counter(batch["inputs"][batch["inputs_segmentation"] > 0].tolist())
    assert sorted(inputs) == list(range(FIRST, FIRST + sum(lengths)))
    assert isinstance(packing, Windows) or set(inputs.values()) == {1}


@pytest.mark.parametrize("packing", ["concat", "best_fit", "split", "truncate"])
def test_ready_made_rows_come_back_unchanged(tmp_path, packing):
    rows = np.random.RandomState(0).randint(0, 2**15, (12, 128))
    cache = stored(tmp_path, list(rows), per_shard=5, pad_id=None)
    assert (joined(whole_run(cache, 128, packing=packing))["input_ids"] == rows).all()


@pytest.mark.parametrize("packing", ["split", "truncate"])
def test_a_decoder_whose_end_token_is_also_sep_gets_none_inside_a_document(tmp_path, packing):
    cache = stored(tmp_path, [[*range(10, 19), 2]], after=(2,), eos_id=2, sep_id=2, cls_id=1)
    assert whole_run(cache, 4, packing=packing)[0]["input_ids"][0].tolist() == [10, 11, 12, 13]


@pytest.mark.parametrize(
    ("packing", "seq_len", "message"),
    [
        ("split", 2, "seq_len of at least 3"),
        ("truncate", 2, "seq_len of at least 3"),
        (Windows(stride=8), 8, "must be less than seq_len=8"),
        ("bestfit", 8, "Did you mean 'best_fit'"),
        (BestFit, 8, "BestFit"),
    ],
)
def test_a_packing_that_cannot_work_is_refused(tmp_path, packing, seq_len, message):
    cache = stored(tmp_path, numbered([30], encoder=True), encoder=True)
    with pytest.raises(TokenmillError, match=message):
        Loader(cache, seq_len=seq_len, global_batch_size=1, packing=packing)

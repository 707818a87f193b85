"""Context-parallel shares, against lists cut by hand and against a real model's loss."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.rows import PAD, listed, numbered, stored, varied

import tokenmill
from tokenmill import Loader, TokenmillError

SEQ_LEN = 24


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return stored(tmp_path_factory.mktemp("shares"), numbered(varied(16)), size=300)


def loader_of(cache, **options):
    usual = {"seq_len": SEQ_LEN, "global_batch_size": 3, "drop_last": False}
    return Loader(cache, **usual | options)


def cut(items, rank, world_size, order):
    count = world_size * (2 if order == "zigzag" else 1)
    size, rest = divmod(len(items), count)
    assert not rest
    chunks = [items[n * size : (n + 1) * size] for n in range(count)]
    return chunks[rank] + (chunks[-1 - rank] if order == "zigzag" else [])


def segments_of(batch, row):
    """For each token: id, position, its target, the target's document, and its segment."""
    ids, positions, labels, documents = (
        batch[key][row].tolist() for key in ("input_ids", "position_ids", "labels", "document_ids")
    )
    segments = []
    for token in zip(ids, positions, [*labels[1:], -100], [*documents[1:], -1], strict=True):
        if token[1] == positions[0]:
            segments.append([])
        segments[-1].append((*token, len(segments)))
    return segments


def pad(segment):
    segment.append((PAD, segment[-1][1] + 1, -100, -1, segment[-1][4]))


@given(
    flat=st.booleans(),
    world_size=st.sampled_from([1, 2, 3, 4]),
    order=st.sampled_from(["zigzag", "contiguous"]),
    per_segment=st.booleans(),
    multiple=st.sampled_from([1, 3, 8]),
    packing=st.sampled_from(["concat", "best_fit"]),
    offset=st.sampled_from([0, 2]),
    step=st.integers(-2, 1),
)
def test_shares_equal_the_twin(
    cache, flat, world_size, order, per_segment, multiple, packing, offset, step
):
    layout = "varlen" if flat else "transformers"
    options = {"packing": packing, "position_offset": offset, "extras": ["document_ids"]}
    loader = loader_of(cache, layout=layout, **options)
    batch, how = loader[step], {"world_size": world_size, "order": order}
    chunks = world_size * (2 if order == "zigzag" else 1)
    rows = [segments_of(batch, row) for row in range(len(batch["input_ids"]))]
    if flat:
        how |= {"per_segment": per_segment, "pad_to_multiple_of": multiple}
        for segment in rows[0]:
            while len(segment) % multiple or (per_segment and len(segment) % chunks):
                pad(segment)
        while sum(map(len, rows[0])) % chunks or len(rows[0][-1]) % multiple:
            pad(rows[0][-1])
    units = [row if how.get("per_segment") else [list(itertools.chain(*row))] for row in rows]
    keys = "input_ids", "position_ids", "shift_labels", "document_ids", "segment_ids"
    for rank in range(world_size):
        share = loader.context_share(batch, rank=rank, **how)
        expected = [
            [t for unit in row for t in cut(unit, rank, world_size, order)] for row in units
        ]
        assert np.stack([share[key] for key in keys], 2).tolist() == np.array(expected).tolist()
        assert "labels" not in share
        if flat:
            lengths = [len(segment) for segment in rows[0]]
            assert np.diff(share["cu_seq_lens_q"], prepend=0).tolist() == [0, *lengths]
            assert share["cu_seq_lens_k"].dtype == np.int32
            assert share["max_length_q"] == share["max_length_k"] == max(lengths)
    assert listed(batch) == listed(loader[step])


@pytest.mark.parametrize("order", ["zigzag", "contiguous"])
def test_a_shifted_batch_is_only_cut(cache, order):
    loader = loader_of(cache, layout="shifted", extras=["source_ids"])
    share = loader.context_share(loader[1], rank=1, world_size=3, order=order)
    whole = listed(loader[1])
    assert listed(share) == {k: [cut(row, 1, 3, order) for row in whole[k]] for k in whole}


@pytest.mark.parametrize(
    ("layout", "how"),
    [
        ("transformers", {}),
        ("varlen", {"per_segment": True}),
        ("varlen", {"order": "contiguous", "pad_to_multiple_of": 5}),
    ],
)
def test_gathered_shares_give_the_models_loss_on_the_whole_batch(cache, layout, how):
    """The shares stand side by side, as gathered keys do, masked by what they say of themselves."""
    import torch
    from support.families import tiny

    model = tiny("llama", initializer_range=0.3)
    loader = loader_of(cache, layout=layout, packing="best_fit")
    batch = next(iter(tokenmill.integrations.torch.dataloader(loader, model=model)))
    shares = [loader.context_share(batch, rank=rank, world_size=3, **how) for rank in range(3)]
    ids, positions, segments, targets = (
        torch.cat([share[key] for share in shares], 1)
        for key in ("input_ids", "position_ids", "segment_ids", "shift_labels")
    )
    seen = (segments[..., None] == segments[:, None]) & (positions[..., None] >= positions[:, None])
    logits = model(ids, position_ids=positions, attention_mask=seen[:, None]).logits
    loss = model.loss_function(logits, None, vocab_size=300, shift_labels=targets)
    assert loss.item() == pytest.approx(model(**batch).loss.item(), rel=1e-5)
    assert (targets != -100).sum() == (batch["labels"] != -100).sum()
    assert listed(shares[0]) == listed(
        loader.context_share(loader[0], rank=0, world_size=3, **how) | {"use_cache": False}
    )


@pytest.mark.parametrize(
    ("options", "how", "message"),
    [
        ({}, {"world_size": 5}, "10 equal parts"),
        ({}, {"rank": 2}, "context-parallel group"),
        ({}, {"order": "ring"}, "zigzag"),
        ({}, {"per_segment": True}, 'layout="varlen"'),
        ({"layout": "shifted"}, {"pad_to_multiple_of": 8}, 'layout="varlen"'),
        ({"layout": "varlen", "objective": "masked_lm"}, {}, "attends both ways"),
    ],
)
def test_refusals(cache, options, how, message):
    loader = loader_of(cache, **options)
    with pytest.raises(TokenmillError, match=message):
        loader.context_share(loader[0], **{"rank": 0, "world_size": 2} | how)


def test_a_batch_without_its_labels_is_refused(cache):
    loader = loader_of(cache, layout="shifted")
    with pytest.raises(TokenmillError, match="has only"):
        loader.context_share({"tokens": loader[0]["inputs"]}, rank=0, world_size=2)
    loader = loader_of(cache)
    share = loader.context_share(loader[0], rank=0, world_size=2)
    with pytest.raises(TokenmillError, match="has only"):
        loader.context_share(share, rank=0, world_size=2)

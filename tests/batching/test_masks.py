import itertools

import numpy as np
import pytest
from support.caches import write_jsonl
from support.rows import CLS, MASK, PAD, SEP, joined, numbered, stored, varied, whole_run

import tokenmill
from tokenmill import MaskedLM, TokenmillError


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    documents = numbered(varied(600, longest=200), encoder=True)
    return stored(tmp_path_factory.mktemp("masks"), documents, encoder=True)


def masked(cache, seq_len=64, loader=None, **options):
    """A whole run's arrays, with the unmasked ids as `original`."""
    settings = {"global_batch_size": 100} | (loader or {})
    batch = joined(whole_run(cache, seq_len, objective=MaskedLM(**options), **settings))
    return batch | {"original": joined(whole_run(cache, seq_len, **settings))["input_ids"]}


def near(flags, chance):
    return abs(flags.mean() - chance) <= 4 * (chance * (1 - chance) / flags.size) ** 0.5


@pytest.mark.parametrize(
    ("probability", "mask", "random"), [(0.15, 0.8, 0.1), (0.25, 0.85, 0), (0.4, 1, 0), (1, 0, 1)]
)
@pytest.mark.parametrize("exact_count", [False, True])
def test_shares_match_their_settings(cache, probability, mask, random, exact_count):
    batch = masked(
        cache,
        100,
        probability=probability,
        mask_share=mask,
        random_share=random,
        exact_count=exact_count,
    )
    chosen, original = batch["labels"] >= 0, batch["original"]
    assert near(chosen[original > MASK], probability) or exact_count
    assert (batch["labels"][chosen] == original[chosen]).all()
    assert (batch["labels"][~chosen] == -100).all()
    assert (batch["input_ids"][~chosen] == original[~chosen]).all()
    shown = batch["input_ids"][chosen]
    changed = (shown != MASK) & (shown != original[chosen])
    assert near(shown == MASK, mask)
    assert near(changed, random * (1 - 2**-16))
    assert not random or near(shown[changed] < 2**15, 0.5)
    assert near(chosen[:, :50][original[:, :50] > MASK], chosen[original > MASK].mean())


@pytest.mark.parametrize("packing", ["concat", "best_fit", "split", "truncate"])
@pytest.mark.parametrize("exact_count", [False, True])
def test_rows_with_text_have_a_target_and_specials_are_left_alone(tmp_path, packing, exact_count):
    documents = [[CLS, *[4, 5, 6, 7] * n, 4, SEP] for n in varied(99, longest=4)]
    cache = stored(tmp_path, [*documents, [CLS, 5, SEP]], encoder=True, size=8, special_ids=(5,))
    options = {"mask_share": 0.2, "random_share": 0.8, "exact_count": exact_count}
    batch = masked(cache, 8, {"packing": packing}, probability=0.01, **options)
    chosen = batch["labels"] >= 0
    assert (chosen.any(axis=1) == np.isin(batch["original"], [4, 6, 7]).any(axis=1)).all()
    assert set(batch["labels"][chosen].tolist()) == {4, 6, 7}
    assert set(batch["input_ids"][chosen].tolist()) == {MASK, 4, 6, 7}


def test_padding_is_known_by_position(tmp_path):
    cache = stored(tmp_path, [[0, 0, 0]], pad_id=None)
    batch = masked(cache, 5, {"global_batch_size": 2}, probability=1)
    assert batch["labels"].tolist() == [[0, 0, 0, -100, -100], [-100] * 5]
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 0, 0], [0] * 5]


def test_an_exact_count(cache):
    batch = masked(cache, 128, {"packing": "split"}, exact_count=True, return_chosen=True)
    lengths = batch["attention_mask"].sum(axis=1)
    expected = [max(round(0.15 * length), 1) if length else 0 for length in lengths.tolist()]
    assert batch["chosen"].sum(axis=1).tolist() == expected
    assert max(expected) == 19
    assert batch["chosen"].dtype == bool
    assert (batch["chosen"] == (batch["labels"] != -100)).all()


def test_masks_depend_on_seed_and_position_alone(cache):
    def labels(**options):
        loader = whole_run(cache, 64, objective=MaskedLM(), epochs=2, **options)
        return loader, joined(loader)["labels"][: 2 * loader.counts().rows]

    loader, first = labels(global_batch_size=60)
    assert (labels(global_batch_size=77)[1] == first).all()
    assert (loader.for_rank(2, 3)[4]["labels"] == first[280:300]).all()
    chosen = first >= 0
    for other in (
        np.roll(chosen, len(chosen) // 2, 0),
        labels(global_batch_size=60, seed=1)[1] >= 0,
    ):
        assert near(other[chosen], 0.15)


def test_whole_words(tmp_path, hub):
    words = ["tokenization", "of", "unbelievably", "hyperparameters", "a", "millstones"]
    texts = [" ".join(np.random.RandomState(n).choice(words, 100)) for n in range(100)]
    source, name = write_jsonl(tmp_path / "a.jsonl", texts), hub("google-bert/bert-base-uncased")
    cache = tokenmill.build(source, tmp_path / "c", tokenizer=name, workers=1)
    from tokenizers import Tokenizer

    spelling = Tokenizer.from_pretrained(name).id_to_token
    batch, whole, long = masked(cache, 128, {"packing": "split"}, whole_words=True), [], []
    for ids, labels in zip(batch["original"].tolist(), batch["labels"].tolist(), strict=True):
        word = np.cumsum([not spelling(i).startswith("##") for i in ids])
        for _, group in itertools.groupby(range(len(ids)), word.__getitem__):
            places = [p for p in group if ids[p] not in (0, 101, 102)]
            if places:
                (is_chosen,) = {labels[place] >= 0 for place in places}
                whole.append(is_chosen), long.append(len(places) > 1)
    assert 0.3 < np.mean(long) < 0.9
    assert near(np.array(whole), 0.15)
    assert near(np.array(whole)[long], 0.15)


def test_a_missing_mask_token_is_explained(tmp_path):
    cache = stored(tmp_path, numbered([20]), mask_id=None)
    with pytest.raises(TokenmillError, match=r"mask token.*mask_id="):
        masked(cache, 8)
    batch = masked(cache, 8, probability=1, mask_share=1, random_share=0, mask_id=70_000)
    assert set(batch["input_ids"].ravel().tolist()) == {70_000, PAD}
    with pytest.raises(TokenmillError, match="needs a tokenizer"):
        masked(cache, 8, whole_words=True, mask_id=5)


@pytest.mark.parametrize(
    "options",
    [
        {"probability": 15},
        {"probability": 0},
        {"probability": "0.1"},
        {"mask_share": 1},
        {"exact_count": True, "whole_words": True},
    ],
)
def test_impossible_options_are_refused(options):
    with pytest.raises(TokenmillError, match=next(iter(options))):
        MaskedLM(**options)


@pytest.mark.parametrize("exact_count", [False, True])
def test_exact_shares_hold_in_every_row(cache, exact_count):
    batch = masked(cache, 128, {"packing": "truncate"}, exact_count=exact_count, exact_shares=True)
    chosen, inputs = batch["labels"] >= 0, batch["input_ids"]
    counts, hidden = chosen.sum(axis=1).tolist(), inputs == MASK
    assert hidden.sum(axis=1).tolist() == [round(0.8 * n) for n in counts]
    changed = (inputs != batch["original"]).sum(axis=1) - [round(0.9 * n) for n in counts]
    assert changed.max() == 0 and changed.sum() >= -1  # a random token may be the one it replaces
    firsts = hidden[np.arange(len(chosen)), chosen.argmax(axis=1)]
    assert near(firsts[np.array(counts) == 19], 15 / 19)


def test_special_tokens_can_be_chosen_but_padding_cannot(cache):
    batch = masked(cache, 128, {"packing": "truncate"}, choose_special=True)
    chosen, original = batch["labels"] >= 0, batch["original"]
    assert near(chosen[(original == SEP) | (original == CLS)], 0.15)
    assert not chosen[original == PAD].any()

"""The adapters follow a change of shape between stages."""

import pytest
import torch
import transformers
from support.trainer_job import arguments, by_hand, llama, logged, watch
from support.training import all_plain
from support.training import unchecked as dataloader

import tokenmill
from tokenmill import Stage, TokenmillError
from tokenmill.integrations.transformers import Trainer

pytestmark = pytest.mark.filterwarnings("error::tokenmill.TokenmillWarning")

SHAPES = [(8, 16)] * 2 + [(2, 64)] * 2 + [(4, 24)]  # the first two stages have as many tokens


def staged(cache, **options):
    stages = [
        Stage(cache, global_batch_size=rows, seq_len=seq_len, steps=SHAPES.count((rows, seq_len)))
        for rows, seq_len in dict.fromkeys(SHAPES)
    ]
    return tokenmill.Loader(stages, **options)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("layout", ["transformers", "varlen", "shifted"])
def test_batches_and_micro_batches_follow_the_stages(prose, layout, workers):
    data, batches = dataloader(staged(prose, layout=layout), workers), []
    key = "inputs" if layout == "shifted" else "input_ids"
    for batch, (rows, seq_len) in zip(data, SHAPES, strict=True):
        batches.append(batch)
        assert [part[key].numel() for part in data.micro_batches(batch, rows=1)] == [seq_len] * rows
        parts = [part[key].flatten() for part in data.micro_batches(batch, tokens=50)]
        assert len(parts[0]) == {16: 48, 64: 64, 24: 48}[seq_len]
        assert torch.cat(parts).equal(batch[key].flatten())
    assert all_plain(batches) == all_plain(staged(prose, layout=layout))
    assert [len(data.micro_batches(batch, rows=1)) for batch in batches] == [r for r, _ in SHAPES]


def test_micro_batches_take_one_size(prose):
    data = dataloader(staged(prose))
    for sizes in ({}, {"rows": 1, "tokens": 16}):
        with pytest.raises(TokenmillError, match="either rows= or tokens="):
            data.micro_batches(next(iter(data)), **sizes)


def test_the_cache_is_turned_off_for_just_the_causal_stages(prose):
    objectives = "masked_lm", "causal_lm", "masked_lm"
    stages = [Stage(prose, objective=objective, steps=1) for objective in objectives]
    data = dataloader(tokenmill.Loader(stages, seq_len=16, global_batch_size=2))
    assert [batch.get("use_cache") for batch in data] == [None, False, None]


@pytest.mark.parametrize("layout", ["transformers", "varlen"])
def test_the_trainer_keeps_to_its_tokens_and_resumes_at_a_boundary(prose, tmp_path, layout):
    def run(resume):
        sizes = {"rows": [], "evaluated": []}
        model = watch(llama(), lambda key, rows: sizes[key].append(sum(map(len, rows))))
        options = {"save_strategy": "steps", "save_steps": 2, "lr_scheduler_type": "constant"}
        loader, args = staged(prose, layout=layout), arguments(tmp_path, **options)
        trainer = Trainer(model, args, None, loader, loader, micro_batch_tokens=64)
        trainer.train(resume)
        return list(logged(trainer).values()), trainer.evaluate()["eval_loss"], sizes

    losses, held_out, sizes = run(None)
    assert losses == pytest.approx(by_hand(llama(), staged(prose)), rel=1e-4)
    assert sizes["rows"] == sizes["evaluated"] == [64] * 8 + [48] * 2
    assert run(tmp_path / "checkpoint-2")[:2] == (losses, held_out)


def test_the_trainer_refuses_a_size_that_it_would_ignore(prose, tmp_path):
    args = transformers.TrainingArguments(tmp_path, auto_find_batch_size=True, use_cpu=True)
    with pytest.raises(TokenmillError, match="auto_find_batch_size"):
        Trainer(llama(), args, micro_batch_tokens=64)
    with pytest.raises(TokenmillError, match="micro_batch_tokens"):
        Trainer(llama(), arguments(tmp_path), micro_batch_tokens=0)

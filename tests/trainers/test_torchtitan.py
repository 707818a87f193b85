"""torchtitan's own `Trainer`, with a CPU for its GPU. As a program under torchrun: FOLDER CACHE."""

import itertools
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tokenizers
import torch
import torch.distributed.checkpoint as dcp
from support.tiny_decoder import staged
from support.training import Journal, journals, stream_of, torchrun

import tokenmill


def build(loader, *, rank=0, ranks=1, tokens=128, longest=64, **options):
    config = tokenmill.integrations.torchtitan.DataLoader.Config(loader=loader, **options)
    sizes = {"max_context_length": longest, "num_tokens_per_microbatch": tokens}
    return config.build(dp_world_size=ranks, dp_rank=rank, tokenizer=None, **sizes)


def flat(batches, key):
    return np.concatenate([np.ravel(batch[key]) for batch in batches])


def test_micro_batches_hold_the_rows_and_torchtitan_finds_their_documents(prose):
    from torchtitan.models.common.attention.attention import create_varlen_metadata_for_document

    batches = list(staged(prose, layout="shifted", packing="split"))
    parts = list(build(staged(prose, layout="shifted", packing="split")))
    inputs = [part.as_input_dict() for part in parts]
    scored, segments = (
        flat(batches, "targets_segmentation") > 0,
        flat(batches, "inputs_segmentation"),
    )
    assert (flat(inputs, "input") == flat(batches, "inputs")).all()
    assert (flat(inputs, "labels") == np.where(scored, flat(batches, "targets"), -100)).all()
    assert (flat(inputs, "padding_mask") == (segments == 0)).all() and not segments.all()
    assert sum(part.loss_token_counts for part in parts) == scored.sum()
    assert sum(part.routing_token_counts for part in parts) == np.count_nonzero(segments)
    starts = (flat(batches, "inputs_position") == 0) & (segments > 0)
    for part, own in zip(parts, starts.reshape(-1, 128), strict=True):
        found = create_varlen_metadata_for_document(
            part.positions,
            padding_mask=part.padding_mask,
            max_num_documents=8,
            max_context_length=64,
        )
        assert found.cu_seq_q.unique().tolist() == [*np.flatnonzero(own), 128]


def test_each_prediction_depth_has_a_count(prose):
    first, second = next(build(staged(prose, layout="shifted"), num_mtp_layers=1)).loss_token_counts
    assert 0 < second < first


@pytest.mark.parametrize("sharded", [False, True])
def test_a_distributed_checkpoint_resumes_after_any_micro_batch(prose, tmp_path, sharded):
    def data():
        source = stream_of(tmp_path, shard=True) if sharded else prose
        rows = {"seq_len": 32, "global_batch_size": 16, "steps": 2, "layout": "shifted"}
        return build(tokenmill.Loader(source, **rows), rank=1, ranks=2)

    expected = [part.input.tolist() for part in data()]
    for taken in range(5):
        first, second = data(), data()
        list(itertools.islice(first, taken))
        dcp.save({"dataloader": first}, checkpoint_id=tmp_path / str(taken))
        dcp.load({"dataloader": second}, checkpoint_id=tmp_path / str(taken))
        assert [part.input.tolist() for part in second] == expected[taken:]


def test_the_validator_gets_the_last_rows_and_training_does_not(tmp_path):
    cache = tokenmill.build([{"text": "x" * 31}] * 5, tmp_path / "cache", tokenizer="bytes")
    loader = tokenmill.Loader(cache, seq_len=32, global_batch_size=4, layout="shifted")
    for settings, rows in [({}, 4), ({"repeat": False}, 5)]:
        assert sum(part.loss_token_counts for part in build(loader, **settings)) == rows * 31


def test_it_repeats_for_the_validator(prose):
    once = [part.input.tolist() for part in build(staged(prose, layout="shifted"))]
    data = itertools.islice(build(staged(prose, layout="shifted"), repeat=True), 2 * len(once))
    assert [part.input.tolist() for part in data] == once * 2


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({"layout": "varlen"}, {}, "shifted"),
        ({"position_offset": 2}, {}, "position_offset"),
        ({}, {"longest": 32}, "From step 4 the loader has seq_len=64"),
        ({}, {"tokens": 32}, "From step 4 the loader has seq_len=64"),
        ({}, {"ranks": 2}, "From step 0, a global batch of 4 rows"),
        ({}, {"max_num_documents": 3}, "max_num_documents is 3"),
        ({"rank": 1, "world_size": 2}, {}, "torchtitan makes this process rank 0 of 1"),
    ],
)
def test_what_is_refused(prose, options, settings, message):
    with pytest.raises(tokenmill.TokenmillError, match=message):
        next(build(staged(prose, **{"layout": "shifted"} | options), **settings))


def run_of(cache):
    """Each step has 256 tokens."""
    stages = [
        tokenmill.Stage(cache, seq_len=32, global_batch_size=8, steps=3),
        tokenmill.Stage(cache, seq_len=64, global_batch_size=4, steps=1, packing="best_fit"),
    ]
    return tokenmill.Loader(stages, layout="shifted", transforms=[tokenmill.Goldfish()])


def test_the_trainer_resumes_on_two_processes_and_on_one(prose, tmp_path):
    tokenizers.Tokenizer(tokenizers.models.BPE()).save(str(tmp_path / "tokenizer.json"))
    for ranks, name in [(2, "straight"), (2, "two"), (1, "one")]:
        if name != "straight":
            shutil.copytree(
                tmp_path / "straight/checkpoint/step-2", tmp_path / name / "checkpoint/step-2"
            )
        with torchrun(ranks, __file__, tmp_path / name, prose) as job:
            job.finish()
    straight, two = (journals(tmp_path / name, 2) for name in ("straight", "two"))
    (one,) = journals(tmp_path / "one", 1)
    steps = [batch["inputs"].ravel().tolist() for batch in run_of(prose)]
    halves = [np.reshape(rank["input"], (4, -1)) for rank in straight]
    assert np.hstack(halves).tolist() == steps
    assert np.reshape(one["input"], (2, -1)).tolist() == steps[2:]
    assert two[0]["loss"] == straight[0]["loss"][2:]
    assert one["loss"] == pytest.approx(two[0]["loss"], rel=1e-3)
    assert len(straight[0]["validated"]) == 2


def attend(queries, keys, values, bounds, *others, **options):
    """FlashAttention's result for a flat row."""
    segments = torch.bucketize(torch.arange(len(queries)), bounds, right=True)
    heads = (each.transpose(0, 1).float() for each in (queries, keys, values))
    visible = (segments[:, None] == segments).tril()
    return torch.nn.functional.scaled_dot_product_attention(*heads, visible).transpose(0, 1)


def main(folder, cache):
    from torchtitan.tools import utils

    gpu = mock.MagicMock()
    gpu.device_count.return_value, gpu.get_device_name.return_value = 1, "CPU"
    gpu.get_device_properties().total_memory, gpu.memory_stats.return_value = 1, {}
    gpu.current_device.return_value = 0
    utils.device_type, utils.device_module = "cpu", gpu
    utils.get_local_device = lambda: torch.device("cpu")

    from torchtitan.components.checkpointer import CheckpointManager
    from torchtitan.components.validator import Validator
    from torchtitan.models.common.attention import attention
    from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

    from tokenmill.integrations.torchtitan import DataLoader

    attention.varlen_attn = attend
    config = llama3_debugmodel(seq_len=64)
    config.model.layers = config.model.layers[:1]
    config.dump_folder, config.hf_assets_path = folder, str(Path(folder).parent)
    config.debug.seed, config.training.steps = 0, 4
    config.training.mixed_precision_param = "float32"
    config.training.num_tokens_per_microbatch_per_dp_rank = 64
    config.training.num_tokens_per_train_step = 256
    config.checkpointer = CheckpointManager.Config(interval=2)
    config.dataloader = DataLoader.Config(loader=run_of(cache), max_num_documents=16)
    config.validator = Validator.Config(freq=4, steps=1, dataloader=config.dataloader)

    trainer, note = config.build(), Journal(folder, os.environ["RANK"]).note
    for module in trainer.engine.model_parts[0].modules():
        if isinstance(module, torch.distributed.fsdp.FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # gloo has no weighted sum
    step = trainer.engine.forward_backward

    def watched(*, microbatch_groups, **others):
        for (part,) in microbatch_groups:
            note("input", part.input.tolist())
        return step(microbatch_groups=microbatch_groups, **others)

    trainer.engine.forward_backward = watched
    trainer.metrics_processor.log = lambda step, loss, *rest, **others: note("loss", loss)
    trainer.metrics_processor.log_validation = lambda loss, **others: note("validated", loss)
    trainer.train()
    trainer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Megatron-LM's `pretrain`, with a CPU for its GPU. As a program: FOLDER CACHE FLAG..."""

import itertools
import os
import shutil
import sys
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support.training import Journal, global_rows, journals, torchrun

import tokenmill

ENGINE = "--transformer-impl transformer_engine --dataloader-inter-document-masking"
UNBROKEN = {"objective": tokenmill.CausalLM(isolate_documents=False)}
FLAGS = """
    --num-layers 1 --hidden-size 16 --num-attention-heads 2 --max-position-embeddings 32
    --hidden-dropout 0 --attention-dropout 0 --init-method-std 0.3 --use-cpu-initialization
    --tokenizer-type NullTokenizer --vocab-size 260 --transformer-impl local
    --no-masked-softmax-fusion --no-gradient-accumulation-fusion --no-persist-layer-norm
    --no-bias-gelu-fusion --no-bias-dropout-fusion --no-rope-fusion --no-one-logger
    --lr 0.01 --lr-decay-style constant --calculate-per-token-loss --clip-grad 0
    --seq-length 32 --micro-batch-size 2 --global-batch-size 8 --train-iters 4 --log-interval 1
    --dataloader-type external --eval-iters 1 --eval-interval 2 --save-interval 2 --no-save-rng
    --no-load-rng --distributed-backend gloo
"""


def loader_of(cache, **options):
    usual = {"seq_len": 32, "global_batch_size": 8, "steps": 4, "layout": "shifted"}
    usual["seed"] = 1234  # Megatron's default
    return tokenmill.Loader(cache, transforms=[tokenmill.Goldfish()], **usual | options)


def run(folder, cache, *flags, ranks=1):
    with torchrun(ranks, __file__, folder, cache, *flags) as job:
        job.finish()
    return journals(folder, ranks)


def test_it_trains_on_two_processes_and_resumes_on_two_and_on_one(prose, tmp_path):
    straight = run(tmp_path / "straight", prose, ranks=2)
    steps = [batch["inputs"].tolist() for batch in loader_of(prose)]
    assert global_rows(straight, "trained", 8) == steps
    held_out = [batch["inputs"].tolist() for batch in loader_of(prose, split="validation", steps=2)]
    assert global_rows(straight, "validated", 8) == [*held_out, held_out[0]]

    for name in ("two", "one", "other"):
        shutil.copytree(tmp_path / "straight/iter_0000002", tmp_path / name / "iter_0000002")
        (tmp_path / name / "latest_checkpointed_iteration.txt").write_text("2")
    two, one = run(tmp_path / "two", prose, ranks=2), run(tmp_path / "one", prose)
    for resumed in (two, one):
        assert global_rows(resumed, "trained", 8) == steps[2:]
        assert global_rows(resumed, "validated", 8) == held_out[::-1]
    losses = [[rank["loss"][-6:] for rank in each] for each in (straight, two)]
    assert losses[0] == losses[1]
    last = sum(sum(rank["loss"][-2:]) for rank in straight)
    assert sum(one[0]["loss"][-4:]) == pytest.approx(last, rel=1e-4)

    # Only the loader's state, in Megatron's checkpoint, can tell that this is another order.
    with pytest.raises(AssertionError, match="seed was 1234 and is now 1"):
        run(tmp_path / "other", prose, "--seed", "1")


@pytest.fixture
def provided(monkeypatch):
    """The provider's training data under some flags, after some samples and with no checkpoint."""
    from megatron.training import arguments, global_vars
    from megatron.training.state import TrainState

    def provide(loader, flags="", consumed=0, change=lambda args, config: None):
        monkeypatch.setattr(sys, "argv", ["pretrain", *FLAGS.split(), *flags.split()])
        progress = TrainState(iteration=consumed // 8, consumed_train_samples=consumed)
        args = arguments.parse_args()
        config = SimpleNamespace(
            tokenizer=SimpleNamespace(padded_vocab_size=384),
            data=SimpleNamespace(dataset=SimpleNamespace(create_attention_mask=True)),
        )
        change(args, config)
        monkeypatch.setattr(global_vars, "_GLOBAL_ARGS", args)
        monkeypatch.setattr(global_vars, "_GLOBAL_RUN_CONFIG", config)
        monkeypatch.setattr(global_vars, "get_train_state", lambda: progress)
        return tokenmill.integrations.megatron.provider(loader, loader)(None)[0]

    calculator = "megatron.core.num_microbatches_calculator.get_current_global_batch_size"
    monkeypatch.setattr(calculator, lambda: 8)
    return provide


def test_a_checkpoint_without_a_state_resumes_from_its_consumed_samples(prose, provided):
    batch = next(provided(loader_of(prose), consumed=24))
    assert batch["tokens"].tolist() == loader_of(prose)[3]["inputs"][:2].tolist()
    with pytest.raises(tokenmill.TokenmillError, match="inside the loader's step 2"):
        provided(loader_of(prose), consumed=20)


def test_megatron_flattens_the_boundaries_for_transformer_engine(prose, provided):
    from megatron.core.utils import flatten_batch_for_packed_sequences

    counts = set()
    for batch in itertools.islice(provided(loader_of(prose), ENGINE), 16):
        flat = flatten_batch_for_packed_sequences(batch)
        starts = (flat["position_ids"][0] == 0).nonzero().flatten().tolist()
        assert flat["cu_seqlens"].tolist() == [[*starts, 64]]
        counts.add(len(starts))
    assert len(counts) > 1


@pytest.mark.parametrize(
    ("options", "flags", "message"),
    [
        ({}, "--dataloader-type single", "external"),
        ({}, "--train-iters 5", "asks for 5 steps"),
        ({}, "--seq-length 16", "seq_len=32"),
        ({"global_batch_size": 4}, "", "global_batch_size=4"),
        ({}, "--transformer-impl transformer_engine", "inter-document-masking"),
        ({}, "--no-create-attention-mask-in-dataloader", "attention mask"),
        ({}, "--pipeline-model-parallel-size 2", "pipeline-model-parallel-size 1"),
        ({}, "--context-parallel-size 2", "context-parallel-size 1"),
        ({}, f"{ENGINE} --overlap-moe-expert-parallel-comm", "no `--overlap-moe"),
        ({}, "--hybrid-layer-pattern M", "plain attention"),
        ({}, "--fim-data", "FillInTheMiddle"),
        (UNBROKEN, "--reset-attention-mask", "reset-attention-mask"),
        (UNBROKEN, "--reset-position-ids", "reset-position-ids"),
        (UNBROKEN, ENGINE, "inter-document-masking` asks"),
        ({}, "--full-validation", "full-validation"),
    ],
)
def test_what_is_refused(prose, provided, options, flags, message):
    with pytest.raises(tokenmill.TokenmillError, match=message):
        next(provided(loader_of(prose, **options), flags))


def test_a_check_that_cannot_find_its_value_fails(prose, provided):
    for name, change in {
        "padded_vocab_size": lambda args, config: delattr(config, "tokenizer"),
        "train_iters": lambda args, config: setattr(args, "train_iters", None),
        "seq_length": lambda args, config: delattr(args, "seq_length"),
        "which it lacks": lambda args, config: delattr(args, "dataloader_inter_document_masking"),
    }.items():
        with pytest.raises(tokenmill.TokenmillError, match=name):
            provided(loader_of(prose), ENGINE, change=change)


def test_a_release_that_drops_boundaries_is_refused(prose, provided, monkeypatch):
    def older(args, config):
        del args.dataloader_inter_document_masking

    flags = "--transformer-impl transformer_engine --micro-batch-size 1"
    monkeypatch.setattr("megatron.core.__version__", "0.16.1")
    assert "cu_seqlens" in next(provided(loader_of(prose), flags, change=older))
    monkeypatch.setattr("megatron.core.__version__", "0.15.3")
    with pytest.raises(tokenmill.TokenmillError, match=r"upgrade to 0\.16"):
        provided(loader_of(prose), flags, change=older)


@pytest.mark.parametrize("isolated", [True, False])
def test_masks_and_positions_are_those_of_megatrons_own_dataset(prose, provided, isolated):
    from megatron.core.datasets.gpt_dataset import _get_ltor_masks_and_position_ids as expected_of

    objective = tokenmill.CausalLM(isolate_documents=isolated)
    shape = {"seq_len": 32, "global_batch_size": 8, "steps": 4, "layout": "shifted"}
    flags = "--eod-mask-loss" + " --reset-attention-mask --reset-position-ids" * isolated
    eos, ends = tokenmill.open_cache(prose).eos_id, 0
    for batch in provided(tokenmill.Loader(prose, **shape, objective=objective), flags):
        for row, tokens in enumerate(batch["tokens"]):
            expected = expected_of(tokens, eos, isolated, isolated, True, True)
            names = "attention_mask", "loss_mask", "position_ids"
            assert [batch[name][row].tolist() for name in names] == [e.tolist() for e in expected]
            ends += eos in tokens[:-1]
    assert ends


def test_transformer_engine_gets_no_square_mask_and_no_rank_waits_for_one(prose, provided):
    from megatron.training import global_vars

    data = provided(loader_of(prose, **UNBROKEN), "--transformer-impl transformer_engine")
    assert set(next(data)) == {"tokens", "labels", "loss_mask", "position_ids"}
    assert not global_vars.get_args().create_attention_mask_in_dataloader
    assert not global_vars.get_run_config().data.dataset.create_attention_mask


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--vocab-size 100", "260 token ids, and Megatron's padded vocabulary is 128"),
        ("--train-samples 40", "`--train-samples` asks for 5 steps"),
        ("--train-samples 32 --seq-length 16", "seq_len=32"),
    ],
)
def test_pretrain_is_checked_against_its_resolved_config(prose, tmp_path, flags, message):
    with pytest.raises(AssertionError, match=message):
        run(tmp_path, prose, *flags.split())


class OnCpu(torch.overrides.TorchFunctionMode):
    """Whatever asks for a CUDA device gets the CPU."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return arguments[0]
        options = dict(options or {})
        if "cuda" in str(options.get("device")):
            options["device"] = "cpu"
        return function(*arguments, **options)


def do_without_cuda():
    """Streams, memory reports, kernels' warm-up and the GPU's random generator do nothing."""
    from megatron.core import tensor_parallel
    from megatron.training import initialize, training

    for name in [
        "synchronize",
        "empty_cache",
        "set_device",
        "Stream",
        "Event",
        "current_stream",
        "stream",
    ]:
        setattr(torch.cuda, name, mock.MagicMock())
    torch.cuda.current_device, torch.cuda.device_count = lambda: "cpu", lambda: 1
    torch.cuda.max_memory_allocated = torch.cuda.memory_allocated = lambda *device: 0
    torch.cuda.get_rng_state = torch.get_rng_state
    tensor_parallel.model_parallel_cuda_manual_seed = mock.Mock()
    tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *arguments: nullcontext()
    training.set_jit_fusion_options = training.warmup_training_kernels = mock.Mock()
    training.report_memory = initialize._compile_dependencies = mock.Mock()
    training.initialize_megatron = partial(training.initialize_megatron, allow_no_cuda=True)
    torch.distributed.init_process_group("gloo")
    barrier = torch.distributed.barrier
    torch.distributed.barrier = lambda *group, device_ids=None, **others: barrier(*group, **others)


def main(folder, cache, *flags):
    from megatron.core.enums import ModelType
    from megatron.training import argument_utils, arguments, global_vars, pretrain

    from tokenmill.integrations.megatron import provider

    note = Journal(folder, os.environ["RANK"]).note

    def loss_of(mask, losses):
        total, count = (losses * mask).sum(), mask.sum().int()
        note("loss", total.item())
        return total, count, {"lm loss": torch.stack([total.detach(), count])}

    def forward_step(batches, model):
        batch = {name: array.cuda() for name, array in next(batches).items()}
        note("trained" if model.training else "validated", batch["tokens"].tolist())
        inputs = (batch[name] for name in ("tokens", "position_ids", "attention_mask"))
        return model(*inputs, labels=batch["labels"]), partial(loss_of, batch["loss_mask"])

    usual = FLAGS.replace("--train-iters 4", "") if "--train-samples" in flags else FLAGS
    sys.argv[1:] = *usual.split(), "--save", folder, "--load", folder, *flags
    args = arguments.parse_and_validate_args()
    config = argument_utils.pretrain_cfg_container_from_args(
        args, argument_utils.gpt_config_from_args(args)
    )
    global_vars.set_run_config(config)
    data = provider(loader_of(cache, seed=args.seed), loader_of(cache, split="validation", steps=2))
    pretrain(config, data, ModelType.encoder_or_decoder, forward_step)


if __name__ == "__main__":
    do_without_cuda()
    with OnCpu():
        main(*sys.argv[1:])
    torch.distributed.destroy_process_group()  # a thread of Gloo's can abort the exit otherwise

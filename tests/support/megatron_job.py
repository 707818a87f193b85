"""Megatron Core's GPT on a CPU. As a program under torchrun: FOLDER CACHE."""

import os
import sys
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig

from support.tiny_decoder import optimizer_of, staged, weights
from support.training import Journal, all_plain
from tokenmill.integrations.megatron import dataloader


@contextmanager
def megatron_on_a_cpu(**degrees):
    """Megatron asks CUDA for its device and for its random generator."""
    parallel_state.initialize_model_parallel(**degrees)
    generator = mock.Mock(fork=nullcontext)
    try:
        with (
            mock.patch("torch.cuda.current_device", lambda: "cpu"),
            mock.patch.object(tensor_parallel, "get_cuda_rng_tracker", lambda: generator),
        ):
            yield
    finally:
        parallel_state.destroy_model_parallel()


def gpt():
    torch.manual_seed(0)
    sizes = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "init_method_std": 0.3}
    no_dropout = {"hidden_dropout": 0.0, "attention_dropout": 0.0}
    config = TransformerConfig(**sizes, **no_dropout, use_cpu_initialization=True)
    return GPTModel(config, get_gpt_layer_local_spec(), vocab_size=260, max_sequence_length=64)


def token_losses(model, batch):
    inputs = (batch[name] for name in ("tokens", "position_ids", "attention_mask"))
    return model(*inputs, labels=batch["labels"]) * batch["loss_mask"]


def train(cache, checkpoint=None):
    """The final weights, and a checkpoint from after the third step."""
    model, data = (
        gpt(),
        dataloader(staged(cache, layout="shifted"), micro_batch_size=2, attention_mask=True),
    )
    parts = {"model": model, "optimizer": (optimizer := optimizer_of(model)), "data": data}
    if checkpoint and os.path.exists(checkpoint):
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)
    dist.barrier()
    step = data.step
    for batch in data:
        (token_losses(model, batch).sum() / 256).backward()
        if data.step > step:
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad)
            optimizer.step()
            optimizer.zero_grad()
            step = data.step
            if checkpoint and step == 3 and dist.get_rank() == 0:
                torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
    return weights(model)


def main(folder, cache):
    dist.init_process_group("gloo")
    journal = Journal(folder, dist.get_rank())
    for kind in ("tensor_model", "pipeline_model", "context"):
        with megatron_on_a_cpu(**{f"{kind}_parallel_size": 2}):
            journal.note("one replica", all_plain(dataloader(staged(cache))))
    with megatron_on_a_cpu():
        for _ in ("straight", "resumed"):
            journal.note("weights", train(cache, f"{folder}/step-3.pt").tolist())


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Training on a GPU, as one process of an NCCL group. As a program: HOW FOLDER CACHE."""

import contextlib
import sys

import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin

import tokenmill
from support.families import FLASH, flash_stand_in, tiny
from support.trainer_job import arguments, logged
from support.training import Journal, refusal
from tokenmill.integrations.torch import dataloader
from tokenmill.integrations.transformers import Trainer

ROWS = {"seq_len": 128, "global_batch_size": 8, "steps": 4}
ZERO = {"train_micro_batch_size_per_gpu": "auto", "bf16": {"enabled": True}}
SET_UPS = {
    "ddp": {},
    "fsdp": {"fsdp": True},
    "zero2": {"deepspeed": ZERO | {"zero_optimization": {"stage": 2}}},
    "zero3": {"deepspeed": ZERO | {"zero_optimization": {"stage": 3}}},
}


def _kernel(q, k, v, bounds, longest, scale, causal):
    half = (array.bfloat16() for array in (q, k, v))
    options = bounds, bounds, longest, longest, 0.0, causal, False
    return torch.ops.aten._flash_attention_forward(*half, *options, scale=scale)[0].to(q.dtype)


def _dense(q, k, v, softmax_scale=None, causal=False):
    return _kernel(q, k, v, None, q.shape[1], softmax_scale, causal)


def _varlen(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    softmax_scale=None, causal=False,
):  # fmt: skip
    return _kernel(q, k, v, cu_seqlens_q, int(max_seqlen_q), softmax_scale, causal)


def flash_kernel():
    """PyTorch's build of the FlashAttention 2 kernel, behind transformers' dispatch."""
    return flash_stand_in(_dense, _varlen)


def llama(attention):
    return tiny("llama", attention=attention, initializer_range=0.3)


def under_the_trainer(how, folder, cache, journal):
    def trainer(model):
        options = {"use_cpu": False, "bf16": True, "lr_scheduler_type": "constant"}
        args = arguments(folder, **options, **SET_UPS[how], per_device_train_batch_size=4)
        loaders = {
            key: tokenmill.Loader(cache, **ROWS) for key in ("train_dataset", "eval_dataset")
        }
        return Trainer(model, args, **loaders)

    models = llama(FLASH), tiny("mpt")
    (first := trainer(models[0])).train()
    journal.note("losses", list(logged(first).values()))
    journal.note("eval_loss", first.evaluate()["eval_loss"])
    journal.note("wrapper", [dist.get_backend(), str(first.accelerator.distributed_type)])
    journal.note("refused", refusal(trainer(models[1]).train))


def under_accelerate(cache, journal):
    """DeepSpeed's config is Accelerate's default, which asks the dataloader for its batch size."""
    model = llama("sdpa")
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(), mixed_precision="bf16")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    data = dataloader(tokenmill.Loader(cache, **ROWS))
    model, optimizer, data = accelerator.prepare(model, optimizer, data)
    losses = []
    for batch in data:
        accelerator.backward(loss := model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    journal.note("losses", losses)
    journal.note("rows", model.train_micro_batch_size_per_gpu())


def with_no_backend_named(cache, journal):
    dist.init_process_group()
    for device in (None, "cuda"):
        # A loader of two ranks, so that the group of one is asked.
        data = dataloader(tokenmill.Loader(cache, **ROWS, rank=0, world_size=2), device=device)
        count = data.scored_tokens(next(iter(data)))
        journal.note("counted", [dist.get_backend_config(), count.device.type, int(count)])


if __name__ == "__main__":
    how, folder, cache = sys.argv[1:]
    with flash_kernel() if how in SET_UPS else contextlib.nullcontext():
        if how in SET_UPS:
            under_the_trainer(how, folder, cache, Journal(folder, 0))
        else:
            job = under_accelerate if how == "accelerate" else with_no_backend_named
            job(cache, Journal(folder, 0))
    dist.destroy_process_group()

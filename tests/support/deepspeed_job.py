"""Training under DeepSpeed, on CPUs. As a program: HOW FOLDER CACHE, on two processes."""

import os
import sys

import torch
from accelerate import Accelerator, DeepSpeedPlugin, DistributedType, PartialState
from deepspeed.comm.torch import TorchBackend

import tokenmill
from support.trainer_job import ROWS, arguments, llama, logged
from support.training import Journal, two_stages
from tokenmill.integrations.torch import dataloader
from tokenmill.integrations.transformers import Trainer


def loader_of(cache):
    return tokenmill.Loader(two_stages(cache, seq_len=64), **ROWS)


def under_accelerate(cache, sharing):
    """With Accelerate's default config, which asks the dataloader for its batch size."""
    plugin = DeepSpeedPlugin(gradient_clipping=0)
    if sharing > 1:
        # DeepSpeed's own sum through shared memory crashes here, in AutoTP's first layer.
        TorchBackend.inference_all_reduce = TorchBackend.all_reduce
        plugin.deepspeed_config["tensor_parallel"] = {"autotp_size": sharing}
        plugin.deepspeed_config["zero_optimization"]["stage"] = 0
    accelerator, model = Accelerator(deepspeed_plugin=plugin), llama()
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    data = dataloader(loader_of(cache), model=model)
    model, optimizer, data = accelerator.prepare(model, optimizer, data)
    assert model.train_micro_batch_size_per_gpu() == 4 * sharing
    for batch in data:
        loss = model(**batch, num_items_in_batch=data.scored_tokens(batch)).loss
        accelerator.backward(loss * data.loader.world_size)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(accelerator.reduce(loss.detach(), "sum").item() / sharing)
    return losses


def under_the_trainer(stage, folder, cache):
    """Each step takes two forward passes."""
    config = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": {"stage": stage}}
    config["gradient_clipping"] = 0
    options = {"accelerator_config": {"use_configured_state": True}, "use_cpu": False}
    args = arguments(folder, deepspeed=config, **options, lr_scheduler_type="constant")
    trainer = Trainer(llama(), args, train_dataset=loader_of(cache), micro_batch_tokens=64)
    trainer.train()
    assert trainer.is_deepspeed_enabled
    return list(logged(trainer).values())


if __name__ == "__main__":
    how, folder, cache = sys.argv[1:]
    # Left alone, Accelerate starts DeepSpeed's processes only where it finds an accelerator.
    PartialState(cpu=True).distributed_type = DistributedType.DEEPSPEED
    if how in ("accelerate", "autotp"):
        losses = under_accelerate(cache, sharing=2 if how == "autotp" else 1)
    else:
        losses = under_the_trainer(int(how[-1]), folder, cache)
    Journal(folder, os.environ["RANK"]).note("losses", losses)

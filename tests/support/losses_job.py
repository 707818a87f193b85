"""Each source's figures for an untrained model. As a program: FOLDER CACHE, on any processes."""

import json
import os
import sys
from pathlib import Path

import torch

import tokenmill
from support.trainer_job import arguments, llama
from tokenmill.integrations.torch import dataloader
from tokenmill.integrations.transformers import Trainer

ROWS = {"seq_len": 128, "global_batch_size": 4}


def sources_of(cache):
    cache = tokenmill.open_cache(cache)
    short = [number for number, ids in enumerate(cache) if len(ids) <= ROWS["seq_len"]]
    return {"few": cache.select(short[:3]), "many": cache.select(short[3:20])}


def figures(folder, cache):
    """From the Trainer's training and evaluation, and from a loop of our own."""
    mixture, rows = tokenmill.Mixture(sources_of(cache)), ROWS | {"drop_last": False}
    loader = tokenmill.Loader(mixture, **rows, packing="best_fit")
    args = arguments(folder, learning_rate=0, logging_strategy="epoch")
    trainer = Trainer(llama(), args, train_dataset=loader, source_losses=True)
    trainer.train()
    found = trainer.state.log_history[0] | trainer.evaluate(loader)

    loader = tokenmill.Loader(
        mixture, **rows, packing="split", extras=["source_ids", "token_bytes"]
    )
    losses, model = tokenmill.SourceLosses(loader), llama()
    for batch in dataloader(loader):
        logits = model(batch["input_ids"]).logits[:, :-1].transpose(1, 2)
        each = torch.nn.functional.cross_entropy(logits, batch["labels"][:, 1:], reduction="none")
        losses.add(each, batch)
    for name, own in losses.compute().items():
        found |= {f"own_{metric}/{name}": value for metric, value in own._asdict().items()}
    return found


if __name__ == "__main__":
    found = figures(*sys.argv[1:])
    if os.environ["RANK"] == "1":
        Path(sys.argv[1], "figures.json").write_text(json.dumps(found))
    torch.distributed.destroy_process_group()

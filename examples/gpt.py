"""Train a tiny GPT in plain PyTorch, on one process or several.

    python examples/gpt.py CACHE
    torchrun --nproc-per-node 2 examples/gpt.py CACHE --checkpoints runs/gpt

Stop it and run it again, on any number of processes that divides the batch: it goes on from the
last checkpoint with the same batches and the same losses.
"""

import argparse
import os
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn import functional

import tokenmill

WIDTH, HEADS, LAYERS = 64, 4, 2


class GPT(nn.Module):
    def __init__(self, vocab_size, seq_len):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, WIDTH), nn.Embedding(seq_len, WIDTH)
        options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, **options) for _ in range(LAYERS)
        )
        self.norm = nn.LayerNorm(WIDTH)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, batch):
        """The sum of the tokens' losses."""
        # A row packs several documents, and positions restart at each.
        document = (batch["position_ids"] == 0).cumsum(1)
        visible = (document[:, :, None] == document[:, None, :]).tril()
        x = self.tokens(batch["input_ids"]) + self.positions(batch["position_ids"])
        for block in self.blocks:
            x = block(x, ~visible.repeat_interleave(HEADS, 0))
        logits = self.norm(x[:, :-1]) @ self.tokens.weight.T
        targets = batch["labels"][:, 1:]
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")


def checkpoint_of(model, optimizer, data):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "data": data}


def resume(folder, model, optimizer, data):
    if finished := sorted(folder.glob("step-*/.metadata")):
        state = checkpoint_of(model, optimizer, data)
        dcp.load(state, checkpoint_id=finished[-1].parent)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cache")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--seq-len", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=12, help="rows a step, on all processes")
    parser.add_argument("--micro-batch-size", type=int, default=4, help="rows a forward pass")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--checkpoints", type=Path, help="a folder to save in and resume from")
    parser.add_argument("--save-every", type=int, default=20)
    args = parser.parse_args()

    distributed = "RANK" in os.environ
    if distributed:
        dist.init_process_group("gloo")
    cache = tokenmill.open_cache(args.cache)
    loader = tokenmill.Loader(
        cache, seq_len=args.seq_len, global_batch_size=args.batch_size, steps=args.steps
    )

    torch.manual_seed(0)
    model = GPT(cache.vocab_size, args.seq_len)
    if distributed:
        model = nn.parallel.DistributedDataParallel(model)
    # The model makes its own mask from the positions, so it needs no check.
    data = tokenmill.integrations.torch.dataloader(loader, args.workers, check_isolation=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    if args.checkpoints:
        resume(args.checkpoints, model, optimizer, data)

    for batch in data:
        tokens = data.scored_tokens(batch)
        parts = data.micro_batches(batch, rows=args.micro_batch_size)
        total = torch.zeros(())
        for part in parts:
            with model.no_sync() if distributed and part is not parts[-1] else nullcontext():
                loss = model(part) / tokens
                (loss * loader.world_size).backward()  # DDP averages the ranks' gradients
            total += loss.detach()
        optimizer.step()
        optimizer.zero_grad()

        if distributed:
            dist.all_reduce(total)
        if loader.rank == 0:
            print(f"step {data.step}: loss {total:.4f} (show --step {data.step - 1})", flush=True)
        if args.checkpoints and data.step % args.save_every == 0:
            folder = args.checkpoints / f"step-{data.step:09}"
            dcp.save(checkpoint_of(model, optimizer, data), checkpoint_id=folder)
    if distributed:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

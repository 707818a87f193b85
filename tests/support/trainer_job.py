"""Tiny models under the Trainer. As a program: FOLDER CACHE, on two processes, until killed."""

import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from accelerate import Accelerator, ParallelismConfig
from accelerate.state import AcceleratorState

import tokenmill
from support.training import Journal, all_plain, refusal, stream_of, unchecked
from tokenmill.integrations.torch import dataloader
from tokenmill.integrations.transformers import Trainer

SIZES = {
    "vocab_size": 260,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
ROWS = {"seq_len": 32, "global_batch_size": 8}


def llama(dropout=0.0):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, attention_dropout=dropout, initializer_range=0.3)
    return transformers.LlamaForCausalLM(config)


def bert(dropout=0.0):
    torch.manual_seed(0)
    dropouts = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    config = transformers.BertConfig(**SIZES, **dropouts, initializer_range=0.3)
    return transformers.BertForMaskedLM(config)


def arguments(out, **options):
    quiet = {"report_to": [], "disable_tqdm": True, "logging_steps": 1, "save_strategy": "no"}
    sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 3}
    plain_descent = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}
    usual = quiet | sizes | plain_descent | {"num_train_epochs": 1, "use_cpu": True}
    return transformers.TrainingArguments(str(out), **usual | options)


def watch(model, note):
    """Report the rows of each forward pass."""

    def hook(module, args, kwargs):
        note("rows" if module.training else "evaluated", kwargs["input_ids"].tolist())

    model.register_forward_pre_hook(hook, with_kwargs=True)
    return model


def logged(trainer, key="loss"):
    return {entry["step"]: entry[key] for entry in trainer.state.log_history if key in entry}


def by_hand(model, loader):
    """The losses of plain gradient descent on whole global batches."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for batch in dataloader(loader, model=model):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def held_out(cache, **options):
    """Its last batch is mostly padding."""
    return tokenmill.Loader(cache, **ROWS, split="validation", drop_last=False, **options)


def checkpointed(out, cache, journal, callbacks=(), **options):
    options = {"save_strategy": "steps", "save_steps": 3, "eval_strategy": "steps"} | options
    return Trainer(
        watch(llama(), journal.note),
        arguments(out, eval_steps=4, **options),
        train_dataset=tokenmill.Loader(cache, **ROWS, steps=8),
        eval_dataset=held_out(cache),
        callbacks=list(callbacks),
    )


def masked_run(out, cache, tensor_parallel=1):
    ramp = {"global_batch_size": {0: 2, 2: 10}, "objective": tokenmill.MaskedLM(), "steps": 4}
    trainer = Trainer(bert(), arguments(out), train_dataset=tokenmill.Loader(cache, **ROWS | ramp))
    trainer.get_tp_size = lambda: tensor_parallel
    trainer.train()
    assert trainer.train_dataset.world_size * tensor_parallel == trainer.args.world_size
    return list(logged(trainer).values())


class AtStep(transformers.TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **others):
        if state.global_step == self.step:
            self.action()


def try_accelerate(journal, folder, cache):
    def loader():
        return tokenmill.Loader(cache, **ROWS, steps=5)

    accelerator = Accelerator(cpu=True)
    journal.note("bare", all_plain(accelerator.prepare(loader())))
    data, seen = accelerator.prepare(unchecked(loader())), []
    for batch in data:
        seen.append(batch)
        if len(seen) == 2:
            accelerator.save_state(f"{folder}/accelerate")
    journal.note("prepared", all_plain(seen))

    accelerator.wait_for_everyone()
    accelerator.free_memory()
    data = accelerator.prepare(unchecked(loader()))
    accelerator.load_state(f"{folder}/accelerate")
    journal.note("resumed", all_plain(data))
    journal.note("skipped", refusal(lambda: list(accelerator.skip_first_batches(data, 2))))

    # Accelerate must not shard whole batches again. It fails in prepare() or at the first batch.
    with pytest.raises((ValueError, TypeError), match=r"no batch size|NoneType"):
        next(iter(accelerator.prepare(torch.utils.data.DataLoader(loader(), batch_size=None))))

    AcceleratorState().parallelism_config = ParallelismConfig(tp_size=2)
    data = unchecked(loader())
    journal.note("tensor parallel", all_plain(data))
    AcceleratorState().parallelism_config = None

    # This stands in for DeepSpeed's plugin, which needs the package.
    plugin = SimpleNamespace(deepspeed_config={"tensor_parallel": {"autotp_size": 2}})
    with mock.patch.object(AcceleratorState, "deepspeed_plugin", plugin):
        journal.note("tensor parallel", all_plain(unchecked(loader())))
    split = llama()
    split._tp_size = 2  # as `tp_plan` leaves it
    journal.note("split model", refusal(lambda: iter(dataloader(loader(), model=split))))

    for dataset in (loader(), unchecked(loader()), unchecked(loader()).dataset):
        args = arguments(folder, max_steps=2, accelerator_config={"dispatch_batches": False})
        trainer = transformers.Trainer(llama(), args, train_dataset=dataset)
        journal.note("plain Trainer", refusal(trainer.train))


def sharded_stream(folder):
    return tokenmill.Loader(stream_of(folder, shard=True), **ROWS, steps=12)


def try_sharded_stream(journal, folder):
    args = arguments(f"{folder}/streamed", save_strategy="steps", save_steps=10)
    for resume in (None, f"{folder}/streamed/checkpoint-10"):
        model = watch(llama(), lambda key, rows: journal.note("streamed", rows))
        Trainer(model, args, train_dataset=sharded_stream(folder)).train(resume)
    accelerator = Accelerator(cpu=True)
    accelerator.prepare(unchecked(sharded_stream(folder)))
    journal.note("one state", refusal(lambda: accelerator.save_state(f"{folder}/refused")))


def main(folder, cache):
    journal = Journal(folder, os.environ["RANK"])
    try_accelerate(journal, folder, cache)
    alone = tokenmill.Loader(cache, **ROWS, rank=0, world_size=1)
    trainer = Trainer(llama(), arguments(folder), train_dataset=alone)
    journal.note("own ranks", refusal(trainer.train))
    try_sharded_stream(journal, folder)
    for tensor_parallel in (1, 2):
        journal.note("masked", masked_run(folder, cache, tensor_parallel))

    def stall():
        journal.note("losses", [list(logged(trainer, k).items()) for k in ("loss", "eval_loss")])
        journal.stall()

    options = {"gradient_accumulation_steps": 2, "dataloader_num_workers": 1}
    trainer = checkpointed(f"{folder}/run", cache, journal, [AtStep(5, stall)], **options)
    trainer.train()


if __name__ == "__main__":
    main(*sys.argv[1:])

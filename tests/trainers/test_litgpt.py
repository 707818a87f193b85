"""litgpt's `pretrain`. As a program under torchrun: FOLDER CACHE."""

import os
import sys
from pathlib import Path
from unittest import mock

import lightning
import litgpt
import numpy as np
import pytest
import torch
from litgpt import pretrain
from litgpt.args import EvalArgs, TrainArgs
from support.training import Job, Journal, global_rows, journals, torchrun

import tokenmill
from tokenmill.integrations.litgpt import DataModule

SIZES = {"block_size": 32, "n_layer": 1, "n_embd": 16, "n_head": 2, "padded_vocab_size": 260}
UNBROKEN = {
    "seq_len": 32,
    "global_batch_size": 8,
    "layout": "shifted",
    "objective": tokenmill.CausalLM(isolate_documents=False),
}


def loader_of(cache, **options):
    return tokenmill.Loader(cache, **UNBROKEN | {"steps": 4} | options)


def run(out, cache, note, *, resume=False, steps=4, devices=1, rows=8, **options):
    """`pretrain.setup` would choose FSDP for two devices, which needs GPUs. This is its `main`."""
    forward, loss = litgpt.GPT.forward, pretrain.chunked_cross_entropy

    def watched_forward(model, ids):
        if model.training and not ids.is_meta:
            note("inputs", ids.tolist())
        return forward(model, ids)

    def watched_loss(logits, targets, **others):
        if logits.requires_grad and not targets.is_meta:
            note("targets", targets.tolist())
        return loss(logits, targets, **others)

    fabric = lightning.Fabric(
        accelerator="cpu", strategy="ddp" if devices > 1 else "auto", devices=devices
    )
    fabric.launch()
    sizes = {"global_batch_size": rows, "micro_batch_size": 2, "max_tokens": steps * 8 * 32}
    with (
        mock.patch.object(litgpt.GPT, "forward", watched_forward),
        mock.patch.object(pretrain, "chunked_cross_entropy", watched_loss),
        mock.patch.object(pretrain, "save_hyperparameters"),  # it parses the command line
    ):
        pretrain.main(
            fabric,
            devices,
            seed=0,
            initial_checkpoint_dir=None,
            resume=resume and Path(resume, "lit_model.pth"),
            config=litgpt.Config(**SIZES),
            data=DataModule(loader_of(cache, **options), loader_of(cache, split="validation")),
            out_dir=Path(out),
            tokenizer_dir=None,
            tokenizer=None,
            train=TrainArgs(**sizes, save_interval=1, max_norm=1.0, lr_warmup_steps=1),
            eval=EvalArgs(interval=2, max_iters=2),
            optimizer="AdamW",
        )


def noted(out, cache, **options):
    notes = {}
    run(out, cache, lambda key, rows: notes.setdefault(key, []).extend(rows), **options)
    return notes


def expected(cache, key):
    return np.concatenate([batch[key] for batch in loader_of(cache)]).tolist()


def final(out):
    model = torch.load(Path(out, "final", "lit_model.pth"))["model"]
    return torch.cat([each.flatten() for each in model.values()])


def test_it_trains_on_the_rows_and_resumes(prose, tmp_path):
    notes = noted(tmp_path / "straight", prose)
    assert notes == {key: expected(prose, key) for key in ("inputs", "targets")}
    resumed = noted(tmp_path / "resumed", prose, resume=tmp_path / "straight/step-00000002")
    assert resumed["inputs"] == notes["inputs"][16:]
    assert final(tmp_path / "resumed").equal(final(tmp_path / "straight"))


def test_the_final_checkpoint_does_not_count_the_batch_that_litgpt_drew_and_left(prose, tmp_path):
    noted(tmp_path / "short", prose, steps=2)
    longer = noted(tmp_path / "longer", prose, resume=tmp_path / "short/final")
    assert longer["inputs"] == expected(prose, "inputs")[16:]


def test_the_padding_that_ends_a_pass_is_not_scored(tmp_path):
    cache = tokenmill.build([{"text": "x" * 39}], tmp_path / "cache", tokenizer="bytes")
    loader = loader_of(cache, steps=1)
    data = DataModule(loader, loader)
    data.connect(batch_size=8, max_seq_length=32)
    (rows,) = lightning.Fabric(accelerator="cpu").setup_dataloaders(data.train_dataloader())
    targets = rows[:, 1:33]
    assert rows[:, 0:32].tolist() == loader[0]["inputs"].tolist()
    assert (targets != -100).sum() == 4 * 39  # four passes, of two rows each
    assert set(targets.unique().tolist()) == {-100, *cache[0].tolist()}


def test_it_stops_at_the_end_of_the_loader(prose, tmp_path):
    assert noted(tmp_path, prose, steps=6)["inputs"] == expected(prose, "inputs")


def test_another_global_batch_warns_and_still_resumes(prose, tmp_path):
    with pytest.warns(tokenmill.TokenmillWarning, match="global batch is not the loader's"):
        noted(tmp_path / "straight", prose, rows=6)
        resumed = noted(tmp_path / "on", prose, rows=6, resume=tmp_path / "straight/step-00000001")
    assert resumed["inputs"] == expected(prose, "inputs")[6:]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": tokenmill.CausalLM()}, "cannot keep documents apart"),
        ({"transforms": [tokenmill.Goldfish()]}, "cannot leave tokens out"),
        ({"packing": "best_fit"}, "cannot ignore padding"),
        ({"layout": "transformers"}, "shifted"),
        ({"extras": ["source_ids"]}, "extras"),
        ({"seq_len": 64}, "seq_len=64"),
        ({"global_batch_size": {0: 8, 2: 7}}, "From step 2"),
    ],
)
def test_what_is_refused(prose, tmp_path, options, message):
    with pytest.raises(tokenmill.TokenmillError, match=message):
        noted(tmp_path, prose, **options)


def test_the_command_takes_recipes(prose, tmp_path):
    recipe = tmp_path / "run.toml"
    recipe.write_text(
        f'data = "{prose}"\nseq_len = 32\nglobal_batch_size = 8\nsteps = 2\nlayout = "shifted"\n'
        'objective = {name = "causal_lm", isolate_documents = false}\n'
    )
    words = (
        f"--out_dir {tmp_path} --logger_name csv --precision 32-true --train.max_tokens 512 "
        "--train.global_batch_size 8 --train.micro_batch_size 4 --train.max_norm 1 "
        "--data tokenmill.integrations.litgpt.DataModule "
        f"--data.train {recipe} --data.validation {recipe}"
    ).split()
    sizes = [f"--model_config.{name}={size}" for name, size in SIZES.items()]
    with Job(Path(sys.executable).with_name("litgpt"), "pretrain", "tiny", *sizes, *words) as job:
        job.finish()
    assert torch.load(tmp_path / "final/lit_model.pth")["train_dataloader"]["step"] == 2


def test_two_processes_train_and_resume(prose, tmp_path):
    with torchrun(2, __file__, tmp_path, prose) as job:
        job.finish()
    steps = [batch["inputs"].tolist() for batch in loader_of(prose)]
    assert global_rows(journals(tmp_path, 2), "inputs", 8) == steps + steps[2:]
    assert final(tmp_path / "resumed").equal(final(tmp_path / "straight"))


if __name__ == "__main__":
    folder, cache = sys.argv[1:]
    note = Journal(folder, os.environ["RANK"]).note
    run(f"{folder}/straight", cache, note, devices=2)
    run(f"{folder}/resumed", cache, note, devices=2, resume=f"{folder}/straight/step-00000002")

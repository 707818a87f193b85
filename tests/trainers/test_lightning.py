"""Lightning's `Trainer`. As a program under torchrun: FOLDER CACHE."""

import os
import sys
from types import SimpleNamespace

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.strategies import Strategy
from support.tiny_decoder import Decoder, optimizer_of, plain_loop, staged, weights
from support.training import stream_of, torchrun
from torch.testing import assert_close

import tokenmill
from tokenmill.integrations.lightning import DataModule

ROWS = {"seq_len": 32, "global_batch_size": 4}


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.trained, self.validated = Decoder(), [], []

    def training_step(self, batch):
        self.trained += batch["input_ids"].tolist()
        return self.model(**batch)

    def validation_step(self, batch):
        self.validated += batch["input_ids"].tolist()

    def configure_optimizers(self):
        return optimizer_of(self)


def fit(folder, data, resume=None, module=None, callbacks=(), **options):
    saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    usual = {"accelerator": "cpu", "accumulate_grad_batches": 2, "num_sanity_val_steps": 0}
    trainer = lightning.Trainer(callbacks=[saving, *callbacks], **quiet | usual | options)
    module = module or Module()
    trainer.fit(module, datamodule=data, ckpt_path=resume and f"{folder}/step={resume}.ckpt")
    return module


def rows_of(loader, start=0):
    return [row for batch in list(loader)[start:] for row in batch["input_ids"].tolist()]


def test_it_trains_once_through_the_stages_and_resumes_at_every_step(prose, tmp_path):
    straight = fit(tmp_path, DataModule(staged(prose)))
    assert straight.trained == rows_of(staged(prose))
    assert straight.trainer.global_step == 6
    assert_close(weights(straight), plain_loop(staged(prose), parts=2))
    for step in range(1, 7):
        resumed = fit(tmp_path, DataModule(staged(prose)), resume=step)
        assert resumed.trained == rows_of(staged(prose), step)
        assert weights(resumed).equal(weights(straight))


def test_a_run_that_max_steps_ended_goes_on(prose, tmp_path):
    fit(tmp_path, DataModule(staged(prose)), max_steps=3).trainer.save_checkpoint(
        tmp_path / "step=last.ckpt"
    )
    resumed = fit(tmp_path, DataModule(staged(prose)), resume="last")
    assert_close(weights(resumed), plain_loop(staged(prose), parts=2))


def test_a_look_at_a_batch_loses_none_and_a_second_fit_goes_on(prose, tmp_path):
    loader = staged(prose)
    next(iter(loader))
    data = DataModule(loader)
    module = fit(tmp_path, data, max_steps=3)
    module.trainer.fit_loop.epoch_loop.max_steps = 6
    module.trainer.fit(module, datamodule=data)
    assert module.trained == rows_of(staged(prose))


@pytest.mark.parametrize("source", ["endless", "stream"])
def test_a_run_of_unknown_length_skips_no_batch(prose, tmp_path, source):
    def loader(**length):
        if source == "stream":
            return tokenmill.Loader(stream_of(tmp_path), **ROWS, **length)
        return tokenmill.Loader(prose, **ROWS, **length or {"epochs": None})

    fit(tmp_path, DataModule(loader()), max_steps=2)
    resumed = fit(tmp_path, DataModule(loader()), resume=2, max_steps=4)
    assert resumed.trained == rows_of(loader(steps=4), 2)


def test_a_recipe_trains_and_each_validation_sees_all_its_rows(prose, tmp_path):
    recipe = tmp_path / "run.toml"
    recipe.write_text(f'data = "{prose}"\nseq_len = 32\nglobal_batch_size = 4\nsteps = 4\n')
    held_out = tokenmill.Loader(prose, **ROWS, split="validation", steps=3)
    expected = rows_of(held_out)
    module = fit(tmp_path, DataModule(recipe, held_out), val_check_interval=4)
    assert module.trained == rows_of(tokenmill.load_recipe(recipe))
    assert module.validated == expected * 2


class Scheduled(Module):
    def configure_optimizers(self):
        self.estimate = self.trainer.estimated_stepping_batches
        return optimizer_of(self)


@pytest.mark.parametrize("late", [False, True], ids=["as DDP restores", "as FSDP restores"])
@pytest.mark.parametrize(("before", "after", "step"), [(2, 1, 4), (2, 1, 6), (1, 4, 5), (2, 2, 4)])
def test_a_module_that_estimates_its_steps_resumes_with_other_accumulation(
    prose, tmp_path, monkeypatch, before, after, step, late
):
    def run(parts, resume=None):
        data = DataModule(tokenmill.Loader(prose, **ROWS, steps=12))
        return fit(tmp_path, data, resume, Scheduled(), accumulate_grad_batches=parts)

    monkeypatch.setattr(Strategy, "restore_checkpoint_after_setup", late)
    straight, resumed = run(before), run(after, step)
    assert resumed.trained == straight.trained[4 * step :]
    assert straight.estimate == resumed.estimate == resumed.trainer.global_step == 12


@pytest.mark.parametrize("kind", [Module, Scheduled])
@pytest.mark.parametrize(("steps", "max_steps"), [(3, -1), (6, 3)], ids=["extended", "stopped"])
def test_one_epoch_goes_on_to_the_end_of_the_loader(prose, tmp_path, kind, steps, max_steps):
    first, whole = (tokenmill.Loader(prose, **ROWS, steps=each) for each in (steps, 6))
    expected = [row for step in range(3, 6) for row in whole[step]["input_ids"].tolist()]
    module = fit(tmp_path, DataModule(first), module=kind(), max_epochs=1, max_steps=max_steps)
    module.trainer.save_checkpoint(tmp_path / "step=last.ckpt")
    resumed = fit(tmp_path, DataModule(whole), "last", kind(), max_epochs=1)
    assert resumed.trained == expected
    assert getattr(resumed, "estimate", 6) == 6


def test_a_checkpoint_without_the_state_does_not_restart_the_data_unasked(prose, tmp_path):
    class Renamed(DataModule):
        pass

    module = fit(tmp_path, DataModule(staged(prose)), max_steps=2)
    module.trainer.save_checkpoint(tmp_path / "step=last.ckpt")
    with pytest.raises(tokenmill.TokenmillError, match="has no state for"):
        fit(tmp_path, Renamed(staged(prose)), resume="last")
    data = Renamed(staged(prose))
    data.load_state_dict(staged(prose).state_dict())
    assert fit(tmp_path, data, resume="last").trained == rows_of(staged(prose))


def test_validation_has_the_last_rows_and_no_micro_batch_of_padding(prose, tmp_path):
    cache = tokenmill.build([{"text": "x" * 31}] * 5, tmp_path / "cache", tokenizer="bytes")
    data = DataModule(staged(prose), tokenmill.Loader(cache, **ROWS))
    module = fit(tmp_path, data, accumulate_grad_batches=4)
    assert module.validated == [cache[0].tolist()] * 5


class Around(Module):
    """It hands its model some keys of each batch, or all."""

    def __init__(self, model, keys=None):
        super().__init__()
        self.model, self.keys = model, keys

    def training_step(self, batch):
        return self.model(**{key: batch[key] for key in self.keys or batch})


class Leaky(Decoder):
    def forward(self, input_ids, position_ids, labels):
        return super().forward(input_ids, position_ids + 1, labels)


class OneRowAtATime(Decoder):
    """As FlashAttention does, it heeds positions only in one flat row."""

    def forward(self, input_ids, position_ids, labels, **others):
        return super().forward(input_ids, position_ids + (len(input_ids) > 1), labels)


class Lenient(Decoder):
    def forward(self, input_ids, labels, position_ids=None, **others):
        return super().forward(input_ids, position_ids, labels)


def test_the_model_gets_the_layout_in_which_it_isolates(prose, tmp_path):
    module = fit(tmp_path, DataModule(staged(prose)), module=Around(OneRowAtATime()))
    assert_close(weights(module), plain_loop(staged(prose), parts=2))


def test_a_module_that_would_mix_documents_is_refused(prose, tmp_path):
    keys = "input_ids", "labels", "position_ids"
    two = Around(Decoder())
    two.other = Decoder()
    for module, message in [
        (Around(Leaky(), keys), "does not keep"),
        (Around(Lenient(), keys[:2]), "without the batch's position_ids"),
        (two, "2 parts"),
    ]:
        with pytest.raises(tokenmill.TokenmillError, match=message):
            fit(tmp_path, DataModule(staged(prose)), module=module)
        assert module.trainer.global_step == 0
    data = DataModule(staged(prose), check_isolation=False)
    assert fit(tmp_path, data, module=Around(Leaky(), keys)).trainer.global_step == 6


class Pretrained(Lenient):
    """What the adapter sees of a transformers model."""

    main_input_name = "input_ids"
    config = SimpleNamespace(
        is_encoder_decoder=False, model_type="tiny", _attn_implementation="sdpa", use_cache=True
    )


class Calling(Around):
    def forward(self, input_ids, labels, position_ids):
        return self.model(input_ids, labels, position_ids)

    def training_step(self, batch):
        return self.model(**batch | self.keys)


def test_a_step_that_goes_past_the_modules_forward_is_checked(prose, tmp_path):
    module = fit(tmp_path, DataModule(staged(prose)), module=Calling(Lenient(), {}))
    assert_close(weights(module), plain_loop(staged(prose), parts=2))
    with pytest.raises(tokenmill.TokenmillError, match="Lenient without the batch's position_ids"):
        fit(tmp_path, DataModule(staged(prose)), module=Calling(Lenient(), {"position_ids": None}))


@pytest.mark.parametrize("changes", [{"use_cache": True}, {"attention_mask": torch.ones(2, 32)}])
def test_arguments_that_make_transformers_ignore_boundaries_are_refused(
    prose, tmp_path, monkeypatch, changes
):
    monkeypatch.setattr("tokenmill.integrations._known_models._classes", lambda task: {})
    with pytest.raises(tokenmill.TokenmillError, match="calls Pretrained with "):
        fit(tmp_path, DataModule(staged(prose)), module=Calling(Pretrained(), changes))


def test_what_is_refused(prose, tmp_path):
    with pytest.raises(tokenmill.TokenmillError, match="ramp the loader's"):
        fit(
            tmp_path,
            DataModule(staged(prose)),
            callbacks=[GradientAccumulationScheduler({0: 2})],
            accumulate_grad_batches=1,
        )
    with pytest.raises(tokenmill.TokenmillError, match="give the loader epochs="):
        fit(tmp_path, DataModule(staged(prose)), max_epochs=3)
    with pytest.raises(tokenmill.TokenmillError, match="accumulate_grad_batches=8"):
        fit(tmp_path, DataModule(staged(prose)), accumulate_grad_batches=8)
    held_out = tokenmill.Loader(prose, **ROWS | {"global_batch_size": 3})
    with pytest.raises(tokenmill.TokenmillError, match=r"validation loader's 3 .* multiple of 2"):
        fit(tmp_path, DataModule(staged(prose), held_out), accumulate_grad_batches=2)
    with pytest.raises(tokenmill.TokenmillError, match="shard=True"):
        fit(tmp_path, DataModule(tokenmill.Loader(stream_of(tmp_path, shard=True), **ROWS)))
    fit(tmp_path, DataModule(staged(prose)), max_steps=1)
    with pytest.raises(tokenmill.TokenmillError, match="seed was 0"):
        fit(tmp_path, DataModule(staged(prose, seed=1)), resume=1)


def test_two_processes_train_and_resume_on_two_and_on_one(prose, tmp_path):
    with torchrun(2, __file__, tmp_path, prose) as job:
        job.finish()
    straight, resumed = torch.load(tmp_path / "weights.pt")
    assert_close(straight, plain_loop(staged(prose), parts=4))
    assert resumed.equal(straight)
    # On resuming, Lightning saved step 3 again, after the first micro-batch of the next.
    alone = fit(tmp_path, DataModule(staged(prose)), resume=3, accumulate_grad_batches=4)
    assert alone.trained == rows_of(staged(prose), 3)
    assert_close(weights(alone), straight)


if __name__ == "__main__":
    folder, cache = sys.argv[1:]
    ddp = {"strategy": "ddp", "devices": 2}
    runs = [weights(fit(folder, DataModule(staged(cache)), step, **ddp)) for step in (None, 3)]
    if os.environ["RANK"] == "0":
        torch.save(runs, f"{folder}/weights.pt")

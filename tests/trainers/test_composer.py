"""Composer's `Trainer`. As a program under torchrun: FOLDER CACHE."""

import os
import sys

import composer
import pytest
import torch
import transformers
from composer.models import HuggingFaceModel
from support.tiny_decoder import Decoder, optimizer_of, plain_loop, staged, weights
from support.training import stream_of, torchrun
from torch.testing import assert_close

import tokenmill
from tokenmill.integrations.composer import dataloader

ROWS = {"seq_len": 32, "global_batch_size": 4}


class Model(composer.ComposerModel):
    def __init__(self):
        super().__init__()
        self.model, self.trained, self.evaluated = Decoder(), [], []

    def forward(self, batch):
        if self.training:
            self.trained.append(batch["input_ids"].flatten().tolist())
        return self.model(**batch)

    def loss(self, outputs, batch):
        return outputs

    def eval_forward(self, batch, outputs=None):
        self.evaluated += batch["input_ids"].flatten().tolist()

    def get_metrics(self, is_train=False):
        return {} if is_train else {"none": composer.metrics.LanguageCrossEntropy()}

    def update_metric(self, batch, outputs, metric):
        pass


def trainer_of(folder, loader, resume=None, model=None, **options):
    model = model or Model()
    usual = {"max_duration": "1ep", "device_train_microbatch_size": 1, "save_interval": "1ba"}
    return composer.Trainer(
        model=model,
        train_dataloader=dataloader(loader),
        optimizers=optimizer_of(model),
        accumulate_train_batch_on_tokens=True,
        save_folder=str(folder),
        save_filename="{batch}.pt",
        save_latest_filename=None,
        save_overwrite=True,
        load_path=resume and f"{folder}/{resume}.pt",
        device="cpu",
        progress_bar=False,
        **usual | options,
    )


def fit(*arguments, **options):
    trainer = trainer_of(*arguments, **options)
    trainer.fit()
    trainer.close()
    return trainer.state


def rows_of(loader, start=0):
    return [row for batch in list(loader)[start:] for row in batch["input_ids"].tolist()]


@pytest.mark.parametrize("layout", ["transformers", "varlen"])
def test_micro_batches_add_up_to_the_steps_and_a_resume_replays_none(prose, tmp_path, layout):
    straight = fit(tmp_path, staged(prose, layout=layout))
    rows = rows_of(staged(prose))
    assert straight.model.trained == rows
    assert (straight.timestamp.sample, straight.timestamp.token) == (32, sum(map(len, rows)))
    assert_close(weights(straight.model), plain_loop(staged(prose)))
    for step in (1, 4, 5):
        read = []
        loader = staged(prose, layout=layout, also=[lambda rows, read=read: read.append(rows.step)])
        resumed = fit(tmp_path, loader, resume=step)
        assert read == list(range(step, 6))
        assert weights(resumed.model).equal(weights(straight.model))


def test_a_second_fit_goes_on_and_evaluations_start_again(prose, tmp_path):
    held_out = tokenmill.Loader(prose, **ROWS, split="validation", steps=3)
    expected = [token for row in rows_of(held_out) for token in row]
    evaluation = {"eval_dataloader": dataloader(held_out, evaluation=True), "eval_interval": "3ba"}
    trainer = trainer_of(tmp_path, staged(prose), max_duration="3ba", **evaluation)
    trainer.fit()
    trainer.fit(duration="3ba")
    trainer.close()
    assert trainer.state.model.trained == rows_of(staged(prose))
    assert trainer.state.model.evaluated == expected * 2

    resumed = trainer_of(tmp_path, staged(prose), resume=1, max_duration="3ba")
    resumed.fit()
    resumed.fit(duration="3ba")
    resumed.close()
    assert resumed.state.model.trained == rows_of(staged(prose), 1)


def test_evaluation_has_the_last_batch(prose, tmp_path):
    def held_out(**options):
        return tokenmill.Loader(
            prose, seq_len=32, global_batch_size=13, split="validation", **options
        )

    state = fit(tmp_path, staged(prose), eval_dataloader=dataloader(held_out(), evaluation=True))
    rows = rows_of(held_out(drop_last=False))
    assert state.model.evaluated == [token for row in rows for token in row]
    assert len(rows) > len(rows_of(held_out()))


def test_a_hugging_face_model_is_tried_through_composers_wrapper(prose, tmp_path):
    sizes = {"vocab_size": 260, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}

    def train(kind, loader, **options):
        model = HuggingFaceModel(kind(kind.config_class(**sizes, **options)))
        return fit(tmp_path, loader, model=model)

    assert (
        train(transformers.LlamaForCausalLM, staged(prose), intermediate_size=16).timestamp.batch
        == 6
    )
    with pytest.raises(tokenmill.TokenmillError, match="does not keep"):
        train(transformers.BloomForCausalLM, staged(prose))
    with pytest.raises(tokenmill.TokenmillError, match="learn to copy"):
        train(transformers.BertForMaskedLM, staged(prose))
    with pytest.raises(tokenmill.TokenmillError, match="no model to try"):
        next(iter(dataloader(staged(prose)).dataloader))
    assert next(iter(dataloader(staged(prose), check_isolation=False).dataloader))


def test_a_hugging_face_encoder_trains_from_a_recipe(prose, tmp_path):
    recipe = tmp_path / "run.toml"
    recipe.write_text(
        f'data = "{prose}"\nseq_len = 32\nglobal_batch_size = 4\nsteps = 4\n'
        'objective = "masked_lm"\n'
    )

    def bert():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        config = transformers.BertConfig(vocab_size=260, num_hidden_layers=1, **sizes, **no_dropout)
        return HuggingFaceModel(transformers.BertForMaskedLM(config))

    straight, resumed = (fit(tmp_path, recipe, step, bert()).model for step in (None, 2))
    assert weights(resumed).equal(weights(straight))
    assert not weights(straight).equal(weights(bert()))


@pytest.mark.parametrize("duration", ["2ep", "7ba"])
def test_a_longer_duration_is_an_error_and_repeats_nothing(prose, tmp_path, duration):
    trainer = trainer_of(tmp_path, staged(prose), max_duration=duration)
    with pytest.raises(tokenmill.TokenmillError, match="ended after 6 steps"):
        trainer.fit()
    trainer.close()
    assert trainer.state.model.trained == rows_of(staged(prose))


def test_a_sharded_stream_is_refused(tmp_path):
    with pytest.raises(tokenmill.TokenmillError, match="shard=True"):
        dataloader(tokenmill.Loader(stream_of(tmp_path, shard=True), **ROWS))


def test_two_processes_train_as_one_does_and_one_resumes_from_them(prose, tmp_path):
    with torchrun(2, __file__, tmp_path, prose) as job:
        job.finish()
    straight, resumed = torch.load(tmp_path / "weights.pt")
    assert_close(straight, plain_loop(staged(prose)))
    assert resumed.equal(straight)
    assert_close(weights(fit(tmp_path, staged(prose), resume=3).model), straight)


if __name__ == "__main__":
    folder, cache = sys.argv[1:]
    os.environ["NODE_RANK"] = "0"  # Composer's own launcher sets it
    runs = [weights(fit(folder, staged(cache), step).model) for step in (None, 3)]
    if os.environ["RANK"] == "0":
        torch.save(runs, f"{folder}/weights.pt")

"""The GPT and JAX examples run in test_torchrun.py and test_jax.py."""

import json
import re

import pytest
from support.caches import write_jsonl
from support.training import load_example, paragraphs, run_example

import tokenmill


def test_bert_learns_and_resumes(prose, tmp_path):
    def history():
        state = json.loads((tmp_path / "checkpoint-10" / "trainer_state.json").read_text())
        return [(entry.get("loss"), entry.get("eval_loss")) for entry in state["log_history"]]

    options = "--steps", 10, "--seq-len", 32, "--out", tmp_path, "--eval-split", "validation"
    run_example(load_example("bert"), prose, *options)
    straight = history()
    losses = [loss for loss, _ in straight if loss]
    assert losses[-1] < losses[0] - 0.5 and straight[-1][1] < losses[0] - 0.5
    (tmp_path / "checkpoint-10").rename(tmp_path / "gone")
    run_example(load_example("bert"), prose, *options, "--resume")
    assert history() == straight


def test_t5_learns(hub, tmp_path):
    source, name = write_jsonl(tmp_path / "a.jsonl", paragraphs()[:60]), hub("google-t5/t5-small")
    tokenmill.build(source, tmp_path / "c", tokenizer=name, workers=1, progress=False)
    options = "--steps", 10, "--seq-len", 32, "--batch-size", 8, "--out", tmp_path
    run_example(load_example("t5"), tmp_path / "c", *options)
    state = json.loads((tmp_path / "checkpoint-10" / "trainer_state.json").read_text())
    losses = [entry["loss"] for entry in state["log_history"]]
    assert losses[-1] < losses[0] - 1


@pytest.mark.parametrize("options", [(), ("--sentence-pairs",)])
def test_electras_generator_and_discriminator_learn(prose, options):
    printed = run_example(load_example("electra"), prose, "--steps", 15, *options)
    for name, drop in {"generator": 0.3, "discriminator": 0.1}.items():
        losses = list(map(float, re.findall(rf"{name} ([\d.]+)", printed)))
        assert len(losses) == 15 and losses[-1] < losses[0] - drop

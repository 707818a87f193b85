"""DeepSpeed is no dependency of the tests, so these run only where it is installed."""

import importlib.util

import pytest
from support.trainer_job import ROWS, by_hand, llama
from support.training import journals, torchrun, two_stages

import tokenmill


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")
@pytest.mark.parametrize("how", ["accelerate", "autotp", "zero1", "zero2", "zero3"])
def test_two_processes_have_the_losses_of_a_plain_loop(prose, tmp_path, monkeypatch, how):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with torchrun(2, "deepspeed_job", how, tmp_path, prose) as job:
        job.finish()
    expected = by_hand(llama(), tokenmill.Loader(two_stages(prose, seq_len=64), **ROWS))
    for notes in journals(tmp_path, 2):
        assert notes["losses"] == [pytest.approx(expected, rel=1e-4)]

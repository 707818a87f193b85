"""The Trainer's log of each source, against a slow count of one document at a time."""

import json
import math

import pytest
import torch
import transformers
from support.losses_job import ROWS, figures, sources_of
from support.trainer_job import arguments, bert, llama, logged
from support.training import torchrun

import tokenmill
from tokenmill.integrations.transformers import Trainer


def slow_count(cache):
    model, nats, targets, size = llama(), 0, 0, 0
    for document in cache:
        ids = torch.tensor(document.tolist())[None]
        with torch.no_grad():
            nats += model(input_ids=ids, labels=ids).loss.item() * (len(document) - 1)
        targets += len(document) - 1
        size += len(cache.decode(document[1:-1]).encode())
    mean = nats / targets
    return {"loss": mean, "perplexity": math.exp(mean), "bits_per_byte": nats / math.log(2) / size}


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_source_has_the_figures_of_a_slow_count(prose, tmp_path, ranks):
    if ranks == 1:
        found = figures(tmp_path, prose)
    else:
        with torchrun(2, "losses_job", tmp_path, prose) as job:
            job.finish()
        found = json.loads((tmp_path / "figures.json").read_text())
    for name, cache in sources_of(prose).items():
        for metric, value in slow_count(cache).items():
            for prefix in ("", "eval_", "own_"):
                assert found[f"{prefix}{metric}/{name}"] == pytest.approx(value, rel=1e-4)


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=260, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


@pytest.mark.parametrize("source_losses", [False, True])
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (llama, {"layout": "varlen"}),
        (bert, {"objective": "masked_lm"}),
        (t5, {"objective": tokenmill.SpanCorruption(sentinels=range(14, 31))}),
    ],
)
def test_extras_never_reach_the_model(prose, tmp_path, make, options, source_losses):
    model, keys, extras = make(), set(), ["document_ids", "source_ids"]
    model.register_forward_pre_hook(lambda _, args, given: keys.update(given), with_kwargs=True)
    mixture = tokenmill.Mixture({"all": prose})
    loader = tokenmill.Loader(mixture, **ROWS | {"seq_len": 32}, steps=2, extras=extras, **options)
    trainer = Trainer(model, arguments(tmp_path), train_dataset=loader, source_losses=source_losses)
    trainer.train()
    metrics = trainer.evaluate(loader)
    assert "labels" in keys and keys.isdisjoint([*extras, "token_bytes"])
    assert logged(trainer, "loss/all") == (
        pytest.approx(logged(trainer), abs=1e-3) if source_losses else {}
    )
    assert metrics.get("eval_loss/all") == (
        pytest.approx(metrics["eval_loss"]) if source_losses else None
    )

"""What only a real GPU shows: pinned copies, its attention kernels, half precision and NCCL."""

import numpy as np
import pytest
import torch
import transformers

import tokenmill
from tokenmill.integrations.torch import dataloader
from tokenmill.integrations.transformers import Trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
ROWS = {"seq_len": 256, "global_batch_size": 8}


def llama(cache, attention="sdpa"):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=tokenmill.open_cache(cache).vocab_size,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.2,  # so that a document which leaks into another changes its loss
        attn_implementation=attention,
    )
    return transformers.LlamaForCausalLM(config)


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_reach_a_busy_device_unchanged(prose, workers):
    loader = tokenmill.Loader(prose, **ROWS, steps=200)
    data = dataloader(loader, check_isolation=False, device="cuda", num_workers=workers)
    work, batches = torch.rand(4096, 4096, device="cuda"), []
    for batch in data:
        batches.append(batch)
        work @ work  # copies queue up behind this, while their buffers could be used again
    assert len(batches) == 200
    for step, batch in enumerate(batches):
        for name, expected in loader[step].items():
            assert batch[name].is_cuda
            np.testing.assert_array_equal(batch[name].cpu().numpy(), expected)


@pytest.mark.parametrize("attention", ["eager", "sdpa", "flex_attention"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 0.01), (torch.bfloat16, 0.1)])
def test_a_packed_document_has_the_logits_that_it_has_alone(prose, attention, dtype, tolerance):
    model, alone = (llama(prose, each).to("cuda", dtype).eval() for each in (attention, "eager"))
    loader = tokenmill.Loader(prose, **ROWS, steps=1)
    batch = next(iter(dataloader(loader, model=model, device="cuda")))
    ids, errors, leaks = torch.tensor(loader[0]["input_ids"], device="cuda"), [], []
    with torch.no_grad():
        packed, mixed = model(**batch).logits.reshape(*ids.shape, -1), alone(ids).logits
        for row, positions in enumerate(loader[0]["position_ids"]):
            if start := int(np.flatnonzero(positions == 0)[-1]):
                expected = alone(ids[row : row + 1, start:]).logits[0]
                errors.append(float((packed[row, start:] - expected).abs().mean()))
                leaks.append(float((mixed[row, start:] - expected).abs().mean()))
    assert max(errors) < tolerance < max(leaks) / 3


def test_ranks_come_from_an_nccl_group(prose, tmp_path):
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        data = dataloader(tokenmill.Loader(prose, **ROWS, steps=2), check_isolation=False)
        for batch in data:
            assert data.scored_tokens(batch) == (batch["labels"][:, 1:] != -100).sum().item()
    finally:
        torch.distributed.destroy_process_group()


def test_the_trainer_resumes_in_half_precision(prose, tmp_path):
    def losses(**how):
        arguments = transformers.TrainingArguments(
            tmp_path, bf16=True, save_steps=10, logging_steps=1, learning_rate=1e-3, report_to=[]
        )
        loader = tokenmill.Loader(prose, **ROWS, steps=20)
        trainer = Trainer(llama(prose), arguments, train_dataset=loader)
        trainer.train(**how)
        assert trainer.model.device.type == "cuda"
        return [each["loss"] for each in trainer.state.log_history if "loss" in each]

    straight = losses()
    assert straight[-1] < straight[0] - 1
    resumed = losses(resume_from_checkpoint=str(tmp_path / "checkpoint-10"))
    assert resumed == pytest.approx(straight, abs=0.02)

"""The PyTorch path on one CUDA device. Those that use DeepSpeed need it installed."""

import importlib.util

import pytest
import torch
from support.families import FLASH, tiny
from support.gpu_job import ROWS, SET_UPS, flash_kernel, llama
from support.trainer_job import arguments, logged
from support.training import all_plain, journals, torchrun

import tokenmill
from tokenmill.integrations.torch import dataloader, isolates_documents
from tokenmill.integrations.transformers import Trainer

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.filterwarnings("error::tokenmill.TokenmillWarning"),
]
MASKED = {"objective": tokenmill.MaskedLM(), "packing": "best_fit"}
BFLOAT16 = 3e-3  # of a loss


def loader_of(cache, **options):
    return tokenmill.Loader(cache, **ROWS | options)


def on_separate_documents(model, loader):
    """The losses of gradient descent in float32 on the CPU, one document at a time."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for batch in dataloader(loader):
        lengths, shift = batch["cu_seq_lens_q"].diff().tolist(), "use_cache" in batch
        total = 0
        for ids, labels in zip(
            *(batch[k].split(lengths, 1) for k in ("input_ids", "labels")), strict=True
        ):
            logits = model(ids).logits[0, : ids.shape[1] - shift]
            total += torch.nn.functional.cross_entropy(logits, labels[0, shift:], reduction="sum")
        (loss := total / (batch["labels"] != -100).sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.fixture(scope="module")
def expected(prose):
    return on_separate_documents(llama("sdpa"), loader_of(prose, layout="varlen"))


def run(how, folder, cache):
    if how in ("zero2", "zero3", "accelerate") and not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed")
    with torchrun(1, "gpu_job", how, folder, cache) as job:
        job.finish()
    return journals(folder, 1)[0]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("layout", ["transformers", "varlen", "shifted"])
def test_batches_are_pinned_and_reach_the_device_whole(prose, layout, workers):
    options = {"layout": layout, "steps": 50}
    for device in (None, "cuda"):
        batches = list(dataloader(loader_of(prose, **options), workers, device=device))
        tensors = [v for batch in batches for v in batch.values() if torch.is_tensor(v)]
        assert all(tensor.is_cuda if device else tensor.is_pinned() for tensor in tensors)
        back = [{k: torch.as_tensor(v).cpu() for k, v in batch.items()} for batch in batches]
        assert all_plain(back) == all_plain(loader_of(prose, **options))


@pytest.mark.parametrize(
    ("family", "attention", "layout", "expected"),
    [
        ("llama", FLASH, "transformers", False),
        ("llama", FLASH, "varlen", True),
        ("llama", "sdpa", "transformers", True),
        ("llama", "flex_attention", "transformers", True),
        ("qwen3_moe", FLASH, "transformers", False),
        ("qwen3_moe", FLASH, "varlen", True),
        ("qwen3_moe", "sdpa", "transformers", True),
        ("qwen3_moe", "sdpa", "varlen", True),
        ("qwen3_next", "sdpa", "transformers", False),
    ],
)
def test_the_check_in_bfloat16(prose, family, attention, layout, expected):
    sizes = {"hidden_size": 1024, "num_attention_heads": 16, "head_dim": 64, "num_hidden_layers": 4}
    if family != "llama":
        sizes |= {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
    batch = next(iter(dataloader(loader_of(prose, layout=layout), device="cuda")))
    with flash_kernel():
        model = tiny(family, attention=attention, **sizes).to("cuda", torch.bfloat16).train()
        generator = torch.cuda.get_rng_state()
        assert isolates_documents(model, batch) is expected
    assert model.training and torch.cuda.get_rng_state().equal(generator)


@pytest.mark.parametrize("layout", ["transformers", "varlen"])
@pytest.mark.parametrize("attention", ["sdpa", FLASH])
@pytest.mark.parametrize("family", ["llama", "roberta", "megatron-bert"])
def test_the_trainer_has_the_losses_of_separate_documents(
    prose, tmp_path, family, attention, layout
):
    if (family, attention) == ("megatron-bert", FLASH):
        pytest.skip("it has only eager attention")
    options = {} if family == "llama" else MASKED

    def model(attention):
        still = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        attention = "eager" if family == "megatron-bert" else attention
        return tiny(
            family, encoder=bool(options), attention=attention, initializer_range=0.3, **still
        )

    args = arguments(tmp_path, use_cpu=False, bf16=True, lr_scheduler_type="constant")
    with flash_kernel():
        loader = loader_of(prose, **options, layout=layout)
        (trainer := Trainer(model(attention), args, train_dataset=loader)).train()
    expected = on_separate_documents(model("sdpa"), loader_of(prose, **options, layout="varlen"))
    assert list(logged(trainer).values()) == pytest.approx(expected, rel=BFLOAT16)


def test_unchecked_flash_attention_has_other_losses(prose, tmp_path, expected):
    args = arguments(tmp_path, use_cpu=False, bf16=True, lr_scheduler_type="constant")
    with flash_kernel():
        trainer = Trainer(llama(FLASH), args, train_dataset=loader_of(prose), check_isolation=False)
        trainer.train()
    assert list(logged(trainer).values()) != pytest.approx(expected, rel=BFLOAT16)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_an_encoder_with_bfloat16_weights_takes_the_mask(prose, attention):
    model = tiny("bert", encoder=True, attention=attention, initializer_range=0.3)
    batch = next(iter(dataloader(loader_of(prose, **MASKED), device="cuda")))
    exact = model.cuda()(**batch).loss.item()
    assert model.bfloat16()(**batch).loss.item() == pytest.approx(exact, rel=1e-2)
    assert isolates_documents(model, batch)


@pytest.mark.parametrize("how", SET_UPS)
def test_the_trainer_over_nccl(prose, tmp_path, expected, how):
    notes = run(how, tmp_path, prose)
    kind = {"ddp": "MULTI_GPU", "fsdp": "FSDP"}.get(how, "DEEPSPEED")
    assert "nccl" in notes["wrapper"][0][0] and kind in notes["wrapper"][0][1]
    assert notes["losses"] == [pytest.approx(expected, rel=BFLOAT16)]
    assert notes["eval_loss"][0] < expected[0]
    assert "does not keep" in notes["refused"][0]


def test_accelerate_with_deepspeeds_default_config(prose, tmp_path, expected):
    notes = run("accelerate", tmp_path, prose)
    assert notes["rows"] == [8] and notes["losses"][0][0] == pytest.approx(
        expected[0], rel=BFLOAT16
    )
    assert len(notes["losses"][0]) == 4 and notes["losses"][0][-1] < expected[0]


def test_tokens_are_counted_under_a_backend_that_was_not_named(prose, tmp_path):
    own = int((loader_of(prose, rank=0, world_size=2)[0]["labels"] != -100).sum())
    counted = run("undefined", tmp_path, prose)["counted"]
    assert counted == [["cuda:nccl", "cpu", 2 * own], ["cuda:nccl", "cuda", 2 * own]]

"""The Trainer and the dataloader give a model a form that isolates documents, or refuse it.

The judge is independent of their probe: it edits a document in the cache, and compares
each document's logits with those that the model gives it alone.
"""

import collections
import copy
import itertools
import os
import random
import re
from contextlib import nullcontext

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from support.caches import sentences, write_jsonl
from support.families import DECODERS, ENCODERS, FLASH, flash_stand_in, tiny
from support.rows import stored
from support.trainer_job import arguments, logged
from support.training import unchecked

import tokenmill
from tokenmill import CausalLM, MaskedLM, TokenmillError
from tokenmill.integrations.torch import dataloader, isolates_documents
from tokenmill.integrations.transformers import Trainer

pytestmark = pytest.mark.filterwarnings("error::tokenmill.TokenmillWarning")

LENGTHS = [19, 6, 2, 21, 37, 11, 30, 5, 9]
MASKED = {"objective": MaskedLM(probability=0.4, mask_id=3), "packing": "best_fit"}
EVERY_FAMILY = os.environ.get("TOKENMILL_EVERY_FAMILY")

ISOLATED = "llama gpt2 gpt_neo opt falcon gemma3_text mixtral deepseek_v3 deepseek_v32 roberta"
REFUSED = "mpt bloom mamba rwkv recurrent_gemma bamba qwen3_next lfm2 bart xlm"


@pytest.fixture(autouse=True)
def no_kernels_from_the_hub(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.fixture
def flash():
    with flash_stand_in():
        yield


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    """Two caches that differ in their first document."""
    draw = np.random.default_rng(0)
    documents = [draw.integers(5, 100, length).tolist() for length in LENGTHS]
    edited = [draw.integers(5, 100, LENGTHS[0]).tolist(), *documents[1:]]
    folder = tmp_path_factory.mktemp("isolation")
    return [stored(folder, ids, size=100) for ids in (documents, edited)]


def loader_of(cache, **options):
    """One step, which holds every document."""
    usual = {"seq_len": 48, "global_batch_size": 4, "shuffle": False, "drop_last": False}
    return tokenmill.Loader(cache, **usual | options)


def trainer_of(model, out, kind=Trainer, **options):
    rows = {"per_device_train_batch_size": 3, "per_device_eval_batch_size": 4}
    return kind(model, arguments(out, **rows, lr_scheduler_type="constant"), **options)


def pieces(loader):
    """Each piece's document, and its place among the batch's tokens."""
    for row, held in enumerate(loader.trace(0)):
        start = row * loader.seq_len
        for piece in held:
            yield piece.document, slice(start, start := start + piece.length)


def run_alone(model, ids):
    return model(input_ids=ids[None], use_cache=False).logits[0]


def predicted(model, out, loader):
    logits = trainer_of(model, out).predict(loader).predictions
    logits = next(x for x in logits if x.ndim == 3) if isinstance(logits, tuple) else logits
    assert logits.shape[:2] == loader[0]["input_ids"].shape
    return torch.from_numpy(logits).flatten(0, 1)


def looped(model, out, loader):
    """The same from a plain loop, in micro-batches."""
    data = dataloader(loader, model=model)
    parts = data.micro_batches(next(iter(data)), rows=3)
    return torch.cat([model(**part).logits.flatten(0, 1) for part in parts])


@torch.no_grad()
def assert_isolated(model, out, caches, path, **options):
    loaders = [loader_of(cache, **options) for cache in caches]
    packed, edited = (path(model, out, loader) for loader in loaders)
    ids = torch.from_numpy(loaders[0][0]["input_ids"]).flatten()
    rounding = 1e-5 * packed.abs().max()
    for document, place in pieces(loaders[0]):
        assert ((packed[place] - edited[place]).abs().max() > rounding) == (document == 0)
        alone = run_alone(model, ids[place])
        assert (packed[place] - alone).abs().max() <= 10 * rounding  # other shapes, other sums


def outcome(model, out, caches, **options):
    """It is the same under the Trainer and in a plain loop."""
    found = set()
    for path in (predicted, looped):
        try:
            assert_isolated(model, out, caches, path, **options)
            found.add("isolated")
        except TokenmillError as error:
            assert 'packing="split"' in str(error) or "objective is" in str(error)
            found.add("unknown" if "Cannot tell" in str(error) else "refused")
    assert len(found) == 1
    return found.pop()


@pytest.mark.parametrize("layout", ["transformers", "varlen"])
@pytest.mark.parametrize("family", f"{ISOLATED} {REFUSED}".split())
def test_a_decoder_is_isolated_or_refused(caches, tmp_path, family, layout):
    expected = "isolated" if family in ISOLATED.split() else "refused"
    assert outcome(tiny(family), tmp_path, caches, layout=layout) == expected


@pytest.mark.parametrize("layout", ["transformers", "varlen"])
@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", "isolated"),
        ("gemma3_text", "isolated"),
        ("gpt2", "isolated"),
        ("lfm2", "refused"),  # its convolutions leak
        ("mbart", "refused"),  # its attention is isolated, but its positions run on
    ],
)
def test_a_decoder_with_flash_attention(caches, tmp_path, flash, family, expected, layout):
    model = tiny(family, attention=FLASH, sliding_window=8)
    assert outcome(model, tmp_path, caches, layout=layout) == expected


@pytest.mark.parametrize("layout", ["transformers", "varlen"])
@pytest.mark.parametrize(
    ("family", "attention", "expected"),
    [
        ("bert", "sdpa", "isolated"),
        ("bert", FLASH, "isolated"),
        ("roberta", "eager", "isolated"),
        ("roberta", FLASH, "isolated"),
        ("modernbert", FLASH, "isolated"),
        ("modernbert", "sdpa", "isolated"),
        ("modernbert", "eager", "isolated"),
        ("modernvbert", "sdpa", "isolated"),  # its text model has the windows
        ("ultrabert", "sdpa", "refused"),  # it takes one mask for all its layers
        ("megatron-bert", "eager", "isolated"),
        ("fnet", "eager", "refused"),
    ],
)
def test_an_encoder_is_isolated_or_refused(
    caches, tmp_path, flash, family, attention, expected, layout
):
    model = tiny(family, encoder=True, attention=attention)
    assert outcome(model, tmp_path, caches, layout=layout, **MASKED) == expected


@pytest.mark.skipif(not EVERY_FAMILY, reason="takes minutes; `make families` runs it")
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("attention", [None, FLASH])
@pytest.mark.parametrize("encoder", [False, True], ids=["decoders", "encoders"])
def test_every_family(caches, tmp_path, encoder, attention):
    found = collections.defaultdict(list)
    for family in ENCODERS if encoder else DECODERS:
        with flash_stand_in() if attention else torch.no_grad():
            result = family_outcome(family, encoder, attention, tmp_path, caches)
        found[result].append(family)
    for result, families in sorted(found.items()):
        print(f"\n{len(families)} {result}: {' '.join(families)}")
    assert found["isolated"] and not found["WRONG"]


def family_outcome(family, encoder, attention, out, caches):
    try:
        model = tiny(family, encoder=encoder, attention=attention)
        if attention and not model._supports_flash_attn:
            return "without FlashAttention"
        run_alone(model, ids := torch.arange(5, 53))
        model(input_ids=ids[None], labels=ids[None], use_cache=False)
    except Exception:
        return "not built"
    try:
        return outcome(model, out, caches, **MASKED if encoder else {})
    except AssertionError:
        return "WRONG"


@pytest.mark.parametrize(
    ("family", "attention", "options"),
    [
        ("llama", FLASH, {}),
        ("llama", FLASH, {"objective": CausalLM(isolate_documents=False)}),
        ("roberta", FLASH, MASKED),
        ("roberta", "sdpa", MASKED | {"layout": "varlen"}),
        ("roberta", "sdpa", MASKED | {"position_offset": 2}),
        ("roberta", "sdpa", {"objective": MASKED["objective"], "layout": "varlen"}),
        ("mamba", None, {"packing": "split", "global_batch_size": 9}),
        ("bloom", None, {"objective": CausalLM(isolate_documents=False)}),
    ],
)
def test_a_step_is_a_step_on_separate_documents(
    caches, tmp_path, flash, family, attention, options
):
    encoder = isinstance(options.get("objective"), MaskedLM)
    model = tiny(family, encoder=encoder, attention=attention, initializer_range=0.2)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    twin, loader = copy.deepcopy(model), loader_of(caches[0], **options)
    (trainer := trainer_of(model, tmp_path, train_dataset=loader)).train()

    batch = {k: torch.from_numpy(loader[0][k]).flatten() for k in ("input_ids", "labels")}
    lengths = np.diff(loader_of(caches[0], **options | {"layout": "varlen"})[0]["cu_seq_lens_q"])
    total = 0
    for ids, labels in zip(*(array.split(list(lengths)) for array in batch.values()), strict=True):
        logits = run_alone(twin, ids)
        logits, labels = (logits, labels) if encoder else (logits[:-1], labels[1:])
        total += torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
    (loss := total / (batch["labels"] != -100).sum()).backward()
    torch.optim.SGD(twin.parameters(), lr=0.1).step()
    assert logged(trainer)[1] == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_a_refusal_comes_before_the_first_step_and_can_be_overruled(caches, tmp_path):
    trainer = trainer_of(tiny("mpt"), tmp_path, train_dataset=loader_of(caches[0]))
    with pytest.raises(TokenmillError, match=r"MptForCausalLM.*check_isolation=False"):
        trainer.train()
    assert trainer.state.global_step == 0
    options = {"train_dataset": loader_of(caches[0]), "check_isolation": False}
    assert trainer_of(tiny("mpt"), tmp_path, **options).train().global_step == 1


@pytest.mark.parametrize("keeps_positions", [True, False])
def test_the_probe_goes_through_a_subclasss_compute_loss(caches, tmp_path, keeps_positions):
    class Own(Trainer):
        def compute_loss(self, model, inputs, **options):
            kept = {k: v for k, v in inputs.items() if keeps_positions or k != "position_ids"}
            return super().compute_loss(model, kept, **options)

    trainer = trainer_of(tiny("llama"), tmp_path, Own, train_dataset=loader_of(caches[0]))
    if keeps_positions:
        assert trainer.train().global_step == 1
    else:
        with pytest.raises(TokenmillError, match="does not keep"):
            trainer.train()


@pytest.mark.parametrize(("family", "isolated"), [("llama", True), ("bloom", False)])
@pytest.mark.parametrize("zeros", ["lm_head", "o_proj|self_attention.dense"])
def test_layers_that_start_at_zero_hide_no_leak(caches, tmp_path, family, isolated, zeros):
    model = tiny(family, tie_word_embeddings=False, initializer_range=0.2)
    for name, weight in model.named_parameters():
        if re.search(zeros, name):
            torch.nn.init.zeros_(weight)
    before = copy.deepcopy(model.state_dict())
    assert isolates_documents(model, first_batch(caches[0])) is isolated
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    trainer = trainer_of(model, tmp_path, train_dataset=loader_of(caches[0]))
    with nullcontext() if isolated else pytest.raises(TokenmillError, match="does not keep"):
        trainer.train()
    assert trainer.state.global_step == isolated


class LossOnly(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, **batch):
        return {"loss": self.inner(**batch).loss}


@pytest.mark.parametrize(("family", "isolated"), [("llama", True), ("bloom", False)])
def test_a_model_that_returns_only_its_loss_is_judged_too(caches, tmp_path, family, isolated):
    trainer = trainer_of(LossOnly(tiny(family)), tmp_path, train_dataset=loader_of(caches[0]))
    with nullcontext() if isolated else pytest.raises(TokenmillError, match="does not keep"):
        trainer.train()
    assert trainer.state.global_step == isolated


@pytest.mark.parametrize("fault", ["noise", "error"])
def test_a_model_that_cannot_be_judged_is_refused(caches, tmp_path, fault):
    def spoil(module, inputs, output):
        if fault == "error" and output.shape[:2].numel() < 144:
            raise ValueError("too short")
        return output + next(noise) * (fault == "noise")

    model, noise = tiny("llama"), itertools.count()
    model.lm_head.register_forward_hook(spoil)
    with pytest.raises(TokenmillError, match=r"Cannot tell.*check_isolation=False"):
        trainer_of(model, tmp_path, train_dataset=loader_of(caches[0])).train()
    with pytest.raises(TokenmillError, match=r"Cannot tell.*check_isolation=False"):
        list(dataloader(loader_of(caches[0]), model=model))
    assert len(list(dataloader(loader_of(caches[0]), model=model, check_isolation=False))) == 1


@pytest.mark.parametrize(
    ("options", "refused"),
    [
        ({}, True),
        ({"layout": "shifted", "packing": "best_fit"}, True),
        ({"layout": "varlen", "packing": "split"}, True),
        (MASKED, True),
        ({"packing": "split"}, False),
        ({"objective": CausalLM(isolate_documents=False)}, False),
        ({"objective": MASKED["objective"]}, False),
    ],
)
def test_packed_rows_need_a_model_or_the_loops_word(caches, options, refused):
    with pytest.raises(TokenmillError, match="model=model") if refused else nullcontext():
        dataloader(loader_of(caches[0], **options))
    assert next(iter(dataloader(loader_of(caches[0], **options), check_isolation=False)))


def test_extras_follow_the_layout_that_the_model_gets(caches, flash):
    loader = loader_of(caches[0], extras=["document_ids"])
    (batch,) = dataloader(loader, model=tiny("llama", attention=FLASH))
    assert batch["document_ids"].tolist() == [loader[0]["document_ids"].ravel().tolist()]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("family", ["bert", "modernbert"])
@pytest.mark.parametrize("path", [predicted, looped])
def test_attention_gets_a_mask_of_its_own_type(caches, tmp_path, monkeypatch, path, family, dtype):
    attend, types = torch.nn.functional.scaled_dot_product_attention, set()

    def noting(query, key, value, attn_mask, **options):
        types.update([query.dtype, attn_mask.dtype])
        assert attn_mask.isfinite().all()
        return attend(query, key, value, attn_mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    model = tiny(family, encoder=True, attention="sdpa", initializer_range=0.2).to(dtype)
    path(model, tmp_path, loader_of(caches[0], **MASKED))
    assert types == {dtype}


def bert_with_a_causal_head():
    return transformers.BertLMHeadModel(tiny("bert", encoder=True).config)


def t5():
    sizes = {"vocab_size": 100, "d_model": 8, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes))


@pytest.mark.parametrize(
    ("make", "objective", "advice"),
    [
        (lambda: tiny("bert", encoder=True), CausalLM(), "MaskedLM"),
        (lambda: tiny("modernbert", encoder=True), CausalLM(isolate_documents=False), "MaskedLM"),
        (lambda: LossOnly(tiny("roberta", encoder=True)), CausalLM(), "MaskedLM"),
        (lambda: tiny("llama", is_causal=False), CausalLM(), "MaskedLM"),
        (lambda: tiny("xlnet"), CausalLM(), "MaskedLM"),
        (bert_with_a_causal_head, CausalLM(), "is_decoder=True"),
        (t5, CausalLM(), "SpanCorruption"),
        (lambda: tiny("llama"), MASKED["objective"], "Use CausalLM"),
        (lambda: tiny("gpt2"), MASKED["objective"], "Use CausalLM"),
        (lambda: tiny("bert"), MASKED["objective"], "Use CausalLM"),
    ],
)
def test_a_model_of_another_objective_is_refused(caches, tmp_path, make, objective, advice):
    loader = loader_of(caches[0], objective=objective, packing="split")
    with pytest.raises(TokenmillError, match=advice):
        trainer_of(make(), tmp_path, train_dataset=loader, check_isolation=False).train()
    with pytest.raises(TokenmillError, match=advice):
        dataloader(loader, model=make())


@pytest.mark.parametrize("family", ["roberta", "mpnet", "nystromformer", "bert"])
def test_positions_start_where_the_models_own_do(caches, tmp_path, family):
    model = tiny(family, encoder=True, num_landmarks=48, segment_means_seq_len=48)
    loader = loader_of(caches[0], objective=MASKED["objective"])
    alone = run_alone(model, torch.from_numpy(loader[0]["input_ids"][0]))
    for path in (predicted, looped):
        torch.testing.assert_close(path(model, tmp_path, loader)[:48], alone)


def test_positions_that_contradict_the_model_are_refused(caches, tmp_path):
    trainer = trainer_of(tiny("roberta", encoder=True, max_position_embeddings=49), tmp_path)
    with pytest.raises(TokenmillError, match="counts positions from 2"):
        trainer.evaluate(loader_of(caches[0], **MASKED, position_offset=0))
    with pytest.raises(TokenmillError, match="counts positions from 0"):
        dataloader(
            loader_of(caches[0], **MASKED, position_offset=2), model=tiny("bert", encoder=True)
        )
    with pytest.raises(TokenmillError, match="seq_len of at most 47"):
        trainer.evaluate(loader_of(caches[0], **MASKED))


def first_batch(cache, **options):
    return next(iter(unchecked(loader_of(cache, **options))))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "attention", "options", "expected"),
    [
        ("llama", "sdpa", {}, True),
        ("llama", FLASH, {}, False),
        ("llama", FLASH, {"global_batch_size": 1}, True),
        ("llama", FLASH, {"layout": "varlen"}, True),
        ("qwen3_moe", "sdpa", {}, True),
        ("qwen3_moe", "sdpa", {"layout": "varlen"}, True),
        ("mpt", None, {"layout": "varlen"}, False),
        ("falcon_h1", None, {}, False),
        ("bert", "sdpa", MASKED, True),
        ("bert", FLASH, MASKED, False),
        ("bert", "sdpa", MASKED | {"layout": "varlen"}, True),
        ("megatron-bert", "eager", MASKED | {"layout": "varlen"}, False),
        ("bert", FLASH, MASKED | {"layout": "varlen"}, True),
        ("bert", "sdpa", {"objective": MASKED["objective"]}, False),
    ],
)
def test_the_check_for_other_loops(caches, flash, family, attention, options, expected, dtype):
    model = tiny(family, encoder="objective" in options, attention=attention).to(dtype)
    assert isolates_documents(model, first_batch(caches[0], **options)) is expected


def test_a_hugging_face_model_is_told_to_leave_the_shifted_layout(caches):
    with pytest.raises(TokenmillError, match='models take layout="transformers"'):
        list(dataloader(loader_of(caches[0], layout="shifted"), model=tiny("llama")))


def test_the_check_sees_a_cache_that_was_left_on(caches):
    assert not isolates_documents(tiny("llama"), loader_of(caches[0])[0])


@pytest.mark.parametrize("masks", [True, False])
def test_the_check_calls_a_model_of_ones_own(caches, masks):
    table = torch.nn.Embedding(100, 8)

    def forward(batch):
        segments, vectors = batch["inputs_segmentation"], table(batch["inputs"])
        seen = ((segments[:, :, None] == segments[:, None]) | (not masks)).tril()
        return torch.nn.functional.scaled_dot_product_attention(vectors, vectors, vectors, seen)

    batch = first_batch(caches[0], layout="shifted")
    assert isolates_documents(table, batch, forward=forward) is masks
    with nullcontext() if masks else pytest.raises(TokenmillError, match="does not keep"):
        list(dataloader(loader_of(caches[0], layout="shifted"), model=table, forward=forward))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {}),
        ("rwkv", {"rescale_every": 1}),
        ("reformer", {"attn_layers": ["lsh"], "lsh_attn_chunk_length": 8, "num_buckets": 2}),
        ("big_bird", {"block_size": 8}),
    ],
)
def test_the_check_leaves_no_trace(caches, family, options):
    def state():
        settings = [(m.training, vars(m).get("attention_type")) for m in model.modules()]
        generators = torch.get_rng_state().tolist(), random.getstate(), str(np.random.get_state())
        tensors = [t.tolist() for t in (*model.state_dict().values(), batch["input_ids"])]
        return settings, generators, tensors, [p.grad for p in model.parameters()]

    model, batch = tiny(family, **options).train(), first_batch(caches[0])
    model.get_input_embeddings().eval()
    before = state()
    isolates_documents(model, batch)
    assert state() == before


def test_the_check_names_what_it_takes(caches):
    with pytest.raises(TokenmillError, match="one of its batches"):
        isolates_documents(tiny("llama"), loader_of(caches[0]))


def test_an_objectives_own_mask_is_never_dropped(caches, tmp_path, flash):
    class HalfHidden(MaskedLM):
        def __call__(self, rows):
            mask = np.zeros((len(rows.tokens), 1, 48, 48), np.float32)
            mask[..., 24:] = -1e9
            return super().__call__(rows) | {"attention_mask": mask}

    loader = loader_of(caches[0], objective=HalfHidden(mask_id=3))
    with pytest.raises(TokenmillError, match="does not keep"):
        trainer_of(tiny("bert", encoder=True, attention=FLASH), tmp_path).evaluate(loader)


@pytest.mark.parametrize(
    ("name", "asks"),
    [
        ("FacebookAI/roberta-base", True),
        ("FacebookAI/xlm-roberta-base", True),
        ("google-bert/bert-base-uncased", False),
    ],
)
def test_a_loader_on_robertas_tokenizer_asks_for_an_offset(tmp_path, hub, monkeypatch, name, asks):
    monkeypatch.undo()
    source = write_jsonl(tmp_path / "a.jsonl", sentences(40))
    cache = tokenmill.build(source, tmp_path / "cache", tokenizer=hub(name), workers=1)
    loader = loader_of(cache, objective=MaskedLM())
    for take in (
        lambda: loader[0],
        lambda: next(iter(loader)),
        lambda: next(iter(unchecked(loader))),
    ):
        with pytest.raises(TokenmillError, match="position_offset=2") if asks else nullcontext():
            assert take()["position_ids"].min() == 0
    model = tiny("roberta", encoder=True)
    assert (
        next(iter(dataloader(loader_of(cache, objective=MaskedLM()), model=model)))[
            "position_ids"
        ].min()
        == 2
    )
    for offset in (0, 2):
        loader = loader_of(cache, objective=MaskedLM(), position_offset=offset)
        assert loader[0]["position_ids"].min() == offset
    loader_of(cache)[0]  # a decoder may use any tokenizer

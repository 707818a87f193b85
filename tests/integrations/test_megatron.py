"""Megatron Core. `tests/trainers/test_megatron_lm.py` has the provider, under Megatron-LM."""

import itertools

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.caches import cache_of
from support.megatron_job import gpt, megatron_on_a_cpu, token_losses, train
from support.tiny_decoder import staged
from support.training import all_plain, journals, plain, torchrun
from torch.testing import assert_close

import tokenmill
from tokenmill.integrations.megatron import dataloader


@pytest.fixture
def megatron(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with megatron_on_a_cpu(), torch.compiler.set_stance("force_eager"):
        yield
    dist.destroy_process_group()


def test_a_row_of_two_documents_and_padding(tmp_path):
    cache = cache_of(tmp_path, [[5, 6, 7], [8, 9]])
    loader = tokenmill.Loader(cache, seq_len=7, global_batch_size=1, layout="shifted")
    (batch,) = dataloader(loader)
    assert plain(batch) == {
        "tokens": [[5, 6, 7, 8, 9, 0, 0]],
        "labels": [[6, 7, 0, 9, 0, 0, 0]],
        "loss_mask": [[1, 1, 0, 1, 0, 0, 0]],
        "position_ids": [[0, 1, 2, 0, 1, 2, 3]],
        "cu_seqlens": [[0, 3, 7]],
        "max_seqlen": [4],
    }
    kinds = [torch.int64] * 3 + [torch.float32] + [torch.int32] * 2
    assert [each.dtype for each in batch.values()] == kinds


@pytest.mark.parametrize("layout", ["transformers", "varlen", "shifted"])
@pytest.mark.parametrize("offset", [0, 2])
def test_each_target_is_the_next_token_of_its_document(prose, layout, offset):
    loader = staged(prose, layout=layout, extras=["document_ids"], position_offset=offset)
    cache, traces = tokenmill.open_cache(prose), [loader.trace(step) for step in range(6)]
    scored = sum(np.count_nonzero(batch["document_ids"] >= 0) for batch in loader)
    data = dataloader(loader, micro_batch_size=2)
    parts = all_plain(data)
    assert len(parts) == len(data) == 16
    rows = [{name: part[name][row] for name in part} for part in parts for row in (0, 1)]
    for row, pieces in zip(rows, itertools.chain(*traces), strict=True):
        assert row["cu_seqlens"][-1] == len(row["tokens"])
        assert row["max_seqlen"] == np.diff(row["cu_seqlens"]).max()
        for first, (_, document, start, length) in zip(row["cu_seqlens"], pieces, strict=False):
            ids, places = cache[document].tolist(), range(first, first + length)
            assert [row["tokens"][at] for at in places] == ids[start : start + length]
            assert [row["position_ids"][at] - offset for at in places] == list(range(length))
            for at in filter(row["loss_mask"].__getitem__, places):
                assert row["labels"][at] == ids[start + at - first + 1]
                assert row["document_ids"][at] == document
                scored -= 1
    assert scored == 0
    assert sum(sum(row["loss_mask"]) for row in rows) == sum(
        np.count_nonzero(np.array(row["document_ids"]) >= 0) for row in rows
    )


def test_unbroken_rows_have_no_boundaries(prose):
    loader = staged(prose, objective=tokenmill.CausalLM(isolate_documents=False))
    assert set(next(dataloader(loader))) == {"tokens", "labels", "loss_mask", "position_ids"}


def test_a_packed_document_has_the_loss_that_it_has_alone(tmp_path, megatron):
    documents = [list(range(first, first + size)) for first, size in [(3, 9), (40, 5), (90, 12)]]
    cache, model = cache_of(tmp_path, documents), gpt()

    def losses(**options):
        loader = tokenmill.Loader(cache, seq_len=32, global_batch_size=1, shuffle=False, **options)
        found = [token_losses(model, batch) for batch in dataloader(loader, attention_mask=True)]
        return torch.cat([each[each != 0] for each in found])

    assert_close(losses(), losses(packing="split"))
    assert_close(losses(layout="shifted"), losses(packing="split"))


def test_it_resumes_after_any_micro_batch(prose):
    expected = all_plain(dataloader(staged(prose), micro_batch_size=2))
    for taken in range(len(expected) + 1):
        first, second = (dataloader(staged(prose), micro_batch_size=2) for _ in range(2))
        list(itertools.islice(first, taken))
        if taken in (0, 2, 4, 8, 12, 14, 16):
            state = first.state_dict()
        else:
            with pytest.warns(tokenmill.TokenmillWarning, match="inside one of the loader's steps"):
                state = first.state_dict()
            with pytest.raises(tokenmill.TokenmillError, match="saved inside step"):
                dataloader(staged(prose)).load_state_dict(state)
        second.load_state_dict(state)
        assert all_plain(second) == all_plain(first) == expected[taken:]


def test_a_recipe_and_what_is_refused(prose, tmp_path):
    recipe = tmp_path / "run.toml"
    recipe.write_text(f'data = "{prose}"\nseq_len = 32\nglobal_batch_size = 4\nsteps = 2\n')
    tokens = next(dataloader(recipe, micro_batch_size=4))["tokens"]
    assert tokens.tolist() == tokenmill.load_recipe(recipe)[0]["input_ids"].tolist()
    with pytest.raises(tokenmill.TokenmillError, match="that 3 divides"):
        dataloader(recipe, micro_batch_size=3)
    with pytest.raises(tokenmill.TokenmillError, match="MaskedLM has none"):
        dataloader(staged(prose, objective="masked_lm"))
    with pytest.raises(tokenmill.TokenmillError, match="recipe's path or a tokenmill"):
        dataloader(tokenmill.open_cache(prose))


def test_two_processes_train_as_one_does_and_resume(prose, tmp_path, megatron, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    with torchrun(2, "megatron_job", tmp_path, prose) as job:
        job.finish()
    alone = train(prose)
    for notes in journals(tmp_path, 2):
        assert notes["one replica"] == [all_plain(dataloader(staged(prose)))] * 3
        straight, resumed = notes["weights"]
        assert resumed == straight
        assert_close(torch.tensor(straight), alone)
    assert_close(train(prose, tmp_path / "step-3.pt"), alone)

"""Outside code reaches the model through every adapter."""

import numpy as np
import pytest
from support.rows import listed, numbered, stored, varied

import tokenmill


def load(tmp_path, kind=tokenmill.Loader, **options):
    def noisy(rows):
        rows.tokens[rows.random() < 0.5] = 7

    cache = stored(tmp_path, numbered(varied(60)))
    return kind(cache, seq_len=16, global_batch_size=4, steps=5, transforms=[noisy], **options)


@pytest.mark.parametrize("workers", [0, 1])
def test_pytorch(tmp_path, workers):
    loader = load(tmp_path)
    adapter = tokenmill.integrations.torch.dataloader
    batches = list(adapter(loader, workers, check_isolation=False, multiprocessing_context="spawn"))
    assert (np.asarray(batches[0]["input_ids"]) == 7).any()
    assert list(map(listed, batches)) == [
        listed(loader[s]) | {"use_cache": False} for s in range(5)
    ]


def test_jax(tmp_path):
    import jax

    loader, sharding = load(tmp_path, layout="shifted"), jax.sharding.SingleDeviceSharding
    batches = tokenmill.integrations.jax.dataloader(loader, sharding(jax.devices()[0]))
    assert list(map(listed, batches)) == [listed(loader[step]) for step in range(5)]


@pytest.mark.parametrize("method", ["__iter__", "__getitem__"])
def test_a_subclass_that_an_adapter_would_ignore_is_refused(tmp_path, method):
    mine = type("Mine", (tokenmill.Loader,), {method: lambda *_: None})
    with pytest.raises(tokenmill.TokenmillError, match=f"overrides {method}.*transforms="):
        tokenmill.integrations.torch.dataloader(load(tmp_path, mine))
    plain = load(tmp_path, type("Mine", mine.__bases__, {}))
    assert tokenmill.integrations.torch.dataloader(plain, check_isolation=False)

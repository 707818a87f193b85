"""MaxText's own loop. As a program: FOLDER CACHE PORT PROCESS, one of two."""

import copy
import json
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from support.training import Job, free_port

import tokenmill

SETTINGS = """
    hardware=cpu skip_jax_distributed_system=true run_name=run jax_cache_dir=
    enable_goodput_recording=false monitor_goodput=false monitor_step_time_deviation=false
    enable_gcp_goodput_metrics=false enable_gcp_step_deviation_metrics=false
    enable_tensorboard=false async_checkpointing=false checkpoint_period=1
    base_emb_dim=16 base_mlp_dim=16 base_num_decoder_layers=1 base_num_query_heads=2
    base_num_kv_heads=2 head_dim=8 attention=dot_product dtype=float32
    learning_rate=0.01 learning_rate_schedule_steps=6
"""
FIRST_STAGE = {"vocab_size": 260, "max_target_length": 32, "per_device_batch_size": 4, "steps": 4}


def loader_of(cache, **options):
    stages = [
        tokenmill.Stage(cache, seq_len=32, steps=4),
        tokenmill.Stage(cache, seq_len=64, steps=2),
    ]
    usual = {"global_batch_size": 4, "layout": "shifted", "transforms": [tokenmill.Goldfish()]}
    return tokenmill.Loader(stages, **usual | options)


def run(folder, loader, validation=None, **settings):
    """The metrics that MaxText logs, and the inputs that its loop drew."""
    import maxtext
    from maxtext.common.data_loader import DataLoader

    Path(folder).mkdir(exist_ok=True)
    metrics, drawn, draw = Path(folder, "metrics.txt"), [], DataLoader.load_next_batch
    settings = FIRST_STAGE | settings | {"base_output_directory": folder, "metrics_file": metrics}
    arguments = [f"{maxtext.__path__[0]}/configs/base.yml", *SETTINGS.split()]

    def watched(self, **others):
        batch = draw(self, **others)
        drawn.append(np.asarray(batch["inputs"].addressable_data(0)).tolist())
        return batch

    with mock.patch.object(DataLoader, "load_next_batch", watched):
        arguments += [f"{key}={value}" for key, value in settings.items()]
        tokenmill.integrations.maxtext.train(loader, arguments, validation=validation)
    lines = metrics.read_text().splitlines() if jax.process_index() == 0 else []
    return [json.loads(line) for line in lines], drawn


def logged(metrics, key="learning/loss"):
    return {int(each["step"]): each[key] for each in metrics if key in each}


def inputs_of(loader):
    return [batch["inputs"].tolist() for batch in loader]


@pytest.fixture(scope="module")
def straight(prose, tmp_path_factory):
    return run(tmp_path_factory.mktemp("straight"), loader_of(prose))


def scored(loader):
    return [np.count_nonzero(batch["targets_segmentation"]) for batch in loader]


def test_it_trains_on_the_batches_and_scores_their_targets(prose, straight):
    metrics, drawn = straight
    assert drawn == inputs_of(loader_of(prose))[:4]
    assert list(logged(metrics, "learning/total_weights").values()) == scored(loader_of(prose))[:4]


def test_it_resumes_and_goes_on_into_a_stage_of_another_shape(prose, straight, tmp_path):
    rows = {"seq_len": 32, "global_batch_size": 4, "layout": "shifted", "packing": "split"}
    held_out = tokenmill.Loader(prose, **rows, split="validation")
    whole = sum(scored(tokenmill.Loader(prose, **rows, split="validation", drop_last=False)))
    assert whole > sum(scored(copy.copy(held_out)))
    metrics, _ = run(tmp_path, loader_of(prose), held_out, steps=2, eval_interval=1)
    second = [each for each in metrics if "eval/total_loss" in each][-1]
    assert (second["step"], second["eval/total_weights"]) == (1, whole)

    with pytest.raises(tokenmill.TokenmillError, match="seed was 0"):
        run(tmp_path, loader_of(prose, seed=1))
    metrics, drawn = run(tmp_path, loader_of(prose))
    assert drawn == straight[1][2:]
    assert [logged(metrics)[step] for step in (2, 3)] == list(logged(straight[0]).values())[2:]
    _, drawn = run(tmp_path, loader_of(prose), steps=6, max_target_length=64)
    assert drawn == inputs_of(loader_of(prose))[4:]


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({"layout": "transformers"}, {}, "shifted"),
        ({"extras": ["source_ids"]}, {}, "extras"),
        ({}, {"vocab_size": 256}, "260 token ids"),
        ({}, {"packing": "false"}, "packing=true"),
        ({}, {"max_segments_per_seq": 2}, "max_pieces=2"),
        ({}, {"dataset_type": "hf"}, "leave dataset_type out"),
        ({}, {"eval_interval": 2}, "validation="),
        ({}, {"steps": 6}, "From step 4 the loader has seq_len=64"),
        ({}, {"per_device_batch_size": 2}, "global_batch_size=4"),
    ],
)
def test_what_is_refused(prose, tmp_path, options, settings, message):
    with pytest.raises(tokenmill.TokenmillError, match=message):
        run(tmp_path, loader_of(prose, **options), **settings)


def test_two_processes_train_as_one_does_and_one_resumes_from_them(prose, straight, tmp_path):
    words = __file__, tmp_path, prose, free_port()
    with Job(*words, 0) as first, Job(*words, 1) as second:
        first.finish(), second.finish()
    (metrics, top), (_, bottom) = (json.loads((tmp_path / f"{n}.json").read_text()) for n in (0, 1))
    assert [a + b for a, b in zip(top, bottom, strict=True)] == straight[1][:2]
    resumed, drawn = run(tmp_path, loader_of(prose))
    assert drawn == straight[1][2:]
    assert logged(metrics) | logged(resumed) == pytest.approx(logged(straight[0]), rel=1e-4)


if __name__ == "__main__":
    folder, cache, port, process = sys.argv[1:]
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        2,
        int(process),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    found = run(folder, loader_of(cache), steps=2, per_device_batch_size=2)
    Path(folder, f"{process}.json").write_text(json.dumps(found))

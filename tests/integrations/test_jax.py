from contextlib import ExitStack

import pytest
from support.training import (
    SHIFTED,
    Job,
    all_plain,
    free_port,
    journals,
    losses_in,
    mixture_of,
    stream_of,
    two_stages,
)

import tokenmill


@pytest.fixture(scope="module")
def notes(prose, tmp_path_factory):
    """From one process with four devices, then from each of two processes with two."""
    found = []
    stream_of(prose.parent)  # writes its files
    for count in (1, 2):
        folder, port = tmp_path_factory.mktemp("jax"), free_port()
        with ExitStack() as stack:
            words = [("-m", "support.jax_job", folder, prose, n, count, port) for n in range(count)]
            for job in [stack.enter_context(Job(*own)) for own in words]:
                job.finish()
        found += journals(folder, count)
    return found


def loader_of(data, **options):
    return tokenmill.Loader(data, **SHIFTED | options)


def test_one_process_and_two_assemble_the_global_batches_under_any_sharding(notes, prose):
    expected = all_plain(loader_of(prose))
    for process in notes:
        assert len(process["shardings"]) == 6
        for name, placed, batches in process["shardings"]:
            assert placed and batches == expected, name


def test_every_kind_of_data_resumes_after_the_last_batch_received(notes, prose):
    sources = prose, mixture_of(prose), stream_of(prose.parent)
    expected = [all_plain(loader_of(source, steps=20)) for source in sources]
    sharded = loader_of(stream_of(prose.parent, shard=True), steps=20)
    halves = [all_plain(sharded.for_rank(rank, 2)) for rank in range(2)]
    joined = [{key: a[key] + b[key] for key in a} for a, b in zip(*halves, strict=True)]
    for process, last in zip(notes, [all_plain(sharded), joined, joined], strict=True):
        assert process["resumed"] == [*expected, last] and process["threads left"] == [0] * 4
    assert "same rows on several processes" in notes[1]["shared"][0]


def test_what_cannot_be_a_global_array_is_refused_at_once(notes):
    for process in notes:
        ramp, varlen, mesh = process["refused"]
        assert "6 rows of 16 tokens does not fit" in ramp
        assert 'Use layout="shifted"' in varlen and "not a Mesh" in mesh


def test_arrays_follow_the_stages_and_a_later_one_that_cannot_fit_is_refused(notes, prose):
    for batches, refused in (process["stages"] for process in notes):
        assert batches == all_plain(
            loader_of(two_stages(prose), steps=None, balance_attention=True)
        )
        assert "4 rows of 33 tokens does not fit" in refused


def test_the_example_learns_the_same_on_one_process_and_two(notes):
    one, two = (losses_in(process["example"][0]) for process in notes[:2])
    assert one[12] < one[1] - 1 and two == pytest.approx(one, abs=3e-4)


def test_a_bare_loader_takes_jaxs_ranks_and_starts_no_backend(notes, prose):
    for process, ranks in zip(notes, [(0, 1), (0, 2), (1, 2)], strict=True):
        assert process["bare"] == all_plain([loader_of(prose).for_rank(*ranks)[0]]) * 2

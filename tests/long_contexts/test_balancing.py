"""`balance_attention` reorders each step's rows, and changes nothing else."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.golden import GOLDEN, digest
from support.rows import joined, listed, numbered, stored, varied
from support.training import stream_of

import tokenmill
from tokenmill import CausalLM, Loader, MaskedLM, Mixture, Source, Stage, TokenmillError

INFILL = tokenmill.FillInTheMiddle(prefix=4, middle=5, suffix=6)


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    """Documents of very different lengths."""
    folder = tmp_path_factory.mktemp("balancing")
    lengths = np.random.RandomState(0).lognormal(2.5, 1.3, 900).astype(int) + 1
    web, code = numbered(lengths.tolist()), numbered(varied(200), first=40_000)
    return [stored(folder, documents, size=50_000) for documents in (web, code)]


def rows_of(batch):
    return list(zip(*listed(batch).values(), strict=True))


def work_of(batch):
    """Each row's sum of squared segment lengths: the odd numbers up to 2n - 1 add up to n²."""
    return (2 * batch["position_ids"] + 1).sum(axis=1).tolist()


def twin(work):
    """The order, by the rule in the manual."""
    groups = [[row] for row in range(len(work))]
    while len(groups) > 1:
        size = next(n for n in range(2, len(groups) + 1) if len(groups) % n == 0)
        groups.sort(key=lambda group: -sum(work[row] for row in group))
        count = len(groups) // size
        merged = groups[:count]
        for start in range(count, len(groups), count):
            merged.sort(key=lambda group: sum(work[row] for row in group))
            merged = [a + b for a, b in zip(merged, groups[start:], strict=False)]
        groups = merged
    return groups[0]


@given(
    size=st.sampled_from([1, 2, 7, 8, 12, 18]),
    packing=st.sampled_from(["concat", "best_fit", "split", INFILL]),
    mixed=st.booleans(),
    objective=st.sampled_from([CausalLM(), CausalLM(isolate_documents=False), MaskedLM()]),
    data=st.data(),
)
def test_a_step_keeps_its_rows_in_the_twins_order_on_any_ranks(
    caches, size, packing, mixed, objective, data
):
    objective = CausalLM() if packing is INFILL else objective
    sources = {"web": caches[0], "code": Source(caches[1], packing="best_fit")}
    source = Mixture(sources, {"web": 2, "code": 1}) if mixed else caches[1]
    options = {"seq_len": 64, "global_batch_size": size, "packing": packing, "objective": objective}
    options |= {"steps": 5} if mixed else {"drop_last": False}
    options["extras"] = ["document_ids", "source_ids"]
    plain, balanced = (Loader(source, **options, balance_attention=b) for b in (False, True))
    world_size = data.draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0]))
    ranks = [balanced.for_rank(rank, world_size) for rank in range(world_size)]
    step = data.draw(st.sampled_from([0, 1, -1]))
    order = twin(work_of(plain[step]))
    assert rows_of(joined(each[step] for each in ranks)) == [rows_of(plain[step])[i] for i in order]
    traced = [row for each in ranks for row in each.trace(step)]
    assert traced == [plain.trace(step)[i] for i in order]
    assert listed(list(ranks[-1])[step]) == listed(ranks[-1][step])
    assert balanced.state_dict() == plain.state_dict()


@pytest.mark.parametrize("world_size", [2, 4, 8])
def test_the_slowest_rank_is_near_the_mean(caches, world_size):
    def slowest(**options):
        loader = Loader(caches[0], seq_len=64, global_batch_size=64, steps=20, **options)
        work = np.array([work_of(batch) for batch in loader]).reshape(20, world_size, -1).sum(2)
        return (work.max(axis=1) / work.mean(axis=1)).mean()

    assert slowest(balance_attention=True) < 1.03 < slowest()


def test_one_stage_is_balanced_and_find_follows(caches):
    long = {"seq_len": 64, "global_batch_size": 8, "steps": 6}
    first = Stage(caches[0], seq_len=16, global_batch_size=8, steps=3)
    plain, loader = (
        Loader([first, Stage(caches[0], **long, balance_attention=b)]) for b in (None, True)
    )
    same = [listed(a) == listed(b) for a, b in zip(plain, loader, strict=True)]
    assert same == [True] * 3 + [False] * 6
    uses = {}
    for step in range(len(loader)):
        for row, pieces in enumerate(loader.trace(step)):
            for document in {piece.document for piece in pieces}:
                uses.setdefault(document, []).append((step, row))
    assert {document: loader.find(document) for document in uses} == uses


@pytest.mark.parametrize("layout", ["varlen", "shifted"])
def test_every_layout_has_the_same_order(caches, layout):
    options = {"seq_len": 64, "global_batch_size": 8, "balance_attention": True}
    batch = Loader(caches[0], **options, layout=layout)[3]
    ids = batch["inputs" if layout == "shifted" else "input_ids"].reshape(8, 64)
    assert ids.tolist() == Loader(caches[0], **options)[3]["input_ids"].tolist()


@pytest.mark.filterwarnings("ignore:The loop has waited")
def test_a_stream_is_balanced_unless_it_is_sharded(tmp_path):
    options = {"seq_len": 256, "global_batch_size": 8, "drop_last": False}
    plain = list(Loader(stream_of(tmp_path), **options))
    half = Loader(stream_of(tmp_path), **options, balance_attention=True, rank=1, world_size=2)
    expected = [[rows_of(batch)[i] for i in twin(work_of(batch))[4:]] for batch in plain]
    assert [rows_of(batch) for batch in half] == expected
    with pytest.raises(TokenmillError, match="shard=True"):
        Loader(stream_of(tmp_path, shard=True), **options, steps=2, balance_attention=True)


def test_a_recipe_takes_the_key(tmp_path):
    cache = GOLDEN / "large"
    keys = f'data = "{cache}"\nseq_len = 64\nglobal_batch_size = 8\n'
    (tmp_path / "run.toml").write_text(keys + "[[stages]]\nbalance_attention = true\n")
    expected = Loader(cache, seq_len=64, global_batch_size=8, balance_attention=True)
    assert listed(tokenmill.load_recipe(tmp_path / "run.toml")[0]) == listed(expected[0])
    with pytest.raises(TokenmillError, match="balance_attention"):
        Loader(cache, seq_len=64, global_batch_size=8, balance_attention="false")


def test_the_order_never_changes():
    options = {"seq_len": 32, "global_batch_size": 12, "steps": 60, "balance_attention": True}
    assert digest(Loader(GOLDEN / "large", **options)) == "b77deb0d401a1327"

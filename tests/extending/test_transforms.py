"""Transforms and objectives from outside the package."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.caches import sentences, write_jsonl
from support.rows import PAD, joined, lengths_around, listed, numbered, stored, varied, whole_run
from support.seeing import command

import tokenmill
from tokenmill import Loader, TokenmillError

PACKINGS = [
    "concat",
    "best_fit",
    "split",
    "truncate",
    tokenmill.Windows(stride=5),
    tokenmill.Concat(drop_cls=True),
]


@pytest.fixture
def cache(tmp_path):
    return stored(tmp_path, numbered(varied(60)))


def noisy(rows):
    rows.scored &= rows.random() < 0.7
    rows.tokens = np.where(rows.random("swap") < 0.2, 7, rows.tokens)


@given(
    lengths=lengths_around(8),
    packing=st.sampled_from(PACKINGS),
    layout=st.sampled_from(["transformers", "shifted"]),
    encoder=st.booleans(),
    isolated=st.booleans(),
)
def test_rows_know_where_each_token_came_from(
    tmp_path, lengths, packing, layout, encoder, isolated
):
    documents = {
        name: numbered(lengths, encoder=encoder, first=first)
        for name, first in {"a": 10, "b": 5000}.items()
    }
    caches = {name: stored(tmp_path, each, encoder=encoder) for name, each in documents.items()}
    steps = []

    def check(rows):
        steps.append(rows.step)
        arrays = rows.tokens, rows.sources, rows.documents, rows.offsets, rows.segments
        for token, source, document, offset, segment in zip(*map(np.ravel, arrays), strict=True):
            assert (document < 0) == (segment == 0) == (token == PAD)
            if offset >= 0:
                assert token == documents[source][document][offset]
            else:
                assert token < 10  # padding, or an added CLS or SEP

    objective = tokenmill.CausalLM(isolate_documents=isolated)
    options = {"packing": packing, "layout": layout, "objective": objective, "steps": 7}
    list(whole_run(tokenmill.Mixture(caches), 8, transforms=[check], **options))
    assert steps == list(range(7))


@pytest.mark.parametrize("layout", ["transformers", "shifted"])
def test_random_edits_are_the_same_on_any_ranks_and_after_a_resume(cache, layout):
    def load(**options):
        options = {"transforms": [noisy], "layout": layout, "steps": 30} | options
        return Loader(cache, seq_len=16, global_batch_size=6, **options)

    straight = load()
    whole = list(straight)
    assert listed(whole[0]) != listed(load(transforms=[])[0])
    straight.seek(11)
    ranks = [load(rank=rank, world_size=3) for rank in range(3)]
    for loader in ranks:
        loader.load_state_dict(straight.state_dict())
    assert [listed(joined(step)) for step in zip(*ranks, strict=True)] == [*map(listed, whole[11:])]


def test_draws_are_even_and_differ_by_transform_name_seed_and_epoch(cache):
    draws = []

    def draw(rows):
        draws.extend([rows.random(), rows.random("other")])

    rows = whole_run(cache, 16).counts().rows
    for seed in (0, 1):
        list(
            whole_run(cache, 16, transforms=[draw] * 2, seed=seed, epochs=2, global_batch_size=rows)
        )
    flat = np.array([each.ravel() for each in draws])
    assert len(flat) == 16 and flat.min() >= 0 and flat.max() < 1 and abs(flat.mean() - 0.5) < 0.01
    assert abs(np.corrcoef(flat) - np.eye(16)).max() < 0.2


def test_every_layout_takes_the_edits_also_for_a_cut_rows_last_target(cache):
    def edit(rows):
        rows.scored = rows.tokens % 3 != 0
        rows.tokens[rows.segments > 0] += 3000

    plain, flat, shifted, unedited = (
        joined(whole_run(cache, 16, layout=layout, transforms=transforms, global_batch_size=1))
        for layout, transforms in [
            ("transformers", [edit]),
            ("transformers", []),
            ("shifted", [edit]),
            ("shifted", []),
        ]
    )
    kept = (flat["labels"] >= 0) & (flat["labels"] % 3 != 0)
    assert (plain["labels"] == np.where(kept, flat["labels"] + 3000, -100)).all()
    kept = (unedited["targets_segmentation"] > 0) & (unedited["targets"] % 3 != 0)
    assert kept[:, -1].any()
    assert (shifted["targets"] == np.where(kept, unedited["targets"] + 3000, PAD)).all()
    assert ((shifted["targets_segmentation"] > 0) == kept).all()
    varlen = whole_run(cache, 16, layout="varlen", transforms=[edit])[0]
    assert (varlen["labels"].ravel() == plain["labels"][:3].ravel()).all()


def test_masks_fall_only_on_scored_tokens(cache):
    def evens(rows):
        rows.scored &= rows.tokens % 2 == 0

    objective = tokenmill.MaskedLM(probability=0.5)
    labels = joined(whole_run(cache, 16, transforms=[evens], objective=objective))["labels"]
    assert (labels >= 0).sum() > 100 and not (labels % 2).any()


def test_padding_cannot_be_scored(cache):
    def everything(rows):
        rows.scored[:] = True

    plain, edited = (
        whole_run(cache, 64, packing="split", transforms=t) for t in ([], [everything])
    )
    assert listed(edited[0]) == listed(plain[0])


def test_a_stream_takes_transforms_and_refuses_document_numbers():
    def load(transform):
        stream = tokenmill.Stream(sentences(50), tokenizer="bytes")
        return next(iter(whole_run(stream, 32, transforms=[transform])))

    assert (load(lambda rows: rows.tokens.fill(5))["input_ids"] == 5).all()
    with pytest.raises(TokenmillError, match="A stream's documents have no numbers"):
        load(lambda rows: rows.documents)


def test_a_loader_with_a_lambda_pickles(cache):
    loader = whole_run(cache, 16, transforms=[lambda rows: rows.tokens.fill(5)])
    assert listed(pickle.loads(pickle.dumps(loader))[2]) == listed(loader[2])


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        (noisy, "must be a list"),
        ([3], "must be a list"),
        (["noisy"], "There is no transform 'noisy'"),
        ([lambda rows: rows.tokens + 1], "returned a ndarray"),
        ([lambda rows: rows.tokens.fill(-100)], "set rows.scored"),
    ],
)
def test_a_mistaken_transform_is_named(cache, transforms, message):
    with pytest.raises(TokenmillError, match=message):
        whole_run(cache, 16, transforms=transforms)[0]


class NextToken(tokenmill.Objective):
    def __call__(self, rows):
        labels = np.where(rows.scored & (rows.positions > 0), rows.tokens, -100)
        return {"input_ids": rows.tokens, "labels": labels}


class Halves(tokenmill.Objective):
    def __call__(self, rows):
        return {"input_ids": rows.tokens[:, :10], "labels": rows.labels()[:, 10:]}


@pytest.mark.parametrize("layout", ["transformers", "varlen", "shifted"])
@pytest.mark.parametrize("packing", PACKINGS)
def test_an_outside_objective_can_equal_the_built_in_one(cache, packing, layout):
    ours, theirs = (
        whole_run(cache, 16, packing=packing, layout=layout, objective=objective)
        for objective in (None, NextToken())
    )
    assert list(map(listed, theirs)) == list(map(listed, ours))


def test_an_objective_may_give_other_shapes(cache):
    batch, rows = whole_run(cache, 16, objective=Halves())[0], whole_run(cache, 16)[0]["input_ids"]
    assert listed(batch) == listed({"input_ids": rows[:, :10], "labels": rows[:, 10:]})
    for layout in ("varlen", "shifted"):
        with pytest.raises(TokenmillError, match="only layout='transformers'"):
            whole_run(cache, 16, objective=Halves(), layout=layout)[0]


@pytest.fixture
def recipe(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ["abcdefghijklmno"] * 4)
    tokenmill.build(tmp_path / "a.jsonl", tmp_path / "cache", tokenizer="bytes", progress=False)
    (tmp_path / "mine.py").write_text(
        "import pathlib, tokenmill\n"
        "pathlib.Path(__file__).with_name('ran').touch()\n"
        "def upper(rows, first):\n"
        "    rows.tokens[:, :first] -= 32\n"
        "    rows.scored[:, 5:7] = False\n"
        "class Halves(tokenmill.Objective):\n"
        "    def __call__(self, rows):\n"
        "        return {'input_ids': rows.tokens[:, :3], 'labels': rows.tokens[:, 12:15]}\n"
    )
    (tmp_path / "run.toml").write_text(
        'data = "cache"\nseq_len = 16\nglobal_batch_size = 1\n'
        'transforms = [{name = "mine.py:upper", first = 3}]\n'
    )
    return tmp_path / "run.toml"


def test_a_recipe_runs_code_only_if_allowed(recipe):
    with pytest.raises(TokenmillError, match=r"Python code.*allow.code"):
        tokenmill.load_recipe(recipe)
    assert not recipe.with_name("ran").exists()
    loader = pickle.loads(pickle.dumps(tokenmill.load_recipe(recipe, allow_code=True)))
    assert bytes(loader[0]["input_ids"][0, :5].tolist()) == b"ABCde"


def test_show_displays_what_the_code_made(recipe):
    assert "⟨A⟩BCde⟨fg⟩hij" in command("show", recipe, "--allow-code")
    objective = f"{recipe.with_name('mine.py')}:Halves"
    shown = command("show", recipe, "--allow-code", "--objective", objective)
    assert "┌ input_ids\n│ ABC\n┌ labels\n│ mno" in shown


@pytest.mark.parametrize("layout", ["transformers", "shifted"])
def test_rows_give_the_lengths_and_starts_that_trace_gives(cache, layout):
    seen = []
    options = {"seq_len": 16, "global_batch_size": 4, "packing": "best_fit", "layout": layout}
    loader = Loader(cache, transforms=[seen.append], **options)
    for step in range(len(loader)):
        loader[step]
        rows, traced = seen[-1], loader.trace(step)
        starts = [
            number * rows.tokens.shape[1] + sum(piece.length for piece in row[:index])
            for number, row in enumerate(traced)
            for index in range(len(row))
        ]
        assert rows.piece_starts.tolist() == starts
        assert rows.lengths.clip(max=16).tolist() == [sum(p.length for p in row) for row in traced]
        assert set(starts) <= set(rows.segment_starts.tolist())


class Backwards(tokenmill.Objective):
    def __init__(self, origins=5):
        self.origins = origins

    def __call__(self, rows):
        places = np.arange(rows.tokens.size).reshape(rows.tokens.shape)[:, ::-1]
        rows.set_label_origins(places[:, : self.origins])
        return {"input_ids": rows.tokens, "labels": rows.labels().take(places[:, :5])}

    def check_context(self, context):
        if context.seq_len < 5:
            raise ValueError("too short")


def test_an_objective_that_moves_its_labels_can_have_extras(cache):
    options = {"seq_len": 16, "global_batch_size": 4, "extras": ["document_ids"]}
    loader = Loader(cache, objective=Backwards(), shuffle=False, **options)
    documents = [[p.document for p in row for _ in range(p.length)] for row in loader.trace(0)]
    assert loader[0]["document_ids"].tolist() == [row[::-1][:5] for row in documents]
    with pytest.raises(TokenmillError, match="Backwards set label origins of the shape"):
        Loader(cache, objective=Backwards(origins=4), **options)[0]
    with pytest.raises(ValueError, match="too short"):
        Loader(cache, objective=Backwards(), seq_len=4, global_batch_size=4)

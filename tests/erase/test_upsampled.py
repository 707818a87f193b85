"""An upsampled view is fitted to values that an erasure takes, and must keep its order too."""

import json

import pytest
from support.erasing import batches, built, erase, new_machine, records, traces_of

import tokenmill
from tokenmill import Exclude, Loader, TokenmillError

ROWS = records(300)
SHAPE = "seq_len = 64\nglobal_batch_size = 8\n"
WEB = '[sources.web]\npath = "web"\ngroups = "topic"\nupsample = "percentile"\n'
RECIPES = {
    "one view": 'data = "web"\nwhere = "score > 0.1"\n'
    'upsample = {percentile = "percentile", tokens = "20K"}\n',
    "groups": f"steps = 40\n{WEB}weights = {{a = 2, b = 1}}\n",
    "stages": f"{WEB}weights = {{a = 2, b = 1}}\n[[stages]]\nsteps = 25\n[[stages]]\nsteps = 15\n",
    "a rule": f'steps = 40\n{WEB}weights = {{name = "temperature", temperature = 2}}\n',
}


@pytest.fixture
def web(tmp_path, monkeypatch):
    new_machine(monkeypatch, tmp_path)
    percentile = tokenmill.Percentile("score", by="topic")
    return tokenmill.annotate(built(tmp_path / "web", ROWS), percentile, workers=1, progress=False)


@pytest.mark.parametrize(
    ("name", "known"),
    [(name, True) for name in RECIPES] + [(name, False) for name in RECIPES if name != "a rule"],
)
def test_every_other_token_keeps_its_place(web, tmp_path, monkeypatch, name, known):
    """Either `erase` sees the run's indexes, or only the run's state is left of them."""
    gone = [*web.where("percentile > 0.9").documents[::4].tolist(), 0, 1]
    (recipe := tmp_path / "run.toml").write_text(SHAPE + RECIPES[name])
    state = json.loads(json.dumps(tokenmill.load_recipe(recipe).state_dict()))
    excluded = {"transforms": [{"name": "exclude", "documents": gone, "cache": web.fingerprint}]}
    expected = batches(tokenmill.load_recipe(recipe, overrides=excluded))
    for some in (gone[:3], gone[3:]):
        if not known:
            new_machine(monkeypatch, tmp_path)
        erase(tmp_path / "web", some)
    assert not traces_of(ROWS[gone[0]], tmp_path / "web")

    new_machine(monkeypatch, tmp_path)
    loader = tokenmill.load_recipe(recipe)
    if not known:
        assert batches(loader) != expected
        loader.load_state_dict(state)
    assert batches(loader) == expected


def test_a_state_does_not_hide_another_budget(web, tmp_path, monkeypatch):
    def loader(tokens, **options):
        view = tokenmill.open_cache(tmp_path / "web").upsample("percentile", tokens=tokens)
        return Loader(view, seq_len=64, global_batch_size=8, **options)

    state, expected = loader("20K").state_dict(), batches(loader("20K", transforms=[Exclude([5])]))
    new_machine(monkeypatch, tmp_path)
    erase(tmp_path / "web", [5])
    (resumed := loader("20K")).load_state_dict(state)
    assert batches(resumed) == expected
    with pytest.raises(TokenmillError, match="saved with other documents"):
        loader("15K").load_state_dict(state)


def test_later_percentiles_leave_erased_documents_out(web, tmp_path):
    erase(tmp_path / "web", "score > 0.5")
    web = tokenmill.annotate(tmp_path / "web", {"p": tokenmill.Percentile("tokens")}, workers=1)
    places = web.attributes("p").column(0).to_pylist()
    assert [place is None for place in places] == [row["score"] > 0.5 for row in ROWS]
    assert max(filter(None, places)) > 0.98


@pytest.mark.parametrize("in_union", [False, True])
def test_a_loaders_index_folder_has_the_curves(web, tmp_path, monkeypatch, in_union):
    def loader(**options):
        view = tokenmill.open_cache(tmp_path / "web").upsample("percentile", tokens="20K")
        data = tokenmill.open_cache([other, view]) if in_union else view
        return Loader(data, seq_len=64, global_batch_size=8, **options)

    other, gone = built(tmp_path / "other", records(20, 5)), list(range(0, 300, 9))
    expected = batches(
        loader(index_dir=tmp_path / "indexes", transforms=[Exclude(gone, cache=web)])
    )
    new_machine(monkeypatch, tmp_path)
    erase(tmp_path / "web", gone, index_dir=tmp_path / "indexes")
    new_machine(monkeypatch, tmp_path)
    assert batches(loader()) == expected

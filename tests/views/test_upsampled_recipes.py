"""The recipe keys `groups` and `upsample`, on a cache of 24 topics in 387 cells of quality."""

import json

import numpy as np
import pytest
from support.caches import cache_of
from support.seeing import command

import tokenmill
from tokenmill import TokenmillError

TOPICS = [f"t{number:02}" for number in range(24)]
SIZES = np.array([300 + number * 7 % 24 * 60 for number in range(24)])  # in documents
# The passes that a run of 0.45 of the cache makes over the topics range from few to many.
WEIGHTS = SIZES * np.array([0.02, 0.2, 0.5, 0.3, 0.8, 0.1, 0.4, 0.6] * 2 + [2.3, 1.7, *[0.25] * 6])
TABLE = ", ".join(f"{name} = {weight:g}" for name, weight in zip(TOPICS, WEIGHTS, strict=True))
WEB = 'path = "web"\ngroups = "topic"\nupsample = "percentile"\n'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each document's tokens are its number. Better documents are longer."""
    folder, random = tmp_path_factory.mktemp("topics"), np.random.RandomState(0)
    topics = random.permutation(np.arange(24).repeat(SIZES))
    cells = random.randint(0, 16 + (topics < 3))
    assert len({*zip(topics, cells, strict=True)}) == 387
    lengths = random.randint(4, 20 + cells)
    web = cache_of(folder / "web", [np.full(n, at) for at, n in enumerate(lengths)])
    cache_of(folder / "code", [np.full(30, 65_000)] * 3000)
    tokenmill.annotate(web, {"topic": np.array(TOPICS)[topics], "cell": cells}, progress=False)
    tokenmill.annotate(web, tokenmill.Percentile("cell", by="topic"), workers=1, progress=False)
    return folder


def recipe(folder, text):
    (path := folder / "run.toml").write_text(f"seq_len = 64\nglobal_batch_size = 32\n{text}")
    return path


def served(loader, web):
    """The tokens that a run serves of each topic, and how often it serves each document."""
    ids = np.concatenate([batch["input_ids"][batch["labels"] >= 0] for batch in loader])
    table = web.attributes(["topic", "tokens"])
    tokens = np.bincount(ids, minlength=2**16)[: len(web)]
    topics = np.searchsorted(TOPICS, table["topic"].to_pylist())
    return np.bincount(topics, tokens), tokens / table["tokens"].to_numpy()


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_a_short_recipe_meets_its_budget_its_weights_and_its_cap(folder, packing):
    path = recipe(
        folder,
        f'tokens = "256K"\npacking = "{packing}"\nweights = {{web = 0.8, code = 0.2}}\n'
        f'[sources]\ncode = "code"\n[sources.web]\n{WEB}weights = {{{TABLE}}}\n',
    )
    loader, web = tokenmill.load_recipe(path), tokenmill.open_cache(folder / "web")
    by_topic, times = served(loader, web)
    assert by_topic.sum() == pytest.approx(0.8 * 256_000, rel=0.1)  # less what is not scored
    assert by_topic / by_topic.sum() == pytest.approx(WEIGHTS / WEIGHTS.sum(), rel=0.02, abs=5e-4)
    places = web.attributes("percentile").column(0).to_numpy()
    assert 6 < times.max() <= 7 and not times[places < 0.4].any()
    means = [times[places // 0.1 == tenth].mean() for tenth in range(4, 10)]
    assert means == sorted(means)
    usage = loader.usage()
    assert max(usage[f"web/{name}"].epochs for name in TOPICS) <= 1
    assert usage["web"].rows == pytest.approx(0.8 * 4000, rel=0.03)
    if packing == "concat":
        assert usage["web/t16"].epochs > 0.99


def test_a_given_budget_is_divided_by_weight_as_in_python(folder):
    text = 'steps = 5\ndata = "web"\ngroups = "topic"\nwhere = "cell != 9"\n'
    text += 'weights = {name = "temperature", temperature = 2}\n'
    text += 'upsample = {percentile = "percentile", tokens = "100K", drop = 0.5, max_repeats = 3}\n'
    loader = tokenmill.load_recipe(recipe(folder, text))
    groups = tokenmill.open_cache(folder / "web").where("cell != 9").groups("topic")
    weights = tokenmill.Temperature(2).weights({n: g.num_tokens for n, g in groups.items()})
    budgets = {n: int(np.ceil(1e5 * w / sum(weights.values()))) for n, w in weights.items()}
    views = {
        name: group.upsample("percentile", tokens=budgets[name], drop=0.5, max_repeats=3)
        for name, group in groups.items()
    }
    twin = tokenmill.Loader(
        tokenmill.Mixture(views, weights), seq_len=64, global_batch_size=32, steps=5
    )
    assert [b["input_ids"].tolist() for b in loader] == [b["input_ids"].tolist() for b in twin]


@pytest.mark.parametrize(
    "source",
    [WEB, WEB + 'weights = {name = "unimax", max_epochs = 2}\n', WEB.replace("groups", "#")],
)
def test_stages_share_one_budget_and_a_state_can_be_looked_at(folder, source):
    stages = "[[stages]]\nsteps = 200\n[[stages]]\nsteps = 150\nglobal_batch_size = 16\n"
    path = recipe(folder, f"[sources.web]\n{source}{stages}")
    loader = tokenmill.load_recipe(path)
    _, times = served(loader, tokenmill.open_cache(folder / "web"))
    assert 5 < times.max() <= 7
    usage = loader.usage()
    for rows, epochs in [usage[name] for name in usage if "/" in name] or [usage["web"]]:
        assert 0 <= rows / epochs - rows < 6 + 0.003 * rows  # two spare rows for each stage
    loader.seek(210)
    (state := folder / "state.json").write_text(json.dumps(loader.state_dict()))
    assert command("show", path, "--state", state, "--step", 205)


def test_flags_group_and_upsample_a_cache(folder):
    flags = "--seq-len", 64, "--global-batch-size", 32, "--steps", 100, "--json"
    more = "--groups", "topic", "--upsample", '{percentile = "percentile", max_repeats = 2}'
    sources = json.loads(command("plan", folder / "web", *flags, *more))["sources"]
    assert list(sources) == TOPICS
    assert all(1 < each["documents"] / each["distinct_documents"] < 2 for each in sources.values())
    assert all("max_repeats=2" in each["view"] and each["epochs"] <= 1 for each in sources.values())


def test_a_tiny_group_and_one_without_weight_stop_no_run(folder):
    text = 'steps = 20\ndata = "web"\nupsample = "percentile"\n'
    text += "groups = \"CASE WHEN percentile < 0.1 THEN 'worst' ELSE 'rest' END\"\n"
    loader = tokenmill.load_recipe(recipe(folder, text + "weights = {worst = 0, rest = 1}"))
    assert list(loader.usage()) == ["rest"]
    with pytest.raises(TokenmillError, match=r"of the group 'worst'\. The most is 0"):
        tokenmill.load_recipe(recipe(folder, text))


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (f"epochs = inf\n[sources.web]\n{WEB}", "the run has no steps or tokens"),
        (f"steps = 9000\n[sources.web]\n{WEB}", "of the group 't00'. The most is"),
        (f'steps = 9\n[sources]\ncode = "code"\n[sources.web]\n{WEB}', "weights as numbers"),
        (f"steps = 9\n[sources.web]\n{WEB}epochs = 2", "depends on its size"),
        (f'steps = 9\npacking = "truncate"\n[sources.web]\n{WEB}', "leaves tokens out"),
        (f"steps = 9\n[sources.web]\n{WEB}weights = {{t99 = 1}}", "'t99', which is not a source"),
        (f"steps = 9\n[sources.web]\n{WEB}repeat = 2", "repeats some already"),
        ('groups = "topic"\n[sources]\nweb = "web"', "Move it into a source with a path"),
        ('data = "web"\nupsample = {tokens = 5}', "needs percentile"),
        ('data = "web"\ntakes = 1', "There is no key 'takes'"),
    ],
)
def test_mistakes_are_refused(folder, text, problem):
    with pytest.raises(TokenmillError, match=problem):
        tokenmill.load_recipe(recipe(folder, text))


def test_a_default_budget_survives_a_shorter_run_and_says_how_to_lengthen_one(folder):
    (path := folder / "budget.toml").write_text(
        'seq_len = 64\nglobal_batch_size = 8\n[sources.web]\npath = "web"\n'
        'upsample = "percentile"\n[[stages]]\nsteps = 60\n'
    )
    loader = tokenmill.load_recipe(path)
    loader.seek(20)
    web = {"path": "web", "upsample": {"percentile": "percentile", "tokens": "20K"}}
    added = {"steps": 30, "sources": {"web": web}}
    for stages in [{"steps": 30}], [{"steps": 60}, added]:
        resumed = tokenmill.load_recipe(path, overrides={"stages": stages})
        resumed.load_state_dict(loader.state_dict())
        assert [resumed.trace(step) for step in range(30)] == [loader.trace(n) for n in range(30)]
    longer = tokenmill.load_recipe(path, overrides={"stages.1.steps": 90})
    with pytest.raises(TokenmillError, match=r"upsampled to 30,\d{3} tokens.*add a Stage"):
        longer.load_state_dict(loader.state_dict())


def test_a_default_budget_resumes_with_another_batch_size(folder):
    path = recipe(folder, 'data = "web"\nupsample = "percentile"\ntokens = "64K"\n')
    loader = tokenmill.load_recipe(path)
    loader.seek(10)
    resumed = tokenmill.load_recipe(path, overrides={"global_batch_size": 96})
    resumed.load_state_dict(loader.state_dict())
    assert resumed.trace(10) == [row for step in (10, 11, 12) for row in loader.trace(step)]


def test_stages_may_not_upsample_different_views_of_one_cache(folder):
    stages = '[[stages]]\nsteps = 20\n[[stages]]\nsteps = 10\nwhere = "percentile > 0.7"\n'
    with pytest.raises(TokenmillError, match="different views of one cache"):
        tokenmill.load_recipe(recipe(folder, f'data = "web"\nupsample = "percentile"\n{stages}'))


@pytest.mark.parametrize("above", ["", "[sources.all]\nepochs = 1\n"])
def test_an_epoch_of_upsampled_groups_is_one_pass_over_each(folder, above):
    table = f"{above}[sources.all.sources.web]\n" if above else "[sources.web]\nepochs = 1\n"
    table += f'path = "web"\ngroups = "topic"\nweights = {{{TABLE}}}\n'
    table += 'upsample = {percentile = "percentile", tokens = "200K"}\n'
    path = recipe(folder, f'steps = 120\n[sources]\ncode = "code"\n{table}')
    usage = tokenmill.load_recipe(path).usage()
    assert [each.epochs for name, each in usage.items() if name[-3:] in TOPICS] == [1] * 24

"""`prepare_recipe` gives what the jobs give, does only what is missing, and checks first."""

import json
import os
import shutil
import signal
import tomllib

import numpy as np
import pytest
from support.caches import sentences, snapshot, texts_of
from support.commands import run, start, wait_until
from support.rows import listed

import tokenmill
from tokenmill import TokenmillError, load_recipe, open_cache, prepare_recipe

RECIPE = """
seq_len = 32
global_batch_size = 4
steps = 10
weights = {web = 3, books = 1}

[sources]
web = {path = "best", where = "NOT contaminated"}
books = "books"

[caches]
tokenizer = "bytes"

[caches.best]
command = "reorder"
source = "web"
by = "rank"
where = "NOT duplicate"

[caches.web]
source = "raw/web"
fields = ["id", "score"]
annotate = [
    "near_duplicates",
    {name = "contamination", sets = "evals", min_words = 4},
    {file = "ranks.jsonl", on = "id"},
]

[caches.books]
each = "raw/books/*"
clean = ["lowercase"]
annotate = [{name = "near_duplicates", as = "books"}]
"""
WEB = [f"{text} {text} number {n}" for n, text in enumerate(sentences(40))]
WEB.append(WEB[0])


def write_records(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_books(folder, name, seed):
    write_records(folder / f"raw/books/{name}/0.jsonl", [{"text": t} for t in sentences(20, seed)])


def write_project(folder):
    records = [{"text": text, "id": f"w{n}", "score": n % 4} for n, text in enumerate(WEB)]
    write_records(folder / "raw/web/0.jsonl", records)
    write_records(folder / "ranks.jsonl", [{"id": f"w{n}", "rank": -n} for n in range(len(WEB))])
    write_records(folder / "evals/quiz.jsonl", [{"text": WEB[7]}])
    write_books(folder, "poems", 1)
    write_books(folder, "plays", 2)
    (folder / "run.toml").write_text(RECIPE)
    return folder / "run.toml"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    prepare_recipe(path := write_project(tmp_path_factory.mktemp("made")), workers=1)
    return path


@pytest.fixture
def prepared(made, tmp_path):
    """A copy of the prepared project, whose files this machine has compared."""
    path = shutil.copytree(made.parent, tmp_path / "copy") / "run.toml"
    prepare_recipe(path, workers=1)
    return path


def waiting(path, **options):
    found = prepare_recipe(path, dry_run=True, **options)
    return {each.step.partition(" (")[0]: each[1:] for each in found if each.status != "done"}


def test_it_gives_what_the_jobs_give(made, tmp_path):
    raw = made.parent
    web = tokenmill.build(
        raw / "raw/web", tmp_path / "w", tokenizer="bytes", fields=["id", "score"]
    )
    tokenmill.annotate(web, tokenmill.NearDuplicates())
    tokenmill.annotate(web, tokenmill.Contamination(raw / "evals", min_words=4))
    tokenmill.annotate(web, raw / "ranks.jsonl", on="id")
    best = tokenmill.reorder(web, tmp_path / "b", by="rank", where="NOT duplicate")
    books = [
        tokenmill.build(
            raw / "raw/books" / name, tmp_path / name, tokenizer="bytes", clean="lowercase"
        )
        for name in ("plays", "poems")
    ]
    sources = {"web": best.where("NOT contaminated"), "books": open_cache(books)}
    mixture = tokenmill.Mixture(sources, {"web": 3, "books": 1})
    expected = tokenmill.Loader(mixture, seq_len=32, global_batch_size=4, steps=10)
    assert [listed(each) for each in load_recipe(made)] == [listed(each) for each in expected]
    assert texts_of(open_cache(raw / "caches/best"))[0] == WEB[39]
    assert "books_duplicate" in open_cache(raw / "caches/books/poems").attributes().schema.names
    run("verify", raw / "caches/web")


def test_a_second_run_calls_no_job(prepared, capfd):
    before = snapshot(prepared.parent)
    capfd.readouterr()
    assert {each.status for each in prepare_recipe(prepared)} == {"done"}
    assert capfd.readouterr().err == "8 of 8 steps are done.\n"
    assert snapshot(prepared.parent) == before


def test_a_moved_project_loads_without_its_raw_text(made, tmp_path):
    shutil.copytree(made.parent / "caches", tmp_path / "caches")
    path = shutil.copy(made, tmp_path)
    assert listed(load_recipe(path)[3]) == listed(load_recipe(made)[3])
    assert waiting(path) == {}
    stamps = b"".join(each.read_bytes() for each in tmp_path.rglob("prepared/*"))
    assert stamps and os.fsencode(made.parent) not in stamps


def test_loading_starts_no_build(tmp_path):
    with pytest.raises(TokenmillError, match=r"has not been made. Run `tokenmill prepare .*run"):
        load_recipe(write_project(tmp_path))
    assert "8 steps" in run("prepare", tmp_path / "run.toml", "--dry-run").stdout
    assert not (tmp_path / "caches").exists()


def test_a_changed_setting_is_named_and_needs_overwrite(prepared):
    change = {"overrides": {"caches.web.clean": ["min-length:150"]}}
    before = snapshot(prepared.parent)
    assert waiting(prepared, **change) == {
        "caches.web": ("stale", "clean was not set and is now ['min-length:150']"),
        **{f"caches.web.annotate.{n}": ("stale", "it follows caches.web") for n in (1, 2, 3)},
        "caches.best": ("stale", "the settings of caches.web have changed"),
    }
    with pytest.raises(TokenmillError, match=r"caches\.best is stale.*tokenmill prepare"):
        load_recipe(prepared, **change)
    with pytest.raises(TokenmillError, match=r"caches\.web.*overwrite=True"):
        prepare_recipe(prepared, **change)
    assert snapshot(prepared.parent) == before

    books = snapshot(prepared.parent / "caches/books")
    change["overrides"]["caches.web.annotate.3"] = {"file": "few.jsonl", "on": "id"}
    kept = [n for n, text in enumerate(WEB) if len(text) >= 150]
    write_records(prepared.parent / "few.jsonl", [{"id": f"w{n}", "rank": n} for n in kept])
    prepare_recipe(prepared, overwrite=True, workers=1, **change)
    assert texts_of(open_cache(prepared.parent / "caches/best")) == list(
        dict.fromkeys(WEB[n] for n in kept)
    )
    assert waiting(prepared, **change) == {}
    assert snapshot(prepared.parent / "caches/books") == books
    with pytest.raises(TokenmillError, match="is stale"):
        load_recipe(prepared)


def test_a_changed_file_is_noticed_and_a_touched_one_replaces_nothing(prepared):
    quiz = prepared.parent / "evals/quiz.jsonl"
    os.utime(quiz, (1, 1))
    assert "quiz.jsonl has another size or date" in waiting(prepared)["caches.web.annotate.2"][1]
    prepare_recipe(prepared, workers=1)
    assert waiting(prepared) == {}

    write_records(quiz, [{"text": WEB[9]}])
    assert list(waiting(prepared)) == ["caches.web.annotate.2", "caches.best"]
    with pytest.raises(TokenmillError, match="overwrite=True"):
        prepare_recipe(prepared, workers=1)
    prepare_recipe(prepared, overwrite=True, workers=1)
    assert texts_of(open_cache(prepared.parent / "caches/best").where("contaminated")) == [WEB[9]]


def test_an_attribute_that_was_replaced_by_hand_is_noticed(prepared):
    web = prepared.parent / "caches/web"
    tokenmill.annotate(web, tokenmill.NearDuplicates(ngram=2), overwrite=True)
    assert list(waiting(prepared)) == ["caches.web.annotate.1", "caches.best"]


def test_overwrite_keeps_attributes_that_no_recipe_made(prepared):
    web = prepared.parent / "caches/web"
    tokenmill.annotate(web, {"costly": list(range(len(WEB)))})
    with pytest.raises(TokenmillError, match="would lose the attributes"):
        prepare_recipe(prepared, overrides={"caches.web.clean": "lowercase"}, overwrite=True)
    assert len(open_cache(web).where("costly > 30 AND NOT duplicate")) == 9


def test_a_new_folder_is_added_and_a_lost_one_is_not_dropped(prepared):
    sources = {"overrides": {"sources.books": {"sources": "books"}}}
    write_books(prepared.parent, "tales", 1)
    assert load_recipe(prepared, **sources).source_names == ("books/plays", "books/poems", "web")
    assert list(waiting(prepared)) == ["caches.books/tales", "caches.books.annotate.1"]
    other = {"caches.books.annotate.1.ngram": 3}
    with pytest.raises(TokenmillError, match=r"ngram was not set.*overwrite=True"):
        prepare_recipe(prepared, overrides=other, workers=1)
    prepare_recipe(prepared, workers=1)
    assert "books/tales" in load_recipe(prepared, **sources).source_names
    tales = open_cache(prepared.parent / "caches/books/tales")
    assert np.all(tales.attributes()["books_duplicate"])  # it repeats the poems

    shutil.rmtree(prepared.parent / "raw/books/plays")
    assert waiting(prepared) == {}  # the raw text may be deleted
    shutil.rmtree(prepared.parent / "caches/books/plays")
    with pytest.raises(TokenmillError, match=r"no longer matches caches\.books/plays"):
        prepare_recipe(prepared, workers=1)


def test_members_keep_their_places_and_verdicts_follow_the_others(prepared):
    books = {"overrides": {"data": "books", "where": "NOT books_duplicate"}}
    before = load_recipe(prepared, **books).counts().tokens
    write_books(prepared.parent, "all", 1)  # the poems again, under a name that sorts first
    prepare_recipe(prepared, workers=1)
    assert load_recipe(prepared, **books).counts().tokens == before
    paths = tomllib.loads(load_recipe(prepared).recipe)["sources"]["books"]["path"]
    assert list(map(os.path.basename, paths)) == ["plays", "poems", "all"]

    write_books(prepared.parent, "poems", 3)
    prepare_recipe(prepared, workers=1, overwrite=True)
    assert len(open_cache(prepared.parent / "caches/books/all").where("NOT books_duplicate")) > 15


def test_new_values_in_a_side_file_reach_the_later_steps(prepared):
    ranks = [{"id": f"w{n}", "rank": n} for n in range(len(WEB))]
    write_records(prepared.parent / "ranks.jsonl", ranks)
    prepare_recipe(prepared, workers=1, overwrite=True)
    assert texts_of(open_cache(prepared.parent / "caches/best"))[0] == WEB[0]

    web = open_cache(prepared.parent / "caches/web")
    tokenmill.annotate(web, {"other": [0] * len(WEB)})
    assert waiting(prepared) == {}
    tokenmill.annotate(web, {"rank": [0] * len(WEB)}, overwrite=True)
    assert list(waiting(prepared)) == ["caches.web.annotate.3", "caches.best"]


def test_an_outside_cache_and_what_is_left_of_the_files_are_watched(tmp_path):
    tokenmill.build(["a b", "c d"], tmp_path / "outside", tokenizer="bytes")
    for name in "xy":
        write_records(tmp_path / f"{name}.jsonl", [{"text": name}])
    (path := tmp_path / "run.toml").write_text(
        """
        caches.copy = {command = "copy", source = "outside"}
        caches.both = {source = ["x.jsonl", "y.jsonl"], tokenizer = "bytes"}
        """
    )
    prepare_recipe(path)
    (tmp_path / "y.jsonl").unlink()
    assert waiting(path) == {}
    tokenmill.erase(tmp_path / "outside", [0])
    assert waiting(path) == {"caches.copy": ("stale", "its source has changed")}
    write_records(tmp_path / "x.jsonl", [{"text": "edited"}])
    with pytest.raises(TokenmillError, match=r"caches\.both.*y\.jsonl"):
        waiting(path)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"caches.web.feilds": ["id"]}, "Did you mean 'fields'"),
        ({"caches.tokeniser": "bytes"}, "Did you mean 'tokenizer'"),
        ({"caches.tokenizer": "./absent"}, "absent"),
        ({"caches.min_span": 50}, "No table takes caches.min_span"),
        ({"caches.books.validation_fraction": 2}, "validation_fraction"),
        ({"stages": [{"seq_len": 8}], "seq_len": 16}, "every stage has its own"),
        ({"caches.books.min_span": 50}, 'goes with command = "dedup"'),
        ({"caches.books.add_bos": "false"}, "wrong type"),
        ({"caches.books.clean": ["lowercas"]}, "lowercase"),
        ({"caches.books.clean": ["function:a.py:f@1"]}, "allow_code"),
        ({"caches.books.each": "raw/boks/*"}, "No folder matches"),
        ({"caches.web.source": "raw/wbe"}, "raw/wbe"),
        ({"caches.web.source": "best"}, "none can be made first"),
        ({"caches.web.out": "caches/best"}, "the same out"),
        ({"caches.web.annotate.1": "near_duplicate"}, "Did you mean 'near_duplicates'"),
        ({"caches.web.annotate.1.ngrams": 3}, "Did you mean 'ngram'"),
        ({"caches.web.annotate.1.threshold": 3}, "threshold"),
        ({"caches.web.annotate.1.best": "scroe"}, "no earlier step makes. Did you mean 'score'"),
        ({"caches.web.annotate.2.sets": None}, "needs the key sets"),
        ({"caches.web.annotate.3.file": "rank.jsonl"}, "rank.jsonl"),
        ({"caches.best.by": None}, "needs the key by"),
        ({"caches.web.annotate.3.fields": "rank", "caches.best.by": "rnak DESC"}, "'rnak'"),
        ({"sources.books": {"path": "books", "where": "NOT duplicate"}}, "'books_duplicate'"),
        ({"sources.books": {"path": "books", "where": "tokens >"}}, "not an SQL expression"),
        ({"sources.books": "bokos"}, "bokos"),
        ({"weights.books": None}, "weights needs a number"),
        ({"steps": None}, "needs steps"),
        ({"tokens": "3Q"}, "tokens must be"),
        ({"seq_len": None}, "seq_len is missing"),
    ],
)
def test_a_mistake_in_the_file_is_reported_before_any_work(tmp_path, overrides, message):
    with pytest.raises(TokenmillError, match=message):
        prepare_recipe(write_project(tmp_path), overrides=overrides)
    assert not (tmp_path / "caches").exists()


def test_imports_rewrites_and_existing_caches(tmp_path):
    np.array([5, 6, 9, 7, 9, 5, 6, 9], "<u2").tofile(tmp_path / "tokens.bin")
    tokenmill.build(["A b", "C d"], tmp_path / "old", tokenizer="bytes")
    (tmp_path / "rules.py").write_text("def size(texts):\n    return list(map(len, texts))\n")
    (path := tmp_path / "run.toml").write_text(
        """
        [caches]
        raw = {command = "import", source = "tokens.bin", format = "raw", eos_id = 9}
        unique = {command = "dedup", cache = "raw"}
        old = {out = "old", annotate = ["function:rules.py:size@1"]}
        lower = {source = "old", clean = "lowercase", where = "size = 3"}
        """
    )
    prepare_recipe(path, allow_code=True)
    assert [each.tolist() for each in open_cache(tmp_path / "caches/unique")] == [[5, 6, 9], [7, 9]]
    assert texts_of(open_cache(tmp_path / "caches/lower")) == ["a b", "c d"]
    assert waiting(path, allow_code=True) == {}


def test_a_table_may_be_named_like_its_folder_and_outlives_a_takedown(tmp_path):
    write_records(file := tmp_path / "prose/0.jsonl", [{"text": "a b"}, {"text": "c d"}])
    (path := tmp_path / "run.toml").write_text(
        '[caches]\ntokenizer = "bytes"\nprose.source = "prose"'
    )
    prepare_recipe(path)
    tokenmill.erase(tmp_path / "caches/prose", [0])
    write_records(file, [{"text": "c d"}])
    with pytest.raises(TokenmillError, match="delete all of its raw files"):
        prepare_recipe(path)
    file.unlink()
    assert waiting(path) == {}


def test_a_dry_run_follows_a_side_files_columns(prepared):
    steps = tomllib.loads(RECIPE)["caches"]["web"]["annotate"]
    ranked = {
        "overrides": {"caches.web.annotate": [*steps, {"name": "percentile", "score": "rank"}]}
    }
    prepare_recipe(prepared, overwrite=True, workers=1, **ranked)
    write_records(prepared.parent / "ranks.jsonl", [{"id": "w0", "rank": 1}])
    assert (
        "it follows caches.web.annotate.3"
        in waiting(prepared, **ranked)["caches.web.annotate.4"][1]
    )


def test_a_kill_loses_no_finished_step(made, tmp_path):
    path = write_project(tmp_path)
    process = start("prepare", path, "--workers", 1)
    wait_until(lambda: len([*tmp_path.glob("caches/web/attributes/prepared/*.json")]) >= 2, process)
    process.send_signal(signal.SIGKILL)
    process.wait()
    assert waiting(path).keys().isdisjoint(["caches.web", "caches.web.annotate.1"])
    run("prepare", path, "--workers", 1)
    assert [listed(each) for each in load_recipe(path)] == [
        listed(each) for each in load_recipe(made)
    ]


def test_the_folder_of_members_is_not_taken_for_an_unfinished_cache(made):
    assert not list(made.parent.rglob(".unfinished"))
    with pytest.raises(TokenmillError, match=r"holds a cache for each.*'\S*/books/\*'"):
        open_cache(made.parent / "caches/books")


def test_the_command_names_keys_where_it_has_no_such_flag(tmp_path):
    (tmp_path / "bad.jsonl").write_text('{"text": "fine"}\nnot JSON\n')
    path = tmp_path / "run.toml"
    path.write_text('[caches.web]\nsource = "bad.jsonl"\ntokenizer = "bytes"\n')
    advice = run("prepare", path, ok=False).stderr
    assert "on_error='skip'" in advice and "--on-error" not in advice
    run("prepare", path, "--overwrite", "--set", "caches.web.on_error=skip")
    advice = run("prepare", path, "--set", "caches.web.add_eos=false", ok=False).stderr
    assert "Pass --overwrite" in advice and "another out=" in advice

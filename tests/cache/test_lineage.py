"""What each cache and attribute records of the step that made it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import xxhash
from support.caches import snapshot, write_jsonl
from support.commands import run
from support.prose import passages

import tokenmill
from tokenmill.cache.cache import open_dataset
from tokenmill.cache.lineage import lineage_of

QUIET = {"progress": False, "workers": 1}
FIXTURES = Path(__file__).parents[1] / "fixtures"


class WithSecret(tokenmill.Annotator):
    names, version = ["asked"], 2

    def __init__(self, password):
        self.password = password

    def annotate(self, batch):
        return {"asked": batch.lengths > 0}


def lineage(cache):
    return lineage_of(open_dataset(cache).part)


def by_attribute(cache):
    return {name: step for step in lineage(cache).attributes for name in step.attributes}


def curate(folder):
    """A build, attributes of every kind, and three more steps."""
    texts = [*passages(60)[:40], passages(60)[5], "short"]
    write_jsonl(folder / "raw/0.jsonl", [{"text": t, "id": n} for n, t in enumerate(texts)])
    write_jsonl(folder / "exams/one.jsonl", texts[:2])
    write_jsonl(folder / "scores.jsonl", [{"id": n, "score": n / 2} for n in range(41)])
    options = {"tokenizer": "bytes", "fields": "id", "clean": "min-length:9"}
    web = tokenmill.build(folder / "raw", folder / "web", **options, **QUIET)
    tokenmill.annotate(web, folder / "scores.jsonl", on="id", **QUIET)
    tokenmill.annotate(web, {"given": np.arange(len(web))}, **QUIET)
    annotators = [tokenmill.Contamination(folder / "exams", ngram=9), WithSecret("hunter2")]
    tokenmill.annotate(web.where("id < 99"), annotators, **QUIET)
    kept = tokenmill.copy_cache(web, folder / "kept", where="NOT contaminated", **QUIET)
    unique = tokenmill.dedup(kept, folder / "unique", **QUIET)
    return tokenmill.build(unique, folder / "lower", clean="lowercase", **QUIET)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    curate(folder := tmp_path_factory.mktemp("lineage"))
    return folder


def test_each_step_has_its_settings_inputs_version_and_drops(folder):
    steps = lineage(folder / "lower").steps
    assert [step.name for step in steps] == ["build", "copy", "dedup", "build"]
    assert {step.version for step in steps} == {tokenmill.__version__}
    caches = [tokenmill.open_cache(folder / name) for name in ("web", "kept", "unique", "lower")]
    assert [step.outputs["train"] for step in steps] == [each.fingerprint for each in caches]
    assert [step.inputs["train"] for step in steps[1:]] == [c.fingerprint for c in caches[:-1]]
    assert [step.documents for step in steps] == [41, 39, 38, 38]
    assert steps[0].dropped == {"min-length:9": 1}
    assert steps[1].dropped == {"documents outside the view": 2}
    assert steps[3].dropped == {}
    assert steps[0].settings["tokenizer"] == "bytes"
    assert steps[1].settings["view"] == "where('NOT contaminated')"
    assert steps[3].settings["clean"] == ["lowercase"]


def test_attributes_keep_their_record_through_later_steps(folder):
    made, later = by_attribute(folder / "web"), by_attribute(folder / "lower")
    names = {"id": "field", "score": "files", "given": "values", "asked": "annotator"}
    assert {name: made[name].name for name in names} == names
    assert made["score"].settings == {"files": ["scores.jsonl"], "on": ["id"]}
    found = made["contaminated"]
    assert found.settings.items() >= {"sets": "exams", "ngram": 9, "min_words": 8}.items()
    assert found.settings["view"] == "where('id < 99')"
    assert found.inputs["train"] == tokenmill.open_cache(folder / "web").fingerprint
    assert later["old_contaminated"].settings == found.settings
    assert [later[name] for name in ("id", "score", "given")] == [
        made[name] for name in ("id", "score", "given")
    ]


def test_it_is_the_same_in_any_folder_and_holds_no_secret(folder, tmp_path):
    curate(tmp_path)
    assert snapshot(tmp_path) == snapshot(folder)
    for data in filter(None, snapshot(tmp_path).values()):
        assert b"hunter2" not in data


@pytest.mark.parametrize(
    ("sets", "recorded"),
    [
        ("https://me:hunter2@127.0.0.1/a/exam.jsonl?signature=hunter2", "exam.jsonl"),
        (("s3://me:hunter2@bucket/exams/", Path("/home/me/b.jsonl")), ["exams", "b.jsonl"]),
        ("~/exams/*.jsonl", "*.jsonl"),
        ("hf://datasets/owner/exam", "hf://datasets/owner/exam"),
        ({"quiz": ["What turns the wheel of a mill?"]}, {"quiz": "1 item"}),
        (iter(["A question"]), "a list_iterator"),
    ],
)
def test_an_argument_is_recorded_without_paths_credentials_or_text(sets, recorded):
    assert tokenmill.Contamination(sets).settings()["sets"] == recorded


def test_changed_input_changes_its_fingerprint(folder, tmp_path):
    shutil.copytree(folder / "web", tmp_path / "web")
    write_jsonl(tmp_path / "scores.jsonl", [{"id": n, "score": n} for n in range(41)])
    tokenmill.annotate(
        tmp_path / "web", tmp_path / "scores.jsonl", on="id", overwrite=True, **QUIET
    )
    old, new = (by_attribute(each / "web")["score"] for each in (folder, tmp_path))
    assert old.settings == new.settings
    assert old.inputs["files"] != new.inputs["files"]


@pytest.mark.parametrize("in_place", [False, True])
def test_an_import_of_a_union_reordered(tmp_path, in_place):
    for name, ids in {"a": [1, 2, 0], "b": [3, 0]}.items():
        np.array(ids, "<u2").tofile(tmp_path / f"{name}.bin")
        options = {"format": "raw", "dtype": "uint16", "eos_id": 0, "vocab_size": 9} | QUIET
        out = tmp_path / "caches" / name
        tokenmill.import_tokens(tmp_path / f"{name}.bin", out, in_place=in_place, **options)
    both = tokenmill.reorder(tmp_path / "caches/*", tmp_path / "both", by="length", **QUIET)
    one, other, last = lineage(both).steps
    assert (one.name, other.name, last.name) == ("import", "import", "reorder")
    assert one.inputs["files"] != other.inputs["files"]
    assert (one.settings["imported_from"], last.settings["by"]) == ("raw", "length")
    assert str(tmp_path) not in (tmp_path / "both/lineage.json").read_text()


def test_another_version_makes_the_same_manifest_and_reuses_it(folder, tmp_path, monkeypatch):
    before = snapshot(folder / "unique")
    monkeypatch.setattr(tokenmill, "__version__", "99.0")
    for out in (folder, tmp_path):
        tokenmill.dedup(folder / "kept", out / "unique", **QUIET)
    assert snapshot(folder / "unique") == before
    changed = {n for n, data in snapshot(tmp_path / "unique").items() if before[n] != data}
    assert changed == {"lineage.json"}
    assert [step.version for step in lineage(tmp_path / "unique").steps][-1] == "99.0"


def test_an_earlier_reader_finds_the_checksum_that_it_expects(folder):
    for path in (folder / "web/attributes/added").iterdir():
        addition = json.loads(path.read_text())
        known = [{k: v for k, v in each.items() if k != "step"} for each in addition["attributes"]]
        data = json.dumps(known, separators=(",", ":")).encode()
        assert xxhash.xxh3_128_hexdigest(data) == addition["checksum"]


def test_an_earlier_releases_cache_tells_what_it_can(tmp_path):
    old = shutil.copytree(FIXTURES / "attributes/cache", tmp_path / "old")
    new = tokenmill.copy_cache(old, tmp_path / "new", **QUIET)
    steps = [(step.name, step.version) for step in lineage(new).steps]
    assert steps == [("build", ""), ("copy", tokenmill.__version__)]
    assert by_attribute(new).keys() == set(new.attributes().column_names[4:])


def test_a_record_of_another_cache_is_ignored_and_a_damaged_one_is_reported(folder, tmp_path):
    web = shutil.copytree(folder / "web", tmp_path / "web")
    shutil.copy(folder / "lower/lineage.json", web)
    assert [(step.name, step.version) for step in lineage(web).steps] == [("build", "")]
    (web / "lineage.json").write_text((web / "lineage.json").read_text().replace("dedup", "other"))
    assert "lineage.json does not match its checksum" in run("verify", web, ok=False).stderr
    addition = min((web / "attributes/added").iterdir())
    addition.write_text(addition.read_text().replace("scores.jsonl", "others.jsonl"))
    with pytest.raises(tokenmill.TokenmillError, match="does not match its checksum"):
        tokenmill.open_cache(web).attributes()


def test_info_prints_it_on_one_screen_and_the_rest_on_request(folder, tmp_path):
    cache = shutil.copytree(folder / "lower", tmp_path / "lower")
    tokenmill.annotate(cache, {f"extra_{n}": np.arange(38) for n in range(40)}, **QUIET)
    shown = run("info", cache).stdout
    assert len(shown.splitlines()) < 45
    assert f"2. copy, by tokenmill {tokenmill.__version__}: " in shown
    assert f"read train {tokenmill.open_cache(folder / 'web').fingerprint}" in shown
    assert "ngram=9" in shown
    assert "and 34 more" in shown
    chosen = run("info", cache, "--attribute", "SCORE", "--attribute", "extra_3?").stdout
    assert chosen.count("no nulls") == 11
    assert run("info", cache, "--full").stdout.count(": int64") >= 42
    assert "Did you mean 'score'" in run("info", cache, "--attribute", "scor", ok=False).stderr
    described = json.loads(run("info", cache, "--json", "--attribute", "id").stdout)
    assert described["lineage"]["steps"][2]["name"] == "dedup"

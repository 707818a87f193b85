"""Attributes belong to a union's members, and only those that lack one are annotated."""

import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.attributes import build, values
from support.caches import snapshot, write_jsonl
from support.prose import passages
from support.seeing import command

import tokenmill
from tokenmill import Annotator, NearDuplicates, Quality, TokenmillError, open_cache
from tokenmill.prepare.annotate import destination

TEXTS = passages(30, 3)[:21]
PLACES = {"web-1": range(9), "web-2": range(9, 16), "web-3": range(16, 21)}
SIZES = [len(text) for text in TEXTS]
SEEN = []  # the texts that the functions here were given


def annotate(*arguments, workers=1, **options):
    return tokenmill.annotate(*arguments, workers=workers, progress=False, **options)


def sizes(texts):
    SEEN.extend(texts)
    return [len(text) for text in texts]


def two_sizes(texts):
    return {"n": sizes(texts), "m": [0] * len(texts)}


class Sizes(Annotator):
    names, version = ("n",), 1

    def annotate(self, batch):
        return {"n": sizes(batch.texts)}


@pytest.fixture(autouse=True)
def members(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    SEEN.clear()
    for name, places in PLACES.items():
        records = [{"text": TEXTS[n], "id": f"d{n}", "odd": n % 2 == 1} for n in places]
        build(write_jsonl(tmp_path / f"raw/{name}.jsonl", records), name, fields=["id", "odd"])


def parquet(**columns):
    pq.write_table(pa.table(columns), "side.parquet")
    return "side.parquet"


IDS = [f"d{n}" for n in range(21)]
WAYS = {
    "function": lambda: ({"n": sizes}, {}),
    "versioned function": lambda: ({"n": sizes}, {"version": 1}),
    "function of a dict": lambda: (two_sizes, {"version": 1}),
    "annotator": lambda: (Sizes(), {}),
    "array": lambda: ({"n": SIZES}, {}),
    "array with ids": lambda: ({"n": SIZES, "id": IDS}, {}),
    "table by id": lambda: (pa.table({"n": SIZES[::-1], "id": IDS[::-1]}), {"on": "id"}),
    "rows of the new members": lambda: ({"n": SIZES[9:], "id": IDS[9:]}, {"on": "id"}),
    "file by id": lambda: (parquet(n=SIZES, id=IDS), {"on": "id"}),
    "file by document": lambda: (parquet(n=SIZES[::-1], document=range(20, -1, -1)), {}),
    "file in order": lambda: (parquet(n=SIZES), {}),
    "file by origin": lambda: (
        parquet(n=SIZES, **open_cache("web-*").attributes(["file", "record"]).to_pydict()),
        {},
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("union", [lambda: "web-*", lambda: [*PLACES], lambda: open_cache("web-*")])
@pytest.mark.parametrize("way", WAYS)
def test_only_members_that_lack_an_attribute_get_it(tmp_path, way, union):
    annotate("web-1", {"n": [-1] * 9, "m": [-1] * 9})
    before, (attributes, options) = snapshot(tmp_path / "web-1"), WAYS[way]()
    annotate(union(), attributes, **options)
    assert values(open_cache("web-*"), "n") == [-1] * 9 + SIZES[9:]
    assert values(open_cache("web-3"), "n") == SIZES[16:]
    assert snapshot(tmp_path / "web-1") == before
    assert not {*SEEN} & {*TEXTS[:9]}
    if way != "rows of the new members":
        annotate(union(), attributes, overwrite=True, **options)
        assert values(open_cache("web-*"), "n") == SIZES


@pytest.mark.parametrize("way", ["versioned function", "function of a dict", "annotator"])
def test_a_rerun_does_nothing_and_other_work_is_refused(tmp_path, way):
    attributes, options = WAYS[way]()
    annotate(["web-1", "web-2"], attributes, **options)
    annotate("web-*", attributes, **options)
    before = snapshot(tmp_path)
    annotate("web-*", attributes, **options)
    for other in {"n": sizes}, {"n": SIZES}:
        with pytest.raises(TokenmillError, match="already has an attribute 'n'"):
            annotate("web-*", other)
    assert snapshot(tmp_path) == before


def test_each_annotator_of_a_call_does_its_own_members():
    annotate(["web-1", "web-2"], Sizes())
    annotate("web-*", Quality("c4"))
    annotate("web-1", Quality("fineweb"))
    SEEN.clear()
    for _ in range(2):
        annotate("web-*", [Quality("c4"), Sizes(), Quality("fineweb")])
    assert TEXTS[16:] == SEEN
    whole = annotate(build("raw", "whole"), [Quality("c4, fineweb"), Sizes()])
    names = [*Quality("c4, fineweb").names, "n"]
    assert open_cache("web-*").attributes(names) == whole.attributes(names)


def test_a_condition_names_the_members_that_lack_its_attribute():
    annotate("web-2", {"n": sizes})
    with pytest.raises(TokenmillError, match=r"'n'. It is missing from \S*web-1 and \S*web-3"):
        open_cache("web-*").where("n > 0")
    with pytest.raises(TokenmillError, match="missing from"):
        annotate("web-*", Quality(), where="n > 0")
    assert len(annotate("web-*", {"n": sizes}).where("n > 0")) == 21


VIEWS = {
    "condition": lambda web: web.where("odd AND document <> 11"),
    "sample": lambda web: web.sample(0.6).repeat(2),
    "nothing of a member": lambda web: web.select([1, 2, 20]),
    "union of views": lambda web: open_cache([open_cache("web-1").select([3]), "web-2", "web-3"]),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("way", ["function", "array", "document", "id"])
def test_a_view_of_a_union_gives_nulls_outside_it(view, way):
    chosen = VIEWS[view](open_cache("web-*"))
    held = sorted({*chosen.documents.tolist()})
    keys = {"document": {"document": held}, "id": {"id": [IDS[n] for n in held]}}.get(way, {})
    given = sizes if way == "function" else [SIZES[n] for n in held]
    result = annotate(chosen, {"n": given} | keys, on="id" if way == "id" else None)
    assert result.fingerprint == chosen.fingerprint
    assert values(open_cache("web-*"), "n") == [SIZES[n] if n in held else None for n in range(21)]


@pytest.mark.parametrize("attributes", [Sizes(), {"n": sizes}, {"n": [7, 8]}])
def test_a_new_member_with_nothing_in_the_view_gets_nulls(attributes):
    annotate(["web-1", "web-2"], {"n": sizes})
    annotate(open_cache("web-*").select([0, 1]), attributes)
    assert values(open_cache("web-3"), "n") == [None] * 5
    assert len(open_cache("web-*").where("n > 0")) == 16


def test_two_views_of_one_cache_are_annotated_together():
    web = open_cache("web-1")
    union = open_cache([web.select([5]), "web-2", web.select([1])])
    with pytest.raises(TokenmillError, match="in the union twice"):
        annotate(union, {"n": range(9)})
    annotate(union, {"n": sizes})
    assert values(web, "n") == [SIZES[n] if n in (1, 5) else None for n in range(9)]


def test_a_glob_stands_for_every_split_that_a_member_has():
    held_out = build("raw", "web-4", validation_fraction=0.4)
    annotate("web-*", {"n": sizes})
    both = values(held_out, "n") + values(open_cache("web-*", "validation"), "n")
    assert sorted(both) == sorted(SIZES)


def test_rows_that_could_be_for_another_member_are_refused():
    build("raw/web-1.jsonl", "web-4", max_documents=5)
    rows = {"file": ["web-1.jsonl"], "record": [1], "n": [1]}
    with pytest.raises(TokenmillError, match=r"each have a source 'web-1\.jsonl'"):
        annotate("web-*", rows)
    with pytest.raises(TokenmillError, match="21 values for 26 documents"):
        annotate("web-*", {"n": SIZES})
    with pytest.raises(TokenmillError, match="each of its 26 documents"):
        annotate("web-*", parquet(n=SIZES))
    with pytest.raises(TokenmillError, match="has the id 'd20', but its document has 'd0'"):
        annotate([*PLACES], {"n": SIZES, "id": IDS[::-1]})
    annotate(["web-1", "web-2"], {"n": sizes})
    with pytest.raises(TokenmillError, match="No key matches"):
        annotate([*PLACES], {"n": SIZES[:16], "id": IDS[:16]}, on="id")


@pytest.mark.parametrize("first", ["web-1", ["web-1", "web-2"]])
def test_members_share_an_attributes_dir(tmp_path, first):
    before = [snapshot(tmp_path / name) for name in PLACES]
    annotate(first, {"n": sizes}, attributes_dir="mine")
    with pytest.raises(TokenmillError, match=r"missing from .*web-3"):
        open_cache("web-*", attributes_dir="mine").where("n > 0")
    annotate("web-*", {"n": sizes}, attributes_dir="mine")
    assert SEEN == TEXTS
    annotate("web-2", {"n": [0] * 7}, attributes_dir="mine", overwrite=True)
    web = open_cache("web-*", attributes_dir="mine")
    assert values(web, "n") == SIZES[:9] + [0] * 7 + SIZES[16:]
    annotate(web.where("n > 0"), {"m": sizes})
    assert values(open_cache("web-3", attributes_dir="mine"), "m") == SIZES[16:]
    command("verify", "web-*", "--attributes-dir", "mine")
    assert [snapshot(tmp_path / name) for name in PLACES] == before


def test_a_view_stays_a_view_with_an_attributes_dir():
    annotate(open_cache("web-1").select([1]), {"n": sizes}, attributes_dir="mine")
    assert values(open_cache("web-1", attributes_dir="mine"), "n")[:3] == [None, SIZES[1], None]


def test_equal_caches_cannot_share_an_attributes_dir():
    shutil.copytree("web-1", "copy")
    with pytest.raises(TokenmillError, match="cannot tell them apart"):
        annotate(["web-1", "copy"], {"n": sizes}, attributes_dir="mine")


def test_a_job_array_does_the_new_members():
    annotate("web-1", Sizes())
    assert annotate("web-*", Sizes(), share=1, shares=2) is None
    assert values(annotate("web-*", Sizes(), share=0, shares=2), "n") == SIZES
    assert sorted(SEEN) == sorted(TEXTS)
    assert annotate("web-*", Sizes(), share=1, shares=2) is not None


def test_workers_find_the_names_of_a_function():
    annotate("web-1", two_sizes)
    result = annotate("web-*", lambda texts: {"n": [0] * len(texts)}, workers=2)
    assert values(result, "n") == SIZES[:9] + [0] * 12


def test_a_call_that_was_killed_between_members_is_finished_as_it_began(monkeypatch):
    add = destination.add_attributes

    def killed_at_the_last(folder, *arguments):
        if "web-3" in folder.location:
            raise KeyboardInterrupt
        add(folder, *arguments)

    annotate("web-1", [Sizes(), NearDuplicates()])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(destination, "add_attributes", killed_at_the_last)
        annotate("web-*", [Sizes(), NearDuplicates()])
    assert values(annotate("web-*", [Sizes(), NearDuplicates()]), "n") == SIZES
    assert SEEN == TEXTS


def test_the_command_says_which_members_it_left():
    command("annotate", "web-1", "quality", "c4")
    printed = command("annotate", "web-*", "quality", "c4")
    kept, *found = printed.splitlines()
    assert kept.startswith("Kept the attributes that")
    assert kept.endswith("web-1 had.")
    assert [line[-5:] for line in found if "web-" in line] == ["web-2", "web-3"]

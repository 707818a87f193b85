"""Spans that a cache holds: looking at them, and cutting them in a build from it."""

import pytest
from support.caches import texts_of, write_jsonl
from support.commands import run
from support.tokenizers import save, word_spec

import tokenmill
from tokenmill import TokenmillError

MENU = "Café | About the mill | Contact\n"
TEXTS = [f"{MENU}水车 {n} by Ann" for n in range(3)]
NAMES = [[len(TEXTS[0]) - 3, len(TEXTS[0]), 0.9], [0, 4, 0.1]]
RECORDS = [{"id": f"d{n}", "text": text, "kept": NAMES} for n, text in enumerate(TEXTS)]


def with_side_file(cache, folder):
    attributes = {"names": NAMES, "english": [[0, len(TEXTS[0]), 1.0]]}
    rows = [{"id": record["id"], "attributes": attributes} for record in RECORDS]
    return tokenmill.annotate(cache, write_jsonl(folder / "side.jsonl", rows), on="id")


@pytest.fixture
def marked(build, tmp_path):
    cache = with_side_file(build(RECORDS, "min-length:5", fields="id"), tmp_path)
    return tokenmill.annotate(cache, tokenmill.RepeatedLines())


def test_our_spans_and_a_side_files_are_cut_together(marked, tmp_path):
    steps = ["remove-spans:Repeated_Lines", "replace-spans:names>=0.5:<NAME>"]
    edited = tokenmill.build(marked, tmp_path / "edited", clean=steps)
    assert texts_of(edited) == [f"{MENU}水车 0 by <NAME>", "水车 1 by <NAME>", "水车 2 by <NAME>"]
    with pytest.raises(TokenmillError, match="no attribute 'names'"):
        tokenmill.build(edited, tmp_path / "again", clean="remove-spans:names")


def test_show_marks_spans(marked, tmp_path):
    def shown(*flags, **how):
        return run("show", tmp_path / "cache", "--document", 1, *flags, **how)

    every = shown().stdout
    assert f"│ ⟦{MENU[:-1]}↵\n│ ⟧水车 1 by ⟦Ann⟧" in every
    assert "The spans of names, repeated_lines are in ⟦⟧" in every
    assert f"│ {MENU[:-1]}↵\n│ 水车 1 by ⟦Ann⟧" in shown("--spans", "names>=0.5").stdout
    assert "not a list of spans" in shown("--spans", "id", ok=False).stderr


@pytest.mark.parametrize("name", ["kept", "names"])
@pytest.mark.parametrize("cause", ["nfd", "a tokenizer"])
def test_spans_of_the_source_are_refused_once_the_text_has_changed(build, tmp_path, name, cause):
    if cause == "nfd":
        cache = build(RECORDS, "nfd", fields="id,kept")
    else:
        save(tmp_path / "words", word_spec(" ".join(TEXTS).split()))
        cache = build(RECORDS, None, fields="id,kept", tokenizer=tmp_path / "words", eos="</s>")
    cache = with_side_file(cache, tmp_path)
    with pytest.raises(TokenmillError, match=f"{cause} has changed"):
        tokenmill.build(cache, tmp_path / "edited", clean=f"remove-spans:{name}", allow_lossy=True)


def test_spans_from_before_dedup_cut_the_text_are_refused_until_made_again(marked, tmp_path):
    tokenmill.dedup(marked, tmp_path / "cut", min_span=24)
    step = "remove-spans:repeated_lines"
    with pytest.raises(TokenmillError, match="dedup has cut"):
        tokenmill.build(tmp_path / "cut", tmp_path / "edited", clean=step)
    assert "⟦" not in run("show", tmp_path / "cut", "--document", 1).stdout
    cut = tokenmill.annotate(tmp_path / "cut", tokenmill.RepeatedLines(), overwrite=True)
    assert texts_of(tokenmill.build(cut, tmp_path / "edited", clean=step)) == texts_of(cut)


def test_a_stream_cuts_what_a_build_does(build, tmp_path):
    steps = ["remove-spans:kept", "pii"]
    cache = build(RECORDS, steps)
    stream = tokenmill.Stream(tmp_path / "data.jsonl", tokenizer="bytes", clean=steps)
    options = {"seq_len": 8, "global_batch_size": 2, "shuffle": False}
    batches = [next(iter(tokenmill.Loader(data, **options))) for data in (cache, stream)]
    assert batches[0]["input_ids"].tolist() == batches[1]["input_ids"].tolist()

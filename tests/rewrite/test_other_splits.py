"""What a rewrite or an export does with the splits beside the main one."""

import functools
import json
import random
import string

import pytest
from support.caches import snapshot, texts_of, write_jsonl
from support.rewriting import dropped
from support.seeing import command

import tokenmill
from tokenmill import TokenmillError, TokenmillWarning

QUIET = {"progress": False, "workers": 1}
REWRITES = {
    "copy": functools.partial(tokenmill.copy_cache, **QUIET),
    "dedup": functools.partial(tokenmill.dedup, **QUIET),
    "reorder": functools.partial(tokenmill.reorder, by="position", **QUIET),
}
copy, dedup = REWRITES["copy"], REWRITES["dedup"]
SPLITS = "train", "validation", "test"


def texts(split, pii=(False,)):
    return [f"{split} {n}" for n in range(12) if (n % 3 == 0) in pii]


def written(folder):
    splits = tokenmill.open_cache(folder).splits
    return {split: texts_of(tokenmill.open_cache(folder, split)) for split in splits}


@pytest.fixture
def web(tmp_path):
    (tmp_path / "data").mkdir()
    for split in SPLITS:
        rows = [{"text": f"{split} {n}", "pii": n % 3 == 0} for n in range(12)]
        (tmp_path / f"data/{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = {"tokenizer": "bytes", "fields": ["pii"], **QUIET}
    return tokenmill.build(tmp_path / "data", tmp_path / "web", **options)


@pytest.mark.parametrize("name", REWRITES)
def test_a_condition_holds_in_every_split(web, tmp_path, name):
    out = REWRITES[name](tmp_path / "web", tmp_path / "out", where="NOT pii")
    assert written(tmp_path / "out") == {split: texts(split) for split in SPLITS}
    assert dropped(out) == {"documents outside the view": 12}
    held_out = tokenmill.open_cache(tmp_path / "out", "test")
    assert held_out.attributes("pii")["pii"].to_pylist() == [False] * 8
    assert held_out.origin(0) == ("test.jsonl", 2)


@pytest.mark.parametrize(
    ("view", "pii"),
    [
        (lambda web: web.where("NOT pii").sample(0.5).repeat(2), [False]),
        (lambda web: web.without(web.where("pii")), [False]),
        (lambda web: web.without(web.without(web.where("NOT pii"))), [False]),
        (lambda web: web.repeat("CASE WHEN pii THEN 0 ELSE 2.5 END -- a comment"), [False]),
        (lambda web: web.sample(0.5), [False, True]),
        (lambda web: web.without(web.where("pii").sample(0.5)), [False, True]),
    ],
)
def test_conditions_of_a_view_carry_over_and_amounts_do_not(web, tmp_path, view, pii):
    assert texts_of(copy(view(web), tmp_path / "out")) == texts_of(view(web))
    assert written(tmp_path / "out")["validation"] == texts("validation", pii)


@pytest.mark.parametrize("name", REWRITES)
@pytest.mark.parametrize(
    ("view", "cause"),
    [
        (lambda web: web.where("NOT secret"), "has no attribute 'secret'"),
        (lambda web: web.select([1, 2]), "select"),
        (lambda web: web.without(web.select([1])), "select"),
    ],
)
def test_a_view_that_cannot_hold_in_a_split_is_refused(web, tmp_path, name, view, cause):
    tokenmill.annotate(web, {"secret": [True] + [False] * 11}, progress=False)
    with pytest.raises(TokenmillError, match=f"in the test split.*{cause}.*split='train'"):
        REWRITES[name](view(web), tmp_path / "out")
    with pytest.warns(TokenmillWarning, match="split is left out"):
        out = REWRITES[name](view(web), tmp_path / "out", split="train")
    assert written(tmp_path / "out") == {"train": texts_of(view(web))}
    assert dropped(out) == {"documents outside the view": 36 - len(out)}


def test_an_output_whose_other_splits_are_whole_is_not_reused(web, tmp_path):
    copy(web, tmp_path / "out")
    only_held_out = "file = 'train.jsonl' OR NOT pii"
    with pytest.raises(TokenmillError, match=r"does not match.*input's other splits are chosen"):
        copy(web.where(only_held_out), tmp_path / "out")
    copy(web.where(only_held_out), tmp_path / "out", overwrite=True)
    assert written(tmp_path / "out")["test"] == texts("test")


@pytest.mark.parametrize("format", ["raw", "llmc", "megatron", "datatrove", "parquet"])
def test_an_export_equals_that_of_just_the_documents(web, tmp_path, format):
    for split in SPLITS:
        write_jsonl(tmp_path / f"clean/{split}.jsonl", texts(split))
    tokenmill.build(tmp_path / "clean", tmp_path / "twin", tokenizer="bytes", **QUIET)
    options = {"format": format, **QUIET} | {
        "datatrove": {"tokenizer_name": "bytes"},
        "parquet": {"seq_len": 16},
    }.get(format, {})
    tokenmill.export_tokens(tmp_path / "web", f"{tmp_path}/ours/", where="NOT pii", **options)
    tokenmill.export_tokens(tmp_path / "twin", f"{tmp_path}/theirs/", **options)
    assert snapshot(tmp_path / "ours") == snapshot(tmp_path / "theirs")


def test_no_earlier_export_stands_in_for_an_emptied_split(web, tmp_path):
    export = functools.partial(
        tokenmill.export_tokens, tmp_path / "web", f"{tmp_path}/out/", format="raw", **QUIET
    )
    export()
    with pytest.warns(TokenmillWarning, match="The test split is left out"):
        export(where="file != 'test.jsonl'", overwrite=True)
    assert sorted(path.name for path in (tmp_path / "out").glob("*.bin")) == [
        "train.bin",
        "val.bin",
    ]


PASSAGE = "".join(random.Random(0).choices(string.ascii_lowercase, k=40))


def with_validation(folder, train, validation):
    write_jsonl(folder / "data/train.jsonl", train)
    write_jsonl(folder / "data/validation.jsonl", validation)
    return tokenmill.build(folder / "data", folder / "in", tokenizer="bytes", **QUIET)


@pytest.mark.parametrize(
    ("min_span", "kept"),
    [
        (None, [f"A{PASSAGE}B", "C0123456789D"]),
        (41, [f"A{PASSAGE}B", "C0123456789D"]),
        (20, ["AB", "C0123456789D"]),
        (8, ["AB", "C0123456789D"]),  # ten shared tokens are no copy
    ],
)
def test_dedup_keeps_validation_text_out_of_training(tmp_path, min_span, kept):
    validation = ["same", f"<{PASSAGE}>", "0123456789", "same"]
    cache = with_validation(tmp_path, ["same", f"A{PASSAGE}B", "same", "C0123456789D"], validation)
    out = dedup(cache, tmp_path / "out", min_span=min_span)
    assert written(tmp_path / "out") == {"train": kept, "validation": validation}
    assert dropped(out)["held-out documents"] == 1
    assert dedup(cache, tmp_path / "out", min_span=min_span).fingerprint == out.fingerprint
    # Validation gives way to nothing.
    assert texts_of(dedup(cache, tmp_path / "val", split="validation")) == validation[:3]


@pytest.mark.parametrize(("leak", "min_span"), [(PASSAGE, None), (f"A{PASSAGE}B", 8)])
def test_a_stored_output_with_validation_text_is_not_reused(tmp_path, leak, min_span):
    cache = with_validation(tmp_path, [leak, "OTHER"], [PASSAGE])
    flags = ["--min-span", min_span] * bool(min_span)
    command("dedup", tmp_path / "in", "--out", tmp_path / "out", "--no-against-splits", *flags)
    assert written(tmp_path / "out")["train"] == [leak, "OTHER"]
    for _ in range(2):
        with pytest.raises(TokenmillError, match=r"held_out_splits was.*overwrite=True"):
            dedup(cache, tmp_path / "out", min_span=min_span)
    assert leak not in texts_of(dedup(cache, tmp_path / "out", min_span=min_span, overwrite=True))


def test_a_stored_output_without_any_is_reused_untouched(tmp_path):
    cache = with_validation(tmp_path, ["one", "one", f"A{PASSAGE[:10]}B"], [PASSAGE])
    dedup(cache, tmp_path / "out", min_span=8, against_splits=False)
    before = snapshot(tmp_path / "out")
    for _ in range(2):
        assert len(dedup(cache, tmp_path / "out", min_span=8)) == 2
    assert snapshot(tmp_path / "out") == before


@pytest.mark.parametrize("loss_on", ["assistant", "all"])
def test_spans_are_not_cut_out_of_conversations(tmp_path, loss_on):
    template = "{% for m in messages %}<{{ m.role }} says>{{ m.content }}<|endoftext|>{% endfor %}"
    turns = [[{"role": role, "content": n} for role in ("user", "assistant")] for n in "abb"]
    options = {"messages_field": "messages", "chat_template": template, "loss_on": loss_on}
    records = [{"messages": each} for each in turns]
    chat = tokenmill.build(records, tmp_path / "chat", tokenizer="bytes", **options, **QUIET)
    for cache in chat, copy(chat, tmp_path / "copy"):
        with pytest.raises(TokenmillError, match=r"conversations.*Leave it out"):
            dedup(cache, tmp_path / "out", min_span=8)
    assert texts_of(dedup(chat, tmp_path / "out")) == texts_of(chat)[:2]


def test_evaluation_text_that_the_span_would_mostly_miss_is_refused(tmp_path):
    cache = with_validation(tmp_path, [f"A{PASSAGE}B"], ["other"])
    quiz = tokenmill.build(iter([PASSAGE]), tmp_path / "quiz", tokenizer="bytes", **QUIET)
    with pytest.raises(TokenmillError, match=r"shorter than the span of 50.*lower min_span="):
        dedup(cache, tmp_path / "out", against=quiz, min_span=50)
    assert texts_of(dedup(cache, tmp_path / "out", against=quiz, min_span=40)) == ["AB"]

"""Conversations are packed whole, unless a packing says otherwise."""

import json
import pickle
import warnings

import pytest
from support.caches import write_jsonl
from support.rows import listed
from support.seeing import command

import tokenmill
from tokenmill import Loader, Mixture, Source, Stage, TokenmillError, TokenmillWarning

RECORDS = [{"question": "why" * (3 + n % 9) + "? ", "answer": f"So {n}."} for n in range(100)]
WHOLE = sorted(each["question"] + each["answer"] for each in RECORDS)
FIELDS = {"tokenizer": "bytes", "prompt_field": "question", "text_field": "answer"}
SHAPE = {"seq_len": 64, "global_batch_size": 2, "drop_last": False}


@pytest.fixture
def chat(tmp_path):
    return tokenmill.build(RECORDS, tmp_path / "chat", **FIELDS, progress=False)


@pytest.fixture(params=["cache", "mixture", "stream"])
def data(request, chat, tmp_path):
    if request.param == "stream":
        path = write_jsonl(tmp_path / "chat.jsonl", RECORDS)
        return tokenmill.Stream(path, **FIELDS, window_tokens=512)
    return Mixture({"chat": chat}) if request.param == "mixture" else chat


def texts_in(batches):
    """The stretches of each row between end tokens and padding."""
    rows = (row for batch in batches for row in batch["input_ids"].tolist())
    texts = (bytes(i if i < 256 else 0 for i in row).decode() for row in rows)
    return sorted(part for text in texts for part in text.split("\0") if part)


def state_after(loader, steps):
    for _ in zip(range(steps), loader, strict=False):
        pass
    return json.loads(json.dumps(loader.state_dict()))


def test_they_are_whole_by_default_and_resume(data):
    batches = list(Loader(data, **SHAPE))
    assert texts_in(batches) == WHOLE != texts_in(Loader(data, **SHAPE, packing="concat"))
    state, resumed = state_after(Loader(data, **SHAPE), 9), Loader(data, **SHAPE)
    resumed.load_state_dict(state)
    assert list(map(listed, pickle.loads(pickle.dumps(resumed)))) == list(map(listed, batches[9:]))
    with pytest.raises(TokenmillError, match="packing"):
        Loader(data, **SHAPE, packing="concat").load_state_dict(state)


def test_the_user_chooses_for_those_longer_than_a_row(data):
    shape = SHAPE | {"seq_len": 32}
    with pytest.raises(TokenmillError, match=r"would cut \d+ documents.*truncate.*best_fit"):
        list(Loader(data, **shape))
    for packing in ("truncate", "best_fit", "concat"):
        assert list(Loader(data, **shape, packing=packing))


def test_rows_without_any_target_are_refused(data):
    with pytest.raises(TokenmillError, match="prompts alone fill 8 tokens"):
        list(Loader(data, **SHAPE | {"seq_len": 8}, packing="truncate"))


@pytest.mark.parametrize("seq_len", [32, 64])
def test_a_run_that_began_under_concat_goes_on_under_it(data, seq_len):
    shape = SHAPE | {"seq_len": seq_len}
    batches = list(map(listed, Loader(data, **shape, packing="concat")))
    resumed = Loader(data, **shape)
    with pytest.warns(TokenmillWarning, match="packing='concat'"):
        resumed.load_state_dict(state_after(Loader(data, **shape, packing="concat"), 9))
    assert list(map(listed, pickle.loads(pickle.dumps(resumed)))) == batches[9:]


def test_other_sources_and_stages(chat, tmp_path):
    web = tokenmill.build(iter(["w" * 99] * 9), tmp_path / "web", tokenizer="bytes", progress=False)
    with warnings.catch_warnings(action="error"):
        loader = Loader(Mixture({"chat": chat, "web": web}), **SHAPE)
    assert loader.counts("web") == Loader(web, **SHAPE, packing="concat").counts()
    assert loader.counts("chat").cut_documents == 0
    assert Loader(Source(chat, packing="concat"), **SHAPE).counts().cut_documents > 0
    assert texts_in(Loader([Stage(chat, steps=9), Stage(chat, seq_len=99)], **SHAPE)) == WHOLE
    short = Loader(chat.where("tokens <= 32"), **SHAPE | {"seq_len": 32})
    assert texts_in(short) == [text for text in WHOLE if len(text) < 32]


def test_commands_follow_a_state_of_the_default(chat, tmp_path):
    (tmp_path / "state.json").write_text(json.dumps(state_after(Loader(chat, **SHAPE), 3)))
    plan = json.loads(
        command("plan", tmp_path / "chat", "--state", tmp_path / "state.json", "--json")
    )
    assert plan["packing"] == "best_fit" and plan["run"]["cut_documents"] == 0


@pytest.mark.parametrize("cutting", ["truncate", "best_fit", "concat"])
def test_a_later_stage_gets_no_ends_without_their_prompts(chat, cutting):
    first = Stage(chat, steps=20, seq_len=32, packing=cutting)
    with pytest.raises(TokenmillError, match="In stage 2 of 2: An earlier stage cut documents"):
        Loader([first, Stage(chat)], **SHAPE)
    chosen = Loader([first, Stage(chat, packing="truncate")], **SHAPE)
    assert set(texts_in(chosen[step] for step in range(20, len(chosen)))) <= set(WHOLE)
    short = Stage(chat.where("tokens <= 32"), steps=5, seq_len=32)
    assert texts_in(Loader([short, Stage(chat)], **SHAPE)) == WHOLE

import json
import os
import pickle
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
from support.tokenizers import added, encode, library, save, template, word_spec

from tokenmill import TokenmillError
from tokenmill.storage import retries
from tokenmill.tokenization import hub as hub_module
from tokenmill.tokenization.encoder import Encoder
from tokenmill.tokenization.loading import load_tokenizer

BOS, EOS = ("<s>", 1), ("</s>", 2)
NAMED = {"tokenizer_config": {"bos_token": "<s>", "eos_token": "</s>"}}


@pytest.mark.parametrize(
    ("before", "after", "options", "expected"),
    [
        ([], [], {}, [3, 2]),
        ([BOS], [], {}, [1, 3, 2]),
        ([], [EOS], {}, [3, 2]),
        ([BOS], [EOS], {"add_bos": True, "add_eos": True}, [1, 3, 2]),
        ([BOS, BOS], [EOS, EOS], {}, [1, 3, 2]),
        ([], [], {"add_bos": True}, [1, 3, 2]),
        ([BOS], [EOS], {"add_bos": False}, [3, 2]),
        ([BOS], [EOS], {"add_eos": False}, [1, 3]),
        ([], [], {"eos": "<s>"}, [3, 1]),
        ([], [EOS], {"eos": "<s>"}, [3, 1]),
    ],
)
def test_a_document_has_exactly_one_of_each_end(tmp_path, before, after, options, expected):
    folder = save(tmp_path, word_spec(post_processor=template(before, after)), **NAMED)
    assert encode(load_tokenizer(folder, **options), ["a"]) == [expected]


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config": {"eos_token": "</s>", "model_max_length": float("inf")}},
        {"special_tokens_map": {"eos_token": {"content": "</s>"}}},
        {"config": {"eos_token_id": 2}},
        {"config": {"eos_token_id": [2, 1]}},
        {"config": {"eos_token_id": 1}, "tokenizer_config": {"eos_token": "</s>"}},
    ],
)
def test_any_file_may_name_the_end_token(tmp_path, files):
    save(tmp_path, word_spec(), **files)
    for spec in (tmp_path, str(tmp_path / "tokenizer.json")):
        assert load_tokenizer(spec).vocabulary.after == (2,)


@pytest.mark.parametrize("files", [{}, {"config": {"eos_token_id": 4}}])
def test_the_end_token_is_never_guessed(tmp_path, files):
    save(tmp_path, word_spec(), **files)
    with pytest.raises(TokenmillError, match=r"eos=TOKEN.*'</s>'"):
        load_tokenizer(tmp_path)
    assert load_tokenizer(tmp_path, eos="</s>").vocabulary.after == (2,)
    assert load_tokenizer(tmp_path, add_eos=False).vocabulary.after == ()


@pytest.mark.parametrize(("words", "dtype"), [(65_532, np.uint16), (65_533, np.uint32)])
def test_an_added_token_past_65535_widens_the_ids(tmp_path, words, dtype):
    spec = word_spec([f"w{i}" for i in range(words)])
    spec["added_tokens"].append(added(words + 3, "extra", special=False))
    encoded = Encoder(load_tokenizer(save(tmp_path, spec, **NAMED))).encode(["w0 extra"])
    assert encoded.tokens.dtype == dtype
    assert encoded.tokens.tolist() == [3, words + 3, 2]


def test_the_width_follows_the_largest_id_and_not_the_count(tmp_path):
    spec = word_spec()
    spec["model"]["vocab"]["far"] = 70_000
    assert encode(load_tokenizer(save(tmp_path, spec, **NAMED)), ["far"]) == [[70_000, 2]]


def test_added_tokens_have_the_ids_that_the_library_gives_them(tmp_path):
    spec = word_spec()
    spec["added_tokens"] += [added(50, "<end>"), added(70_000, "extra", special=False)]
    tokenizer = load_tokenizer(save(tmp_path, spec), eos="<end>")
    expected = library(tmp_path / "tokenizer.json").encode("a extra <end>").ids
    assert encode(tokenizer, ["a extra"]) == [expected]
    assert tokenizer.vocabulary.size == max(expected) + 1


def test_truncation_padding_and_dropout_are_ignored_and_the_object_is_unchanged(tmp_path):
    vocab = {"<unk>": 0, "<s>": 1, "</s>": 2, "a": 3, "aa": 4}
    padding = {"strategy": {"Fixed": 64}, "direction": "Right", "pad_to_multiple_of": None}
    spec = word_spec(
        model={"type": "BPE", "vocab": vocab, "merges": ["a a"], "dropout": 0.9},
        truncation={"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
        padding=padding | {"pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"},
    )
    path = save(tmp_path, spec) / "tokenizer.json"
    theirs = tokenizers.Tokenizer.from_file(str(path))
    saved = theirs.to_str()
    for given in (path, theirs):
        assert encode(load_tokenizer(given, eos="</s>"), ["aa " * 30]) == [[4] * 30 + [2]]
    assert theirs.to_str() == saved


def test_an_object_gives_the_vocabulary_of_its_file(tmp_path):
    path = save(tmp_path, word_spec(post_processor=template([BOS], [EOS]))) / "tokenizer.json"
    for given in (tokenizers.Tokenizer.from_file(str(path)), library(path)):
        assert load_tokenizer(given).vocabulary == load_tokenizer(path).vocabulary
        assert encode(load_tokenizer(given), ["b </s>"]) == [[1, 4, 0, 2]]


def test_a_transformers_object_brings_its_roles_and_added_tokens(tmp_path):
    transformers = pytest.importorskip("transformers")
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(save(tmp_path, word_spec()) / "tokenizer.json"), eos_token="</s>"
    )
    theirs.add_special_tokens({"pad_token": "</s>", "mask_token": "<blank>"})
    theirs.add_tokens(["new"])
    tokenizer = load_tokenizer(theirs)
    assert (tokenizer.vocabulary.pad_id, tokenizer.vocabulary.mask_id) == (2, theirs.mask_token_id)
    assert encode(tokenizer, ["a new"]) == [[*theirs("a new").input_ids, 2]]
    theirs("a b c", truncation=True, max_length=2, padding="max_length")  # changes its backend
    assert load_tokenizer(theirs) == tokenizer


@pytest.mark.parametrize(
    ("name", "before", "after", "roles"),
    [
        ("openai-community/gpt2", (), (50256,), {"bos_id": 50256, "pad_id": None}),
        ("google-bert/bert-base-uncased", (101,), (102,), {"pad_id": 0, "mask_id": 103}),
        ("FacebookAI/roberta-base", (0,), (2,), {"cls_id": 0, "sep_id": 2, "mask_id": 50264}),
        ("google-t5/t5-small", (), (1,), {"pad_id": 0, "unk_id": 2, "size": 32100}),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", (), (2,), {"pad_id": 2, "eos_id": 2}),
    ],
)
def test_the_roles_of_real_tokenizers_survive_storage(hub, tmp_path, name, before, after, roles):
    tokenizer = load_tokenizer(hub(name))
    assert (tokenizer.vocabulary.before, tokenizer.vocabulary.after) == (before, after)
    assert {role: getattr(tokenizer.vocabulary, role) for role in roles} == roles
    for file, data in tokenizer.files.items():
        (tmp_path / file).write_bytes(data)
    assert load_tokenizer(tmp_path) == tokenizer


def test_the_hub_is_asked_again_after_ten_minutes_or_once_its_files_are_gone(tmp_path, monkeypatch):
    def download(*_):
        asked.append(save(tmp_path / str(len(asked)), word_spec(), **NAMED))
        return list(asked[-1].iterdir())

    asked = []
    monkeypatch.setenv("TOKENMILL_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(hub_module, "_download", download)
    assert load_tokenizer("some/name") == load_tokenizer("some/name")
    assert len(asked) == 1
    (memo,) = (tmp_path / "home" / "hub").iterdir()
    os.utime(memo, (0, memo.stat().st_mtime - 601))
    load_tokenizer("some/name")
    assert len(asked) == 2
    (asked[-1] / "tokenizer_config.json").unlink()
    assert load_tokenizer("some/name").vocabulary.eos_id == 2


@pytest.mark.parametrize(("status", "message"), [(404, "eos="), (503, "503 for tokenizer_config")])
def test_an_outage_of_the_hub_is_not_a_missing_file(tmp_path, monkeypatch, status, message):
    import huggingface_hub

    def download(repository, file, revision):
        if file == "tokenizer.json":
            return save(tmp_path, word_spec()) / file
        cause = OSError()
        cause.response = SimpleNamespace(status_code=status)
        raise huggingface_hub.errors.LocalEntryNotFoundError("not found") from cause

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(retries, "PAUSES", (0, 0))
    with pytest.raises(TokenmillError, match=message):
        load_tokenizer(f"some/name-{status}")


def test_loading_a_file_imports_no_library(tmp_path):
    script = (
        "import sys; from tokenmill.tokenization.loading import load_tokenizer;"
        "load_tokenizer(sys.argv[1]); load_tokenizer('bytes');"
        "print({'tokenizers', 'gigatoken', 'huggingface_hub', 'transformers'} & set(sys.modules))"
    )
    folder = save(tmp_path, word_spec(), **NAMED)
    assert subprocess.check_output([sys.executable, "-c", script, folder], text=True) == "set()\n"


def test_a_used_tokenizer_pickles_as_its_files():
    tokenizer = load_tokenizer("bytes")
    fresh = pickle.dumps(tokenizer)
    assert tokenizer.decode([104, 105, 256]) == "hi<eos>"
    assert pickle.dumps(tokenizer) == fresh
    assert pickle.loads(fresh) == tokenizer


def test_a_file_with_a_byte_order_mark_and_another_name_loads(tmp_path):
    (tmp_path / "MINE.JSON").write_text(json.dumps(word_spec()), encoding="utf-8-sig")
    assert encode(load_tokenizer(tmp_path / "MINE.JSON", eos="</s>"), ["c"]) == [[5, 2]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "damaged"),
        ("[1]", "damaged"),
        ('{"a": 0, "b": 1}', "damaged"),
        (json.dumps(word_spec())[:-20], "damaged"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (json.dumps(word_spec(post_processor=template([], [("<x>", 99)]))), "the id 99"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(TokenmillError, match=message) as caught:
        load_tokenizer(tmp_path)
    assert str(tmp_path) in str(caught.value)


def test_other_mistakes_say_what_to_do(tmp_path):
    for spec, options, message in [
        (tmp_path, {}, "holds none of tokenizer.json"),
        ("missing/tokenizer.json", {}, "no such file"),
        (7, {}, "A tokenizer is `bytes`"),
        ("bytes", {"eos": "</s>"}, "not one of its tokens.*'<eos>'"),
        ("bytes", {"eos": 256}, "spelling"),
        ("bytes", {"add_bos": "no"}, "True, False or None"),
    ]:
        with pytest.raises(TokenmillError, match=message):
            load_tokenizer(spec, **options)
    save(tmp_path, word_spec(normalizer={"type": "Unheard"}))
    with pytest.raises(TokenmillError, match="leave out add_bos=True"):
        load_tokenizer(tmp_path, eos="</s>", add_bos=True)
    with pytest.raises(TokenmillError, match="cannot load"):
        Encoder(load_tokenizer(tmp_path, eos="</s>"))

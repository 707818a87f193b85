"""Settings that only the files beside tokenizer.json hold, against transformers' AutoTokenizer."""

import json
import shutil
import warnings

import pytest
from support.attributes import build
from support.tokenizers import added, encode, save, template, word_spec

from tokenmill import TokenmillError, TokenmillWarning
from tokenmill.tokenization.loading import load_tokenizer

GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-uncased"
CLASSES = {GPT2: "GPT2Tokenizer", BERT: "BertTokenizer"}
TEXTS = ["Hi<think>", "Café <think> 水车 <|end|><pad> <img> b<tool>", "a  <|endoftext|> the"]


def decoder(*tokens):
    return {"added_tokens_decoder": {token.pop("id"): token for token in map(dict, tokens)}}


END, THINK = added(50257, "<|end|>"), added(50258, "<think>", special=False)
CHAT = decoder(END, THINK) | {"eos_token": "<|end|>"}


@pytest.fixture
def folder_of(hub, tmp_path):
    from huggingface_hub import hf_hub_download

    def make(name, config, **others):
        shutil.copy(hf_hub_download(hub(name), "tokenizer.json"), tmp_path / "tokenizer.json")
        config = {"tokenizer_class": CLASSES[name]} | config
        for file, content in {"tokenizer_config": config, **others}.items():
            (tmp_path / f"{file}.json").write_text(json.dumps(content))
        return tmp_path

    return make


def test_tokens_that_only_the_config_adds_are_used_and_stored(folder_of, tmp_path):
    tokenizer = load_tokenizer(folder_of(GPT2, CHAT))
    assert encode(tokenizer, ["Hi<think>"]) == [[17250, 50258, 50257]]
    assert encode(tokenizer, ["<|end|>"])[0].count(50257) == 1
    for file, data in tokenizer.files.items():
        (tmp_path / file).write_bytes(data)
    assert load_tokenizer(tmp_path) == tokenizer


@pytest.mark.parametrize(
    ("name", "config", "others"),
    [
        (GPT2, CHAT, {}),
        (GPT2, decoder(END, THINK | {"lstrip": True, "rstrip": True}), {}),
        (GPT2, decoder(added(50256, "<|endoftext|>") | {"lstrip": True}), {}),
        (GPT2, {"pad_token": "<pad>", "eos_token": "<|end|>", "image_token": "<img>"}, {}),
        (GPT2, {"additional_special_tokens": ["<tool>", "<think>"], "pad_token": "<pad>"}, {}),
        (GPT2, {"extra_special_tokens": {"image_token": "<img>"}}, {}),
        (GPT2, {}, {"added_tokens": {"<think>": 50258, "<tool>": 50257}}),
        (GPT2, {}, {"special_tokens_map": {"pad_token": {"content": "<pad>", "lstrip": True}}}),
        (GPT2, {"add_prefix_space": True}, {}),
        (BERT, {"do_lower_case": False}, {}),
        (BERT, {"do_lower_case": False, "tokenizer_class": "PreTrainedTokenizerFast"}, {}),
        (BERT, {"strip_accents": False, "tokenize_chinese_chars": False}, {}),
    ],
)
def test_ids_are_autotokenizers(folder_of, name, config, others):
    transformers = pytest.importorskip("transformers")
    folder = folder_of(name, config, **others)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    with warnings.catch_warnings(action="error"):
        tokenizer = load_tokenizer(folder, add_bos=False, add_eos=False)
    expected = theirs(TEXTS, add_special_tokens=False).input_ids
    assert encode(tokenizer, TEXTS, allow_special=True) == expected
    assert tokenizer.vocabulary.size == len(theirs)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (decoder(added(9, "<far>")), "'<far>' the id 9"),
        (decoder(added(3, "<taken>")), "'<taken>' the id 3"),
        (decoder(added(6, "</s>")), "'</s>' the id 6"),
        ({"added_tokens_decoder": {"x": {}}}, "damaged"),
    ],
)
def test_ids_that_do_not_fit_are_refused(tmp_path, config, message):
    with pytest.raises(TokenmillError, match=message):
        load_tokenizer(save(tmp_path, word_spec(), tokenizer_config=config), eos="</s>")


@pytest.mark.parametrize(
    "setting", ["add_prefix_space", "do_lower_case", "fix_mistral_regex", "add_bos_token"]
)
def test_files_that_disagree_stop_a_build(tmp_path, setting):
    folder = save(tmp_path / "t", word_spec(), tokenizer_config={setting: True})
    with pytest.raises(TokenmillError, match=f"{setting}=True"):
        build(["a b"], tmp_path / "c", tokenizer=folder, eos="</s>")
    alone = save(tmp_path / "alone", word_spec())
    assert build(["a b"], tmp_path / "c", tokenizer=alone, eos="</s>")[0].tolist() == [3, 4, 2]


@pytest.mark.parametrize(("add_bos", "ids"), [(True, [1, 3, 2]), (False, [3, 2])])
def test_the_user_settles_a_disputed_bos(tmp_path, add_bos, ids):
    config = {"add_bos_token": True, "bos_token": "<s>", "eos_token": "</s>"}
    folder = save(tmp_path / "t", word_spec(), tokenizer_config=config)
    assert build(iter(["a"]), tmp_path / "c", tokenizer=folder, add_bos=add_bos)[0].tolist() == ids


def test_a_template_that_starts_with_another_token_is_no_dispute(tmp_path):
    spec = word_spec(post_processor=template([("<s>", 1)], []))
    config = {"add_bos_token": False, "bos_token": "</s>", "eos_token": "</s>"}
    folder = save(tmp_path / "t", spec, tokenizer_config=config)
    assert build(iter(["a"]), tmp_path / "c", tokenizer=folder)[0].tolist() == [1, 3, 2]


def test_there_is_no_warning_where_the_files_agree_or_the_user_chose(tmp_path):
    spec = word_spec(post_processor=template([("<s>", 1)], []), normalizer={"type": "Lowercase"})
    config = {"add_bos_token": True, "do_lower_case": True, "add_prefix_space": False}
    with warnings.catch_warnings(action="error"):
        load_tokenizer(save(tmp_path, spec, tokenizer_config=config), eos="</s>")
        save(tmp_path, spec, tokenizer_config={"add_bos_token": False})
        load_tokenizer(tmp_path, eos="</s>", add_bos=True)


def test_tokens_that_a_sentencepiece_model_lacks_are_named(hub, tmp_path):
    from huggingface_hub import hf_hub_download

    pytest.importorskip("sentencepiece")
    shutil.copy(hf_hub_download(hub("google-t5/t5-small"), "spiece.model"), tmp_path)
    config = decoder(added(32000, "<|end|>")) | {"eos_token": "<|end|>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(TokenmillError, match=r"lacks, such as '<\|end\|>'.*another end token"):
        load_tokenizer(tmp_path)
    with pytest.warns(TokenmillWarning, match="left out"):
        assert load_tokenizer(tmp_path, eos="</s>").vocabulary.after == (1,)
    for option in {"allow_special": True}, {"messages_field": "m", "chat_template": "{{ 1 }}"}:
        with pytest.raises(TokenmillError, match="a folder of its own"):
            build(["a b"], tmp_path / "c", tokenizer=tmp_path, eos="</s>", **option)
    config = decoder(added(32000, "<think>", special=False))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(TokenmillError, match="lacks, such as '<think>'"):
        load_tokenizer(tmp_path)

"""Today's tokenizer families, against their own libraries.

Each run tries every character of the scripts and a sample of the large uniform ranges.
TOKENMILL_ALL_CODE_POINTS=1 tries every code point, which takes minutes for each family.
"""

import functools
import importlib
import os
import shutil
import sys
import unicodedata
import warnings

import pytest
import tokenizers
from support.downloads import npm_tokenizer, wheel
from support.tokenizers import is_fast, library, split

import tokenmill
from tokenmill.tokenization.encoder import Encoder
from tokenmill.tokenization.loading import load_tokenizer

RANK_FILES = {"llama3 rank_file": "llama3", "llama4 rank_file": "llama4"}
ON_THE_HUB = {"gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
FAMILIES = [*ON_THE_HUB, "qwen3", "deepseek_v3", "gemma3", "llama3_1", *RANK_FILES]
CONTEXTS = "{0}x{0}'s e\u0301{0}\u0323 \u0c15\u0c4d{0} 7{0}{0}!\n {0}"
REPORTED = {
    "deepseek_v3": ("a \U000323b0", [260, 223, 175, 113, 239, 111]),
    "qwen3": ("\u0c15\u0c4d\u0c3c", [93255, 243, 52798, 235, 31305, 120]),
}
if not tokenizers.__version__.startswith("0."):  # its NFC knows the second mark, and puts it first
    REPORTED["qwen3"] = ("\u0c15\u0c4d\u0c3c", [93255, 243, 31305, 120, 52798, 235])


@functools.cache
def code_points():
    def is_tried(code):
        category = unicodedata.category(chr(code))
        if category == "Cs" or os.environ.get("TOKENMILL_ALL_CODE_POINTS"):
            return category != "Cs"
        if category == "Cn":  # where recent releases of Unicode have put marks and scripts
            return code < 0x3400 or 0x10000 <= code < 0x12000 or code % 251 == 0
        is_uniform = 0x3400 <= code < 0xF900 or code >= 0x12000
        return not is_uniform or category not in ("Lo", "Co") or code % 251 == 0

    return list(filter(is_tried, range(sys.maxunicode + 1)))


@pytest.fixture(scope="module")
def meta(tmp_path_factory):
    """Meta's own tokenizer, and the path of its rank file."""
    pytest.importorskip("tiktoken")
    folder = wheel("llama-models==0.3.0", tmp_path_factory.mktemp("meta"))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)

        @functools.cache
        def load(name):
            path = folder / "llama_models" / name / "tokenizer.model"
            return importlib.import_module(f"llama_models.{name}.tokenizer").Tokenizer(path), path

        yield load


@pytest.mark.parametrize("family", FAMILIES)
def test_every_character_gets_the_librarys_ids(family, request, tmp_path, hub):
    if family in RANK_FILES:
        theirs, path = request.getfixturevalue("meta")(RANK_FILES[family])
        expected = theirs.model.encode_ordinary
    else:
        if family in ON_THE_HUB:
            from huggingface_hub import hf_hub_download

            path = shutil.copy(hf_hub_download(hub(ON_THE_HUB[family]), "tokenizer.json"), tmp_path)
        else:
            path = npm_tokenizer(family, tmp_path) / "tokenizer.json"
        theirs = library(path)

        def expected(text):
            return theirs.encode(text, add_special_tokens=False).ids

    encoder = Encoder(load_tokenizer(path, add_bos=False, add_eos=False))
    if family in REPORTED:
        text, ids = REPORTED[family]
        assert split(encoder.encode(["The mill turns. " * 200 + text]))[0][-len(ids) :] == ids
    codes = code_points()
    for start in range(0, len(codes), 20_000):
        texts = [CONTEXTS.format(chr(code)) for code in codes[start : start + 20_000]]
        found = zip(texts, split(encoder.encode(texts)), strict=True)
        assert [ascii(text[0]) for text, ids in found if ids != expected(text)] == []
    assert is_fast(encoder)


@pytest.mark.parametrize("name", RANK_FILES.values())
def test_metas_rank_files_have_metas_special_tokens(meta, name):
    theirs, path = meta(name)
    tokenizer = load_tokenizer(path.parent)
    tokens, vocabulary = tokenizer.backend.describe().tokens, tokenizer.vocabulary
    assert {tokens[id_]: id_ for id_ in vocabulary.special_ids} == theirs.special_tokens
    assert (vocabulary.bos_id, vocabulary.eos_id) == (theirs.bos_id, theirs.eos_id)


def test_a_build_with_a_renamed_rank_file_is_quiet_and_exact(meta, tmp_path, capfd):
    theirs, path = meta("llama3")
    copy = shutil.copy(path, tmp_path / "tokenizer_llama3.tiktoken")
    # Every token, so also those that no merge makes and that only a whole word can be.
    words = [theirs.model.decode([id_]) for id_ in range(100_000, 128_000)]
    texts = ["<|end_of_text|> stays text", "\n".join(words)]
    with warnings.catch_warnings(action="error"):
        cache = tokenmill.build(
            texts, tmp_path / "cache", tokenizer=copy, add_bos=True, workers=1, progress=False
        )
    assert [ids.tolist() for ids in cache] == [theirs.encode(t, bos=True, eos=True) for t in texts]
    assert capfd.readouterr().err == ""

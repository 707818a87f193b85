"""Small tokenizer.json files, and ids straight from either line of `tokenizers`."""

import json

import numpy as np
import tokenizers
from hypothesis import strategies as st

from tokenmill.tokenization.encoder import Encoder

AWKWARD = [
    *(" ", "  ", "\n", "\n\n", "\r\n", "\t", "\x00", "\x1c", "\x85", "\xa0", "\u2028", "\u3000"),
    *("a", "The", "mill", "'s", "'LL", "1", "2345", ".", "...", "//", "(", "_", "\ufeff", "▁"),
    *(
        "é",
        "e\u0301",
        "ﬁ",
        "²",
        "İ",
        "ß",
        "水车",
        "。",
        "한",
        "😀",
        "\u200d",
        "\u088f",
        "\U00033478",
    ),
]
awkward_texts = st.lists(st.lists(st.sampled_from(AWKWARD), max_size=14).map("".join), max_size=8)


def library(path):
    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def split(encoded):
    return [ids.tolist() for ids in np.split(encoded.tokens, encoded.lengths.cumsum())[:-1]]


def encode(tokenizer, texts, **options):
    return split(Encoder(tokenizer, **options).encode(texts))


def added(id_, content, special=True):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": id_, "content": content, "special": special, **flags}


def template(before, after):
    """A post-processor. Both sides are lists of (token, id)."""
    left, right = (
        [{"SpecialToken": {"id": t, "type_id": 0}} for t, _ in s] for s in (before, after)
    )
    single = [*left, {"Sequence": {"id": "A", "type_id": 0}}, *right]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {t: {"id": t, "ids": [i], "tokens": [t]} for t, i in [*before, *after]},
    }


def word_spec(words=("a", "b", "c"), **changes):
    """A word-level tokenizer: <unk>, <s> and </s> are 0, 1 and 2, and the words follow."""
    specials = ["<unk>", "<s>", "</s>"]
    vocab = {token: id_ for id_, token in enumerate([*specials, *words])}
    return {
        "version": "1.0",
        "added_tokens": [added(id_, token) for id_, token in enumerate(specials)],
        "normalizer": None,
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": None,
        "decoder": None,
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "<unk>"},
    } | changes


def save(folder, spec, **other_files):
    """Write a tokenizer.json, and a JSON file for each keyword."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in {"tokenizer": spec, **other_files}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def is_fast(encoder):
    return "checked against" in encoder.engine

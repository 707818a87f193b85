"""The built-in tokenizer `bytes`: ids 0 to 255 are a text's UTF-8 bytes."""

import msgspec

from tokenmill.tokenization.backends import byte_alphabet, huggingface
from tokenmill.tokenization.transformers_config import CONFIG_FILE

_SPECIALS = ("<eos>", "<bos>", "<pad>", "<mask>")  # ids 256 to 259
_ROLES = {f"{token[1:-1]}_token": token for token in _SPECIALS} | {
    "cls_token": "<bos>",
    "sep_token": "<eos>",
}


def byte_tokenizer_files() -> dict[str, bytes]:
    """An ordinary tokenizer.json of byte-level BPE with no merges, and its configuration."""
    tokens = [*byte_alphabet.CHARACTERS, *_SPECIALS]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    spec = {
        "version": "1.0",
        "added_tokens": [
            {"id": tokens.index(token), "content": token, "special": True, **flags}
            for token in _SPECIALS
        ],
        "normalizer": None,
        "pre_tokenizer": byte_level | {"use_regex": True},
        "post_processor": None,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {token: id_ for id_, token in enumerate(tokens)},
            "merges": [],
        },
    }
    return {huggingface.FILE: msgspec.json.encode(spec), CONFIG_FILE: msgspec.json.encode(_ROLES)}

"""A tiktoken encoding, run by the `tiktoken` library.

It is stored as its rank file and a JSON file of what that lacks: the pattern and special tokens.
"""

import base64
import tempfile
from collections.abc import Mapping
from functools import cached_property
from types import ModuleType
from typing import Any

import msgspec
import numpy as np

from tokenmill.errors import require
from tokenmill.tokenization.backends import byte_alphabet
from tokenmill.tokenization.backends.backend import Backend, Engine, Ids, TokenTable, on_threads
from tokenmill.tokenization.backends.gigatoken_engine import gigatoken_engine

FILE = "encoding.tiktoken"
ENCODING_FILE = "encoding.json"

_LETTER_CASES = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]%s[\p{Ll}\p{Lm}\p{Lo}\p{M}]%s"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
# Split patterns that gigatoken has built in, with its name for each.
_SCHEMES = {
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+": "gpt2",
    r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s": "gpt2",
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s": "gpt4",
    _CONTRACTION + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+": "olmo3",
    f"{_LETTER_CASES % ('*', '+')}{_CONTRACTION}?|{_LETTER_CASES % ('+', '*')}{_CONTRACTION}?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+": "o200k",
}


class EncodingConfig(msgspec.Struct):
    pattern: str
    special_tokens: dict[str, int]


def library() -> ModuleType:
    return require("tiktoken", extra="tiktoken", purpose="A tiktoken encoding")


def files_of(encoding: Any) -> dict[str, bytes]:
    """The files of a `tiktoken.Encoding`, from the attributes that its README documents."""
    ranks = sorted((rank, token) for token, rank in encoding._mergeable_ranks.items())
    config = EncodingConfig(encoding._pat_str, encoding._special_tokens)
    return {
        FILE: b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in ranks),
        ENCODING_FILE: msgspec.json.encode(config, order="sorted"),
    }


class Tiktoken(Backend):
    name, main_file = "tiktoken", FILE

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._files = {name: files[name] for name in (FILE, ENCODING_FILE)}
        self._config = msgspec.json.decode(files[ENCODING_FILE], type=EncodingConfig)
        words = files[FILE].split()
        self._ranks = dict(
            zip(map(base64.b64decode, words[::2]), map(int, words[1::2]), strict=True)
        )

    def files(self) -> dict[str, bytes]:
        return self._files

    def describe(self) -> TokenTable:
        specials = self._config.special_tokens
        tokens = {rank: byte_alphabet.from_bytes(token) for token, rank in self._ranks.items()}
        names = [("bos", "<|begin_of_text|>"), ("eos", "<|end_of_text|>"), ("eos", "<|endoftext|>")]
        return TokenTable(
            tokens=tokens | {id_: token for token, id_ in specials.items()},
            special_ids=frozenset(specials.values()),
            roles={role: specials[token] for role, token in names if token in specials},
        )

    def pieces(self) -> dict[int, bytes]:
        return {rank: token for token, rank in self._ranks.items()}

    def matched_tokens(self) -> list[str]:
        return list(self._config.special_tokens)

    def decode(self, ids: list[int]) -> str:
        return str(self._encoding.decode(ids))

    def reference_engine(self, hidden: frozenset[int], *, parallel: bool) -> Engine:
        encoding, allowed = self._encoding, set(self._allowed(hidden))

        def encode(text: str) -> Ids:
            ids = encoding.encode_to_numpy(text, allowed_special=allowed, disallowed_special=())
            return np.asarray(ids)

        return on_threads(encode, parallel=parallel)

    def fast_engine(self, hidden: frozenset[int]) -> Engine | None:
        scheme = _SCHEMES.get(self._config.pattern)
        if scheme is None:
            return None

        def load(tokenizer: Any) -> Any:
            with tempfile.NamedTemporaryFile() as file:  # gigatoken reads ranks only from a path
                file.write(self._files[FILE])
                file.flush()
                return tokenizer.from_tiktoken(file.name, scheme, self._allowed(hidden))

        return gigatoken_engine(load)

    def _allowed(self, hidden: frozenset[int]) -> dict[str, int]:
        specials = self._config.special_tokens
        return {token: id_ for token, id_ in specials.items() if id_ not in hidden}

    @cached_property
    def _encoding(self) -> Any:
        return library().Encoding(
            "stored",
            pat_str=self._config.pattern,
            mergeable_ranks=self._ranks,
            special_tokens=self._config.special_tokens,
        )

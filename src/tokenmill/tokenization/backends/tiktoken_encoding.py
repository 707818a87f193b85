"""A tiktoken encoding, run by the `tiktoken` library.

It is stored as its rank file and a JSON file of what that lacks: the pattern and special tokens.
"""

import base64
import re
from collections.abc import Mapping
from functools import cached_property
from types import ModuleType
from typing import Any

import msgspec
import numpy as np

from tokenmill.errors import require
from tokenmill.tokenization.backends import byte_alphabet, tokenizer_json
from tokenmill.tokenization.backends.backend import (
    Backend,
    Engine,
    FastEngine,
    Ids,
    TokenTable,
    may_hold_any,
    on_threads,
)
from tokenmill.tokenization.backends.characters import probe_ranks
from tokenmill.tokenization.backends.gigatoken_engine import Gigatoken

FILE = "encoding.tiktoken"
ENCODING_FILE = "encoding.json"

_LETTER_CASES = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]%s[\p{Ll}\p{Lm}\p{Lo}\p{M}]%s"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LLAMA3_PATTERN = (
    _CONTRACTION + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
O200K_PATTERN = (
    f"{_LETTER_CASES % ('*', '+')}{_CONTRACTION}?|{_LETTER_CASES % ('+', '*')}{_CONTRACTION}?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CL100K = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)
_GPT2 = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# Split patterns that gigatoken has built in, and how it writes each.
_FAST_PATTERNS = {
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+": _GPT2,
    r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s": _GPT2,
    _CL100K: _CL100K + "+",
    LLAMA3_PATTERN: LLAMA3_PATTERN,
    O200K_PATTERN: O200K_PATTERN,
}
_RANK_LINE = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")


class EncodingConfig(msgspec.Struct):
    pattern: str
    special_tokens: dict[str, int]

    def encode(self) -> bytes:
        return msgspec.json.encode(self, order="sorted")


def library() -> ModuleType:
    return require("tiktoken", extra="tiktoken", purpose="A tiktoken encoding")


def is_rank_file(data: bytes) -> bool:
    return bool(_RANK_LINE.match(data))


def files_of(encoding: Any) -> dict[str, bytes]:
    """The files of a `tiktoken.Encoding`, from the attributes that its README documents."""
    config = EncodingConfig(encoding._pat_str, encoding._special_tokens)
    return _files(encoding._mergeable_ranks, config)


def _files(ranks: Mapping[bytes, int], config: EncodingConfig) -> dict[str, bytes]:
    lines = sorted((rank, base64.b64encode(token)) for token, rank in ranks.items())
    return {
        FILE: b"".join(b"%s %d\n" % (token, rank) for rank, token in lines),
        ENCODING_FILE: config.encode(),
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

    def fast_engine(self, hidden: frozenset[int]) -> FastEngine | None:
        pattern = _FAST_PATTERNS.get(self._config.pattern)
        if pattern is None:
            return None
        # gigatoken's own reader of rank files panics on a token that no merge makes, as Llama 3's.
        spec = {
            "pre_tokenizer": {"type": "Split", "pattern": {"Regex": pattern}},
            "model": tokenizer_json.bpe_of_ranks(self._ranks),
        }
        allowed = self._allowed(hidden)
        engine = Gigatoken.from_spec(spec)
        return FastEngine(
            engine,
            without_gil=engine.without_gil,
            is_unsafe=may_hold_any(allowed) if allowed else None,
            probe=self._probe,
        )

    def _probe(self) -> Backend:
        return Tiktoken(_files(probe_ranks(), EncodingConfig(self._config.pattern, {})))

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

"""A SentencePiece .model, run by the `sentencepiece` library."""

import re
from collections.abc import Collection, Mapping
from functools import cached_property
from itertools import groupby

import numpy as np

from tokenmill.errors import require
from tokenmill.tokenization.backends.backend import (
    SPACE_MARK,
    Backend,
    Engine,
    Ids,
    TokenTable,
    on_threads,
    sentencepiece_bytes,
)
from tokenmill.tokenization.backends.gigatoken_engine import gigatoken_engine

FILE = "tokenizer.model"


class SentencePiece(Backend):
    name, main_file = "sentencepiece", FILE

    def __init__(self, files: Mapping[str, bytes]) -> None:
        library = require("sentencepiece", extra="sentencepiece", purpose="A SentencePiece model")
        self._data = files[FILE]
        self._model = library.SentencePieceProcessor()
        self._model.load_from_serialized_proto(self._data)

    def files(self) -> dict[str, bytes]:
        return {FILE: self._data}

    def describe(self) -> TokenTable:
        model = self._model
        roles = {role: getattr(model, f"{role}_id")() for role in ("bos", "eos", "pad", "unk")}
        return TokenTable(
            tokens=self._tokens,
            special_ids=frozenset(self._specials),
            roles={role: id_ for role, id_ in roles.items() if id_ >= 0},
        )

    def pieces(self) -> dict[int, bytes]:
        return {
            id_: sentencepiece_bytes(token, byte_fallback=self._model.is_byte(id_))
            for id_, token in self._tokens.items()
        }

    def matched_tokens(self) -> list[str]:
        model = self._model  # a score of 0 is all that marks a user-defined symbol
        return [
            token
            for id_, token in self._tokens.items()
            if id_ not in self._specials and not model.get_score(id_) and not model.is_byte(id_)
        ]

    def decode(self, ids: list[int]) -> str:
        return "".join(
            "".join(self._specials[id_] for id_ in run) if special else self._model.decode([*run])
            for special, run in groupby(ids, self._specials.__contains__)
        )

    def reference_engine(self, hidden: frozenset[int], *, parallel: bool) -> Engine:
        # The library never finds control symbols in text, so allowed ones are cut out here.
        allowed = {token: id_ for id_, token in self._specials.items() if id_ not in hidden}
        pattern = _any_of(allowed)

        def encode(text: str) -> Ids:
            ids: list[int] = []
            for part in pattern.split(text) if allowed else [text]:
                ids += [allowed[part]] if part in allowed else self._model.encode(part)
            return np.array(ids, np.uint32)

        return on_threads(encode, parallel=parallel)

    def fast_engine(self, hidden: frozenset[int]) -> Engine | None:
        # gigatoken only approximates the rules that change characters or trim spaces.
        if not self._model.normalize("\ufb01\t  ").endswith(f"\ufb01\t{SPACE_MARK * 2}"):
            return None
        fast = gigatoken_engine(lambda tokenizer: tokenizer.from_sentencepiece(self._data))
        if fast is None:
            return None
        reference = self.reference_engine(hidden, parallel=False)
        special = _any_of(self._specials.values())  # gigatoken would always match these
        return lambda texts: [
            (reference if special.search(text) else fast)([text])[0] for text in texts
        ]

    @cached_property
    def _tokens(self) -> dict[int, str]:
        return dict(enumerate(self._model.id_to_piece(list(range(len(self._model))))))

    @cached_property
    def _specials(self) -> dict[int, str]:
        return {
            id_: token
            for id_, token in self._tokens.items()
            if self._model.is_control(id_) or self._model.is_unknown(id_)
        }


def _any_of(tokens: Collection[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True)))})")

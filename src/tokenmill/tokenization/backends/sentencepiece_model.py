"""A SentencePiece .model, run by the `sentencepiece` library."""

import re
from collections.abc import Mapping
from functools import cached_property
from importlib import import_module
from itertools import groupby

import numpy as np

from tokenmill.errors import require
from tokenmill.tokenization.backends.backend import (
    SPACE_MARK,
    Backend,
    Engine,
    Fallback,
    FastEngine,
    Ids,
    TokenTable,
    any_of,
    may_hold_any,
    on_threads,
    sentencepiece_bytes,
)
from tokenmill.tokenization.backends.gigatoken_engine import Gigatoken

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

    def fallback(self) -> Fallback:
        has_bytes = self._model.is_byte(self._model.piece_to_id("<0xE9>"))
        return "bytes" if has_bytes else "unknown token"

    def reference_engine(self, hidden: frozenset[int], *, parallel: bool) -> Engine:
        # The library never finds control symbols in text, so allowed ones are cut out here.
        allowed = {token: id_ for id_, token in self._specials.items() if id_ not in hidden}
        pattern = re.compile(f"({any_of(allowed).pattern})")

        def encode(text: str) -> Ids:
            ids: list[int] = []
            for part in pattern.split(text) if allowed else [text]:
                ids += [allowed[part]] if part in allowed else self._model.encode(part)
            return np.array(ids, np.uint32)

        return on_threads(encode, parallel=parallel)

    def fast_engine(self, hidden: frozenset[int]) -> FastEngine | None:
        schema = import_module("sentencepiece.sentencepiece_model_pb2").ModelProto
        proto, types = schema.FromString(self._data), schema.SentencePiece
        # gigatoken only approximates the rules that change characters or trim spaces.
        rules = proto.normalizer_spec
        if rules.precompiled_charsmap or rules.remove_extra_whitespaces:
            return None
        # It orders merges of equal score otherwise, which only runs of spaces can bear.
        scores = [
            piece.score
            for piece in proto.pieces
            if piece.type == types.NORMAL and len(piece.piece) > 1 and piece.piece.strip(SPACE_MARK)
        ]
        if len(set(scores)) < len(scores) or any(p.type == types.UNUSED for p in proto.pieces):
            return None
        # It matches special and user-defined symbols by rules of its own.
        symbols = [p.piece for p in proto.pieces if p.type not in (types.NORMAL, types.BYTE)]
        if not all(symbol.strip(SPACE_MARK) for symbol in symbols):
            return None
        engine = Gigatoken(lambda tokenizer: tokenizer.from_sentencepiece(self._data))
        return FastEngine(engine, without_gil=engine.without_gil, is_unsafe=may_hold_any(symbols))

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

"""Finding the texts that a tokenizer cannot spell, such as Chinese under T5's.

Characters are counted, and not tokens, because one unknown token may stand for a whole sentence.
A word that a small vocabulary lacks is no loss by this measure, as long as its letters are known.
"""

import sys
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from tokenmill.arrays import Ints, Tokens
from tokenmill.tokenization.backends.backend import Engine
from tokenmill.tokenization.tokenizer import Tokenizer

_FEW = 8  # unknown characters, as in a foreign name or some emoji
_LARGEST_SHARE = 0.2  # of a text's letters, if more than a few are unknown
_PART = 2**20  # characters looked up at a time
# The kinds of character.
_NOT_SEEN, _SPACE, _LETTER, _SYMBOL, _UNKNOWN_LETTER, _UNKNOWN_SYMBOL = range(6)


class UnknownText:
    """Judges texts by the share of their characters that a tokenizer does not know."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._kinds = np.zeros(sys.maxunicode + 1, np.uint8)  # filled in as characters are met

    def problems(self, texts: Sequence[str], tokens: Tokens, lengths: Ints) -> dict[int, str]:
        """Why each text that loses too much is unusable, by its number. `tokens` are their ids."""
        problems = {}
        for number, has_known_token in self._suspects(tokens, lengths):
            text = texts[number]
            *_, letters, symbols, lost_letters, lost_symbols = self._count_kinds(text)
            all_letters = letters + lost_letters
            allowed = min(max(_FEW, _LARGEST_SHARE * all_letters), all_letters / 2)
            if not has_known_token:  # WordPiece loses a whole word for one letter
                allowed = 0
            if lost_letters > allowed or (lost_symbols > _FEW and not letters + symbols):
                lost = lost_letters + lost_symbols
                problems[number] = (
                    f"the tokenizer does not know {lost:,} of its {len(text):,} characters, so its "
                    "text would be lost; a byte-level tokenizer keeps any text"
                )
        return problems

    def _suspects(self, tokens: Tokens, lengths: Ints) -> Iterable[tuple[int, bool]]:
        """The texts that may have lost anything, and whether each has a token that is known."""
        vocabulary = self._tokenizer.vocabulary
        own = lengths - len(vocabulary.before) - len(vocabulary.after)
        if (fallback := self._tokenizer.backend.fallback()) == "bytes":
            return []
        if fallback == "nothing":
            return enumerate((own > 0).tolist())
        places = np.flatnonzero(tokens == vocabulary.unk_id)
        holders = lengths.cumsum().searchsorted(places, "right")
        numbers, unknown = np.unique(holders, return_counts=True)
        return zip(numbers.tolist(), (unknown < own[numbers]).tolist(), strict=True)

    def _count_kinds(self, text: str) -> list[int]:
        counts = np.zeros(_UNKNOWN_SYMBOL + 1, np.int64)
        for start in range(0, len(text), _PART):
            codes = np.frombuffer(text[start : start + _PART].encode("utf-32-le"), "<u4")
            if not (kinds := self._kinds.take(codes)).all():
                new = np.unique(codes[kinds == _NOT_SEEN])
                self._kinds[new] = [self._kind_of(chr(code)) for code in new.tolist()]
                kinds = self._kinds.take(codes)
            counts += np.bincount(kinds, minlength=len(counts))
        return list(counts.tolist())

    def _kind_of(self, character: str) -> int:
        if character.isspace():
            return _SPACE
        if character in self._alphabet or self._survives(character):
            return _LETTER if character.isalpha() else _SYMBOL
        return _UNKNOWN_LETTER if character.isalpha() else _UNKNOWN_SYMBOL

    def _survives(self, character: str) -> bool:
        """Whether an unknown character gets the tokens of its bytes or its normalized form."""
        (ids,) = self._engine([character])
        unk_id = self._tokenizer.vocabulary.unk_id
        return unk_id not in ids.tolist() and bool(self._tokenizer.decode(ids).strip())

    @cached_property
    def _alphabet(self) -> set[str]:
        """The characters of the vocabulary's tokens."""
        special = set(self._tokenizer.vocabulary.special_ids)
        pieces = self._tokenizer.backend.pieces()
        text = b" ".join(pieces[id_] for id_ in pieces.keys() - special).decode(errors="ignore")
        # A vocabulary of whole words in lower case has no token for a capital alone.
        return set(text) | set(text.upper())

    @cached_property
    def _engine(self) -> Engine:
        return self._tokenizer.backend.reference_engine(frozenset(), parallel=False)

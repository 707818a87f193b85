"""A tokenizer as a cache stores it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from string import punctuation
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from xxhash import xxh3_128_hexdigest

import tokenmill
from tokenmill.errors import TokenmillError
from tokenmill.storage.home import remembered
from tokenmill.tokenization.backends.backend import SPACE_MARK, Backend
from tokenmill.tokenization.backends.huggingface import HuggingFace
from tokenmill.tokenization.backends.sentencepiece_model import SentencePiece
from tokenmill.tokenization.backends.tiktoken_encoding import Tiktoken
from tokenmill.tokenization.vocabulary import Vocabulary

BACKENDS: tuple[type[Backend], ...] = (HuggingFace, SentencePiece, Tiktoken)


@dataclass(frozen=True)
class Tokenizer:
    """A tokenizer's own files, and the meaning of its ids. Its library loads on first use."""

    files: dict[str, bytes] = field(repr=False)
    vocabulary: Vocabulary

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.files, self.vocabulary)

    @cached_property
    def backend(self) -> Backend:
        for backend in BACKENDS:
            if backend.name == self.vocabulary.kind:
                return backend(self.files)
        raise TokenmillError(
            f"The tokenizer backend {self.vocabulary.kind!r} needs a newer tokenmill."
        )

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        """Those that text must not spell. One of a single character may have no other spelling."""
        tokens = self.backend.describe().tokens
        return {tokens[id_]: id_ for id_ in self.vocabulary.special_ids if len(tokens[id_]) > 1}

    def remembered(self, kind: str, probe: Callable[[], str]) -> str:
        """What a slow probe finds, kept for these files and these versions of what reads them."""
        from importlib import metadata  # which is slow to import

        library = [each.version for each in metadata.distributions(name=self.vocabulary.kind)]
        files = {name: xxh3_128_hexdigest(data) for name, data in self.files.items()}
        identity = [tokenmill.__version__, library, files, self.vocabulary]
        return remembered(kind, xxh3_128_hexdigest(repr(identity).encode()), probe)

    def decode(self, ids: ArrayLike) -> str:
        """The text of a row of ids, with special tokens written out."""
        row = np.asarray(ids)
        if row.ndim > 1 or (row.size and row.dtype.kind not in "iu"):
            raise TokenmillError(
                f"decode takes one row of whole numbers, not {row.dtype} of shape {row.shape}."
            )
        outside = row[(row < 0) | (row >= self.vocabulary.size)]
        if outside.size:
            raise TokenmillError(
                f"Cannot decode the id {outside[0]}: ids run from 0 to {self.vocabulary.size - 1}. "
                "If these are labels, leave out the ignored ones first."
            )
        return self.backend.decode(row.ravel().tolist())

    def id_of(self, token: str) -> int | None:
        """The id of a whole token, as the vocabulary writes it. SentencePiece may add a space."""
        return self._ids.get(token, self._ids.get(SPACE_MARK + token))

    @cached_property
    def byte_lengths(self) -> NDArray[np.int64]:
        """For each id, the UTF-8 bytes of its text. Special and unused ids have none."""
        return self._of_pieces(len) - self._joined_marks

    @cached_property
    def added_spaces(self) -> NDArray[np.bool_]:
        """For each id, whether it starts with a space that is no part of a text that it begins."""
        spaced: NDArray[np.bool_] = (self._first_bytes() == ord(" ")) & ~self._joined_marks
        words = np.flatnonzero(spaced & (self.byte_lengths > 2))[-1:]
        return spaced & (len(words) > 0 and not self.decode(words).startswith(" "))

    @cached_property
    def _joined_marks(self) -> NDArray[np.bool_]:
        """For each id, whether it is a mark whose space the decoder drops, as WordPiece's does."""
        joined = np.zeros(self.vocabulary.size, bool)
        for id_, piece in self.backend.pieces().items():
            if len(piece) == 2 and piece[:1] == b" " and piece[1:] in punctuation.encode():
                joined[id_] = " " not in self.decode([id_, id_])
        joined[list(self.vocabulary.special_ids)] = False
        return joined

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {token: id_ for id_, token in self.backend.describe().tokens.items()}

    def word_starts(self) -> NDArray[np.bool_]:
        """For each id, whether it starts a word. Punctuation and special tokens count as words."""
        first = self._first_bytes()
        if not (first == ord(" ")).any():
            raise TokenmillError(
                "This tokenizer's tokens don't show where a word starts. Leave out whole_words."
            )
        continues = np.array([byte >= 128 or chr(byte).isalnum() for byte in range(256)])
        starts: NDArray[np.bool_] = ~continues[first]
        return starts

    def character_starts(self) -> NDArray[np.bool_]:
        """For each id, False if it starts in the middle of a UTF-8 character."""
        starts: NDArray[np.bool_] = self._first_bytes() >> 6 != 0b10
        return starts

    def _first_bytes(self) -> NDArray[np.uint8]:
        """The first byte of each id's text; 0 for special and unused ids."""
        return self._of_pieces(lambda piece: piece[0] if piece else 0).astype(np.uint8)

    def _of_pieces(self, measure: Callable[[bytes], int]) -> NDArray[np.int64]:
        pieces = self.backend.pieces()
        values = np.zeros(self.vocabulary.size, np.int64)
        values[list(pieces)] = list(map(measure, pieces.values()))
        values[list(self.vocabulary.special_ids)] = 0
        return values

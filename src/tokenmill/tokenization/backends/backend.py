"""The interface to a tokenizer's library."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ids: TypeAlias = NDArray[np.integer[Any]]
# Each text's own ids, with no template around them.
Engine: TypeAlias = Callable[[list[str]], list[Ids]]
Fallback: TypeAlias = Literal["bytes", "unknown token", "nothing"]

SPACE_MARK = "\u2581"  # how SentencePiece vocabularies spell a space


@dataclass(frozen=True, kw_only=True)
class TokenTable:
    """The tokens, their roles and the template, as a tokenizer's main file gives them."""

    tokens: dict[int, str]
    special_ids: frozenset[int]
    roles: dict[str, int]  # "eos", "unk" and so on
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()


@dataclass(frozen=True)
class FastEngine:
    """A faster library than the reference, and what decides the texts that it may be given."""

    encode: Engine
    name: str = "gigatoken"  # as it is installed
    without_gil: Engine | None = None  # the same ids, if `encode` keeps other threads waiting
    # Whether a text must go to the reference, whichever characters it holds.
    is_unsafe: Callable[[str], bool] | None = None
    # Ids from this one on are in no vocabulary. A text that gets one must go to the reference.
    first_unsafe_id: int | None = None
    # If the ids depend on Unicode's tables: a tokenizer whose ids show how it treats a character.
    probe: Callable[[], "Backend"] | None = None
    normalizes: bool = False


class Backend(ABC):
    """A tokenizer's files, read by the library that defines their ids.

    An engine's `hidden` ids are the special tokens that text must not be able to spell.
    """

    name: ClassVar[str]  # the library's, stored as `Vocabulary.kind`
    main_file: ClassVar[str]

    @abstractmethod
    def __init__(self, files: Mapping[str, bytes]) -> None: ...

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """What a cache stores, and this class reads back."""

    @abstractmethod
    def describe(self) -> TokenTable: ...

    @abstractmethod
    def pieces(self) -> Mapping[int, bytes]:
        """The text that each id stands for, with a leading space if it marks a word's start."""

    @abstractmethod
    def matched_tokens(self) -> list[str]:
        """The special and added tokens, which an engine may look for before it splits a text."""

    @abstractmethod
    def decode(self, ids: list[int]) -> str: ...

    @abstractmethod
    def reference_engine(self, hidden: frozenset[int], *, parallel: bool) -> Engine: ...

    @abstractmethod
    def fast_engine(self, hidden: frozenset[int]) -> FastEngine | None:
        """A fast engine, if one follows all of this tokenizer's settings. It may also raise."""

    def cuts_before_spaces(self) -> bool:
        """Whether ids are sure to stay the same if text is cut where a run of whitespace starts."""
        return False

    def fallback(self) -> Fallback:
        """What becomes of a character that is in no token."""
        return "bytes"


def on_threads(encode: Callable[[str], Ids], *, parallel: bool) -> Engine:
    """Make an engine of a function that releases the GIL.

    The threads last for one call. The libraries' own pools outlive it, and hang after a fork.
    """

    def serial(texts: list[str]) -> list[Ids]:
        return [encode(text) for text in texts]

    def threaded(texts: list[str]) -> list[Ids]:
        if len(texts) < 2:
            return serial(texts)
        step = len(texts) // 64 + 1
        groups = [texts[start : start + step] for start in range(0, len(texts), step)]
        with ThreadPoolExecutor() as pool:
            return [ids for group in pool.map(serial, groups) for ids in group]

    return threaded if parallel else serial


def any_of(tokens: Collection[str]) -> re.Pattern[str]:
    """A pattern that matches any of the tokens, and prefers the longest."""
    choices = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True)))
    return re.compile(choices or "(?!)")


def may_hold_any(tokens: Collection[str]) -> Callable[[str], bool]:
    """A test for texts that may hold one of the tokens once spaces are added or become marks."""
    pattern = any_of({max(re.split(f"[ {SPACE_MARK}]", token), key=len) for token in tokens})
    return lambda text: bool(pattern.search(text))


def sentencepiece_bytes(token: str, *, byte_fallback: bool) -> bytes:
    """The text of a token in a SentencePiece-style vocabulary."""
    if byte_fallback and len(token) == 6 and token.startswith("<0x") and token.endswith(">"):
        return bytes.fromhex(token[3:5])
    return token.replace(SPACE_MARK, " ").encode()

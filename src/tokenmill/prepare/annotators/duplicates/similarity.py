"""The text by which documents are compared, and the exact similarity of two.

Plain documents have the Jaccard similarity of their sets of word n-grams, or shingles. In
conversations, shared text counts only if it is scored. Templates put system prompts and tools in
many places, but never there. Text that differs counts wherever it is, so equal answers to other
questions stay apart.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.cache.dataset import Dataset
from tokenmill.cache.documents import LOSS_MASK, Documents
from tokenmill.prepare.annotate.texts import decode
from tokenmill.prepare.annotators.duplicates.minhash import MinHash
from tokenmill.randomness import Hashes
from tokenmill.tokenization.chat.masks import any_of


class ComparedText(NamedTuple):
    """A document's distinct shingles in ascending order, and its keys."""

    whole: Hashes
    scored: Hashes
    keys: Hashes

    def similarity(self, other: "ComparedText") -> float:
        if self.keys[-1] == other.keys[-1]:  # the hash of the whole text
            return 1.0
        shared = _common(self.whole, other.whole)
        differing = len(self.whole) + len(other.whole) - 2 * shared
        if not differing:
            return 1.0
        if self.scored is not self.whole or other.scored is not other.whole:
            shared = _common(self.scored, other.scored)
        return shared / (shared + differing)


def keys_of(minhash: MinHash, reader: Dataset, documents: Documents) -> Hashes:
    """A row of keys for each document."""
    return minhash.keys(*_texts(reader, documents))


def compared_texts(minhash: MinHash, reader: Dataset, documents: Documents) -> list[ComparedText]:
    """One for each document. Copies share theirs, since a group may hold millions."""
    pairs = list(zip(*_texts(reader, documents), strict=True))
    distinct = list(dict.fromkeys(pairs))
    texts, scored_texts = zip(*distinct, strict=True)
    scored, keys = minhash.shingles_and_keys(texts, scored_texts)
    whole = minhash.shingles(texts) if has_prompts(reader) else scored
    found = dict(zip(distinct, map(ComparedText, whole, scored, keys), strict=True))
    return [found[pair] for pair in pairs]


def has_prompts(reader: Dataset) -> bool:
    """Whether the documents are conversations, or prompts and completions."""
    settings = reader.manifest.history()[-1]
    return LOSS_MASK in reader.columns or bool({"messages_field", "prompt_field"} & settings.keys())


def _texts(reader: Dataset, documents: Documents) -> tuple[Sequence[str], Sequence[str]]:
    """Each document's text, and its scored text."""
    texts = decode(reader, documents).strings()
    if not has_prompts(reader):
        return texts, texts
    if LOSS_MASK not in documents.columns:
        special = any_of(list(reader.tokenizer.special_tokens))
        return texts, [_last_turn(special.split(text)) for text in texts]
    unscored = documents.columns[LOSS_MASK] == 0
    if unscored.all():
        return texts, [""] * len(texts)
    bare = Documents(documents.tokens, documents.lengths)
    return texts, decode(reader, bare.without_tokens(unscored)).strings()


def _last_turn(parts: list[str]) -> str:
    """What stands in for scored text where no mask is stored, from the text between special tokens.

    If there is only one such part, it may hold a system prompt.
    """
    turns = [part for part in parts if part.strip()]
    return turns[-1] if len(turns) > 1 else ""


def _common(one: Hashes, other: Hashes) -> int:
    return int(np.count_nonzero(one.take(one.searchsorted(other), mode="clip") == other))

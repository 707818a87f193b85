"""The text by which documents are compared, and the exact similarity of two.

Plain documents have the Jaccard similarity of their sets of word n-grams, or shingles. In
conversations, shared text counts only if it is scored. Templates put system prompts and tools in
many places, but never there. Text that differs counts wherever it is, so equal answers to other
questions stay apart.
"""

from typing import NamedTuple

import numpy as np

from tokenmill.cache.dataset import Dataset
from tokenmill.cache.documents import LOSS_MASK, Documents
from tokenmill.prepare.annotate.texts import Texts, decode
from tokenmill.prepare.annotators.duplicates.minhash import MinHash
from tokenmill.prepare.kernels import kernel
from tokenmill.randomness import Hashes
from tokenmill.tokenization.backends.backend import any_of


class ComparedText(NamedTuple):
    """The distinct shingles of a document's text and of its scored text, in ascending order."""

    whole: Hashes
    scored: Hashes

    def similarity(self, other: "ComparedText") -> float:
        shared = _common(self.whole, other.whole)
        differing = len(self.whole) + len(other.whole) - 2 * shared
        if not differing:
            return 1.0
        if self.scored is not self.whole or other.scored is not other.whole:
            shared = _common(self.scored, other.scored)
        return shared / (shared + differing)


def compared_texts(minhash: MinHash, reader: Dataset, documents: Documents) -> list[ComparedText]:
    """One for each document."""
    texts = decode(reader, documents)
    whole = scored = minhash.shingles(texts)
    if has_prompts(reader):
        scored = minhash.shingles(scored_texts(reader, documents, texts))
    return list(map(ComparedText, whole, scored))


def has_prompts(reader: Dataset) -> bool:
    """Whether the documents are conversations, or prompts and completions."""
    settings = {name for built in reader.part.manifest.builds() for name in built}
    return LOSS_MASK in reader.columns or bool({"messages_field", "prompt_field"} & settings)


def scored_texts(reader: Dataset, documents: Documents, texts: Texts) -> Texts:
    """The part of each document's text that is scored."""
    if not has_prompts(reader):
        return texts
    if LOSS_MASK not in documents.columns:
        special = any_of(list(reader.tokenizer.special_tokens))
        return Texts.of(_last_turn(special.split(text)) for text in texts.strings())
    unscored = documents.columns[LOSS_MASK] == 0
    if unscored.all():
        return Texts.of([""] * len(texts))
    bare = Documents(documents.tokens, documents.lengths)
    return decode(reader, bare.without_tokens(unscored))


def _last_turn(parts: list[str]) -> str:
    """What stands in for scored text where no mask is stored, from the text between special tokens.

    If there is only one such part, it may hold a system prompt.
    """
    turns = [part for part in parts if part.strip()]
    return turns[-1] if len(turns) > 1 else ""


@kernel
def _common(one: Hashes, other: Hashes) -> int:
    """How many values two ascending arrays of distinct values share."""
    here = there = shared = np.uint64(0)
    while here < len(one) and there < len(other):
        first, second = one[here], other[there]
        shared += np.uint64(first == second)
        here += np.uint64(first <= second)
        there += np.uint64(first >= second)
    return int(shared)

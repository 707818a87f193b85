"""Whether ids from different tokenizers can be served together.

Their vocabularies must be equal, except that one may add tokens to another.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from tokenmill.errors import TokenmillError
from tokenmill.storage.home import remembered
from tokenmill.tokenization.vocabulary import Vocabulary

if TYPE_CHECKING:
    from tokenmill.tokenization.tokenizer import Tokenizer

Signature: TypeAlias = tuple[int, str | None, int | None]  # size, digest, end token


class NamedVocabulary(NamedTuple):
    name: str  # for messages
    vocabulary: Vocabulary
    read_tokenizer: Callable[[], "Tokenizer"]


def signature(vocabulary: Vocabulary) -> Signature:
    return vocabulary.size, vocabulary.digest, vocabulary.eos_id


def are_equal(one: Signature, other: Signature) -> bool:
    """Imported ids have no digest, so for them the size and any end token must do."""
    if one[1] and other[1]:
        return one[:2] == other[:2]
    return one[0] == other[0] and (one[2] == other[2] or None in (one[2], other[2]))


def breadth(vocabulary: Vocabulary) -> tuple[int, bool]:
    """A sort key that puts last the vocabulary that covers the others."""
    return vocabulary.size, vocabulary.digest is not None


def widest(what: str, given: Sequence[NamedVocabulary]) -> NamedVocabulary:
    """The vocabulary that holds all the others' tokens. `what` they are is for the error."""
    chosen = max(given, key=lambda each: breadth(each.vocabulary))
    if len(given) == 1:
        return chosen
    known = [_with_own_tokenizer(each) for each in given]
    largest = max(known, key=lambda each: breadth(each.vocabulary))
    accepted = {signature(largest.vocabulary)}
    # Those with tokenizers come first, since one of them may vouch for imported ids.
    pairs = sorted(zip(given, known, strict=True), key=lambda pair: not pair[1].vocabulary.digest)
    for stored, each in pairs:
        if not _agrees(each, largest, accepted):
            raise TokenmillError(
                f"The {what} {largest.name} and {each.name} have different vocabularies (of "
                f"{largest.vocabulary.size:,} and {each.vocabulary.size:,} ids). Build or import "
                "both with the same tokenizer, or with one that only adds tokens to the other."
            )
        if each.vocabulary.digest:
            accepted |= {signature(stored.vocabulary), signature(each.vocabulary)}
    return chosen


def _with_own_tokenizer(named: NamedVocabulary) -> NamedVocabulary:
    """A cache whose tokenizer was attached later is compared by that tokenizer's vocabulary."""
    if named.vocabulary.kind and not named.vocabulary.digest:
        return named._replace(vocabulary=named.read_tokenizer().vocabulary)
    return named


def _agrees(one: NamedVocabulary, largest: NamedVocabulary, accepted: set[Signature]) -> bool:
    ours, theirs = one.vocabulary, largest.vocabulary
    if not ours.digest:
        return any(are_equal(signature(ours), each) for each in accepted)
    if ours.digest == theirs.digest:
        return True
    return bool(theirs.digest) and theirs.size > ours.size and _adds_tokens(largest, one)


def _adds_tokens(wide: NamedVocabulary, narrow: NamedVocabulary) -> bool:
    """Whether one tokenizer has all the other's tokens, under the same ids.

    The answer is remembered, so that a loader need not import the tokenizers' libraries.
    """

    def compare() -> str:
        many, few = (each.read_tokenizer().backend.describe().tokens for each in (wide, narrow))
        return str(few.items() <= many.items())

    key = f"{wide.vocabulary.digest}-{narrow.vocabulary.digest}"
    return remembered("vocabularies", key, compare) == "True"

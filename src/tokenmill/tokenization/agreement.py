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
    accepted = {signature(chosen.vocabulary)}
    # Those with tokenizers come first, since one of them may vouch for imported ids.
    for each in sorted(given, key=lambda each: each.vocabulary.digest is None):
        own = signature(each.vocabulary)
        if any(are_equal(own, known) for known in accepted):
            continue
        if not _adds_tokens(chosen, each):
            raise TokenmillError(
                f"The {what} {chosen.name} and {each.name} have different vocabularies (of "
                f"{chosen.vocabulary.size:,} and {each.vocabulary.size:,} ids). Build both with "
                "the same tokenizer, or with one that only adds tokens to the other."
            )
        accepted.add(own)
    return chosen


def _adds_tokens(wide: NamedVocabulary, narrow: NamedVocabulary) -> bool:
    """The answer is remembered, so that a loader need not import the tokenizers' libraries."""
    is_larger = wide.vocabulary.size > narrow.vocabulary.size
    if not (is_larger and wide.vocabulary.digest and narrow.vocabulary.digest):
        return False

    def compare() -> str:
        many, few = (each.read_tokenizer().backend.describe().tokens for each in (wide, narrow))
        return str(few.items() <= many.items())

    key = f"{wide.vocabulary.digest}-{narrow.vocabulary.digest}"
    return remembered("vocabularies", key, compare) == "True"

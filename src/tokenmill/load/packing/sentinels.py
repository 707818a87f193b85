"""Sentinels: tokens that mark the parts of a row, given as text or as ids."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from tokenmill.errors import TokenmillError, whole_number
from tokenmill.tokenization.vocabulary import Vocabulary

if TYPE_CHECKING:
    from tokenmill.tokenization.tokenizer import Tokenizer

# Called only by what needs a tokenizer, so that plain rows never import one.
TokenizerReader: TypeAlias = Callable[[], "Tokenizer"]


def check_sentinel(name: str, sentinel: Any) -> None:
    if not isinstance(sentinel, str):
        whole_number(name, sentinel, least=0)


def sentinel_ids(
    who: str,
    sentinels: Sequence[str | int],
    vocabulary: Vocabulary,
    read_tokenizer: TokenizerReader | None,
) -> tuple[int, ...]:
    """The ids of some sentinels, which must differ and be in the vocabulary."""
    ids: dict[int, str | int] = {}
    for sentinel in sentinels:
        if not isinstance(sentinel, str):
            found = int(sentinel) if sentinel < vocabulary.size else None
        elif vocabulary.kind and read_tokenizer:
            found = read_tokenizer().id_of(sentinel)
        else:
            raise TokenmillError(
                f"{who} cannot look up the sentinel {sentinel!r}, since this data has no "
                "tokenizer. Give the sentinels as ids."
            )
        if found is None:
            raise TokenmillError(
                f"{who} needs the sentinel {sentinel!r}, which is not among this data's "
                f"{vocabulary.size:,} tokens. Name tokens or ids that the vocabulary has, or add "
                "the sentinels to the tokenizer and build again."
            )
        if found in ids:
            raise TokenmillError(
                f"{who} has the sentinels {ids[found]!r} and {sentinel!r}, which are both the id "
                f"{found}. Give each its own token."
            )
        ids[found] = sentinel
    return tuple(ids)

"""Finding out whether a tokenizer's ids decode to exactly the text that they were made from."""

from itertools import takewhile

from tokenmill.tokenization.backends.backend import SPACE_MARK
from tokenmill.tokenization.tokenizer import Tokenizer

# What normalizers and pre-tokenizers are known to change, with the plainest first.
_PROBES = (
    "The Mill",
    "one\ntwo\n\nthree\r\n",
    "two  spaces, a\ttab",
    " a space first",
    "\n  an indent",
    "a space last ",
    "``quoted'' , don't ... 12 345 !",
    "caf\u00e9 cafe\u0301 \ufb01 \uff21 \u212b",
    "\u4e2d\u6587 \ud55c\uae00 \u1112\u1161\u11ab \U0001f642 \U00020000 \ufeff \ufffd \u3000.",
)
_SCRIPTS = range(0x0800), range(0x2000, 0x2070)  # alphabets, controls and odd spaces
_MOST_ADDED = 512
_SHOWN = 24


def lost_text(tokenizer: Tokenizer) -> str | None:
    """A phrase for something that the tokenizer does not give back, or None if it is lossless.

    The one exception is U+2581, which every SentencePiece vocabulary reads as a space.
    """
    return tokenizer.remembered("lost-text", lambda: _probe(tokenizer)) or None


def _probe(tokenizer: Tokenizer) -> str:
    backend, special = tokenizer.backend, frozenset(tokenizer.vocabulary.special_ids)
    added = [token for token in backend.matched_tokens() if SPACE_MARK not in token]
    texts = [
        *_PROBES,
        *("a" + "".join(map(chr, codes)) for codes in _SCRIPTS),
        # An added token may swallow the spaces beside it, or put one after it.
        *(f"a {token} b{token}c" for token in added[-_MOST_ADDED:]),
    ]
    for text, ids in zip(
        texts, backend.reference_engine(special, parallel=False)(texts), strict=True
    ):
        if (decoded := backend.decode(ids.tolist())) != text:
            same = takewhile(lambda pair: pair[0] == pair[1], zip(text, decoded, strict=False))
            start = max(len(list(same)) - _SHOWN // 2, 0)
            before, after = (each[start : start + _SHOWN] for each in (text, decoded))
            return f"{before!a} comes back as {after!a}"
    if backend.fallback() != "bytes":
        return "it has no tokens for the bytes of a character that it does not know"
    return ""

"""Rewriting a byte-level tokenizer.json that gigatoken cannot run as one that it can."""

from collections.abc import Callable
from string import digits

from tokenmill.tokenization.backends.byte_alphabet import CHARACTERS
from tokenmill.tokenization.backends.tokenizer_json import Spec, steps

_EACH_DIGIT = {"type": "Digits", "individual_digits": True}
_PLAIN_TOKEN = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
_NEVER_IN_UTF8 = (0xC0, 0xC1, *range(0xF5, 0x100))


def with_digits_as_tokens(spec: Spec) -> Spec:
    """Added tokens in place of a step that sets each digit apart, as SmolLM2 and StarCoder have.

    They cut a text at the same places. A numeral outside ASCII is then not parted from a space
    before it, so `DisputedCharacters` sends its document to the reference.
    """
    splitters, vocab = steps(spec.get("pre_tokenizer")), spec["model"]["vocab"]
    if len(splitters) != 2 or splitters[0] != _EACH_DIGIT or splitters[1].get("add_prefix_space"):
        return spec
    if splitters[1]["type"] != "ByteLevel" or not all(digit in vocab for digit in digits):
        return spec
    new = sorted(set(digits) - {token["content"] for token in spec["added_tokens"]})
    added = [{"id": vocab[digit], "content": digit, **_PLAIN_TOKEN} for digit in new]
    return spec | {"pre_tokenizer": splitters[1], "added_tokens": spec["added_tokens"] + added}


def with_every_byte(spec: Spec) -> tuple[Spec, Callable[[str], bool] | None]:
    """A token for each byte that has none, and a test for texts that would get one of those."""
    vocab = spec["model"]["vocab"]
    missing = [byte for byte, character in enumerate(CHARACTERS) if character not in vocab]
    if not missing:
        return spec, None
    unused = 1 + max([*vocab.values(), *(token["id"] for token in spec["added_tokens"])])
    vocab = vocab | {CHARACTERS[byte]: id_ for id_, byte in enumerate(missing, unused)}
    possible = [byte for byte in missing if byte not in _NEVER_IN_UTF8]

    def holds_missing(text: str) -> bool:
        return any(map(text.encode().__contains__, possible))

    return spec | {"model": spec["model"] | {"vocab": vocab}}, holds_missing

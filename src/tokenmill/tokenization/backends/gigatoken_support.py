"""Which settings of a tokenizer.json gigatoken follows exactly.

It passes over settings that it does not know, so only those listed here are given to it.
"""

import unicodedata
from collections.abc import Callable

from tokenmill.tokenization.backends.backend import SPACE_MARK, may_hold_any
from tokenmill.tokenization.backends.tokenizer_json import Spec, steps

_SPACES_TO_MARKS = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
_LEADING_MARK = {"type": "Prepend", "prepend": SPACE_MARK}
_NFC = {"type": "NFC"}
# The only ASCII characters that NFC makes out of others.
_MADE_BY_NFC = frozenset("K;`")


def is_supported(spec: Spec) -> bool:
    """Whether gigatoken runs the same pipeline. It refuses split patterns that it lacks itself."""
    model = spec["model"]
    if "merges" not in model or spec.get("piece_normalizer"):
        return False
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        return False
    normalizers, splitters = steps(spec.get("normalizer")), steps(spec.get("pre_tokenizer"))
    if model.get("byte_fallback"):
        supported = _is_plain_byte_fallback(model, normalizers, splitters)
    else:
        supported = normalizers in ([], [_NFC]) and _is_plain_byte_level(splitters)
    merges = model["merges"]  # of a repeated merge, the two engines take different ranks
    names = merges if merges and isinstance(merges[0], str) else map(" ".join, merges)
    return supported and len(set(names)) == len(merges)


def _is_plain_byte_level(splitters: list[Spec]) -> bool:
    if not splitters or splitters[-1]["type"] != "ByteLevel":
        return False
    *splits, last = splitters
    if not splits:
        return bool(last.get("use_regex", True))
    # The known patterns match every character, so keeping only the matches drops nothing.
    ways = [("Isolated", False), ("Removed", True)] if len(splits) == 1 else [("Isolated", False)]
    return not (last.get("use_regex", True) or last.get("add_prefix_space")) and all(
        "Regex" in split.get("pattern", ()) and (split["behavior"], split.get("invert")) in ways
        for split in splits
    )


def _is_plain_byte_fallback(model: Spec, normalizers: list[Spec], splitters: list[Spec]) -> bool:
    vocab = model["vocab"]
    return (
        not model.get("ignore_merges")
        and all(f"<0x{b:02X}>" in vocab or (b < 128 and chr(b) in vocab) for b in range(256))
        and normalizers in ([], [_SPACES_TO_MARKS], [_LEADING_MARK, _SPACES_TO_MARKS])
        and all(s["type"] in ("Metaspace", "Split") and not s.get("invert") for s in splitters)
    )


def added_token_check(spec: Spec) -> Callable[[str], bool] | None:
    """A test for texts in which the engines might match added tokens differently, if any can be.

    Both find the leftmost, longest token. gigatoken does only that, once and on the raw text.
    """
    added = spec["added_tokens"]
    normalizers = steps(spec.get("normalizer"))
    prefixed = any(
        step["type"] == "ByteLevel" and step.get("add_prefix_space")
        for step in steps(spec.get("pre_tokenizer"))
    )
    # The reference matches tokens that are `normalized` in a second pass.
    has_two_passes = len({bool(token.get("normalized")) for token in added}) == 2
    if spec["model"].get("byte_fallback"):
        unsafe = [token for token in added if token.get("normalized")]
    else:
        unsafe = [t for t in added if prefixed or (has_two_passes and not t.get("normalized"))]
    unsafe += [t for t in added if t.get("single_word") or t.get("lstrip") or t.get("rstrip")]
    holds_unsafe = may_hold_any([token["content"] for token in unsafe])

    if normalizers != [_NFC] or not any(map(_depends_on_nfc, added)):
        return holds_unsafe if unsafe else None
    if not all(unicodedata.is_normalized("NFC", token["content"]) for token in added):
        return lambda text: True
    return lambda text: not unicodedata.is_normalized("NFC", text) or holds_unsafe(text)


def _depends_on_nfc(token: Spec) -> bool:
    content = token["content"]
    return bool(token.get("normalized") or not content.isascii() or _MADE_BY_NFC & set(content))

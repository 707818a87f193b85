"""gigatoken, the fast engine for BPE: which tokenizers it follows exactly, and how it is run.

It ignores settings that it does not know, so it is given only the pipelines listed here.
"""

import unicodedata
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from string import digits
from typing import Any

import msgspec
import numpy as np

from tokenmill.errors import warn
from tokenmill.tokenization.backends.backend import SPACE_MARK, Ids, may_hold_any
from tokenmill.tokenization.backends.byte_alphabet import CHARACTERS
from tokenmill.tokenization.backends.tokenizer_json import Spec, steps

_TESTED_SERIES = "0.10"
_CHARACTERS_BETWEEN_CHECKS = 2**25
_MOST_GROWTH = 128 * 2**20

_SPACES_TO_MARKS = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
_LEADING_MARK = {"type": "Prepend", "prepend": SPACE_MARK}
_NFC = {"type": "NFC"}
# The only ASCII characters that NFC makes out of others.
_MADE_BY_NFC = frozenset("K;`")
_EACH_DIGIT = {"type": "Digits", "individual_digits": True}
_PLAIN_TOKEN = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
_NEVER_IN_UTF8 = (0xC0, 0xC1, *range(0xF5, 0x100))


class Gigatoken:
    """An engine that runs the tokenizer that `load` makes from gigatoken's `Tokenizer` class.

    gigatoken caches every word that it meets, and does not tell its size. So it is loaded anew
    when the process has grown. Growth from another cause costs only a needless reload.
    """

    def __init__(self, load: Callable[[Any], Any]) -> None:
        self._load = load
        self._characters = 0  # encoded since memory was last checked
        self._reload()

    @classmethod
    def from_spec(cls, spec: Spec) -> "Gigatoken":
        data = msgspec.json.encode(spec)
        return cls(lambda tokenizer: tokenizer.from_json(data))

    def __call__(self, texts: list[str]) -> list[Ids]:
        self._limit_memory(texts)
        return list(map(self._library.encode, texts))

    def without_gil(self, texts: list[str]) -> list[Ids]:
        """The same ids, while other threads run. It is no faster, and first imports Awkward."""
        self._limit_memory(texts)
        if not texts:
            return []
        # gigatoken's own threads would hang after a fork.
        rows = self._library.encode_batch(texts, parallel=False).layout
        ids, bounds = np.asarray(rows.content.data), np.asarray(rows.offsets.data).tolist()
        return [ids[start:stop] for start, stop in pairwise(bounds)]

    def _reload(self) -> None:
        import gigatoken

        self._library = self._load(gigatoken.Tokenizer).backend
        self._least_resident = float("inf")

    def _limit_memory(self, texts: list[str]) -> None:
        if self._characters >= _CHARACTERS_BETWEEN_CHECKS:
            import psutil

            self._characters = 0
            resident = psutil.Process().memory_info().rss
            self._least_resident = min(self._least_resident, resident)
            if resident > self._least_resident + _MOST_GROWTH:
                self._reload()
        self._characters += sum(map(len, texts))


@cache
def is_tested() -> bool:
    """Whether the installed gigatoken is a version that these guards were written for.

    Any later one may be installed, since some trainers ask for it, but it might differ from the
    reference on text that no spot check meets.
    """
    from importlib import metadata  # which is slow to import

    version = metadata.version("gigatoken")
    if version.startswith(f"{_TESTED_SERIES}."):
        return True
    warn(
        f"gigatoken {version} has not been tested for exact ids, so the tokenizer's own library "
        f"is used, which is much slower. For speed, run "
        f"`pip install 'gigatoken=={_TESTED_SERIES}.*'`."
    )
    return False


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


def with_digits_as_tokens(spec: Spec) -> Spec:
    """Replace a step that sets each digit apart, as in SmolLM2 and StarCoder, by added tokens.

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
    """The spec with a token for every byte, and a test for texts that need an added one."""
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

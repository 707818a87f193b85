"""The five models, put together from the parts and trainers of tokenizers 0.2x."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import msgspec
import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.tokenization.backends import byte_alphabet
from tokenmill.tokenization.backends.backend import SPACE_MARK

MODELS = ("byte-bpe", "sentencepiece-bpe", "unigram", "wordpiece", "word")
PRE_TOKENIZERS = {"bert": "BertPreTokenizer", "whitespace": "Whitespace"}
NORMALIZERS = ("quotes", "nfkc", "lowercase", "strip-accents", "collapse-spaces", "ascii")
# The roles that go before and after a text.
TEMPLATES: dict[str, tuple[list[str], list[str]]] = {
    "none": ([], []),
    "bos": (["bos"], []),
    "sep": ([], ["sep"]),
    "cls-sep": (["cls"], ["sep"]),
}
_COVERAGE = 0.9999  # of the sample's characters, by an alphabet that leaves out the rarest


def trainer_library() -> Any:
    import tokenizers

    if not hasattr(tokenizers, "trainers"):
        raise TokenmillError(
            f"tokenizers {tokenizers.__version__} has no trainers. Install a version that has "
            "them with `pip install 'tokenizers<1'`, or install tokenmill with its extra [train]."
        )
    return tokenizers


def train(
    texts: list[str],
    *,
    model: str,
    vocab_size: int,
    pre_tokenizer: str | None,
    normalize: Collection[str],
    roles: Mapping[str, str],
    specials: list[str],
    template: str,
    progress: bool,
) -> bytes:
    """The tokenizer.json of a new tokenizer, whose first ids are `specials`."""
    library = trainer_library()
    tokenizer = _untrained(library, model, roles["unk"])
    if pre_tokenizer:
        tokenizer.pre_tokenizer = getattr(library.pre_tokenizers, PRE_TOKENIZERS[pre_tokenizer])()
    tokenizer.normalizer = _normalizer(library, normalize)

    alphabet = byte_alphabet.CHARACTERS if model == "byte-bpe" else _alphabet(tokenizer, texts)
    reserved = list(specials)
    if model == "sentencepiece-bpe":
        reserved += [f"<0x{byte:02X}>" for byte in range(256)]
    if model == "wordpiece":  # left to the trainer, these would get other ids on every run
        reserved += [f"##{character}" for character in alphabet]
    least = len(reserved) + (1 if model == "word" else len(alphabet))
    if vocab_size < least:
        raise TokenmillError(
            f"The special tokens and single characters alone take {least:,} ids. Raise "
            f"{option('vocab_size')} above that from {vocab_size:,}."
        )

    trainers = library.trainers
    common = {"vocab_size": vocab_size, "special_tokens": reserved, "show_progress": progress}
    if model == "word":
        trainer = trainers.WordLevelTrainer(**common)
    elif model == "unigram":
        trainer = trainers.UnigramTrainer(unk_token=roles["unk"], **common)
    else:
        kind = trainers.WordPieceTrainer if model == "wordpiece" else trainers.BpeTrainer
        trainer = kind(initial_alphabet=alphabet, limit_alphabet=len(alphabet), **common)

    splitter = tokenizer.pre_tokenizer
    tokenizer.pre_tokenizer = _training_splitter(library, model, splitter, reserved)
    try:
        tokenizer.train_from_iterator(texts, trainer, length=len(texts))
    except Exception as error:  # the library raises nothing narrower
        raise TokenmillError(
            f"Training failed: {error}. Try a larger {option('vocab_size')}."
        ) from None
    tokenizer.pre_tokenizer = splitter

    spec = msgspec.json.decode(tokenizer.to_str())
    spec["added_tokens"] = [added for added in spec["added_tokens"] if added["content"] in specials]
    spec["post_processor"] = _template(template, roles, specials)
    if model == "unigram":
        vocab = spec["model"]["vocab"]
        vocab[len(specials) :] = _settled(vocab[len(specials) :])
    return msgspec.json.encode(spec)


def _training_splitter(library: Any, model: str, splitter: Any, reserved: list[str]) -> Any:
    """Cuts words so that no token that is learnt spans a line break or spells a reserved one.

    From a corpus that spells `<unk>`, as WikiText does, the trainers would learn it a second time.
    """

    def escaped(text: str) -> str:
        return "".join(rf"\x{{{ord(character):x}}}" for character in text)

    spellable = [token for token in reserved if len(splitter.pre_tokenize_str(token)) == 1]
    if model == "word":
        cuts, action = [rf"\A{escaped(token)}\z" for token in spellable], "removed"
    else:
        cuts, action = [f"{escaped(t[0])}(?={escaped(t[1:])})" for t in spellable], "isolated"
    if model in ("sentencepiece-bpe", "unigram"):
        cuts.append(r"\n")
    if not cuts:
        return splitter
    splitters = library.pre_tokenizers
    return splitters.Sequence([splitter, splitters.Split(library.Regex("|".join(cuts)), action)])


def _settled(pieces: list[tuple[str, float]]) -> list[tuple[str, float]]:
    """Unigram's pieces, free of what differs from run to run.

    Threads add up scores in any order, and the rarest characters get the lowest score plus some
    multiple of 0.0001, in the order of a hash table.
    """
    lowest = min(score for _, score in pieces)

    def settle(token: str, score: float) -> float:
        steps = (score - lowest) * 10_000
        return round(lowest if len(token) == 1 and abs(steps - round(steps)) < 1e-7 else score, 5)

    return sorted(((t, settle(t, score)) for t, score in pieces), key=lambda p: (-p[1], p[0]))


def _untrained(library: Any, model: str, unk: str) -> Any:
    models, splitters, decoders = library.models, library.pre_tokenizers, library.decoders
    if model == "byte-bpe":
        parts = models.BPE(), splitters.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    elif model == "sentencepiece-bpe":
        spaces, prefix = decoders.Replace(SPACE_MARK, " "), decoders.Strip(" ", left=1)
        parts = (
            models.BPE(unk_token=unk, byte_fallback=True, fuse_unk=True),
            splitters.Metaspace(),
            decoders.Sequence([spaces, decoders.ByteFallback(), decoders.Fuse(), prefix]),
        )
    elif model == "unigram":
        parts = models.Unigram(), splitters.Metaspace(), decoders.Metaspace()
    elif model == "wordpiece":
        parts = models.WordPiece(unk_token=unk), splitters.BertPreTokenizer(), decoders.WordPiece()
    else:
        parts = models.WordLevel(unk_token=unk), splitters.Whitespace(), None
    tokenizer = library.Tokenizer(parts[0])
    tokenizer.pre_tokenizer, tokenizer.decoder = parts[1:]
    return tokenizer


def _normalizer(library: Any, chosen: Collection[str]) -> Any:
    """The chosen normalizers, always in Cramming's order."""
    parts, regex = library.normalizers, library.Regex
    steps = {
        "quotes": [parts.Replace("``", '"'), parts.Replace("''", '"')],
        "nfkc": [parts.NFKC()],
        "lowercase": [parts.Lowercase()],
        "strip-accents": [parts.NFD(), parts.StripAccents()],
        "collapse-spaces": [parts.Replace(regex(" {2,}"), " ")],
        "ascii": [parts.Replace(regex(r"[^\x00-\x7F]+"), "")],
    }
    sequence = [step for name in NORMALIZERS if name in chosen for step in steps[name]]
    return parts.Sequence(sequence) if sequence else None


def _alphabet(tokenizer: Any, texts: list[str]) -> list[str]:
    """The characters that get a token. The trainers' own choice breaks ties at random."""
    normalizer, step = tokenizer.normalizer, 256
    compose = normalizer and normalizer.normalize_str("e\u0301") == "\u00e9"
    raw = np.zeros(0x110000, np.int64)
    for start in range(0, len(texts), step):
        text = "".join(texts[start : start + step])
        text = unicodedata.normalize("NFC", text) if compose else text
        found = np.bincount(np.frombuffer(text.encode("utf-32-le"), "<u4"))
        raw[: len(found)] += found
    counts: Counter[str] = Counter()
    for code in np.flatnonzero(raw).tolist():
        text = normalizer.normalize_str(chr(code)) if normalizer else chr(code)
        for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text):
            counts.update(dict.fromkeys(word, int(raw[code])))
    alphabet, remaining = [], _COVERAGE * counts.total()
    for character, count in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        if remaining > 0 or character.isascii():
            alphabet.append(character)
        remaining -= count
    return sorted(alphabet)


def _template(name: str, roles: Mapping[str, str], specials: list[str]) -> dict[str, Any] | None:
    before, after = ([roles[role] for role in side] for side in TEMPLATES[name])
    if not before and not after:
        return None

    def segment(text: str, type_id: int, opening: list[str]) -> list[dict[str, Any]]:
        kinds = ["SpecialToken"] * len(opening) + ["Sequence"] + ["SpecialToken"] * len(after)
        items = zip(kinds, [*opening, text, *after], strict=True)
        return [{kind: {"id": item, "type_id": type_id}} for kind, item in items]

    return {
        "type": "TemplateProcessing",
        "single": segment("A", 0, before),
        "pair": segment("A", 0, before) + segment("B", 1, [] if after else before),
        "special_tokens": {
            token: {"id": token, "ids": [specials.index(token)], "tokens": [token]}
            for token in before + after
        },
    }

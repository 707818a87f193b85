"""Facts read from a parsed tokenizer.json, in the formats of both tokenizers 0.2x and 1.x."""

import secrets
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, TypeAlias

from tokenmill.tokenization.backends import byte_alphabet
from tokenmill.tokenization.backends.backend import sentencepiece_bytes

Spec: TypeAlias = dict[str, Any]

_CHARACTERWISE = {
    *("BertNormalizer", "Lowercase", "Nmt", "Precompiled", "StripAccents"),
    *("NFC", "NFD", "NFKC", "NFKD"),
}
# As (pattern, content): those of Cramming's normalizers, which train-tokenizer also writes.
_HARMLESS_REPLACEMENTS = [
    ({"String": "``"}, '"'),
    ({"String": "''"}, '"'),
    ({"Regex": " {2,}"}, " "),
    ({"Regex": r"[^\x00-\x7F]+"}, ""),
]
_DROP_WHITESPACE = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}


def steps(component: Spec | None) -> list[Spec]:
    """A normalizer, pre-tokenizer or post-processor as a flat list of its steps."""
    if component is None:
        return []
    if component.get("type") != "Sequence":
        return [component]
    inner = next(value for value in component.values() if isinstance(value, list))
    return [step for item in inner for step in steps(item)]


def model_tokens(spec: Spec) -> dict[int, str]:
    vocab = spec["model"]["vocab"]
    if isinstance(vocab, list):
        return {id_: token for id_, (token, _) in enumerate(vocab)}
    return dict(zip(vocab.values(), vocab, strict=True))


def all_tokens(spec: Spec) -> dict[int, str]:
    return model_tokens(spec) | {added["id"]: added["content"] for added in spec["added_tokens"]}


def added_ids_are_plain(spec: Spec) -> bool:
    """Whether the ids written beside added tokens are the ones that the library will give them.

    It ignores them, and numbers new tokens on from the end of the model's vocabulary.
    """
    tokens = model_tokens(spec)
    known = set(tokens.values())
    new = [added for added in spec["added_tokens"] if tokens.get(added["id"]) != added["content"]]
    return not new or (
        max(tokens, default=-1) + 1 == len(tokens)
        and not any(added["content"] in known for added in new)
        and [added["id"] for added in new] == list(range(len(tokens), len(tokens) + len(new)))
    )


def template(spec: Spec) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The ids that the post-processor puts before and after one text."""
    before: list[int] = []
    after: list[int] = []
    for step in steps(spec.get("post_processor")):
        left: list[int] = []
        right: list[int] = []
        if "cls" in step:
            left, right = [step["cls"][1]], [step["sep"][1]]
        side = left
        for item in step.get("single", ()):
            if "Sequence" in item or "seq" in item:
                side = right
            elif "SpecialToken" in item:
                side += step["special_tokens"][item["SpecialToken"]["id"]]["ids"]
            else:
                side += item["ids"]
        before, after = left + before, after + right
    return tuple(before), tuple(after)


class _TokenBytes(Mapping[int, bytes]):
    """Each id's bytes, worked out only when asked for, since showing a batch needs few."""

    def __init__(self, tokens: dict[int, str], convert: Callable[[str], bytes]) -> None:
        self._tokens = tokens
        self._convert = convert

    def __getitem__(self, id_: int) -> bytes:
        return self._convert(self._tokens[id_])

    def __iter__(self) -> Iterator[int]:
        return iter(self._tokens)

    def __len__(self) -> int:
        return len(self._tokens)


def pieces(spec: Spec) -> Mapping[int, bytes]:
    model, tokens = spec["model"], all_tokens(spec)
    pipeline = steps(spec.get("normalizer")) + steps(spec.get("pre_tokenizer"))
    if model.get("byte_level") or any(step.get("type") == "ByteLevel" for step in pipeline):
        return _TokenBytes(tokens, byte_alphabet.to_bytes)
    prefix = model.get("continuing_subword_prefix")
    if prefix or model.get("type") == "WordLevel":
        return _TokenBytes(tokens, partial(_word_piece, prefix=prefix))
    return _TokenBytes(
        tokens, partial(sentencepiece_bytes, byte_fallback=model.get("byte_fallback", False))
    )


def _word_piece(token: str, *, prefix: str | None) -> bytes:
    return (token[len(prefix) :] if prefix and token.startswith(prefix) else f" {token}").encode()


def bpe_of_ranks(ranks: Mapping[bytes, int]) -> Spec:
    """A byte-level BPE model that merges as tiktoken does: any two tokens that make a third."""
    vocab = {
        byte_alphabet.from_bytes(token): ranks[token]
        for token in sorted(ranks, key=ranks.__getitem__)
    }
    merges = [
        (token[:at], token[at:])
        for token in vocab
        for at in range(1, len(token))
        if token[at:] in vocab and token[:at] in vocab
    ]
    return {"type": "BPE", "vocab": vocab, "merges": merges, "ignore_merges": True}


def cuts_before_spaces(spec: Spec) -> bool:
    """Whether the pipeline is known to treat the two sides of a cut before whitespace apart."""
    normalizers = {
        "harmless"
        if (step.get("pattern"), step.get("content")) in _HARMLESS_REPLACEMENTS
        else step.get("type")
        for step in steps(spec.get("normalizer"))
    }
    splitters = [step for step in steps(spec.get("pre_tokenizer")) if step["type"] != "Digits"]
    if not splitters or spec.get("piece_normalizer"):
        return False
    for added in spec["added_tokens"]:
        if added.get("rstrip") or added["content"].split() not in ([], [added["content"]]):
            return False
    if any(step.get("prepend_scheme") == "first" for step in splitters):
        return False
    first = splitters[0]
    if first["type"] == "ByteLevel":
        by_words = first.get("use_regex", True) and not first.get("add_prefix_space")
        return bool(by_words) and normalizers <= {"NFC"}
    return first["type"] in _DROP_WHITESPACE and normalizers <= _CHARACTERWISE | {"harmless"}


def with_hidden(spec: Spec, hidden: Collection[int]) -> Spec:
    """A copy in which no text spells the hidden tokens, and every id stays what it was.

    They get random names. Deleting them would renumber added tokens, and switching off their
    matching would leave the model itself to find them, as Unigram and word-level models do.
    """
    tokens, salt = all_tokens(spec), secrets.token_hex(6)
    # A single character or byte may be the only way to spell some text, so it stays.
    names = {
        tokens[id_]: f"<{salt}{id_}>"
        for id_ in hidden
        if len(tokens[id_]) > 1 and not tokens[id_].startswith("<0x")
    }
    model = dict(spec["model"])
    if isinstance(model["vocab"], list):
        model["vocab"] = [(names.get(token, token), score) for token, score in model["vocab"]]
    else:
        model["vocab"] = vocab = dict(model["vocab"])
        for token in names.keys() & vocab.keys():
            vocab[names[token]] = vocab.pop(token)
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if "merges" in model and _may_merge(spec["model"], names):
        model["merges"] = _merges_without(model, names)
    added_tokens = [
        added | {"content": names[added["content"]], "normalized": False}
        if added["content"] in names
        else added
        for added in spec["added_tokens"]
    ]
    bare = {key: value for key, value in spec.items() if key != "role_to_token"}
    return bare | {"model": model, "added_tokens": added_tokens, "post_processor": None}


def _may_merge(model: Spec, tokens: Collection[str]) -> bool:
    """Whether a merge could make or use one of the tokens. This is quicker than reading them."""
    vocab, prefix = model["vocab"], model.get("continuing_subword_prefix") or ""
    everything = "\n".join(vocab)
    return any(
        everything.count(token) > 1
        or any(token[:at] in vocab and prefix + token[at:] in vocab for at in range(len(token)))
        for token in tokens
        if token in vocab
    )


def _merges_without(model: Spec, tokens: Collection[str]) -> list[Any]:
    skip = len(model.get("continuing_subword_prefix") or "")
    kept = []
    for merge in model["merges"]:
        left, right = merge.split(" ") if isinstance(merge, str) else merge
        if left not in tokens and right not in tokens and left + right[skip:] not in tokens:
            kept.append(merge)
    return kept

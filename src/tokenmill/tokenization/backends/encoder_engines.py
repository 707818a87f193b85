"""Fast engines for WordPiece and Unigram, from the `fast` extra: nanotoken and splintr.

Only the pipelines listed here are given to them, and no added tokens: the reference gets each text
that holds one.
"""

from collections.abc import Callable
from dataclasses import replace

import msgspec
import numpy as np

from tokenmill.tokenization.backends.backend import SPACE_MARK, Backend, FastEngine, may_hold_any
from tokenmill.tokenization.backends.tokenizer_json import Spec, model_tokens, steps

_WORDPIECE_NORMALIZERS = {"BertNormalizer", "NFD", "Lowercase", "StripAccents"}
_WORDPIECE_SPLITTERS = (["BertPreTokenizer"], ["Whitespace"], ["WhitespaceSplit"])
_UNKNOWN = "<unk>"
_UNUSED = "\U0010fffd"  # a private character


def encoder_engine(spec: Spec, with_changes: Callable[[Spec], Backend]) -> FastEngine | None:
    """The engine for a spec, if one follows it. It raises if the extra is not installed."""
    added = spec["added_tokens"]
    if spec.get("piece_normalizer") or any(token.get("normalized") for token in added):
        return None
    load = _unigram if isinstance(spec["model"]["vocab"], list) else _wordpiece
    engine = load(spec | {"added_tokens": []})
    return engine and replace(
        engine,
        is_unsafe=may_hold_any([token["content"] for token in added]) if added else None,
        probe=lambda: with_changes({"model": _single_characters(spec), "added_tokens": []}),
        normalizes=bool(steps(spec.get("normalizer"))),
    )


def _wordpiece(spec: Spec) -> FastEngine | None:
    if (
        "max_input_chars_per_word" not in spec["model"]
        or not _WORDPIECE_NORMALIZERS.issuperset(_types(spec, "normalizer"))
        or _types(spec, "pre_tokenizer") not in _WORDPIECE_SPLITTERS
    ):
        return None
    import nanotoken

    encode = nanotoken.Tokenizer.from_json(msgspec.json.encode(spec)).backend.encode
    return FastEngine(lambda texts: [encode(text, False) for text in texts], name="nanotoken")


def _unigram(spec: Spec) -> FastEngine | None:
    model, splitters = spec["model"], steps(spec.get("pre_tokenizer"))
    vocab, unknown = list(model["vocab"]), model.get("unk_id")
    if (
        unknown is None
        or model.get("byte_fallback")
        or _types(spec, "normalizer") not in ([], ["Precompiled"])
        or _types(spec, "pre_tokenizer") != ["WhitespaceSplit", "Metaspace"]
        or not _marks_every_word(splitters[1])
    ):
        return None
    vocab[unknown] = _UNKNOWN, vocab[unknown][1]
    tokens = {token for token, _ in vocab}
    if len(tokens) < len(vocab) or _UNUSED in "".join(tokens):
        return None
    import splintr

    # splintr knows the unknown token by this name, so it cannot be hidden. Text that spells it,
    # even after normalizing, gets an id past the vocabulary instead.
    marking = {"type": "Replace", "pattern": {"String": _UNKNOWN}, "content": _UNUSED}
    normalizers = [*steps(spec.get("normalizer")), marking]
    changes = {
        "model": model | {"type": "Unigram", "vocab": [*vocab, (_UNUSED, vocab[unknown][1])]},
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
    }
    encode = splintr.from_json_bytes(msgspec.json.encode(spec | changes)).encode_flat
    return FastEngine(
        lambda texts: [np.frombuffer(encode(text), "<u4") for text in texts],
        name="splintr-rs",
        first_unsafe_id=len(vocab),
    )


def _types(spec: Spec, component: str) -> list[str]:
    return [step["type"] for step in steps(spec.get(component))]


def _marks_every_word(metaspace: Spec) -> bool:
    usual = {"replacement": SPACE_MARK, "prepend_scheme": "always"}
    usual_switches = {"add_prefix_space": True, "split": True}
    return all(
        metaspace.get(key, value) == value for key, value in (usual | usual_switches).items()
    )


def _single_characters(spec: Spec) -> Spec:
    """A model whose ids show each character that the real one can match, and word starts."""
    model: Spec = spec["model"]
    characters = sorted(set("".join(model_tokens(spec).values())))
    if isinstance(model["vocab"], list):
        vocab = [(token, -1.0) for token in (_UNKNOWN, *characters)]
        return {"type": "Unigram", "unk_id": 0, "vocab": vocab}
    inner = [model["continuing_subword_prefix"] + character for character in characters]
    tokens = dict.fromkeys([_UNKNOWN, *characters, *inner])
    return {**model, "unk_token": _UNKNOWN, "vocab": {t: id_ for id_, t in enumerate(tokens)}}

"""A tokenizer.json, run by either line of the `tokenizers` library."""

from collections.abc import Callable, Mapping
from functools import cache, cached_property, partial
from typing import Any, cast

import msgspec
import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.tokenization.backends import gigatoken_engine, tokenizer_json
from tokenmill.tokenization.backends.backend import (
    Backend,
    Engine,
    Fallback,
    FastEngine,
    Ids,
    TokenTable,
    on_threads,
)
from tokenmill.tokenization.backends.characters import probe_ranks
from tokenmill.tokenization.backends.encoder_engines import encoder_engine
from tokenmill.tokenization.backends.tokenizer_json import Spec

FILE = "tokenizer.json"


class HuggingFace(Backend):
    name, main_file = "tokenizers", FILE

    def __init__(self, files: Mapping[str, bytes]) -> None:
        spec: Spec = msgspec.json.decode(files[FILE].decode("utf-8-sig"))
        # These would lose text, add ids that the text doesn't hold, or make ids random.
        spec |= {"truncation": None, "padding": None}
        if spec["model"].get("dropout"):
            spec["model"]["dropout"] = None
        spec.setdefault("added_tokens", [])
        self._spec = spec

    def files(self) -> dict[str, bytes]:
        return {FILE: msgspec.json.encode(self.spec)}

    def describe(self) -> TokenTable:
        spec = self.spec
        tokens = tokenizer_json.all_tokens(spec)
        named = {"unk_token": spec["model"].get("unk_token")} | (spec.get("role_to_token") or {})
        roles = {
            role.removesuffix("_token"): id_
            for role, name in named.items()
            for id_, token in tokens.items()
            if token == name
        }
        if spec["model"].get("unk_id") is not None:
            roles["unk"] = spec["model"]["unk_id"]
        special_ids = frozenset(t["id"] for t in spec["added_tokens"] if t.get("special"))
        before, after = tokenizer_json.template(spec)
        return TokenTable(
            tokens=tokens, special_ids=special_ids, roles=roles, before=before, after=after
        )

    def pieces(self) -> Mapping[int, bytes]:
        return tokenizer_json.pieces(self._spec)

    def matched_tokens(self) -> list[str]:
        return [added["content"] for added in self._spec["added_tokens"]]

    def decode(self, ids: list[int]) -> str:
        return str(self._library.decode(ids, skip_special_tokens=False))

    def cuts_before_spaces(self) -> bool:
        return tokenizer_json.cuts_before_spaces(self._spec)

    def fallback(self) -> Fallback:
        spec, model = self._spec, self._spec["model"]
        parts = (tokenizer_json.steps(spec.get(part)) for part in ("normalizer", "pre_tokenizer"))
        byte_level = any(step.get("type") == "ByteLevel" for steps in parts for step in steps)
        if byte_level or model.get("byte_level") or model.get("byte_fallback"):
            return "bytes"
        return "nothing" if "merges" in model and not model.get("unk_token") else "unknown token"

    def reference_engine(self, hidden: frozenset[int], *, parallel: bool) -> Engine:
        tokenizer = _load(self._with_hidden(hidden))
        if not hasattr(tokenizer, "encode_batch_fast"):
            return _compiled_engine(tokenizer, parallel=parallel)

        def encode(text: str) -> Ids:
            # Only this call skips the offsets. A batch of one stays on the calling thread.
            (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=False)
            return np.array(encoding.ids, np.uint32)

        return on_threads(encode, parallel=parallel)

    def fast_engine(self, hidden: frozenset[int]) -> FastEngine | None:
        spec = self._with_hidden(hidden)
        unhidden = set(self.matched_tokens())
        # These engines keep the ids as written, so they can be spared the search for hidden tokens.
        visible = [
            added
            for added in spec["added_tokens"]
            if added["id"] not in hidden or added["content"] in unhidden
        ]
        spec = spec | {"added_tokens": visible}
        if "merges" not in spec["model"]:
            return encoder_engine(spec, self.with_changes)
        rewritten = gigatoken_engine.with_digits_as_tokens(spec)
        if not gigatoken_engine.is_supported(rewritten):
            return None
        checks = [gigatoken_engine.added_token_check(spec)]
        if byte_level := not spec["model"].get("byte_fallback"):
            rewritten, holds_missing_byte = gigatoken_engine.with_every_byte(rewritten)
            checks.append(holds_missing_byte)
        needed = [check for check in checks if check]
        engine = gigatoken_engine.Gigatoken.from_spec(rewritten)
        return FastEngine(
            engine,
            without_gil=engine.without_gil,
            is_unsafe=(lambda text: any(check(text) for check in needed)) if needed else None,
            probe=self._byte_level_probe if byte_level else None,
            normalizes=byte_level and bool(tokenizer_json.steps(spec.get("normalizer"))),
        )

    def with_changes(self, changes: Spec) -> "HuggingFace":
        return HuggingFace({FILE: msgspec.json.encode(self.spec | changes)})

    def _byte_level_probe(self) -> Backend:
        model = tokenizer_json.bpe_of_ranks(probe_ranks())
        return self.with_changes({"model": model, "added_tokens": [], "normalizer": None})

    @cached_property
    def _with_hidden(self) -> Callable[[frozenset[int]], Spec]:
        return cache(partial(tokenizer_json.with_hidden, self.spec))

    @cached_property
    def _library(self) -> Any:
        return _load(self._spec)

    @cached_property
    def spec(self) -> Spec:
        """The spec with the ids that added tokens really get. The library settles doubts."""
        if tokenizer_json.added_ids_are_plain(self._spec):
            return self._spec
        added_tokens = [
            added | {"id": self._id_of(added["content"])} for added in self._spec["added_tokens"]
        ]
        return self._spec | {"added_tokens": added_tokens}

    def _id_of(self, token: str) -> int:
        id_ = self._library.token_to_id(token)
        if id_ is None:  # 1.x knows a token that is `normalized` only by its normalized form
            id_ = self._library.encode(token, add_special_tokens=False).ids[-1]
        return int(id_)


def _load(spec: Spec) -> Any:
    """An object with `encode_batch`, `decode` and `token_to_id`."""
    import tokenizers

    try:
        tokenizer = tokenizers.Tokenizer.from_str(msgspec.json.encode(spec).decode())
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # 0.2x raises nothing narrower
        raise TokenmillError(
            f"tokenizers {tokenizers.__version__} cannot load this tokenizer.json: {error}. "
            "Check the file, or install the version of tokenizers that saved it."
        ) from None


def _compiled_engine(tokenizer: Any, *, parallel: bool) -> Engine:
    """tokenizers 1.x, whose own threads are safe across a fork."""
    import tokenizers

    library: Any = tokenizers

    def encode(texts: list[str]) -> list[Ids]:
        threads = library.get_max_threads()  # a setting of the whole process, so it is put back
        library.set_max_threads(threads if parallel else 1)
        try:
            encodings = tokenizer.encode_batch(texts, add_special_tokens=False)
        finally:
            library.set_max_threads(threads)
        return [cast(Ids, np.from_dlpack(encoding.ids_dlpack)) for encoding in encodings]

    return encode

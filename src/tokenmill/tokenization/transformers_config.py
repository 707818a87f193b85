"""The settings that transformers keeps beside a tokenizer's main file.

tokenizer.json is the tokenizer. What only these files say is written into it where transformers'
AutoTokenizer is sure to do the same, and is otherwise refused.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tokenmill.errors import TokenmillError, warn
from tokenmill.option_names import option
from tokenmill.tokenization.backends.backend import Backend, TokenTable
from tokenmill.tokenization.backends.huggingface import HuggingFace
from tokenmill.tokenization.backends.tokenizer_json import Spec, steps

CONFIG_FILE = "tokenizer_config.json"
MAP_FILE = "special_tokens_map.json"
MODEL_FILE = "config.json"
_ADDED_FILE = "added_tokens.json"
CONFIG_FILES = (CONFIG_FILE, MAP_FILE, MODEL_FILE, _ADDED_FILE)

# New tokens are numbered in this order.
_NAMED_TOKENS = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# For each setting, the component and step that it sets, and its name there.
_PIPELINE_SETTINGS = {
    "add_prefix_space": ("pre_tokenizer", "ByteLevel", "add_prefix_space"),
    "do_lower_case": ("normalizer", "BertNormalizer", "lowercase"),
    "strip_accents": ("normalizer", "BertNormalizer", "strip_accents"),
    "tokenize_chinese_chars": ("normalizer", "BertNormalizer", "handle_chinese_chars"),
}
# Classes and model types that apply them in both transformers 4 and 5.
_APPLYING_CLASS = re.compile(r"(?i)(bart|bert|distilbert|gpt2|gpt_?neox|roberta)(tokenizer.*)?")
_PLAIN_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")  # these ignore BERT's settings
_USE_THE_OBJECT = "For AutoTokenizer's ids, load it with that class and pass the object."
_USE_THE_FILE = "For those of the file alone, copy it to a folder of its own."


def read_config(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    try:
        # Not msgspec, which refuses the Infinity that transformers writes.
        return dict(json.loads(files.get(name, b"{}")))
    except (ValueError, TypeError) as error:
        raise TokenmillError(f"Its {name} is damaged ({error}). Repair or remove it.") from None


def configured(
    backend: Backend, files: Mapping[str, bytes], *, eos: str | None, spells_special: bool
) -> tuple[Backend, TokenTable]:
    """The backend with the settings of the files beside it, and its tokens."""
    config = read_config(files, CONFIG_FILE)
    if "added_tokens_decoder" not in config:
        config |= read_config(files, MAP_FILE)
    try:
        named = list(_named_tokens(config))
        numbered = _numbered_tokens(config, files, {token["content"] for token in named})
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise TokenmillError(
            f"The added tokens in the files beside it are damaged ({error!r}). Repair them."
        ) from None

    table = backend.describe()
    if isinstance(backend, HuggingFace):
        changes = _pipeline_changes(backend.spec, config, read_config(files, MODEL_FILE))
        added = _added_tokens(backend.spec, table, numbered, named)
        if changes or added != backend.spec["added_tokens"]:
            backend = backend.with_changes(changes | {"added_tokens": added})
            table = backend.describe()
        for token in numbered:
            if table.tokens.get(token["id"]) != token["content"]:
                raise TokenmillError(
                    f"Its configuration gives {token['content']!r} the id {token['id']}, which "
                    f"does not fit its tokenizer.json. Use files that were saved together. "
                    f"{_USE_THE_OBJECT}"
                )
        return backend, table

    known = set(table.tokens.values())
    if missing := {t["content"]: t for t in numbered + named if t["content"] not in known}:
        # Text never becomes a special token by default, so then none of those is missed.
        needed = [name for name, token in missing.items() if spells_special or not token["special"]]
        problem = f"adds tokens that {backend.main_file} lacks, such as {[*needed, *missing][0]!r}"
        if eos is None and _content(config.get("eos_token")) in missing:
            raise TokenmillError(
                f"Its configuration {problem}, and ends documents with one. {_USE_THE_OBJECT} Or "
                f"name another end token with {option('eos', text='TOKEN')}."
            )
        if needed:
            raise TokenmillError(f"Its configuration {problem}. {_USE_THE_OBJECT} {_USE_THE_FILE}")
        warn(f"The tokenizer's configuration {problem}. They are left out. {_USE_THE_OBJECT}")
    if "add_prefix_space" in config and config["add_prefix_space"] is not None:
        (ids,) = backend.reference_engine(frozenset(), parallel=False)(["a"])
        if backend.pieces()[int(ids[0])].startswith(b" ") != config["add_prefix_space"]:
            raise _contradiction("add_prefix_space", config)
    return backend, table


def check_bos(files: Mapping[str, bytes], table: TokenTable) -> None:
    """Refuse an `add_bos_token` that contradicts the template. transformers 4 and 5 differ."""
    config = read_config(files, CONFIG_FILE)
    wanted, bos = config.get("add_bos_token"), _content(config.get("bos_token"))
    if table.before and bos and bos != table.tokens.get(table.before[0]):
        return  # the template starts with another token, as Whisper's does
    if isinstance(wanted, bool) and wanted != bool(table.before):
        raise TokenmillError(
            f"Its {CONFIG_FILE} has add_bos_token={wanted}, but the tokenizer itself adds "
            f"{'no' if wanted else 'a'} BOS token. Say whether documents start with one: pass "
            f"{option('add_bos', True)} or {option('add_bos', False)}."
        )


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _token(given: str | Mapping[str, Any], **overrides: Any) -> Spec:
    """An entry for tokenizer.json's `added_tokens`, with the library's defaults."""
    fields = ({"content": given} if isinstance(given, str) else dict(given)) | overrides
    fields.setdefault("normalized", not fields.get("special"))
    flags = {flag: bool(fields.get(flag)) for flag in _FLAGS}
    return {"id": int(fields.get("id", 0)), "content": fields["content"], **flags}


def _named_tokens(config: Mapping[str, Any]) -> Iterator[Spec]:
    """The special tokens that are given without ids."""
    keys = _NAMED_TOKENS + [key for key in config if key.endswith("_token")]
    tokens = [config.get(key) for key in dict.fromkeys(keys)]
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    for token in [*tokens, *(extra.values() if isinstance(extra, dict) else extra)]:
        if isinstance(token, str | dict) and _content(token):
            yield _token(token, special=True)


def _numbered_tokens(
    config: Mapping[str, Any], files: Mapping[str, bytes], named: set[str]
) -> list[Spec]:
    if "added_tokens_decoder" in config:
        tokens = [_token(given, id=id_) for id_, given in config["added_tokens_decoder"].items()]
    else:
        listed = read_config(files, _ADDED_FILE).items()
        tokens = [
            _token(content, id=id_, special=content in named) | {"is_default": True}
            for content, id_ in listed
        ]
    return sorted(tokens, key=lambda token: token["id"])


def _added_tokens(
    spec: Spec, table: TokenTable, numbered: list[Spec], named: list[Spec]
) -> list[Spec]:
    added = {token["content"]: token for token in spec["added_tokens"]}
    for token in numbered:
        if token.pop("is_default", False):  # added_tokens.json has no flags to override with
            added.setdefault(token["content"], token)
        else:
            added[token["content"]] = added.get(token["content"], {}) | token
    for token in named:
        # A single character stays ordinary text, even if it also ends documents.
        content = token["content"]
        if content not in added and (len(content) > 1 or content not in table.tokens.values()):
            added[content] = token
    return list(added.values())


def _pipeline_changes(spec: Spec, config: Mapping[str, Any], model: Mapping[str, Any]) -> Spec:
    """The components that the configuration sets otherwise than tokenizer.json does."""
    name = config.get("tokenizer_class") or model.get("model_type") or ""
    changes: Spec = {}
    for setting, (component, step_type, key) in _PIPELINE_SETTINGS.items():
        wanted = config.get(setting)
        if not isinstance(wanted, bool) or wanted == _does(spec | changes, setting):
            continue
        if name in _PLAIN_CLASSES and step_type == "BertNormalizer":
            continue
        step = changes.get(component) or spec.get(component) or {}
        if step.get("type") == step_type and _APPLYING_CLASS.fullmatch(str(name)):
            changes[component] = step | {key: wanted}
        elif step.get("type") == step_type or setting == "add_prefix_space" or wanted:
            raise _contradiction(setting, config)
    # The corrected pattern tells capitals from small letters, and a file may have it already.
    patterns = [
        step.get("pattern", {}).get("Regex", "") for step in steps(spec.get("pre_tokenizer"))
    ]
    if config.get("fix_mistral_regex") and not any(r"\p{Lu}" in each for each in patterns):
        raise _contradiction("fix_mistral_regex", config)
    return changes


def _does(spec: Spec, setting: str) -> bool:
    """Whether some step of the pipeline does what the setting turns on."""
    for step in steps(spec.get("normalizer")) + steps(spec.get("pre_tokenizer")):
        accents = step.get("strip_accents")
        does = {
            "add_prefix_space": step.get("type") == "Prepend"
            or step.get("add_prefix_space")
            or step.get("prepend_scheme", "never") != "never",
            "do_lower_case": step.get("type") == "Lowercase" or step.get("lowercase"),
            "strip_accents": step.get("type") == "StripAccents"
            or (step.get("lowercase") if accents is None else accents),
            "tokenize_chinese_chars": step.get("handle_chinese_chars"),
        }
        if does[setting]:
            return True
    return False


def _contradiction(setting: str, config: Mapping[str, Any]) -> TokenmillError:
    return TokenmillError(
        f"Its {CONFIG_FILE} has {setting}={config[setting]}, but the tokenizer's own file says "
        f"otherwise, and they give different ids. {_USE_THE_OBJECT} {_USE_THE_FILE}"
    )

"""Finding a tokenizer's chat template, and keeping it among the files that a cache stores."""

import os
from pathlib import Path
from typing import Any

import msgspec

from tokenmill.errors import TokenmillError
from tokenmill.option_names import option, option_name
from tokenmill.tokenization.loading import companion_files
from tokenmill.tokenization.special_tokens import ROLES
from tokenmill.tokenization.tokenizer import Tokenizer
from tokenmill.tokenization.transformers_config import CONFIG_FILE, MAP_FILE, read_config

_KEY = "chat_template"
_FILES = _JINJA, _TOOL_USE, _JSON = (
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "chat_template.json",  # a processor's
)


def with_chat_template(tokenizer: Tokenizer, spec: Any, given: Any, eos: str | None) -> Tokenizer:
    """The tokenizer that `spec` gave, with a template and its variables in its config file.

    `given` is a template's text or file, or None for the tokenizer's own.
    """
    config = _own_config(spec)
    template = config.get(_KEY) if given is None else _given_template(given)
    if not (sources := _by_name(template)):
        raise TokenmillError(
            "The tokenizer has no chat template. Use the tokenizer of an instruction-tuned model, "
            f"or give a template's file with {option('chat_template')}."
        )
    # The config's own word comes first, also where it is null: templates print these.
    named = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token") and isinstance(token, str | dict | None)
    }
    stored = read_config(tokenizer.files, CONFIG_FILE) | named
    stored |= {"eos_token": eos} if eos else {}
    listed = [{"name": name, "template": source} for name, source in sources.items()]
    stored[_KEY] = listed if len(listed) > 1 else sources["default"]
    data = msgspec.json.format(msgspec.json.encode(stored, order="sorted"))
    return Tokenizer(tokenizer.files | {CONFIG_FILE: data}, tokenizer.vocabulary)


def stored_templates(tokenizer: Tokenizer) -> tuple[dict[str, str], dict[str, str]]:
    """The templates by name, `default` and perhaps `tool_use`, and their variables."""
    config = read_config(tokenizer.files, CONFIG_FILE)
    tokens = {name: token for name, token in config.items() if name.endswith("_token") and token}
    return _by_name(config.get(_KEY)), tokens


def _own_config(spec: Any) -> dict[str, Any]:
    """The tokenizer's template and named tokens, as transformers would load them."""
    if hasattr(spec, "special_tokens_map"):
        named = {name: t for name, t in spec.special_tokens_map.items() if isinstance(t, str)}
        unset = dict.fromkeys(f"{role}_token" for role in ROLES)
        return unset | named | {_KEY: spec.chat_template}
    files = companion_files(spec, _FILES)
    config = read_config(files, _JSON) | read_config(files, CONFIG_FILE)
    if "added_tokens_decoder" not in config:
        config |= read_config(files, MAP_FILE)
    if _JINJA in files:
        names = {"default": _JINJA, "tool_use": _TOOL_USE}
        config[_KEY] = {use: _text(files[n], n) for use, n in names.items() if n in files}
    return config


def _given_template(given: Any) -> Any:
    if not isinstance(given, str | os.PathLike):
        raise TokenmillError(
            f"{option_name('chat_template')} must be a file or a template's text, not {given!r}."
        )
    if isinstance(given, str) and ("{{" in given or "{%" in given):
        return given
    path = Path(given).expanduser()
    try:
        data = path.read_bytes()
    except OSError as error:
        raise TokenmillError(
            f"Cannot read the chat template {os.fspath(given)!r}: {error.strerror}. Give a .jinja "
            "file, a tokenizer_config.json, or the template's text."
        ) from None
    is_config, name = path.suffix.lower() == ".json", path.name
    found = read_config({name: data}, name).get(_KEY) if is_config else _text(data, str(path))
    if not _by_name(found):
        raise TokenmillError(f"{path} holds no chat template.")
    return found


def _by_name(template: Any) -> dict[str, str]:
    """transformers stores one template, or several by name, of which it picks between two."""
    if isinstance(template, list):
        template = {t.get("name"): t.get("template") for t in template if isinstance(t, dict)}
    named = template if isinstance(template, dict) else {"default": template}
    used = {n: named[n] for n in ("default", "tool_use") if isinstance(named.get(n), str)}
    return used if used.get("default") else {}


def _text(data: bytes, name: str) -> str:
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise TokenmillError(f"The chat template {name} is not UTF-8. Save it as that.") from None

"""Conversations as people save them, in the one form that chat templates take.

A record's value is JSON text, so that it is measured, hashed and sent on like any other text. It
holds `messages`, `tools` and the template's `variables`, or else a `prompt` and its `completion`.
"""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from tokenmill.prepare.sources.records import CONVERSATION_FIELDS, BadRecord

_TOOLS, _SYSTEM, _VARIABLES = CONVERSATION_FIELDS
_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool", "function_call")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "function"), "tool"),
}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text")


class _Malformed(Exception):
    pass


def conversation_of(
    messages: Any, prompt: Any, record: Mapping[Any, Any]
) -> str | BadRecord | None:
    """The JSON of some messages. Any `prompt` comes before them, and is not scored."""
    try:
        given = _turns(messages, None if prompt is None else "assistant")
        if not given:
            return None
        asked = [] if prompt is None else _turns(prompt, "user")
        turns = [_message(each, number) for number, each in enumerate(asked + given, 1)]
        for turn in turns[: len(asked)]:
            if turn["role"] == "assistant":
                turn["weight"] = 0
        system = record.get(_SYSTEM)
        is_sharegpt = "role" not in given[0]
        if is_sharegpt and isinstance(system, str) and system and turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": str(system)})
        conversation: dict[str, Any] = {"messages": turns}
        if tools := _parsed(record.get(_TOOLS), list, f"its {_TOOLS!r}"):
            conversation["tools"] = [_parsed(tool, dict, "one of its tools") for tool in tools]
        if variables := _parsed(record.get(_VARIABLES), dict, f"its {_VARIABLES!r}"):
            conversation["variables"] = {k: v for k, v in variables.items() if v is not None}
        return _serialized(conversation)
    except _Malformed as error:
        return BadRecord(str(error))


def completion_of(completion: Any, prompt: Any) -> str | BadRecord | None:
    """The JSON of a prompt and its completion, which are joined as they are."""
    if not isinstance(prompt, str) or not isinstance(completion, str):
        return BadRecord(
            "its prompt and completion are not both strings; for lists of messages, name the "
            "completion with --messages-field"
        )
    if not completion.strip():
        return None
    return _serialized({"prompt": str(prompt), "completion": str(completion)})


def _turns(value: Any, speaker: str | None) -> list[Any]:
    """A list of messages. With a `speaker`, text that is no such list is that one's message."""
    if speaker and isinstance(value, str):
        try:
            listed = _parsed(value, list, "")
            if listed and all(isinstance(m, dict) and {"role", "from"} & m.keys() for m in listed):
                return list(listed)
        except _Malformed:
            pass
        return [{"role": speaker, "content": str(value)}] if value.strip() else []
    return list(_parsed(value, list, "its conversation") or ())


def _message(given: Any, number: int) -> dict[str, Any]:
    if not isinstance(given, dict) and not isinstance(given, Mapping):
        raise _Malformed(f"its message {number} is of type {type(given).__name__}, not an object")
    message = {key: value for key, value in given.items() if value is not None}
    if is_sharegpt := "role" not in message and "from" in message:
        message = {"role": message.pop("from"), "content": message.pop("value", None), **message}
    role = message.get("role")
    name = role.strip().lower() if isinstance(role, str) else ""
    if not name or (is_sharegpt and name not in _ROLES):
        filled = ", ".join(repr(key) for key, value in given.items() if value is not None)
        found = f"has the fields {filled}" if role is None else f"is from {role!r}"
        raise _Malformed(
            f"its message {number} {found[:200]}; it needs a role and content, such as user or "
            "assistant, or ShareGPT's from and value, such as human or gpt"
        )
    message["role"] = _ROLES.get(name, role)
    if len(message) > 2 or type(message.get("content")) is not str or name == "function_call":
        _normalize(message, f"its message {number}")
    return message


def _normalize(message: dict[str, Any], name: str) -> None:
    """Put a message's tool calls, reasoning and content into transformers' form."""
    if message["role"] == "function_call":
        message["role"], message["function_call"] = "assistant", message.pop("content", None)
    if called := _parsed(message.pop("function_call", None), (dict, list), f"the call in {name}"):
        listed = called if isinstance(called, list) else [called]
        message["tool_calls"] = [{"type": "function", "function": each} for each in listed]
    if calls := _parsed(message.pop("tool_calls", None), list, f"the tool_calls of {name}"):
        functions = (isinstance(call, dict) and call.get("function", call) for call in calls)
        if not all(isinstance(f, dict) and isinstance(f.get("name"), str) for f in functions):
            raise _Malformed(f"a tool call in {name} has no name")
        message["tool_calls"] = calls
    if (key := next((key for key in _REASONING if key in message), None)) is not None:
        message.setdefault("thinking", message[key])  # gpt-oss's name for it
        message["reasoning_content"] = message[key]

    content = message.get("content")
    if content is not None and hasattr(content, "tolist"):
        content = message["content"] = content.tolist()
    if isinstance(content, str) or (content is not None and message["role"] == "tool"):
        return
    if isinstance(content, list):
        message["content"] = [_part(part, name) for part in content]
    elif content is not None:
        raise _Malformed(f"the content of {name} is of type {type(content).__name__}, not text")
    elif not calls and key is None:
        raise _Malformed(f"{name} has no content")


def _part(part: Any, name: str) -> Any:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    kind = part.get("type") if isinstance(part, dict) else type(part).__name__
    if kind in _TEXT_PARTS and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if kind == "thinking":
        return part
    raise _Malformed(f"{name} has a part of type {kind!r}, and only text can be tokenized")


def _parsed(value: Any, kinds: type | tuple[type, ...], name: str) -> Any:
    """A list or an object, or None. Tables often hold them as JSON text or as arrays."""
    if isinstance(value, str | bytes):
        try:
            value = json.loads(value, strict=False) if value.strip() else None
        except (ValueError, RecursionError):
            raise _Malformed(f"{name} is text that is not valid JSON") from None
    elif isinstance(value, tuple) or hasattr(value, "tolist"):
        value = list(value) if isinstance(value, tuple) else value.tolist()
    if value is not None and not isinstance(value, kinds):
        wanted = "an object" if kinds is dict else "a list"
        raise _Malformed(f"{name} is of type {type(value).__name__}, not {wanted}")
    return value


def _serialized(value: Any) -> str | BadRecord:
    def plain(other: Any) -> Any:
        return str(other) if isinstance(other, str) else other.tolist()

    try:
        try:
            return msgspec.json.encode(value, enc_hook=plain).decode()
        except UnicodeEncodeError:  # a lone surrogate, which is repaired as in any text
            return json.dumps(value, ensure_ascii=False, allow_nan=False, default=plain)
    except (AttributeError, TypeError, ValueError, RecursionError):
        return BadRecord("it holds a value that is not text, a number, a list or an object")

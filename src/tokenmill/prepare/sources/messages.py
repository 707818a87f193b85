"""A conversation's messages, from the forms of OpenAI, TRL, axolotl, LLaMA-Factory and ms-swift.

Each becomes transformers' form: a `role`, its `content`, and perhaps `tool_calls` and
`reasoning_content`. One that is not to be scored gets a `weight` of 0.
"""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import Any, TypeAlias

from tokenmill.option_names import option

Message: TypeAlias = dict[str, Any]

MEDIA_FIELDS = ("images", "image", "videos", "video", "audios", "audio")
_CALLING_ROLES = ("function_call", "tool_call")
_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool", *_CALLING_ROLES)},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "function", "tool_response"), "tool"),
}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning")
# Whether a turn is scored. OpenAI and ms-swift heed theirs only on the assistant's turns.
_ANY_ROLES_SWITCHES = ("train", "training", "loss_weight")
_INVERTED = "masked"  # torchtune's, which is true for a turn that is not scored
_SWITCHES = (
    *("weight", "loss", "loss_scale", "loss_mask", "step_loss_mask", "trainable", _INVERTED),
    *_ANY_ROLES_SWITCHES,
)
_SPANS = ("train_detail", "training_detail", "reasoning_training_detail")
_THOUGHT_AND_CALL = re.compile(r"(\s*<think>.*?</think>\s*)(.*)", re.DOTALL)  # LLaMA-Factory's
_SCORE_ALL = f"to score every token, pass {option('loss_on', 'all')}"


class Malformed(Exception):
    """A conversation that cannot be read. The text says why."""


def normalized(given: list[Any], *, masked: bool, first: int = 1) -> list[Message]:
    """The messages in transformers' form. Unless `masked`, what they say of the loss is ignored."""
    messages: list[Message] = []
    for number, each in enumerate(given, first):
        message = _with_role(each, number)
        role = message["role"]
        if masked and role not in _ROLES and get_close_matches(role.lower(), ["assistant"], 1, 0.8):
            raise Malformed(
                f"the role of its message {number} is nearly 'assistant', and would not be scored; "
                f"correct it, or, {_SCORE_ALL}"
            )
        if len(message) > 2 or type(message.get("content")) is not str or role in _CALLING_ROLES:
            name = f"its message {number}"
            if masked:
                _read_switches(message, name)
            _normalize(message, name)
        if role == "tool_call" and messages and _continues(messages[-1], message):
            messages[-1].setdefault("tool_calls", []).extend(message.get("tool_calls", ()))
        else:
            messages.append(message)
    return messages


def parsed(value: Any, kinds: type | tuple[type, ...], name: str) -> Any:
    """A list or an object, or None. Tables often hold them as JSON text or as arrays."""
    if isinstance(value, str | bytes):
        try:
            value = json.loads(value, strict=False) if value.strip() else None
        except (ValueError, RecursionError):
            raise Malformed(f"{name} is text that is not valid JSON") from None
    elif isinstance(value, tuple) or hasattr(value, "tolist"):
        value = list(value) if isinstance(value, tuple) else value.tolist()
    elif _is_nan(value):
        value = None
    if value is not None and not isinstance(value, kinds):
        wanted = "an object" if kinds is dict else "a list"
        raise Malformed(f"{name} is of type {type(value).__name__}, not {wanted}")
    return value


def is_filled(value: Any) -> bool:
    """Whether a field has a value. A table's cell that spells an empty list has none."""
    if isinstance(value, str):
        return value.strip() not in ("", "[]", "null")
    return len(value) > 0 if hasattr(value, "__len__") else bool(value) and not _is_nan(value)


def _is_nan(value: Any) -> bool:
    """Whether a value is NaN, which is how data frames save a missing one."""
    return isinstance(value, float) and math.isnan(value)


def _with_role(given: Any, number: int) -> Message:
    if not isinstance(given, dict) and not isinstance(given, Mapping):
        raise Malformed(f"its message {number} is of type {type(given).__name__}, not an object")
    message = {key: value for key, value in given.items() if value is not None}
    if is_sharegpt := "role" not in message and "from" in message:
        message = {"role": message.pop("from"), "content": message.pop("value", None), **message}
    role = message.get("role")
    name = role.strip().lower() if isinstance(role, str) else ""
    if not name or (is_sharegpt and name not in _ROLES):
        filled = ", ".join(repr(key) for key, value in given.items() if value is not None)
        found = f"has the fields {filled}" if role is None else f"is from {role!r}"
        raise Malformed(
            f"its message {number} needs a role and content, such as user or assistant, or "
            f"ShareGPT's from and value, such as human or gpt, but {found[:200]}"
        )
    message["role"] = _ROLES.get(name, role)
    return message


def _continues(earlier: Message, call: Message) -> bool:
    """Whether ms-swift's `tool_call` message is part of the assistant's turn before it.

    The turn's first call must agree with it on whether it is scored.
    """
    if earlier["role"] != "assistant" or call.get("reasoning_content") or call.get("content"):
        return False
    return "tool_calls" in earlier or (earlier.get("weight") == 0) == (call.get("weight") == 0)


def _read_switches(message: Message, name: str) -> None:
    """Set `weight` from whatever says if the message, or each of its parts, is scored."""
    if field := next((field for field in _SPANS if is_filled(message.get(field))), None):
        raise Malformed(f"{name} has a {field!r}, and only whole turns are scored; {_SCORE_ALL}")
    is_assistants = message["role"] in ("assistant", *_CALLING_ROLES)
    fields = _SWITCHES if is_assistants else _ANY_ROLES_SWITCHES
    own = {_switch(message[field], field, name) for field in fields if field in message} - {None}
    found = set()
    for field in ("content", *_REASONING):
        value: Any = message.get(field)
        value = value.tolist() if hasattr(value, "tolist") else value
        for part in value if isinstance(value, list) else [value] if value else []:
            is_part = isinstance(part, dict) and message["role"] != "tool"
            switches = [each for each in fields if is_part and each in part]
            said = {_switch(part[each], each, name) for each in switches} - {None}
            found |= said or own or {is_assistants}
    found = found or own or {is_assistants}
    if len(found) > 1:
        raise Malformed(
            f"{name} is partly to be scored and partly not, and only whole turns are; {_SCORE_ALL}"
        )
    if found == {True} and not is_assistants:
        raise Malformed(f"{name} is to be scored, but is not the assistant's; {_SCORE_ALL}")
    for field in _SWITCHES[1:]:
        message.pop(field, None)
    if found == {False} and is_assistants:
        message["weight"] = 0
    elif is_assistants and message.get("weight") == 0:  # its parts overrule it
        del message["weight"]


def _switch(value: Any, field: str, name: str) -> bool | None:
    if isinstance(value, str):
        text = value.strip().lower()
        value = {"true": 1, "false": 0, "": None}.get(text, value)
        with suppress(ValueError):
            value = float(text)
    if value is None or _is_nan(value):
        return None
    if not isinstance(value, list | dict) and value in (0, 1):
        return bool(value) != (field == _INVERTED)
    raise Malformed(
        f"the {field!r} of {name} is {value!r:.40}, and a loss mask holds only 0 or 1; {_SCORE_ALL}"
    )


def _normalize(message: Message, name: str) -> None:
    """Put a message's tool calls, reasoning and content into transformers' form."""
    if field := next((field for field in MEDIA_FIELDS if is_filled(message.get(field))), None):
        raise Malformed(f"{name} has {field!r}, and only text can be tokenized")
    if message["role"] in _CALLING_ROLES:
        called = message.pop("content", None)
        if isinstance(called, str) and (both := _THOUGHT_AND_CALL.match(called)):
            message["content"], called = both.groups()
        message["role"], message["function_call"] = "assistant", called
    calls = parsed(message.pop("tool_calls", None), list, f"the tool_calls of {name}") or []
    if not calls:
        calls = _calls(message.pop("function_call", None), name)
    content = message.get("content")
    if content is not None and hasattr(content, "tolist"):
        content = message["content"] = content.tolist()
    thoughts = [text for key in _REASONING if (text := _reasoning(message.get(key), name))]
    if message["role"] == "tool" and not _are_parts(content):
        pass  # a result may be any value
    elif isinstance(content, list):
        message["content"], more_thoughts, more_calls = _sorted_parts(content, name)
        thoughts, calls = thoughts + more_thoughts, calls + more_calls
    elif content is not None and not isinstance(content, str):
        raise Malformed(f"the content of {name} is of type {type(content).__name__}, not text")
    if isinstance(thought := message.get("thought"), str):
        del message["thought"]
        said = content if isinstance(content, str) else ""  # an agent's may repeat its thought
        thoughts += [] if thought.strip() in said else [thought]
    if isinstance(refusal := message.get("refusal"), str) and refusal.strip():
        if is_filled(message.get("content")):
            raise Malformed(f"{name} has both content and a refusal")
        message["content"] = message.pop("refusal")
    if calls:
        functions = (isinstance(call, dict) and call.get("function", call) for call in calls)
        if not all(isinstance(f, dict) and isinstance(f.get("name"), str) for f in functions):
            raise Malformed(f"a tool call in {name} has no name")
        message["tool_calls"] = list(calls)
    if thoughts or any(isinstance(message.get(key), str) for key in _REASONING):
        reasoning = "\n".join(dict.fromkeys(thoughts))
        for key in _REASONING:  # gpt-oss's name is the second
            if key != "reasoning" or key in message:
                message[key] = reasoning
        if not calls and message.get("content") is None:
            message["content"] = ""
    if message.get("content") is None and not calls:
        raise Malformed(f"{name} has no content")


def _calls(value: Any, name: str) -> list[Any]:
    """The tool calls of one function's name and arguments, or of a list of those."""
    called = parsed(value, (dict, list), f"the call in {name}") or []
    listed = called if isinstance(called, list) else [called]
    return [{"type": "function", "function": each} for each in listed]


def _are_parts(result: Any) -> bool:
    """Whether a tool's result is a list of a message's parts."""
    kinds = (*_TEXT_PARTS, "image", "image_url", "input_image", "audio", "input_audio", "video")
    keys = {
        "type",
        "text",
        "value",
        "content",
        "source",
        "data",
        "mimeType",
        "cache_control",
        *kinds,
    }
    return (
        isinstance(result, list)
        and bool(result)
        and all(isinstance(p, dict) and p.get("type") in kinds and p.keys() <= keys for p in result)
    )


def _sorted_parts(parts: list[Any], name: str) -> tuple[Any, list[str], list[Any]]:
    """The content, the reasoning and the tool calls that a list of parts holds."""
    texts, calls = [], []
    thoughts: list[str] = []
    for part in parts:
        part = {"type": "text", "text": part} if isinstance(part, str) else part
        kind = (part.get("type") or "text") if isinstance(part, dict) else type(part).__name__
        keys = (kind, "text", "value", "content") if isinstance(part, dict) else ()
        values = [part[key] for key in keys if isinstance(key, str) and part.get(key) is not None]
        value = next((each for each in values if is_filled(each)), values[0] if values else None)
        if kind in _TEXT_PARTS and isinstance(value, str):
            texts.append({"type": "text", "text": value})
        elif kind in _REASONING_PARTS and isinstance(value, str | list):
            thoughts += filter(None, [_reasoning(value, name)])
        elif kind == "tool_call" and value:
            calls += _calls(value, name)
        elif kind in (*_TEXT_PARTS, *_REASONING_PARTS, "tool_call"):
            raise Malformed(f"{name} has a part with no text in its text, value or content")
        else:
            raise Malformed(f"only text can be tokenized, and {name} has a part of type {kind!r}")
    return texts or "", thoughts, calls


def _reasoning(value: Any, name: str) -> str | None:
    """The text of a reasoning field, which may be in parts. None for a flag or a count."""
    if isinstance(value, list):
        texts, thoughts, _ = _sorted_parts(value, name)
        return "\n".join([*thoughts, *(part["text"] for part in texts)])
    return value if isinstance(value, str) else None

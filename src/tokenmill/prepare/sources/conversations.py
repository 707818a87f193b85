"""A record's conversation, made of its messages and of the fields beside them that belong to it.

A record's value is JSON text, so that it is measured, hashed and sent on like any other text. It
holds `messages`, `tools`, `documents` and the template's `variables`, or else a `prompt` and its
`completion`.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from tokenmill.option_names import option
from tokenmill.prepare.sources.messages import (
    MEDIA_FIELDS,
    Malformed,
    Message,
    is_filled,
    normalized,
    parsed,
)

_SYSTEM = ("system", "system_prompt")
_TOOLS = ("tools", "tool_defs", "functions")
_VARIABLES = "chat_template_kwargs"
_HISTORY = "history"
_DOCUMENTS = "documents"
_CONTEXT = "context"
_INSTRUCTION = ("instruction", "input", _CONTEXT)  # Alpaca's and Dolly's prompts, in this order
_VERDICTS = ("label", "kto_tag")  # false for an answer that a model should not give
_PROMPTS = ("prompt",)
_ANSWERS = ("completion", "chosen", "response", "output", "answer")


class Companions(NamedTuple):
    """The lower-case names of the other fields that affect a record's conversation."""

    read: frozenset[str]  # it is made from these
    checked: frozenset[str]  # these can only make it bad

    def has(self, name: Any) -> bool:
        folded = str(name).strip().casefold()
        return folded in self.read or folded in self.checked


def companions(field: str, prompt_field: str | None, *, templated: bool) -> Companions:
    read = {*_SYSTEM, *_TOOLS, _HISTORY, _DOCUMENTS, *([_VARIABLES] if templated else [])}
    checked = {*MEDIA_FIELDS, *_VERDICTS}
    if prompt_field:
        read |= {_CONTEXT, *(_INSTRUCTION if _last_name(prompt_field) in _INSTRUCTION[:2] else ())}
    else:
        checked |= {*_PROMPTS, *_ANSWERS}
    own = {_last_name(field), _last_name(prompt_field or "")}
    return Companions(frozenset(read - own), frozenset(checked - own))


def conversation_of(
    answer: Any,
    prompt: Any,
    beside: Mapping[str, Any],
    *,
    prompt_field: str | None,
    templated: bool,
    masked: bool,
) -> str | None:
    """The JSON of some messages or a completion. Any `prompt` comes first, and is not scored.

    `beside` holds those of the record's `Companions` that are not null. Raises Malformed.
    """
    if beside:
        _check_trainable(beside)
        prompt = _whole_instruction(prompt, beside, prompt_field or "")
    try:
        if templated:
            found = _conversation(answer, prompt, beside, masked=masked)
        else:
            found = _completion(answer, prompt, beside)
    except RecursionError:
        raise Malformed("it nests too deeply") from None
    return _serialized(found) if found else None


def _last_name(field: str) -> str:
    return field.rpartition(".")[2].strip().casefold()


def _check_trainable(beside: Mapping[str, Any]) -> None:
    if name := _first_filled(beside, MEDIA_FIELDS):
        raise Malformed(f"it has {name!r}, and only text can be tokenized")
    for name in _VERDICTS:
        if str(beside.get(name)).strip().lower() == "false":
            raise Malformed(
                f"its {name!r} is false, which marks an answer that a model should not give; if "
                "it means something else, rename the field"
            )


def _whole_instruction(prompt: Any, beside: Mapping[str, Any], field: str) -> Any:
    """The prompt, joined with the fields that belong to it.

    Alpaca's `instruction` and `input` get a line each, whichever of the two is the prompt.

    Any other prompt is followed by its `context`, unless it holds that already.
    """
    own = _last_name(field)
    if own not in _INSTRUCTION[:2] or not isinstance(prompt, str):
        if not _lacks(prompt, context := beside.get(_CONTEXT)):
            return prompt
        if not isinstance(context, str) or not isinstance(prompt, str) or _listed(prompt):
            raise Malformed(
                f"its {_CONTEXT!r} would be left out, since only plain text can join a prompt; "
                "put it into the prompt, or rename the field"
            )
        return f"{prompt}\n{context}"
    given = {name: beside[name] for name in _INSTRUCTION if name in beside}
    given = {name: value for name, value in given.items() if _is_said(value)}
    if not given:
        return prompt
    parts = [prompt if name == own else given.get(name, "") for name in _INSTRUCTION]
    if not all(isinstance(part, str | int | float) for part in parts):
        raise Malformed("its instruction, input and context are one prompt, but not all text")
    return "\n".join(text for text in map(str, parts) if text.strip())


def _is_said(value: Any) -> bool:
    """Whether a part of a prompt has a value. Unlike in other fields, `[]` and 0 count."""
    return bool(value.strip()) if isinstance(value, str) else type(value) is int or is_filled(value)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value.strip()
    elif isinstance(value, Mapping):
        yield from _strings(list(value.values()))
    elif isinstance(value, list | tuple):
        yield from (text for item in value for text in _strings(item))
    elif hasattr(value, "tolist"):
        yield from _strings(value.tolist())


def _lacks(whole: Any, part: Any) -> bool:
    """Whether `part` has text that `whole` lacks. Single words, such as ids, are ignored."""
    texts = [text for text in _strings(part) if len(text.split()) > 1 or not text.isascii()]
    said = "\n".join(_strings(whole)) if texts else ""
    return any(text not in said for text in texts)


def _completion(completion: Any, prompt: Any, beside: Mapping[str, Any]) -> dict[str, Any] | None:
    if not isinstance(prompt, str) or not isinstance(completion, str):
        raise Malformed(
            "its prompt and completion are not both strings; for lists of messages, name the "
            f"completion with {option('messages_field')}"
        )
    if not completion.strip():
        return None
    documents = [_DOCUMENTS] if _lacks(prompt, _documents(beside)) else []
    if name := _first_filled(beside, (*_SYSTEM, *_TOOLS, _HISTORY, *documents)):
        raise Malformed(
            f"its {name!r} has no place in a prompt and completion that are only joined; to put "
            f"them through the chat template, name the completion with {option('messages_field')}"
        )
    return {"prompt": str(prompt), "completion": str(completion)}


def _conversation(
    answer: Any, prompt: Any, beside: Mapping[str, Any], *, masked: bool
) -> dict[str, Any] | None:
    given = _turns(answer, None if prompt is None else "assistant")
    if not given:
        return None
    asked = [] if prompt is None else normalized(_turns(prompt, "user"), masked=masked)
    messages = normalized(given, masked=masked, first=len(asked) + 1)
    if asked and len(messages) > len(asked):
        # In preference data, an answer's messages often begin with the prompt's.
        start = 1 if messages[0]["role"] == "system" != asked[0]["role"] else 0
        if messages[start : start + len(asked)] == asked:
            asked, messages = messages[: start + len(asked)], messages[start + len(asked) :]
    for message in asked:
        if message["role"] == "assistant":
            message["weight"] = 0
    conversation: dict[str, Any] = {"messages": asked + messages}
    if not beside:
        return conversation
    _check_whole(messages, beside)
    history = beside.get(_HISTORY)
    is_apart = prompt is not None or _precedes(history, messages)
    earlier = normalized(_history(history), masked=masked) if is_apart else []
    start = 1 if conversation["messages"][0]["role"] == "system" else 0
    conversation["messages"][start:start] = earlier
    for name in _SYSTEM:
        _add_system(conversation["messages"], beside.get(name), name)
    if tools := _tools(beside):
        conversation["tools"] = tools
    if documents := _documents(beside):
        conversation["documents"] = documents
    if variables := parsed(beside.get(_VARIABLES), dict, f"its {_VARIABLES!r}"):
        conversation["variables"] = {k: v for k, v in variables.items() if v is not None}
    return conversation


def _turns(value: Any, speaker: str | None) -> list[Any]:
    """A value as a list of messages. Plain text becomes one message of the `speaker`."""
    if speaker and isinstance(value, Mapping):
        return [value]
    if speaker and isinstance(value, str):
        said = [{"role": speaker, "content": str(value)}] if value.strip() else []
        return _listed(value) or said
    return list(parsed(value, list, "its conversation") or ())


def _listed(text: str) -> list[Any]:
    """The messages that a text spells as JSON, if it does."""
    with suppress(Malformed):
        listed = parsed(text, list, "")
        if listed and all(isinstance(m, dict) and {"role", "from"} & m.keys() for m in listed):
            return list(listed)
    return []


def _check_whole(messages: list[Message], beside: Mapping[str, Any]) -> None:
    """Refuse messages whose question, or last answer, is in a field that was not named."""
    advice = f"name the two with {option('prompt_field')} and {option('messages_field')}"
    if messages[0]["role"] == "assistant" and (name := _first_filled(beside, _PROMPTS)):
        asked = [_text(message) for message in messages if message["role"] == "user"]
        if str(beside[name]).strip() not in asked:
            raise Malformed(f"its messages answer its {name!r}, which would be left out; {advice}")
    if messages[-1]["role"] != "assistant" and (name := _first_filled(beside, _ANSWERS)):
        raise Malformed(f"its {name!r} answers its messages, and would be left out; {advice}")


def _history(value: Any) -> list[Any]:
    """The turns before a prompt, which are scored: messages, or pairs of question and answer."""
    turns: list[Any] = []
    for item in parsed(value, list, f"its {_HISTORY!r}") or ():
        if isinstance(item, Mapping):
            turns.append(item)
        elif len(pair := parsed(item, list, f"an item of its {_HISTORY!r}") or []) == 2:
            turns += [{"role": "user", "content": pair[0]}]
            turns += [{"role": "assistant", "content": pair[1]}]
        else:
            raise Malformed(f"its {_HISTORY!r} is not a list of pairs of a question and its answer")
    return turns


def _precedes(history: Any, messages: list[Message]) -> bool:
    """Whether a history has turns that the messages lack. Converted records often repeat them."""
    try:
        turns = normalized(_history(history), masked=False)
    except Malformed:
        return _lacks(messages, history)
    said = "\n".join(_strings([each.get("content") for each in messages])) if turns else ""
    return any(text not in said for turn in turns for text in _strings(turn.get("content")))


def _documents(beside: Mapping[str, Any]) -> list[Any]:
    """The retrieved passages, as the objects that templates take. Counts and ids are ignored."""
    value = beside.get(_DOCUMENTS)
    with suppress(Malformed):
        value = parsed(value, list, "")
    listed = value if isinstance(value, list) else [value]
    found = [each if isinstance(each, Mapping) else {"text": each} for each in listed]
    return found if _lacks("", found) else []


def _add_system(messages: list[Message], system: Any, name: str) -> None:
    if not isinstance(system, str | list) or not len(system):
        return
    content = str(system) if isinstance(system, str) else system
    [message] = normalized([{"role": "system", "content": content}], masked=False)
    if messages[0]["role"] != "system":
        messages.insert(0, message)
    elif _text(message) not in _text(messages[0]):
        raise Malformed(f"its {name!r} differs from its own system message; remove one of the two")


def _text(message: Message) -> str:
    content = message.get("content") or ""
    return (content if isinstance(content, str) else "\n".join(p["text"] for p in content)).strip()


def _tools(beside: Mapping[str, Any]) -> list[dict[str, Any]]:
    tools: list[dict[str, Any]] = []
    for name in _TOOLS:
        listed = parsed(beside.get(name), list, f"its {name!r}") or ()
        found = [parsed(tool, dict, "one of its tools") for tool in listed]
        if None in found:
            raise Malformed("one of its tools is empty")
        if name == "functions":  # OpenAI's older form
            found = [f if "function" in f else {"type": "function", "function": f} for f in found]
        tools += [tool for tool in found if tool not in tools]
    return tools


def _first_filled(beside: Mapping[str, Any], names: tuple[str, ...]) -> str | None:
    return next((name for name in names if name in beside and is_filled(beside[name])), None)


def _serialized(value: Any) -> str:
    def plain(other: Any) -> Any:
        return str(other) if isinstance(other, str) else other.tolist()

    try:
        try:
            return msgspec.json.encode(value, enc_hook=plain).decode()
        except UnicodeEncodeError:  # a lone surrogate, which is repaired as in any text
            return json.dumps(value, ensure_ascii=False, allow_nan=False, default=plain)
    except (AttributeError, TypeError, ValueError, RecursionError):
        raise Malformed(
            "it holds a value that is not text, a number, a list or an object"
        ) from None

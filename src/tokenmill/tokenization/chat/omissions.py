"""Checking that a chat template prints all of a record's text, except earlier turns' reasoning.

Most templates print each text as it is and in order, which one search shows. Otherwise the
conversation is rendered again with marks around each stretch of text. A stretch is lost if its
marks do not come out, and marking it alone changes nothing.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from tokenmill.option_names import option
from tokenmill.tokenization.chat.message_form import REASONING_FIELDS
from tokenmill.tokenization.chat.template import ChatTemplate, Message, UnusableConversation
from tokenmill.tokenization.chat.turns import unused_text

# What a template may print of a message, in the usual order, and what to call it.
TEXT_FIELDS = {
    **dict.fromkeys(REASONING_FIELDS, "reasoning"),
    "tool_plan": "reasoning",
    "content": "text",
    **dict.fromkeys(("tool_calls", "function_calls"), "tool calls"),
    **dict.fromkeys(("tools", "functions"), "tools"),
}
_OPENING = r"<[\w:]*think>|\[THINK\]|<\|channel>"
_CLOSING = r"</[\w:]*think>|\[/THINK\]|<channel\|>"
_ANY_CLOSING = re.compile(_CLOSING)
# Tags and switches, which a template may act on and not print.
_CONTROL = re.compile(r"(<[^<>\s]{1,40}>|\[/?[A-Z_]+\]|/(?:no_?)?think\b|/system_override\b)")
_IS_OPENING = re.compile(_OPENING).fullmatch
_SHORT = 64  # characters of a text that could be among a template's own words

_Path: TypeAlias = tuple[str | int, ...]


class _Text(NamedTuple):
    """A string of the record that has to be printed, and where it is."""

    value: str
    path: _Path  # from {"messages": ..., "tools": ...}
    kind: str
    earlier: bool = False  # it is an earlier turn's, so any reasoning within it may go


def check_nothing_is_lost(
    template: ChatTemplate, messages: list[Message], variables: Mapping[str, Any], document: str
) -> None:
    """Raise UnusableConversation if `document`, the conversation rendered, lacks some text."""
    for name, value in variables.items():
        # A flag or a single word is a setting, which a template is free to ignore.
        is_text = len(value.split()) > 1 if isinstance(value, str) else any(_strings(value, ()))
        if name == "documents" and isinstance(value, list):
            _check_documents(template, messages, variables, document)
        elif is_text and name != "tools" and name not in template.source:
            raise UnusableConversation(_left_out(f"text in its chat_template_kwargs, {name!r}"))
    texts, tools = list(_message_texts(messages)), list(_tool_texts(variables["tools"] or ()))
    if _are_verbatim(texts, template, document) and all(
        _is_described(tool, template, document) for tool in tools
    ):
        return
    record = {"messages": messages, "tools": variables["tools"]}
    sign = unused_text(document + str(record))

    def rendered(marked: list[_Text], mark: Callable[[_Text, int], str]) -> str | None:
        copy = json.loads(json.dumps(record))
        for text in marked:
            _replace(copy, text, _with_marks(text, mark))
        try:
            return template.render(copy["messages"], {**variables, "tools": copy["tools"]})
        except UnusableConversation:
            return None

    owners: list[tuple[_Text, int]] = []

    def numbered(text: _Text, edge: int) -> str:
        owners.append((text, edge))
        return f"{sign}{len(owners) - 1}{sign}"

    printed = set((rendered(texts + tools, numbered) or "").split(sign)[1::2])
    for number, (text, edge) in enumerate(owners):
        if str(number) not in printed and document == rendered([text], _only(edge, sign)):
            raise UnusableConversation(_problem(text, messages))


def _check_documents(
    template: ChatTemplate, messages: list[Message], variables: Mapping[str, Any], document: str
) -> None:
    """Raise if the template ignores the passages, unless the messages quote them anyway."""
    passages = ([text.strip() for text, _ in _strings(each, ())] for each in variables["documents"])
    if all(max(texts, key=len, default="") in document for texts in passages):
        return
    if document == template.render(messages, {**variables, "documents": None}):
        raise UnusableConversation(_left_out("its documents"))


def _message_texts(messages: list[Message]) -> Iterator[_Text]:
    last = max((n for n, each in enumerate(messages) if each["role"] == "assistant"), default=-1)
    for index, message in enumerate(messages):
        earlier = message["role"] == "assistant" and index < last
        if len(message) == 2 and type(content := message.get("content")) is str:
            yield _Text(content, ("messages", index, "content"), "text", earlier)
            continue
        for field, kind in TEXT_FIELDS.items():
            value = message.get(field)
            is_alias = field in REASONING_FIELDS[1:] and value == message.get(REASONING_FIELDS[0])
            if not value or is_alias:
                continue
            for text, path in _strings(value, ("messages", index, field)):
                found = "reasoning" if path[-1] == "thinking" and len(path) == 5 else kind
                is_label = path[-1] in ("type", "id") and len(path) == 5
                is_call = "name" in path[4:6] or "arguments" in path[4:6]
                if is_label or (field == "tool_calls" and not is_call):
                    continue
                if not (earlier and found == "reasoning"):
                    yield _Text(text, path, found, earlier and found == "text")


def _tool_texts(tools: Any) -> Iterator[_Text]:
    """For each tool, its description or else its name. Templates choose what else to say of it."""
    for index, tool in enumerate(tools):
        inner = ("function",) if isinstance(tool.get("function"), dict) else ()
        function = tool["function"] if inner else tool
        for key in ("description", "name", "type"):
            if isinstance(value := function.get(key), str) and value.strip():
                yield _Text(value, ("tools", index, *inner, key), "tools")
                break


def _strings(value: Any, path: _Path) -> Iterator[tuple[str, _Path]]:
    if isinstance(value, str):
        yield value, path
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _strings(item, (*path, key))


def _are_verbatim(texts: list[_Text], template: ChatTemplate, document: str) -> bool:
    """Whether the document has the texts in order, and none could be the template's own."""
    at = 0
    for text in texts:
        has_reasoning = text.earlier and _ANY_CLOSING.search(text.value)
        for stretch in _stretches(text) if has_reasoning else [text.value]:
            if stretch := stretch.strip():
                at = document.find(stretch, at)
                if at < 0 or (len(stretch) < _SHORT and stretch in template.source):
                    return False
                at += len(stretch)
    return True


def _is_described(tool: _Text, template: ChatTemplate, document: str) -> bool:
    """Whether the document has a tool's description. A name or one word proves nothing."""
    text = tool.value.strip()
    is_telling = tool.path[-1] == "description" and " " in text and text not in template.source
    return is_telling and text in document


def _stretches(text: _Text) -> list[str]:
    pieces = _CONTROL.split(text.value)
    return [pieces[number] for number in _required(pieces, text.earlier)]


def _required(pieces: list[str], earlier: bool) -> list[int]:
    """The indices of the pieces that have to be printed. Even ones are text, and odd ones tags."""
    required: list[int] = []
    reasoning_from: int | None = 0  # a generation prompt may have opened it
    for number, piece in enumerate(pieces):
        if number % 2 == 0:
            required += [number] if piece.strip() else []
        elif _IS_OPENING(piece):
            reasoning_from = len(required)
        elif earlier and reasoning_from is not None and _ANY_CLOSING.fullmatch(piece):
            del required[reasoning_from:]
            reasoning_from = None
    return required


def _with_marks(text: _Text, mark: Callable[[_Text, int], str]) -> str:
    """The text with a mark at each edge of its stretches. `mark` is given the edge's number."""
    pieces = _CONTROL.split(text.value)
    required = _required(pieces, text.earlier)
    if not required and text.value.strip() and not _ANY_CLOSING.search(text.value):
        return text.value + mark(text, 0)  # it is nothing but tags
    for number in required:
        words = pieces[number].strip()
        marked = mark(text, 2 * number) + words + mark(text, 2 * number + 1)
        pieces[number] = pieces[number].replace(words, marked, 1)
    return "".join(pieces)


def _only(edge: int, sign: str) -> Callable[[_Text, int], str]:
    return lambda _, other: sign if other == edge else ""


def _replace(record: Any, text: _Text, value: str) -> None:
    *parents, key = text.path
    for parent in parents:
        record = record[parent]
    if key == REASONING_FIELDS[0]:  # a template may read it under any of its names
        record |= {name: value for name in REASONING_FIELDS if record.get(name) == text.value}
    record[key] = value


def _problem(text: _Text, messages: list[Message]) -> str:
    lost = "its tools"
    if text.path[0] == "messages":
        index = int(text.path[1])
        role = messages[index]["role"]
        is_tagged = role == "assistant" and not text.earlier and _ANY_CLOSING.search(text.value)
        kind = "reasoning or other text" if is_tagged else text.kind
        lost = f"the {kind} of its message {index + 1}, whose role is {role!r}"
    return _left_out(lost)


def _left_out(lost: str) -> str:
    return (
        f"the chat template leaves out {lost}; give one that prints it with "
        f"{option('chat_template')}, or take it out of the record"
    )

"""Messages and tools in the form that a template can print.

The same conversation is saved in several ways, and most templates know only one. Given another,
they fail, or print a Python list or twice-quoted JSON as if the assistant had said it.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from tokenmill.tokenization.chat.template import Message, UnusableConversation

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
ReasoningForm = Literal["field", "part", "tags"]


@dataclass(frozen=True, kw_only=True)
class MessageForm:
    """The forms that a template can render. A message that has one of them is left as it is."""

    content_types: tuple[type, ...]  # text, or a list of parts
    role_types: Mapping[str, tuple[type, ...]] = field(default_factory=dict)  # where they differ
    argument_types: tuple[type, ...] = (dict, str)  # of a tool call: a dict, or JSON text
    no_content: list[Message] = field(default_factory=list)  # how a call has no text beside it
    result_objects: bool = False  # it prints a tool's result that is an object as JSON
    reasoning: ReasoningForm = "field"
    bare_tools: bool = True  # it prints a tool that is not inside {"type": "function", ...}

    def adapt(self, message: Message) -> None:
        self._adapt_content(message)
        if self.reasoning != "field" and message.get("reasoning_content"):
            self._move_reasoning(message)

    def adapt_tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        is_bare = "name" in tool and "function" not in tool
        return {"type": "function", "function": tool} if is_bare and not self.bare_tools else tool

    def _adapt_content(self, message: Message) -> None:
        content = message.get("content")
        if "tool_calls" in message:
            for call in message["tool_calls"]:
                self._adapt_arguments(call.get("function", call))
            given = {"content": content} if "content" in message else {}
            if not content and self.no_content and given not in self.no_content:
                message.pop("content", None)
                message.update(self.no_content[0])
            if not content:
                return
        if not isinstance(content, str) and not is_text_parts(content):
            if self.result_objects and isinstance(content, dict | list):
                return
            message["content"] = content = json.dumps(content, ensure_ascii=False)
        if type(content) in self.role_types.get(message["role"], self.content_types):
            return
        if isinstance(content, str):
            message["content"] = [{"type": "text", "text": content}]
        else:
            message["content"] = _joined(content)

    def _adapt_arguments(self, function: dict[str, Any]) -> None:
        arguments = function.get("arguments")
        if type(arguments) in self.argument_types:
            return
        if isinstance(arguments, dict):
            function["arguments"] = json.dumps(arguments, ensure_ascii=False)
        elif isinstance(arguments, str):
            try:
                function["arguments"] = msgspec.json.decode(arguments.strip() or "{}")
            except (ValueError, RecursionError):
                raise UnusableConversation(
                    f"the arguments are not valid JSON in its call to {function.get('name')!r}"
                ) from None

    def _move_reasoning(self, message: Message) -> None:
        reasoning, content = message["reasoning_content"], message.get("content") or []
        for name in REASONING_FIELDS:
            if message.get(name) == reasoning:
                del message[name]
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if self.reasoning == "part":
            message["content"] = [{"type": "thinking", "thinking": reasoning}, *parts]
        else:
            message["content"] = f"<think>\n{reasoning}\n</think>\n\n{_joined(parts)}"


def is_text_parts(content: Any) -> bool:
    """Whether content is a list of text parts, as a tool's result need not be."""
    return (
        isinstance(content, list)
        and bool(content)
        and all(
            isinstance(part, dict) and part.keys() == {"type", "text"} and part["type"] == "text"
            for part in content
        )
    )


def _joined(parts: Any) -> str:
    return "\n".join(part["text"] for part in parts)

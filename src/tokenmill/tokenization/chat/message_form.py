"""Messages in the form that a template can print.

The same conversation is saved in several ways, and most templates know only one. Given another,
they fail, or print a Python list or twice-quoted JSON as if the assistant had said it.
"""

import json
from dataclasses import dataclass
from typing import Any

import msgspec

from tokenmill.tokenization.chat.template import Message, UnusableConversation


@dataclass(frozen=True, kw_only=True)
class MessageForm:
    """What a template prints rightly. A message that has one of these forms is left as it is."""

    content_types: tuple[type, ...]  # text, or a list of parts
    argument_types: tuple[type, ...]  # of a tool call: a dict, or JSON text
    no_content: list[Message]  # ways for a tool call to have no text beside it

    def adapt(self, message: Message) -> None:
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
        if type(content) in self.content_types:
            return
        if isinstance(content, str):
            message["content"] = [{"type": "text", "text": content}]
        elif isinstance(content, list) and all(_is_text(part) for part in content):
            message["content"] = "\n".join(part["text"] for part in content)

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
                    f"the arguments of its call to {function.get('name')!r} are not valid JSON"
                ) from None


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)

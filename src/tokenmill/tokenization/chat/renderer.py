"""From a conversation, or a prompt and its completion, to text and the spans that are scored."""

import json
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.tokenization.backends.backend import any_of
from tokenmill.tokenization.chat.loading import stored_templates
from tokenmill.tokenization.chat.omissions import TEXT_FIELDS, check_nothing_is_lost
from tokenmill.tokenization.chat.probing import TemplateProbe, TurnFormat
from tokenmill.tokenization.chat.template import ChatTemplate, Message, UnusableConversation
from tokenmill.tokenization.chat.turns import (
    Span,
    UnknownMask,
    assistant_spans,
    generation_spans,
    unused_text,
)
from tokenmill.tokenization.tokenizer import Tokenizer

_READ_FIELDS = {"role", "weight", *TEXT_FIELDS}


class RenderedText(NamedTuple):
    """A document's text, and the spans of it that are scored."""

    text: str
    spans: list[Span]
    escape: str | None = None  # stands within each special token that is only a message's text
    unread: frozenset[str] = frozenset()  # the messages' fields that had no part in it


class ConversationRenderer:
    """Renders conversations with a tokenizer's stored template. It serves any thread."""

    def __init__(self, tokenizer: Tokenizer, *, loss_on: str, allow_special: bool) -> None:
        sources, variables = stored_templates(tokenizer)
        self._templates = {name: ChatTemplate(text, variables) for name, text in sources.items()}
        self._loss_on, self._eos = loss_on, variables.get("eos_token")
        self._tokens = tokenizer.backend.matched_tokens()
        hidden = [] if allow_special else list(tokenizer.special_tokens)
        self._hidden = any_of(hidden)
        self._hidden_in_json = any_of([msgspec.json.encode(t).decode()[1:-1] for t in hidden])
        self._probe = lru_cache(64)(self._new_probe)
        self._turns = lru_cache(64)(self._learn_turns)
        self._missing_end = lru_cache(64)(self._find_missing_end)

    def check(self) -> None:
        """Refuse a template in which turns cannot be found, if they have to be."""
        if self._loss_on == "all" or self._templates["default"].has_generation_tags:
            return
        try:
            self._turns("default", "{}")
        except UnknownMask as error:
            raise TokenmillError(f"With this chat template, {error}.") from None

    def render(self, serialized: str) -> RenderedText:
        """Render the JSON of `messages`, `tools` and `variables`, or raise UnusableConversation."""
        conversation, escape = msgspec.json.decode(serialized), None
        tools = conversation.get("tools")
        name = "tool_use" if tools and "tool_use" in self._templates else "default"
        settings = conversation.get("variables")
        key = name, json.dumps(settings, sort_keys=True) if settings else "{}"
        form = self._probe(*key).message_form
        for message in conversation["messages"]:
            form.adapt(message)
        if tools:
            conversation["tools"] = [form.adapt_tool(tool) for tool in tools]
        if any("tool_calls" in message for message in conversation["messages"]):
            serialized = msgspec.json.encode(conversation).decode()  # arguments may be parsed now
        if self._hidden_in_json.search(serialized):
            escape = unused_text(serialized)
            conversation = self._escaped(conversation, escape)
        messages, own = conversation["messages"], conversation.get("variables", {})
        for message in messages:
            if isinstance(parts := message.get("content"), list):
                self._check_parts(parts)
        variables = own | {"tools": conversation.get("tools")}
        if "documents" in conversation:
            variables["documents"] = conversation["documents"]
        template = self._templates[name]
        text = template.render(messages, variables)
        check_nothing_is_lost(template, messages, variables, text)
        is_whole = self._loss_on == "all"
        spans = [(0, len(text))] if is_whole else self._scored(key, messages, variables, text)
        last = messages[-1]
        if last["role"] == "assistant" and (end := self._missing_end(*key, "tool_calls" in last)):
            if spans[-1][1] >= len(text.rstrip()):
                spans[-1] = spans[-1][0], len(text) + len(end)
            text += end
        others = {field for message in messages for field in message} - _READ_FIELDS
        unread = frozenset(field for field in others if not template.mentions(field))
        return RenderedText(text, spans, escape, unread)

    def _scored(
        self, key: tuple[str, str], messages: list[Message], variables: dict[str, Any], text: str
    ) -> list[Span]:
        template = self._templates[key[0]]
        spoken = [index for index, m in enumerate(messages) if m["role"] == "assistant"]
        chosen = spoken[-1:] if self._loss_on == "last_turn" else spoken
        scored = {index for index in chosen if messages[index].get("weight") != 0}
        if not any(_says_something(messages[index]) for index in scored):
            raise UnusableConversation(
                "it has nothing to score, since the assistant says nothing that counts; to score "
                f"every token, pass {option('loss_on', 'all')}"
            )
        try:
            spans = assistant_spans(template, self._turns(*key), messages, variables, text, scored)
        except UnknownMask:
            if not template.has_generation_tags or len(scored) < len(spoken):
                raise
            spans = generation_spans(template, messages, variables, text)
        else:
            if template.has_generation_tags:
                spans = _narrowed(spans, generation_spans(template, messages, variables, text))
        if not any(start < stop for start, stop in spans):
            raise UnusableConversation("it has nothing to score in what the chat template prints")
        return spans

    def _find_missing_end(self, name: str, variables: str, after_call: bool) -> str:
        """The tag that ends a last turn, where the template leaves that to the next speaker.

        A model stops by writing it, so without it a model would not learn to stop.
        """
        with suppress(UnknownMask):
            turns = self._turns(name, variables)
            closing = turns.call if after_call else turns.text
            if closing and closing.open_ended:
                return closing.ends[0]
        return ""

    def _new_probe(self, name: str, variables: str) -> TemplateProbe:
        return TemplateProbe(self._templates[name], json.loads(variables), self._tokens, self._eos)

    def _learn_turns(self, name: str, variables: str) -> TurnFormat:
        try:
            return self._probe(name, variables).turn_format()
        except UnusableConversation as error:
            raise UnknownMask(f"on a trial conversation {error}") from None

    def _escaped(self, value: Any, escape: str) -> Any:
        if isinstance(value, str):
            while self._hidden.search(value):  # one may overlap another
                value = self._hidden.sub(lambda m: m[0][0] + escape + m[0][1:], value)
            return value
        if isinstance(value, dict):
            return {self._escaped(k, escape): self._escaped(v, escape) for k, v in value.items()}
        return [self._escaped(v, escape) for v in value] if isinstance(value, list) else value

    def _check_parts(self, parts: list[Any]) -> None:
        texts = (part.get("text", "") if isinstance(part, dict) else part for part in parts)
        if found := self._hidden.search("".join(str(text).strip() for text in texts)):
            raise UnusableConversation(
                f"the parts of a message together spell the special token {found[0]!r}; join them"
            )


def completion_text(serialized: str) -> RenderedText:
    """The text of a `prompt` and its `completion`, given as JSON."""
    record = msgspec.json.decode(serialized)
    text = record["prompt"] + record["completion"]
    return RenderedText(text, [(len(record["prompt"]), len(text))])


def _says_something(message: Message) -> bool:
    said = (message.get(field) for field in ("content", "tool_calls", "reasoning_content"))
    return any(value.strip() if isinstance(value, str) else value for value in said)


def _narrowed(turns: list[Span], blocks: list[Span]) -> list[Span]:
    """The parts of each turn that lie in the template's generation blocks, and the turn's end.

    Stock templates' blocks may include a turn's header, or lack its end.
    """
    spans = []
    for start, stop in turns:
        if held := [(max(a, start), b) for a, b in blocks if a < stop and start < b]:
            spans += [*held[:-1], (held[-1][0], stop)]
    return spans

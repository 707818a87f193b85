"""Learning by trial conversations which messages a template takes, and how it delimits turns.

A turn starts after the generation prompt, since a model writes from there, and runs through the
tag at which the model stops.
"""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, NamedTuple

from tokenmill.tokenization.chat.message_form import MessageForm, ReasoningForm
from tokenmill.tokenization.chat.template import ChatTemplate, Message, UnusableConversation

_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_ASKED, _SAID, _AGAIN, _LAST, _NAME, _RESULT = (f"probe{letter}text" for letter in "ABCDEF")
_CALL_ID = "a1b2c3d4e"  # Mistral's templates want nine characters
_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
_FUNCTION = {"name": "f", "description": "f", "parameters": _SCHEMA}
_TOOLS = [{"type": "function", "function": _FUNCTION}]


class Opening(NamedTuple):
    """What comes before the assistant's text."""

    header: str  # always there
    prefill: list[str]  # the rest of the generation prompt, such as `<think>`, which may be there


class Closing(NamedTuple):
    """What ends a turn."""

    ends: tuple[str, ...]  # any one of these
    tagged: bool  # they are tags; plain text such as a line break could also be in a message
    open_ended: bool = False  # the next turn's tag does it, so the template gives the last none


@dataclass(frozen=True)
class TurnFormat:
    after_user: Opening
    after_tool: Opening | None
    text: Closing
    call: Closing | None


class TemplateProbe:
    """Renders small conversations, to see what a template does."""

    def __init__(
        self,
        template: ChatTemplate,
        variables: Mapping[str, Any],
        tokens: Collection[str],
        eos: str | None,
    ) -> None:
        self._template, self._variables, self._eos = template, variables, eos
        self.message_form = MessageForm(content_types=self._content_types())
        self.message_form = self._with_call_forms(self.message_form)
        printed = self._attempt([_say("user", _ASKED), _say("assistant", _SAID)])
        self.message_form = replace(
            self.message_form,
            role_types={role: self._role_types(role) for role in ("system", "tool")},
            result_objects=self._prints_objects(),
            reasoning=self._reasoning_form(printed),
            bare_tools=self._prints_bare_tools(),
        )
        own = sorted((t for t in tokens if t.strip() and t in printed), key=len, reverse=True)
        self._tag = re.compile("|".join([*map(re.escape, own), _TAG]))
        self._atom = re.compile(rf"{self._tag.pattern}|\w+|.", re.DOTALL)

    def _content_types(self) -> tuple[type, ...]:
        def prints(asked: Any, said: Any) -> bool:
            with suppress(UnusableConversation):
                messages = [_say("user", asked), _say("assistant", said)]
                text = self._template.render(messages, self._variables)
                return _ASKED in text and _SAID in text and not _shows_object(text, _SAID)
            return False

        parts = [[{"type": "text", "text": text}] for text in (_ASKED, _SAID)]
        works = {str: prints(_ASKED, _SAID), list: prints(*parts)}
        return tuple(kind for kind in works if works[kind]) or (str, list)

    def _role_types(self, role: str) -> tuple[type, ...]:
        """The types of content for a role, which a template may treat unlike the user's."""
        usual = self.message_form.content_types
        forms = {str: _RESULT, list: [{"type": "text", "text": _RESULT}]}
        printed = {kind: self._printed_with(role, content) for kind, content in forms.items()}
        works = [
            kind
            for kind, text in printed.items()
            if _RESULT in text and (kind is str or not _shows_object(text, _RESULT))
        ]
        return tuple([kind for kind in works if kind in usual] or works) or usual

    def _prints_objects(self) -> bool:
        """Whether a tool's result comes out whole, as JSON, if it is an object or a list."""
        result = {"x": _RESULT}
        spelled = (json.dumps(result), json.dumps([result]))
        printed = (self._printed_with("tool", result), self._printed_with("tool", [result]))
        return all(wanted in text for wanted, text in zip(spelled, printed, strict=True))

    def _printed_with(self, role: str, content: Any) -> str:
        """Render a conversation whose system or tool message has exactly this content."""
        messages = [_say("user", _ASKED), *([_call({"x": "y"})] if role == "tool" else [])]
        messages.append(_say("assistant", _SAID))
        for message in messages:
            self.message_form.adapt(message)
        if role == "tool":
            messages.insert(2, _say(role, content) | {"tool_call_id": _CALL_ID})
        else:
            messages.insert(0, _say(role, content))
        with suppress(UnusableConversation):
            tools = {"tools": _TOOLS} if role == "tool" else {}
            return self._template.render(messages, {**self._variables, **tools})
        return ""

    def _reasoning_form(self, without_reasoning: str) -> ReasoningForm:
        """How the template takes reasoning: as a field, as a part of the content, or in tags.

        Tags are tried only for a template that knows them, and prints none by itself.
        """
        knows_tags = re.search("</?think>", self._template.source)
        forms: list[ReasoningForm] = ["field"]
        forms += ["part"] if list in self.message_form.content_types else []
        forms += ["tags"] if knows_tags and "</think>" not in without_reasoning else []
        for form in forms:
            said = _say("assistant", _SAID) | {"reasoning_content": _RESULT, "thinking": _RESULT}
            messages = [_say("user", _ASKED), said]
            for message in messages:
                replace(self.message_form, reasoning=form).adapt(message)
            with suppress(UnusableConversation):
                text = self._template.render(messages, self._variables)
                if _RESULT in text and _SAID in text and not _shows_object(text, _RESULT):
                    return form
        return "field"

    def _prints_bare_tools(self) -> bool:
        tool = _FUNCTION | {"name": _NAME}
        return _NAME in self._attempt([_say("user", _ASKED)], tools=[tool])

    def _with_call_forms(self, form: MessageForm) -> MessageForm:
        def printed(arguments: Any, content: Message) -> str:
            return self._attempt([_say("user", _ASKED), _call(arguments) | content], tools=_TOOLS)

        works: dict[type, list[Message]] = {dict: [], str: []}
        for content in ({}, {"content": ""}, {"content": None}):
            as_dict = printed({"x": _RESULT}, content)
            as_text = printed(f'{{"x": "{_RESULT}"}}', content)
            # A template for JSON text shows a dict as Python does. One for a dict quotes the text.
            if _RESULT in as_dict and f"{{'x': '{_RESULT}'}}" not in as_dict:
                if "None" not in _between(as_dict, _ASKED):
                    works[dict].append(content)
                if as_text.replace(" ", "") != as_dict.replace(" ", ""):
                    continue
            if _RESULT in as_text and "None" not in _between(as_text, _ASKED):
                works[str].append(content)
        types = tuple(kind for kind, found in works.items() if found) or (dict, str)
        return replace(form, argument_types=types, no_content=works[types[0]])

    def turn_format(self) -> TurnFormat:
        """Raises UnusableConversation if the template does not show where plain turns are."""
        asked, said = _say("user", _ASKED), _say("assistant", _SAID)
        rest = [_say("user", _AGAIN), _say("assistant", _LAST)]
        after_user = self._opening([asked], _ASKED, [said], rest)
        last = _between(self._render([asked, said]), _SAID)
        if after_user.header.strip() != self._eos:  # some templates always prompt for another turn
            last = last.removesuffix(after_user.header)
        try:
            inner = _between(self._render([asked, said, *rest]), _SAID, _AGAIN)
        except UnusableConversation:  # a template for one question and its answer
            inner = last
        text, after_tool, call = self._closing(last, inner, ()), None, None
        used = [asked, _call({"x": "y"}), _say("tool", _RESULT) | {"tool_call_id": _CALL_ID}]
        with suppress(UnusableConversation):
            after_tool = self._opening(used, _RESULT, [said], rest, tools=_TOOLS)
        with suppress(UnusableConversation):
            last = inner = _between(self._render(used[:2], tools=_TOOLS), _NAME)
            with suppress(UnusableConversation):
                inner = _between(self._render([*used, said], tools=_TOOLS), _NAME, _RESULT)
            found = self._closing(last, inner, text.ends, open_ended=text.open_ended)
            call = found if found.tagged else None
        return TurnFormat(after_user, after_tool, text, call)

    def _opening(
        self,
        before: list[Message],
        anchor: str,
        turn: list[Message],
        rest: list[Message],
        **variables: Any,
    ) -> Opening:
        """What opens an assistant's turn.

        The generation prompt is compared with what stands before a last turn and an earlier one.
        """
        bare = _between(self._render(before, **variables), anchor)
        prompt = _between(self._render(before, add_generation_prompt=True, **variables), anchor)
        gaps = [_between(self._render(before + turn, **variables), anchor, _SAID)]
        with suppress(UnusableConversation):
            gaps.append(_between(self._render(before + turn + rest, **variables), anchor, _SAID))
        if prompt == bare and not gaps[0].rstrip().endswith(prompt.strip() or "\0"):
            prompt = self._shared(*gaps).rstrip(" ")  # the template has no generation prompt
        shared = self._shared(prompt, *gaps)
        header = shared.removeprefix(self._shared(shared, bare))
        if not header.strip():
            if prompt != bare and all(gap.removeprefix(shared).strip() for gap in gaps):
                raise UnusableConversation(
                    f"its generation prompt ends in {prompt!r}, but before the assistant's text "
                    f"it prints {gaps[0]!r}"
                )
            # The header is printed with the turn before, after any tag that ends that.
            first_tags = [tag.start() for tag in self._tag.finditer(shared)][:2]
            header = shared[max(first_tags, default=0) :]
        # An empty reasoning block is no part of the header: another turn may fill it.
        if cut := next((tag.start() for tag in re.finditer("</?think>", header)), 0):
            shared, header = shared[: len(shared) - len(header) + cut], header[:cut]
        return Opening(header, self._atom.findall(prompt.removeprefix(shared)))

    def _closing(
        self, last: str, inner: str, known: tuple[str, ...], *, open_ended: bool = False
    ) -> Closing:
        """What ends a turn, from the text that follows a `last` one and an `inner` one."""
        shared = self._shared(last, inner)
        tags = self._tag.findall(shared)
        at_last, at_inner = (self._tag.findall(each, len(shared))[:1] for each in (last, inner))
        stops = [tag for tag in tags if tag in known] or [t for t in tags if t == self._eos]
        if tags and not open_ended and (stops or not set(known) & set(at_inner)):
            return Closing(((stops or tags[::-1])[0],), True)
        if at_inner:
            return Closing(tuple(dict.fromkeys(at_inner + at_last)), True, not at_last)
        return Closing((*at_last, shared), False)

    def _shared(self, *texts: str) -> str:
        """The texts' common start, which never ends within a tag or a word."""
        columns = zip(*map(self._atom.findall, texts), strict=False)
        return "".join(same[0] for same in takewhile(lambda atoms: len(set(atoms)) == 1, columns))

    def _attempt(self, messages: list[Message], **variables: Any) -> str:
        try:
            return self._render(messages, **variables)
        except UnusableConversation:
            return ""

    def _render(self, messages: list[Message], **variables: Any) -> str:
        for message in (messages := deepcopy(messages)):
            self.message_form.adapt(message)
        return self._template.render(messages, {**self._variables, **variables})


def _say(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def _call(arguments: Any) -> Message:
    call = {"type": "function", "id": _CALL_ID, "function": {"name": _NAME, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


def _shows_object(text: str, value: str) -> bool:
    """Whether a part was printed as JSON or as a Python dict, in place of its value."""
    return f"{value}'}}" in text or f'{value}"}}' in text


def _between(text: str, first: str, second: str | None = None) -> str:
    _, found, rest = text.partition(first)
    if not found or (second and second not in rest):
        raise UnusableConversation("it does not print each message's text, in order")
    return rest.partition(second)[0] if second else rest

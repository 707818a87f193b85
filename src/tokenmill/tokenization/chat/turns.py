"""Where in a rendered conversation the assistant's turns are.

The conversation is rendered twice: as it is, and with a mark at the end of each message's text. If
the two differ only by the marks, these show where each text went, however the template trimmed,
moved or rewrote it. The template's `TurnFormat` then gives each turn's edges. No span may hold
another speaker's mark, and each must hold all of its own.
"""

import re
from collections.abc import Collection, Mapping
from itertools import accumulate, groupby
from typing import Any, NamedTuple, TypeAlias

from tokenmill.option_names import option
from tokenmill.tokenization.chat.message_form import REASONING_FIELDS
from tokenmill.tokenization.chat.probing import TurnFormat
from tokenmill.tokenization.chat.template import ChatTemplate, Message, UnusableConversation

Span: TypeAlias = tuple[int, int]

_TEXT_FIELDS = (*REASONING_FIELDS, "content")
_TOOL_ROLES = ("tool", "ipython", "function")
_LAST_WORD = re.compile(r".*\w(?![^<>\s]*>)(?<!/nothink)(?=\W*(?:<|/nothink|$))", re.DOTALL)
_REMEDY = (
    f"mark the assistant's turns with {{% generation %}} in a {option('chat_template')} of your "
    f"own, or score every token with {option('loss_on', 'all')}"
)


class _Mark(NamedTuple):
    at: int  # in the text without marks
    message: int
    call: bool  # it follows a tool call's name, and not a text


class UnknownMask(UnusableConversation):
    def __init__(self, reason: str) -> None:
        super().__init__(f"what to score cannot be known, since {reason}; {_REMEDY}")


def unused_text(text: str) -> str:
    """A string that the text does not hold, and that JSON, trimming and letter case leave alone."""
    unused = "@^7391"
    while unused in text:
        unused += "5"
    return unused + "^"


def generation_spans(
    template: ChatTemplate, messages: list[Message], variables: Mapping[str, Any], text: str
) -> list[Span]:
    """The template's own generation blocks in `text`, which is the conversation rendered."""
    mark = unused_text(text)
    marks = {"generation_marks": (mark + "(", mark + ")")}
    first, *rest = template.render(messages, {**variables, **marks}).split(mark)
    parts = [first, *(part[1:] for part in rest)]
    if "".join(parts) != text or "".join(part[0] for part in rest) != "()" * (len(rest) // 2):
        raise UnknownMask("the chat template edits or nests its generation blocks")
    edges = list(accumulate(map(len, parts[:-1])))
    return list(zip(edges[::2], edges[1::2], strict=True))


def assistant_spans(
    template: ChatTemplate,
    form: TurnFormat,
    messages: list[Message],
    variables: Mapping[str, Any],
    text: str,
    scored: Collection[int],
) -> list[Span]:
    """The turns of the `scored` messages in `text`, which is the conversation rendered."""
    exact = True
    if (marks := _find_marks(template, messages, variables, text, exact=True)) is None:
        exact = False  # the template looks at how a text ends
        marks = _find_marks(template, messages, variables, text, exact=False)
    if marks is None:
        raise UnknownMask("the chat template rewrites the text of its messages")
    runs = [list(run) for _, run in groupby(marks, key=lambda mark: mark.message)]
    _add_silent_turns(runs, messages)

    spans, floor = [], 0
    for number, run in enumerate(runs):
        index = run[0].message
        if messages[index]["role"] != "assistant":
            floor = run[-1].at
            continue
        limit = next((later[0].at for later in runs[number + 1 :] if later[0].at >= 0), len(text))
        before = runs[number - 1][0].message if number else -1
        # Unless the text before the turn is known to end at `floor`, it could imitate a header.
        adjacent = exact and before >= index - 1 and messages[before]["role"] != "assistant"
        after_tool = messages[max(before, index - 1, 0)]["role"] in _TOOL_ROLES
        ceiling = run[0].at if run[0].at >= 0 else limit
        start = _turn_start(form, text, floor, ceiling, index, after_tool, adjacent)
        floor = _turn_end(form, text, start, limit, run, messages[index], exact)
        if index in scored:
            spans.append((start, floor))
    return spans


def _turn_start(
    form: TurnFormat, text: str, low: int, high: int, index: int, after_tool: bool, adjacent: bool
) -> int:
    header, prefill = (after_tool and form.after_tool) or form.after_user
    start = text.find(header, low, high)
    if start < 0 or (not adjacent and text.find(header, start + 1, high) >= 0):
        raise UnknownMask(f"the chat template does not show where its message {index + 1} starts")
    start += len(header)
    for atom in prefill:
        if not text.startswith(atom, start, high):
            break
        start += len(atom)
    return start


def _turn_end(
    form: TurnFormat,
    text: str,
    start: int,
    limit: int,
    run: list[_Mark],
    message: Message,
    exact: bool,
) -> int:
    calls = [mark.at for mark in run if mark.call]
    closing, last = form.call if calls else form.text, max(run[-1].at, start)
    if closing and (closing.tagged or exact):
        found = [(at, end) for end in closing.ends if (at := text.find(end, last, limit)) >= 0]
        # The turn would seem to end early if its arguments spelled an end, and late if the template
        # put a tool's answer between a call and the text.
        suspect = calls and (
            str(message["tool_calls"]) + ("" if run[-1].call else text[calls[-1] : last])
        )
        if not (suspect and any(end in suspect for end in closing.ends)):
            if found:
                at, end = min(found, key=lambda pair: (pair[0], -len(pair[1])))
                return at + len(end)
            if closing.open_ended and limit == len(text):
                return max(len(text.rstrip()), last)
    raise UnknownMask(
        f"the chat template does not show where its message {run[0].message + 1} ends"
    )


def _add_silent_turns(runs: list[list[_Mark]], messages: list[Message]) -> None:
    """Give a place to each assistant's message that left no mark, such as an empty one."""
    seen = {run[0].message for run in runs}
    for index, message in enumerate(messages):
        if index not in seen and message["role"] == "assistant":
            earlier = [n for n, run in enumerate(runs) if run[0].message < index]
            runs.insert(earlier[-1] + 1 if earlier else 0, [_Mark(-1, index, False)])


def _find_marks(
    template: ChatTemplate,
    messages: list[Message],
    variables: Mapping[str, Any],
    text: str,
    *,
    exact: bool,
) -> list[_Mark] | None:
    """Where each text ends, in order, or None if marks change what the template prints.

    Unless `exact`, marks keep clear of the tags and punctuation at a text's end.
    """
    sign = unused_text(text)
    owners: list[tuple[int, str]] = []

    def marked(value: Any, field: str) -> Any:
        if isinstance(value, list):
            return [marked(part, field) for part in value]
        if isinstance(value, dict):
            keys = ("function", "name") if field == "tool_calls" else ("text", "thinking")
            return value | {key: marked(value[key], field) for key in keys if key in value}
        if not isinstance(value, str) or not (end := len(value.rstrip())):
            return value
        if not exact and (word := _LAST_WORD.match(value)):
            end = word.end()
        owners.append((len(copies), field))
        return f"{value[:end]}{sign}{len(owners) - 1}{sign}{value[end:]}"

    copies: list[Message] = []
    for message in messages:
        copy = message.copy()
        for field in (*_TEXT_FIELDS, "tool_calls"):
            if field in copy:
                copy[field] = marked(copy[field], field)
        copies.append(copy)
    try:
        parts = template.render(copies, variables).split(sign)
    except UnusableConversation:
        return None
    if "".join(parts[::2]) != text:
        return None

    marks: dict[int, _Mark] = {}
    for at, number in zip(accumulate(map(len, parts[::2])), map(int, parts[1::2]), strict=False):
        index, field = owners[number]
        # A tool's answer may repeat the name of its call, so only the first counts.
        marks.setdefault(number, _Mark(at, index, field == "tool_calls"))
    return list(marks.values())

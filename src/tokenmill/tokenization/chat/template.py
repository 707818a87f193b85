"""A chat template, rendered in a sandbox to the same text as transformers gives."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from types import BuiltinMethodType
from typing import Any, NoReturn, TypeAlias

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from tokenmill.errors import TokenmillError
from tokenmill.option_names import option

Message: TypeAlias = dict[str, Any]

# What `strftime_now` takes for today, so that builds agree. Llama 3's templates fall back on it.
TODAY = datetime(2024, 7, 26)
_DICT_ATTRIBUTES = frozenset(dir(dict))
_TEXT_METHODS = frozenset(("startswith", "endswith", "split", "strip", "lstrip", "rstrip"))


class UnusableConversation(Exception):
    """The template rejects a conversation, or its mask cannot be known. The text says why."""


class ChatTemplate:
    """A compiled template, with the variables that every conversation gets, such as `bos_token`."""

    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        self.source, sandbox = source, _Sandbox()
        try:
            tree = sandbox.parse(source)
            self.has_generation_tags = any(
                node.name == "generation" for node in tree.find_all(nodes.Filter)
            )
            self._template = sandbox.from_string(tree)
            self._template.globals = {}  # `render` passes them, and each context would list them
        except jinja2.TemplateSyntaxError as error:
            raise TokenmillError(
                f"The chat template is not valid Jinja, at its line {error.lineno}: "
                f"{str(error.message).rstrip('.')}. Repair it, or give another with "
                f"{option('chat_template')}."
            ) from None
        self._names = frozenset(re.findall(r"[.'\"](\w+)", source))
        self._variables = {
            **sandbox.globals,
            **variables,
            "tools": None,
            "documents": None,
            "add_generation_prompt": False,
        }

    def mentions(self, name: str) -> bool:
        """Whether the template may read a field of this name."""
        return name in self._names

    def render(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        """The text of a conversation.

        With the variable `generation_marks`, each generation block comes between those two texts.
        """
        # `Template.render` copies its globals twice, which takes as long as a short template.
        given = {**self._variables, **variables, "messages": messages}
        try:
            context = self._template.new_context(given, shared=True)
            return "".join(self._template.root_render_func(context))
        except Exception as error:  # a template is a program, and can fail in any way
            cause = str(error)[:300].rstrip(". ") or type(error).__name__
            raise UnusableConversation(f"the chat template rejects it: {cause!r}") from None


class _GenerationTag(Extension):
    """transformers' `{% generation %}`, with which a template marks what is scored."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        marking = nodes.Filter(None, "generation", [], [], None, None)
        return nodes.FilterBlock(body, marking).set_lineno(line)


class _Sandbox(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        self.filters |= {"tojson": _to_json, "generation": _marked}
        self.globals |= {"raise_exception": _raise, "strftime_now": TODAY.strftime}
        del self.filters["random"], self.globals["lipsum"]  # they would make builds differ

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Look up an attribute as the sandbox does, without the slow checks that must pass."""
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if kind is str and attribute in _TEXT_METHODS:
            return getattr(obj, attribute)
        if kind is LoopContext and attribute in ("index0", "index", "first", "last"):
            return getattr(obj, attribute)
        if kind is Namespace and attribute[0] != "_":
            value = getattr(obj, attribute, self)
            if type(value) in (bool, int, str):
                return value
        return super().getattr(obj, attribute)

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call as the sandbox does, skipping its slow checks for the common methods of strings."""
        is_of_text = type(obj) is BuiltinMethodType and type(obj.__self__) is str
        if is_of_text and obj.__name__ in _TEXT_METHODS and kwargs.keys() <= {"_loop_vars"}:
            return obj(*args)
        return super().call(context, obj, *args, **kwargs)


@jinja2.pass_context
def _marked(context: Context, text: str) -> str:
    before, after = context.get("generation_marks", ("", ""))
    return f"{before}{text}{after}"


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)

"""The flags that commands share, and flags made from a public function's keywords.

A command such as `build` declares no flags of its own. Each keyword of its function becomes one,
with the keyword's type and default, and with its help from the `Args` of the docstring.
"""

import functools
import inspect
import json
from collections.abc import Callable, Collection, Iterable, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAlias, Union, get_args, get_origin

from typer import Argument, BadParameter, Option

import tokenmill
from tokenmill.cli.help_text import keyword_helps

Command: TypeAlias = Callable[..., None]

_PYTHON_ONLY = {"source_id", "version"}  # keywords that go with an iterable or a function


def flag(help: str, metavar: str | None = None) -> Any:
    """A flag that takes a value. It is named after its parameter."""
    return Option(help=help, metavar=metavar)


def switch(names: str, help: str) -> Any:
    """A flag that takes no value. `names` is such as "--json" or "--color/--no-color"."""
    return Option(names, help=help, show_default=False)


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):  # the text may hold a credential, so it is not repeated
        raise BadParameter('it must be a JSON object, such as {"anon": true}.')
    return value


CachePaths = Annotated[
    list[str],
    Argument(metavar="CACHE...", help="A cache's folder or URL. Several, or a glob, are a union."),
]
SourcePaths = Annotated[
    list[str], Argument(metavar="SOURCE...", help="Files, folders, globs or URLs to read.")
]
IndexDir = Annotated[str | None, flag("Where packing indexes are kept.", "FOLDER")]
AttributesDir = Annotated[
    str | None, flag("A folder with more attributes, as written by annotate.", "DIR")
]
Where = Annotated[str | None, flag("Keep the documents that meet this condition.", "SQL")]
Json = Annotated[bool, switch("--json", "Print JSON, for programs.")]
StorageOptions = Annotated[
    Any, Option(parser=_json_object, metavar="JSON", help="fsspec's options for URLs.")
]

_METAVARS = {"where": "SQL", "out": "PATH", "to": "PATH", "against": "CACHE", "clean": "STEP"}
# Keywords that a command takes in another form than Python does.
_DECLARED = {"source": SourcePaths, "cache": CachePaths, "storage_options": StorageOptions}
_PlainPacking = Literal["concat", "best_fit", "split", "truncate"]


def flags_of(function: str, *, unlisted: Collection[str] = ()) -> Callable[[Command], Command]:
    """Mark a command as taking the keywords of the public function with this name.

    The function is imported only by `with_flags`, once the command is asked for. The help leaves
    out the `unlisted` keywords, which the function takes only to say why it cannot use them.
    """

    def mark(command: Command) -> Command:
        vars(command).update(flags_of=function, unlisted=unlisted)
        return command

    return mark


def with_flags(command: Command) -> Command:
    """A command that `flags_of` marked, with its function's keywords as its parameters."""
    if "flags_of" not in vars(command):
        return command
    function = getattr(tokenmill, vars(command)["flags_of"])

    @functools.wraps(command)
    def run(**keywords: Any) -> None:
        if "source" in keywords:  # a list could be taken for the documents themselves
            keywords["source"] = tuple(keywords["source"])
        if "cache" in keywords and len(keywords["cache"]) == 1:
            keywords["cache"] = keywords["cache"][0]
        command(**keywords)

    parameters = flag_parameters(function)
    for each in parameters:
        if each.name in vars(command)["unlisted"]:
            option_of(each).hidden = True
    return with_parameters(run, parameters)


def option_of(parameter: inspect.Parameter) -> Any:
    """Typer's description of a flag."""
    return get_args(parameter.annotation)[1]


def with_repeatable_where(command: Command) -> Command:
    """Let --where be repeated, and join its conditions with AND. Typer would keep only the last."""
    parameters = dict(inspect.signature(command).parameters)
    if "where" not in parameters:
        return command
    _, option = get_args(parameters["where"].annotation)
    parameters["where"] = parameters["where"].replace(
        annotation=Annotated[list[str] | None, option]
    )

    @functools.wraps(command)
    def run(*, where: list[str] | None, **keywords: Any) -> None:
        if where and len(where) > 1:
            where = [" AND ".join(f"({each})" for each in where)]
        command(where=where[0] if where else None, **keywords)

    return with_parameters(run, parameters.values())


def with_parameters(command: Command, parameters: Iterable[inspect.Parameter]) -> Command:
    """Give a command the signature that Typer is to see."""
    signature = inspect.Signature(list(parameters))
    vars(command)["__signature__"] = signature
    command.__annotations__ = {name: each.annotation for name, each in signature.parameters.items()}
    return command


def flag_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """A function's parameters, annotated as Typer's arguments and flags."""
    helps = keyword_helps(tokenmill.build) if _lacks_help(function) else {}
    helps |= keyword_helps(function)
    return [
        parameter.replace(annotation=_annotation(parameter, helps.get(name, "")))
        for name, parameter in inspect.signature(function).parameters.items()
        if name not in _PYTHON_ONLY
    ]


def _lacks_help(function: Callable[..., Any]) -> bool:
    """Whether a function leaves some of its keywords for `build` to document."""
    return bool(inspect.signature(function).parameters.keys() - keyword_helps(function).keys())


def _annotation(parameter: inspect.Parameter, help: str) -> Any:
    name = parameter.name
    if name in _DECLARED:
        return _DECLARED[name]
    kind = _PlainPacking if name == "packing" else parameter.annotation
    kinds = set(get_args(kind)) if get_origin(kind) in (Union, UnionType) else {kind}
    kinds.discard(NoneType)
    dashed = name.replace("_", "-")
    metavar = _METAVARS.get(name, name.rpartition("_")[2].upper())

    if kinds == {bool}:
        names = f"--{dashed}" if parameter.default is False else f"--{dashed}/--no-{dashed}"
        return Annotated[kind, switch(names, help)]
    if any(get_origin(each) in (list, Sequence) for each in kinds):
        repeated = Option(f"--{dashed}", help=f"{help} May be repeated.", metavar=metavar)
        return Annotated[list[str] | None, repeated]
    if kinds in ({int}, {float}):
        return Annotated[kind, Option(f"--{dashed}", help=help, metavar="N")]
    if len(kinds) == 1 and get_origin(*kinds) is Literal:
        return Annotated[kind, Option(f"--{dashed}", help=help)]
    # A path, a name, or a keyword that takes objects too in Python.
    return Annotated[str | None, Option(f"--{dashed}", help=help, metavar=metavar)]

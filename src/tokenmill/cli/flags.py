"""Flags, made from a public function's signature and the `Args` of its docstring."""

import functools
import inspect
import json
import re
from collections.abc import Callable, Iterable, Sequence
from types import UnionType
from typing import Annotated, Any, Literal, TypeAlias, Union, get_args, get_origin

from typer import Argument, BadParameter, Option

import tokenmill

Command: TypeAlias = Callable[..., None]

_PYTHON_ONLY = {"source_id", "version"}
_ARGUMENTS = {
    "source": (list[str], "Files, folders, globs or URLs to read."),
    "cache": (str, "A cache's folder or URL."),
}
_HELPS = {"spill_dir": "A local folder for spill. [default: in --out]"}
_PACKING = Literal["concat", "best_fit", "split", "truncate"]


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):  # the text may hold a credential, so it is not repeated
        raise BadParameter('it must be a JSON object, such as {"anon": true}.')
    return value


def flag(help: str, metavar: str | None = None) -> Any:
    return Option(help=help, metavar=metavar)


def switch(names: str, help: str) -> Any:
    return Option(names, help=help, show_default=False)


CachePath = Annotated[str, Argument(metavar="CACHE", help=_ARGUMENTS["cache"][1])]
IndexDir = Annotated[str | None, flag("Where packing indexes are kept.", "FOLDER")]
AttributesDir = Annotated[str | None, flag("Where `annotate` has put more attributes.", "DIR")]
Where = Annotated[str | None, flag("Keep the documents that meet this condition.", "SQL")]
Json = Annotated[bool, switch("--json", "Print JSON, for programs.")]
StorageOptions = Annotated[
    Any, Option(parser=_json_object, metavar="JSON", help="fsspec's options for URLs.")
]


def flags_of(function: str) -> Callable[[Command], Command]:
    """Mark a command as taking a public function's keywords. `with_flags` imports it later."""

    def mark(command: Command) -> Command:
        vars(command)["flags_of"] = function
        return command

    return mark


def with_flags(command: Command) -> Command:
    """The command as Typer takes it."""
    if "flags_of" not in vars(command):
        return command
    parameters = flag_parameters(getattr(tokenmill, vars(command)["flags_of"]))

    @functools.wraps(command)
    def run(**keywords: Any) -> None:
        if "source" in keywords:  # a list could be taken for the documents themselves
            keywords["source"] = tuple(keywords["source"])
        command(**keywords)

    return with_parameters(run, parameters)


def with_repeatable_where(command: Command) -> Command:
    """Make every --where hold. Of any other flag that is given twice, only the last does."""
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


def flag_parameters(function: Callable[..., Any], owner: str = "") -> list[inspect.Parameter]:
    """A function's parameters as Typer takes them. Those of an `owner` are None unless given."""
    helps, parameters = _helps(function), []
    helps |= _HELPS if "out" in helps else {}
    for name, parameter in inspect.signature(function).parameters.items():
        if name not in _PYTHON_ONLY:
            help = helps.get(name) or _helps(tokenmill.build).get(name, "")
            if owner:
                help = f"({owner}) {help}"
                if parameter.default not in (None, False):
                    help += f" [default: {parameter.default}]"
            annotation = _annotation(parameter, help)
            default = None if owner else parameter.default
            parameters.append(parameter.replace(annotation=annotation, default=default))
    return parameters


def with_parameters(command: Command, parameters: Iterable[inspect.Parameter]) -> Command:
    signature = vars(command)["__signature__"] = inspect.Signature(list(parameters))
    command.__annotations__ = {name: each.annotation for name, each in signature.parameters.items()}
    return command


def _annotation(parameter: inspect.Parameter, help: str) -> Any:
    name, kind = parameter.name, _PACKING if parameter.name == "packing" else parameter.annotation
    if name == "storage_options":
        return StorageOptions
    if name in _ARGUMENTS:
        kind, help = _ARGUMENTS[name]
        return Annotated[kind, Argument(metavar=name.upper(), help=help)]
    dashed, noun = f"--{name.replace('_', '-')}", name.rpartition("_")[2].upper()
    kinds = set(get_args(kind) if get_origin(kind) in (Union, UnionType) else [kind]) - {type(None)}
    if kinds == {bool}:
        both = "" if parameter.default is False else f"/--no-{dashed[2:]}"
        return Annotated[kind, switch(dashed + both, help)]
    if any(get_origin(each) in (list, Sequence) for each in kinds):
        return Annotated[
            list[str] | None, Option(dashed, help=f"{help} May be repeated.", metavar=noun)
        ]
    if kinds in ({int}, {float}):
        return Annotated[kind, Option(dashed, help=help, metavar="N")]
    if len(kinds) == 1 and get_origin(*kinds) is Literal:
        return Annotated[kind, Option(dashed, help=help)]
    return Annotated[
        str | None, Option(dashed, help=help, metavar=noun)
    ]  # Python takes objects too


def _helps(function: Callable[..., Any]) -> dict[str, str]:
    arguments = (inspect.getdoc(function) or "").partition("Args:")[2]
    found = re.findall(r"^    (\w+): (.+(?:\n {8}.+)*)", arguments, re.MULTILINE)
    return {name: " ".join(text.replace("`", "").replace('"', "").split()) for name, text in found}

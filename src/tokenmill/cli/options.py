"""Arguments and options that several commands take."""

import json
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option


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


CachePath = Annotated[str, Argument(metavar="CACHE", help="A cache's folder or URL.")]
Out = Annotated[str, Option("--out", metavar="CACHE", help="The folder or URL to write.")]
Json = Annotated[bool, switch("--json", "Print JSON, for programs.")]
Overwrite = Annotated[bool, switch("--overwrite", "Replace a cache that differs or is damaged.")]
Workers = Annotated[int | None, flag("Processes to use. [default: one for each usable core]", "N")]
Executor = Annotated[Literal["local", "ray"], flag("Run here, or on Ray.")]
RayAddress = Annotated[
    str | None, flag("The Ray cluster. [default: RAY_ADDRESS, or a local one]", "ADDRESS")
]
Share = Annotated[int | None, flag("This task's number in a job array, from 0.", "N")]
Shares = Annotated[int | None, flag("The number of tasks in the job array.", "N")]
ShowProgress = Annotated[
    bool, switch("--progress/--no-progress", "Show progress on standard error. [default: on]")
]
StorageOptions = Annotated[
    Any, Option(parser=_json_object, metavar="JSON", help="fsspec's options for URLs.")
]
SpillDir = Annotated[str | None, flag("A local folder for spill. [default: in --out]", "FOLDER")]
ShardTokens = Annotated[int | None, flag("Tokens for each shard. [default: by the size]", "N")]

Sources = Annotated[
    list[str], Argument(metavar="SOURCE", help="Files, folders, globs or URLs to read.")
]
TextField = Annotated[str, flag("The field that holds the text. It may be dotted.", "FIELD")]
Format = Annotated[str | None, flag("The files' format, when their names don't tell.", "NAME")]
Encoding = Annotated[str, flag("The files' text encoding.", "NAME")]
Documents = Annotated[
    Literal["file", "line", "paragraph"], flag("What one document of a plain text file is.")
]
Config = Annotated[str | None, flag("The config of a Hub dataset.", "NAME")]
Split = Annotated[str | None, flag("The one split to read from a dataset.", "NAME")]
Revision = Annotated[str | None, flag("The branch, tag or commit of a Hub dataset.", "NAME")]
OnError = Annotated[
    Literal["stop", "skip"], flag("Stop at a record that cannot be read, or skip and count it.")
]
MaxDocumentBytes = Annotated[int, flag("A larger record is a bad one.", "N")]
MaxDepth = Annotated[int, flag("A more deeply nested record is a bad one.", "N")]
Clean = Annotated[
    list[str] | None,
    flag(
        "A transform or filter, such as lowercase, min-length:200, keep:lang=en or "
        "function:FILE.py:NAME@VERSION. Repeat it for more; they run in the order given.",
        "STEP",
    ),
]

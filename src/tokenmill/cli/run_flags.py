"""The arguments that `show`, `search`, `plan` and `report` share. Flags are a recipe's keys."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from tokenmill.cli.flags import (
    AttributesDir,
    IndexDir,
    StorageOptions,
    Where,
    flag,
    switch,
    with_parameters,
)
from tokenmill.errors import TokenmillError
from tokenmill.recipe.variants import toml_value


def _recipe_value(text: str) -> Any:
    try:
        return toml_value(text)
    except TokenmillError:
        raise BadParameter('write a table as in TOML: {name = "windows", stride = 64}') from None


def _value_flag(help: str, metavar: str) -> Any:
    return Annotated[Any, Option(parser=_recipe_value, help=help, metavar=metavar)]


Target = Annotated[
    list[str],
    Argument(
        metavar="RECIPE|CACHE...",
        help="A recipe's file, a checkpoint that holds one, or a cache's folder or URL. Several "
        "caches, or a glob, are a union.",
    ),
]
Colour = Annotated[
    bool | None,
    switch("--color/--no-color", "Use colour. [default: on a terminal, without NO_COLOR]"),
]
Settings = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change a key of the recipe, as in weights.web=0.6. No value removes it. Repeatable.",
    ),
]

_FLAGS: dict[str, Any] = {
    "set": Settings,
    "seq_len": Annotated[int | None, flag("Tokens in a row.", "N")],
    "global_batch_size": _value_flag("Rows in a step, over all ranks.", "N"),
    "packing": _value_flag(
        "concat, best_fit, split, truncate, sentence_pairs, or a table with options, such as "
        "'{name = \"windows\", stride = 64}'. [default: concat; best_fit with a loss mask]",
        "NAME",
    ),
    "objective": _value_flag(
        "causal_lm, masked_lm, span_corruption, or a table with options. [default: causal_lm]",
        "NAME",
    ),
    "transforms": _value_flag("A list of transforms, as in a recipe.", "LIST"),
    "extras": _value_flag("A list of more arrays for each batch, as in a recipe.", "LIST"),
    "layout": Annotated[
        Literal["transformers", "varlen", "shifted"] | None,
        flag("A batch's keys and shapes. [default: transformers]"),
    ],
    "shuffle": Annotated[bool | None, flag("Shuffle the rows of each epoch. [default: on]")],
    "balance_attention": Annotated[
        bool | None, flag("Order each step's rows for equal attention work. [default: off]")
    ],
    "seed": Annotated[int | None, flag("Decides the order and the masks. [default: 0]", "N")],
    "epochs": _value_flag("Passes over the data, or inf for an endless run. [default: 1]", "N"),
    "steps": Annotated[int | None, flag("The length of the run, in place of --epochs.", "N")],
    "tokens": Annotated[str | None, flag("Its length in positions, such as 1.5B.", "N")],
    "drop_last": Annotated[
        bool | None, flag("Leave out a last batch that is not full. [default: on]")
    ],
    "split": Annotated[str | None, flag("The cache's split. [default: train]", "NAME")],
    "verify_checksums": Annotated[
        bool | None, flag("Check tokens as they are read. [default: on]")
    ],
    "where": Where,
    "sample": _value_flag(
        "Keep this share of the documents, or a table such as '{fraction = 0.1, key = \"id\"}'.",
        "SHARE",
    ),
    "groups": Annotated[str | None, flag("Mix a source for each value of this attribute.", "NAME")],
    "upsample": _value_flag(
        "Repeat documents by this percentile, or a table with options, such as "
        '\'{percentile = "p", tokens = "2T"}\'.',
        "NAME",
    ),
    "attributes_dir": AttributesDir,
    "index_dir": IndexDir,
    "allow_code": Annotated[
        bool | None, switch("--allow-code", "Run the Python code that the recipe names.")
    ],
    "storage_options": StorageOptions,
}


def with_run_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags to a command, whose `**flags` then holds those that were given."""

    @functools.wraps(command)
    def with_given(**arguments: Any) -> None:
        left_out = [name for name in _FLAGS if arguments[name] is None]
        command(**{name: value for name, value in arguments.items() if name not in left_out})

    *own, _ = inspect.signature(command).parameters.values()
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in _FLAGS.items()
    ]
    return with_parameters(with_given, [*own, *added])

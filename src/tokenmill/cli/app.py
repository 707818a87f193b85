"""The `tokenmill` command. Results go to standard output; all else goes to standard error."""

import gc
import importlib
import inspect
import io
import os
import signal
import sys
import warnings
from typing import Annotated

import typer

import tokenmill
from tokenmill.cli.flags import with_flags, with_repeatable_where
from tokenmill.cli.help_pages import PlainCommand
from tokenmill.errors import TokenmillError, TokenmillWarning, for_command_line, printable

# Each command's module and function. A module is imported only when its command is asked for.
COMMANDS = {
    "build": ("making", "build"),
    "prepare": ("preparing", "prepare"),
    "info": ("checking", "info"),
    "verify": ("checking", "verify"),
    "show": ("inspecting", "show"),
    "search": ("inspecting", "search"),
    "plan": ("inspecting", "plan"),
    "seen": ("inspecting", "seen"),
    "report": ("inspecting", "report"),
    "train-tokenizer": ("making", "train_tokenizer"),
    "train-classifier": ("making", "train_classifier"),
    "annotate": ("annotating", "annotate"),
    "copy": ("making", "copy"),
    "dedup": ("making", "dedup"),
    "reorder": ("making", "reorder"),
    "erase": ("erasing", "erase"),
    "import": ("making", "import_"),
    "relocate": ("making", "relocate"),
    "attach-tokenizer": ("making", "attach_tokenizer"),
    "export": ("making", "export"),
}


def create_app(wanted: str = "") -> typer.Typer:
    """The program, with only the `wanted` command if there is one of that name, or else all."""
    app = typer.Typer(
        help="Turn raw text into training batches for language-model pretraining.\n\n"
        "\b\nExample:\n"
        "  tokenmill build data --out caches/web --tokenizer openai-community/gpt2\n"
        "  tokenmill show caches/web --seq-len 1024 --global-batch-size 8",
        epilog="Each command has its own --help.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_own_flags)  # with a callback, Typer keeps a lone command as a subcommand
    for name in [wanted] if wanted in COMMANDS else COMMANDS:
        module, function = COMMANDS[name]
        command = getattr(importlib.import_module(f"tokenmill.cli.{module}"), function)
        add = app.command(name, cls=vars(command).get("command_class", PlainCommand))
        add(with_repeatable_where(with_flags(command)))
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tokenmill {tokenmill.__version__}")
        raise typer.Exit


def _own_flags(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, help="Show the version and exit."),
    ] = False,
) -> None:
    pass


def main() -> None:
    keywords: set[str] = set()  # of the command that runs; messages name these as flags
    warnings.simplefilter("always", TokenmillWarning)
    warnings.formatwarning = lambda text, *_, **__: f"warning: {for_command_line(text, keywords)}\n"
    # A scheduler's SIGTERM gets the same orderly end as Ctrl-C.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # no command multiplies matrices
    # pyarrow would start an idle thread, and workers are forked only from a process without any.
    os.environ.setdefault("JE_ARROW_MALLOC_CONF", "background_thread:false")
    if isinstance(sys.stdout, io.TextIOWrapper):  # escape what its encoding cannot write
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        gc.disable()  # imports make no garbage, so collecting during them only slows the start
        app = create_app(sys.argv[1] if len(sys.argv) > 1 else "")
        gc.freeze()
        gc.enable()
        if command := app.registered_commands[0].callback:
            keywords.update(inspect.signature(command).parameters)
        app(prog_name="tokenmill")
    except TokenmillError as error:
        sys.exit(f"error: {for_command_line(error, keywords)}")
    except OSError as error:
        problem = f"{error.filename}: {error.strerror}." if error.filename else str(error)
        sys.exit(f"error: {printable(problem)}")
    except MemoryError:
        sys.exit("error: Memory ran out. Allow more, or lower --workers or --max-document-bytes.")

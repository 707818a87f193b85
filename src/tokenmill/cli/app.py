"""The `tokenmill` command. Results go to standard output; all else goes to standard error."""

import gc
import importlib
import inspect
import io
import keyword
import os
import signal
import sys
import warnings
from typing import Annotated

import typer

from tokenmill.cli.flags import with_flags, with_repeatable_where
from tokenmill.errors import TokenmillError, TokenmillWarning, for_command_line, printable

# Each command's module here. A command imports what it needs only when it is asked for.
COMMANDS = {
    "build": "making",
    "info": "checking",
    "verify": "checking",
    "show": "inspecting",
    "search": "inspecting",
    "plan": "inspecting",
    "report": "inspecting",
    "train-tokenizer": "making",
    "annotate": "annotating",
    "copy": "making",
    "dedup": "making",
    "reorder": "making",
    "import": "making",
    "export": "making",
}


def create_app(wanted: str = "") -> typer.Typer:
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
    app.callback()(_own_flags)  # also keeps it a group of commands, even of one
    # Setting up a command's flags takes time, so only the one that is asked for is set up.
    for name in [wanted] if wanted in COMMANDS else COMMANDS:
        module = importlib.import_module(f"tokenmill.cli.{COMMANDS[name]}")
        command = getattr(module, name.replace("-", "_") + "_" * keyword.iskeyword(name))
        app.command(name)(with_repeatable_where(with_flags(command)))
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"tokenmill {version('tokenmill')}")
        raise typer.Exit


def _own_flags(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, help="Show the version and exit."),
    ] = False,
) -> None:
    pass


def main() -> None:
    keywords: set[str] = set()  # of the command that runs
    warnings.simplefilter("always", TokenmillWarning)
    warnings.formatwarning = lambda text, *_, **__: f"warning: {for_command_line(text, keywords)}\n"
    # A scheduler's SIGTERM gets the same orderly end as Ctrl-C.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # no command multiplies matrices
    if isinstance(sys.stdout, io.TextIOWrapper):  # what its encoding lacks is spelled out
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        gc.disable()  # what the imports make lives on, so searching it for garbage is wasted
        app = create_app("".join(sys.argv[1:2]))
        gc.freeze()
        gc.enable()
        keywords.update(inspect.signature(app.registered_commands[0].callback or main).parameters)
        app(prog_name="tokenmill")
    except TokenmillError as error:
        sys.exit(f"error: {for_command_line(error, keywords)}")
    except OSError as error:
        problem = f"{error.filename}: {error.strerror}." if error.filename else str(error)
        sys.exit(f"error: {printable(problem)}")
    except MemoryError:
        sys.exit("error: Memory ran out. Allow more, or lower --workers or --max-document-bytes.")

"""How help is laid out: a page for each command, and a page for each annotator."""

import inspect
import re
import textwrap
from collections.abc import Collection, Mapping
from typing import Annotated, Any

import typer
from typer.core import TyperArgument, TyperCommand

from tokenmill.cli.flags import flag_parameters, with_parameters
from tokenmill.cli.help_text import description_of, keyword_helps

_FOR_FILES = {"on", "fields"}
_FOR_JOB_ARRAYS = {"share", "shares"}


class PlainCommand(TyperCommand):
    """A command whose help shows each argument by its name alone. Typer would add a Python type."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        names = (each.metavar if each.required else f"[{each.metavar}]" for each in self.arguments)
        return [*map(str, names), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        if self.arguments:
            with formatter.section("Arguments"):
                formatter.write_dl([(each.metavar, each.help or "") for each in self.arguments])
        flags = [each for each in self.get_params(ctx) if each not in self.arguments]
        with formatter.section("Options"):
            formatter.write_dl([record for each in flags if (record := each.get_help_record(ctx))])

    @property
    def arguments(self) -> list[TyperArgument]:
        return [each for each in self.params if isinstance(each, TyperArgument)]


def annotate_command(annotators: Mapping[str, Any], shared: Collection[str]) -> type[PlainCommand]:
    """A class of command whose help is that of the annotators that are named, if there are any.

    `shared` has the keywords of the command itself.
    """

    class Annotate(PlainCommand):
        def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
            words = dict.fromkeys(word.replace("_", "-") for word in args)
            ctx.meta["annotators"] = [word for word in words if word in annotators]
            return super().parse_args(ctx, args)

        def get_help(self, ctx: Any) -> str:
            helps = []
            for name in ctx.meta.get("annotators", ()):
                page, usage = self.page(name), f"annotate CACHE... {name}"
                context = page.make_context(usage, [], ctx.parent, resilient_parsing=True)
                helps.append(page.get_help(context))
            return "\n\n".join(helps) or super().get_help(ctx)

        def format_epilog(self, ctx: Any, formatter: Any) -> None:
            with formatter.section("Annotators"):
                formatter.write_dl([(name, _summary(each)) for name, each in annotators.items()])
            formatter.write_paragraph()
            formatter.write_text(
                "To have an annotator's flags described, put its name before --help."
            )

        def page(self, name: str) -> Any:
            return _annotator_page(name, annotators[name], shared, self.help or "")

    return Annotate


def _summary(annotator: Any) -> str:
    """What an annotator does, and the names of its flags."""
    keywords = [each.name for each in flag_parameters(annotator) if each.kind is each.KEYWORD_ONLY]
    flags = " ".join(f"--{name.replace('_', '-')}" for name in keywords)
    # Wrapped here, since Typer would break a line in the middle of a flag.
    text = f"{description_of(annotator).splitlines()[0]} {flags}"
    return "\b\n" + textwrap.fill(text, 58, break_on_hyphens=False)


def _annotator_page(name: str, annotator: Any, shared: Collection[str], general: str) -> Any:
    """A command that only has an annotator's help. Its examples are taken from `general`."""

    def command() -> None:
        pass

    own = [
        each if each.kind is each.KEYWORD_ONLY else _argument(annotator, each)
        for each in flag_parameters(annotator)
    ]
    text = description_of(annotator)
    if examples := re.findall(rf"^ *(tokenmill annotate .* {name}(?: .*)?)$", general, re.M):
        text += "\n\n\b\nExamples:\n" + textwrap.indent("\n".join(examples), "  ")
    left_out = _FOR_FILES if annotator.runs_in_arrays else _FOR_FILES | _FOR_JOB_ARRAYS
    flags = ", ".join(f"--{key.replace('_', '-')}" for key in shared if key not in left_out)
    epilog = f"It also takes these flags, which the help of annotate describes: {flags}."
    # Wrapped here, since Typer would break a line in the middle of a flag.
    epilog = "\b\n" + textwrap.fill(epilog, 76, break_on_hyphens=False)

    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(cls=PlainCommand, help=text, epilog=epilog)(with_parameters(command, own))
    return typer.main.get_command(app)


def _argument(annotator: Any, parameter: inspect.Parameter) -> inspect.Parameter:
    """An annotator's first parameter, which is given by the words after its name."""
    help = keyword_helps(annotator).get(parameter.name)
    argument = typer.Argument(metavar=parameter.name.upper(), help=help)
    default = parameter.empty if parameter.default is parameter.empty else None
    return parameter.replace(annotation=Annotated[str | None, argument], default=default)

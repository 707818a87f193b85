"""Write the pages of docs/reference from the command's help and the package's docstrings.

Run `python scripts/reference.py` after changing either. A test checks that the pages are current.
"""

import re
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path

import griffe
import recipe_keys
import typer

from tokenmill.cli.app import create_app
from tokenmill.prepare.annotators.names import ANNOTATORS

ROOT = Path(__file__).parents[1]
NOTICE = "<!-- Written by `python scripts/reference.py`. Edit the source, and run that again. -->"
# Classes whose documented members are public. Those of the others are for tokenmill itself.
WITH_MEMBERS = {"Annotator", "Cache", "DataLoader", "Loader", "Objective", "Packing", "Rows"}
WITH_MEMBERS |= {"SourceLosses", "Stream"}
PRIVATE_MEMBERS = {"fit_to", "rank_key"}
# Classes that a user is given, or derives from, and never calls.
NOT_CALLED = {"Annotator", "Cache", "DataLoader", "Objective", "Packing", "Rows"}
NOT_CALLED |= {"TokenmillError", "TokenmillWarning"}


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    """A Markdown table, or nothing if there are no rows."""
    lines = ["| " + " | ".join(map(cell, row)) + " |" for row in rows]
    top = ["| " + " | ".join(header) + " |", "|" + "---|" * len(header)]
    return "\n".join(top + lines) if lines else ""


def cell(text: str) -> str:
    return " ".join(text.split()).replace("|", r"\|")


def commands_page() -> Iterator[str]:
    commands = typer.main.get_command(create_app()).commands
    yield "# Commands"
    yield (
        "`tokenmill COMMAND --help` prints each of these sections, and `tokenmill --version` "
        "prints the version. Results go to standard output, and all else to standard error."
    )
    summaries = ((name, each.help.partition("\n")[0]) for name, each in commands.items())
    yield table(["Command", "Purpose"], ([f"[`{n}`](#{n})", text] for n, text in summaries))
    for name, command in commands.items():
        yield f"## {name}"
        yield from command_section(name, command)
        if name == "annotate":
            for annotator in ANNOTATORS:
                yield f"### {annotator}"
                yield from command_section(f"{name} CACHE... {annotator}", command.page(annotator))


def command_section(words: str, command) -> Iterator[str]:
    context = command.make_context(words, [], resilient_parsing=True)
    yield f"`tokenmill {words} {' '.join(command.collect_usage_pieces(context))}`"
    text, _, examples = command.help.partition("\b\n")
    yield marked_up(text.strip())
    if examples:
        # As `shell`, since the blocks that are marked `sh` are run by the tests.
        lines = textwrap.dedent(examples.partition("\n")[2])
        yield f"```shell\n{lines}\n```"
    rows = ([f"`{each.metavar}`", marked_up(each.help)] for each in command.arguments)
    yield table(["Argument", "Meaning"], rows)
    flags = [each for each in command.params if each not in command.arguments and not each.hidden]
    yield table(["Flag", "Meaning", "Default"], (flag_row(each, context) for each in flags))
    yield marked_up((command.epilog or "").removeprefix("\b\n"))


def flag_row(flag, context) -> list[str]:
    text, _, default = flag.help.removesuffix("]").partition(" [default: ")
    text = marked_up(text if default else flag.help)
    if choices := re.search(r"[\w.-]+(\|[\w.-]+)+", flag.get_help_record(context)[0]):
        text += f" One of `{choices[0].replace('|', '`, `')}`."
    if flag.required:
        default = "required"
    elif flag.is_flag and flag.default is True:
        default = "on"
    elif not flag.is_flag and flag.default is not None:
        default = f"`{flag.default}`"
    value = "" if flag.is_flag else f" {flag.metavar or 'NAME'}"
    return [", ".join(f"`{n}{value}`" for n in (*flag.opts, *flag.secondary_opts)), text, default]


def marked_up(text: str) -> str:
    """Plain help as Markdown: flags, and what would be taken for HTML, become code."""
    return re.sub(r"(?<![\w-])--[a-z][\w-]*|<[^<>\s]+>", r"`\g<0>`", text)


def api_page() -> Iterator[str]:
    """The outline, with each line `::: tokenmill.NAME` replaced by that name's entry."""
    # The source is read and not imported, so no trainer needs to be installed.
    package = griffe.load(
        "tokenmill", search_paths=[ROOT / "src"], docstring_parser="google", allow_inspection=False
    )
    for block in (ROOT / "scripts/api_outline.md").read_text().strip().split("\n\n"):
        if not block.startswith("::: "):
            yield block
            continue
        path = block.removeprefix("::: tokenmill.")
        found = package[path]
        yield f"### {path}"
        yield from entry(f"tokenmill.{path}", found)
        if found.name in WITH_MEMBERS:
            for name, member in found.all_members.items():
                if member.docstring and not name.startswith("_") and name not in PRIVATE_MEMBERS:
                    yield f"#### {found.name}.{name}"
                    yield from entry(name, member)


def entry(name: str, found) -> Iterator[str]:
    if found.is_function or (found.is_class and found.name not in NOT_CALLED):
        # As `py`, since the blocks that are marked `python` are run by the tests.
        yield f"```py\n{signature(name, found)}\n```"
    elif found.is_attribute and found.annotation:
        yield f"```py\n{name}: {found.annotation}\n```"
    for section in found.docstring.parse(warnings=False) if found.docstring else ():
        if isinstance(section.value, str):
            yield section.value
        else:
            header = "Attribute" if section.kind.value == "attributes" else "Parameter"
            rows = ([f"`{each.name}`", each.description] for each in section.value)
            yield table([header, "Meaning"], rows)


def signature(name: str, found) -> str:
    parts = []
    for each in found.parameters:
        kind = each.kind.value
        if each.name == "self" or each.name.startswith("_"):
            continue
        if kind == "keyword-only" and not any(part.startswith("*") for part in parts):
            parts.append("*")
        stars = {"variadic positional": "*", "variadic keyword": "**"}.get(kind, "")
        annotation = f": {each.annotation}" if each.annotation and not stars else ""
        default = f" = {each.default}" if each.default is not None and not stars else ""
        parts.append(f"{stars}{each.name}{annotation}{default}")
    result = f" -> {found.returns}" if found.is_function and found.returns else ""
    line = f"{name}({', '.join(parts)}){result}"
    if len(line) <= 100:
        return line
    return f"{name}(\n" + "".join(f"    {part},\n" for part in parts) + f"){result}"


PAGES = {"commands.md": commands_page, "api.md": api_page}
PAGES["recipe-keys.md"] = lambda: recipe_keys.page(table)


def pages() -> dict[Path, str]:
    """The text that each page should have."""
    return {
        ROOT / "docs/reference" / name: "\n\n".join([NOTICE, *filter(None, blocks())]) + "\n"
        for name, blocks in PAGES.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")

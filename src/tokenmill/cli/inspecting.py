"""The commands that look at a run: `plan`, `report`, `seen`, `show` and `search`."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from tokenmill.cli.flags import Json, flag, switch
from tokenmill.cli.run_flags import Colour, Target, with_run_flags
from tokenmill.errors import TokenmillError, counted, printable, whole_number

_State = Annotated[Path | None, flag("A loader's state as JSON: resume the run from it.", "FILE")]


@with_run_flags
def plan(
    target: Target,
    state: _State = None,
    as_json: Json = False,
    compare: Annotated[
        bool,
        switch(
            "--compare/--no-compare", "Compare the packings, with an index for each. [default: on]"
        ),
    ] = True,
    colour: Colour = None,
    **flags: Any,
) -> None:
    """Count a run's steps, tokens, padding and epochs.

    The figures are exact, except a stage's share of tokens in long pieces, which is sampled. This
    also builds the indexes that the run needs. Flags replace a recipe's keys, but --where adds to
    its conditions.

    In the JSON, "run" has the totals, "sources" each source's run and epoch, "stages" the same for
    each stage, and "packings" one epoch under each packing. An endless run has null for its totals.

    \b
    Examples:
      tokenmill plan run.toml
      tokenmill plan caches/web --seq-len 2048 --global-batch-size 512 --json
    """
    from tokenmill.report.plan import make_plan
    from tokenmill.report.plan_text import plan_lines
    from tokenmill.report.target import InspectedRun
    from tokenmill.report.terminal import Terminal

    plan = make_plan(InspectedRun(target, flags, state, resumes=True), compare=compare)
    if as_json:
        print(json.dumps(dataclasses.asdict(plan), indent=2))
    else:
        print("\n".join(plan_lines(plan, Terminal(colour))))


@with_run_flags
def report(
    target: Target,
    out: Annotated[
        Path, flag("The file to write. One that ends in .md gets only the data card.", "FILE")
    ] = Path("report.html"),
    largest: Annotated[
        str | None, flag("List the most served values of an attribute or an SQL expression.", "SQL")
    ] = None,
    top: Annotated[int, flag("How many of those values to list.", "N")] = 20,
    show_text: Annotated[
        bool, switch("--show-text", "Add samples of the text, file names and string attributes.")
    ] = False,
    state: _State = None,
    **flags: Any,
) -> None:
    """Picture a run in one HTML file, or write its data card.

    The page works offline, and holds nothing of the corpus's text unless you ask. Flags replace a
    recipe's keys.

    \b
    Examples:
      tokenmill report run.toml --out report.html
      tokenmill report run.toml --state state.json --largest domain --out card.md
    """
    from tokenmill.report.card import as_markdown, data_card
    from tokenmill.report.page import write_report
    from tokenmill.report.target import InspectedRun

    is_markdown = out.suffix.lower() == ".md"
    if is_markdown and out.is_file() and not out.read_bytes().startswith(as_markdown([]).encode()):
        raise TokenmillError(f"{out} exists, and is not a data card. Name another file with --out.")
    if out.exists() and out.suffix.lower() not in (".html", ".htm", ".md"):
        raise TokenmillError(f"{out} exists, and is not a page. Name an .html file with --out.")
    inspected = InspectedRun(target, flags, state, resumes=True)
    card = data_card(inspected, largest, whole_number("--top", top, least=1))
    if is_markdown:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(as_markdown(card), encoding="utf-8", newline="\n")
    else:
        write_report(inspected, out, card, show_text=show_text)
    print(printable(str(out)))


@with_run_flags
def seen(
    target: Target,
    out: Annotated[str, flag("The Parquet file or URL to write.", "FILE")] = "seen.parquet",
    before: Annotated[
        int | None, flag("Count only the steps before this one. [default: the state's]", "STEP")
    ] = None,
    state: Annotated[
        Path | None, flag("A loader's state as JSON: list what that run saw.", "FILE")
    ] = None,
    attributes: Annotated[
        list[str] | None, flag("An attribute to add as a column. May be repeated.", "NAME")
    ] = None,
    **flags: Any,
) -> None:
    """List the documents that a run has served, as Parquet.

    Each has its source, tokens served, first step and origin. No batch is read. Flags replace a
    recipe's keys.

    \b
    Examples:
      tokenmill seen run.toml --before 81000 --attributes url --out seen.parquet
      tokenmill seen run.toml --state state.json
    """
    from tokenmill.load.run.seen_table import SeenTable
    from tokenmill.report.target import InspectedRun

    inspected = InspectedRun(target, flags, state)
    before = inspected.saved_step if before is None else before
    table = SeenTable(inspected.run, before, attributes or ())
    rows, tokens = table.write(out, inspected.recipe.storage_options)
    print(printable(f"{out} lists {counted(rows, 'document')} and {counted(tokens, 'token')}."))


def _rows(text: str) -> list[int]:
    """The numbers in a list such as 0,8-11."""
    rows: set[int] = set()
    for part in text.split(","):
        found = re.fullmatch(r"(\d{1,6})(?:-(\d{1,6}))?", part.strip())
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not span:
            raise BadParameter("it must be rows of the global batch, such as 3 or 0,8-11.")
        rows.update(span)
    return sorted(rows)


@with_run_flags
def show(
    target: Target,
    step: Annotated[int | None, flag("The step whose batch to show.", "N")] = None,
    rows: Annotated[
        Any, Option(parser=_rows, metavar="LIST", help="Only these rows of it, such as 0,8-11.")
    ] = None,
    state: Annotated[
        Path | None, flag("A loader's state as JSON: show what that run saw.", "FILE")
    ] = None,
    document: Annotated[int | None, flag("A document, by its number.", "N")] = None,
    file: Annotated[str | None, flag("The source file of a document.", "NAME")] = None,
    record: Annotated[int | None, flag("Its line or row there, from 1. [default: 1]", "N")] = None,
    cluster: Annotated[int | None, flag("A cluster of near-duplicates, side by side.", "N")] = None,
    name: Annotated[str | None, flag("The name that annotate gave the clusters.", "NAME")] = None,
    source: Annotated[str | None, flag("The document's source in a mixture.", "NAME")] = None,
    before: Annotated[int | None, flag("List only the uses before this step.", "STEP")] = None,
    spans: Annotated[
        str | None, flag("Mark only this attribute's spans, as in NAME or NAME>=0.5.", "NAME")
    ] = None,
    full: Annotated[bool, switch("--full", "Shorten nothing.")] = False,
    ids: Annotated[bool, switch("--ids", "Show ids in place of text.")] = False,
    colour: Colour = None,
    **flags: Any,
) -> None:
    """Show a step's batch, or where a document is used.

    Flags replace a recipe's keys. Steps, rows and documents count from 0, and rows count through
    the global batch.

    \b
    Examples:
      tokenmill show run.toml --step 120 --rows 0-3
      tokenmill show run.toml --state state.json --step 81344
      tokenmill show run.toml --file part-0.jsonl --record 42
      tokenmill show caches/web --cluster 85
    """
    from tokenmill.report.show import ShowCommand
    from tokenmill.report.target import InspectedRun

    of_step = step is not None or rows is not None
    if sum([of_step, document is not None, file is not None, cluster is not None]) > 1:
        raise TokenmillError(
            "Ask for one thing: --step and --rows, --document, --file, or --cluster."
        )
    if record is not None and file is None:
        raise TokenmillError("--record counts within a source file. Name it with --file.")
    if name is not None and cluster is None:
        raise TokenmillError("--name goes with --cluster.")
    needs_document = before is not None or (source is not None and cluster is None)
    if needs_document and document is None and file is None:
        raise TokenmillError("--source and --before go with --document or --file.")
    if spans is not None and (ids or (document is None and file is None)):
        raise TokenmillError("--spans goes with --document or --file, and not with --ids.")
    if document is not None:
        whole_number("--document", document, least=0)
    inspected = InspectedRun(target, flags, state)
    show = ShowCommand(inspected, full=full, ids=ids, colour=colour, spans=spans)
    if cluster is not None:
        print("\n".join(show.cluster(cluster, source, name)))
    elif file is not None:
        print("\n".join(show.record(file, 1 if record is None else record, source, before)))
    elif document is None and (of_step or inspected.has_run):
        print("\n".join(show.step(step, rows)))
    else:
        print("\n".join(show.document(document, source, before)))


@with_run_flags
def search(
    target: Target,
    phrase: Annotated[str, Argument(metavar="PHRASE", help="The exact text to find.")],
    limit: Annotated[int, flag("Stop after this many hits.", "N")] = 1000,
    context: Annotated[int, flag("Tokens to show on either side.", "N")] = 16,
    state: Annotated[
        Path | None, flag("A loader's state as JSON: list the steps that that run saw.", "FILE")
    ] = None,
    source: Annotated[str | None, flag("Search only this source of a mixture.", "NAME")] = None,
    before: Annotated[int | None, flag("List only the uses before this step.", "STEP")] = None,
    full: Annotated[bool, switch("--full", "List every step of each hit.")] = False,
    workers: Annotated[int | None, flag("How many processes to use.", "N")] = None,
    executor: Annotated[Literal["local", "ray"], flag("Run on this machine, or on Ray.")] = "local",
    ray_address: Annotated[str | None, flag("The Ray cluster.", "ADDRESS")] = None,
    progress: Annotated[bool, switch("--progress/--no-progress", "Show progress.")] = True,
    as_json: Json = False,
    colour: Colour = None,
    **flags: Any,
) -> None:
    """Find a phrase, and the steps that train on it.

    It is found wherever the token boundaries fall, with no index. Case and spacing count. Flags
    replace a recipe's keys. The JSON has "hits", "splits_not_searched", and "complete", which is
    false if --limit cut the hits short.

    \b
    Examples:
      tokenmill search run.toml "To be, or not to be"
      tokenmill search run.toml "canary GUID" --state state.json --json
      tokenmill search caches/web -- "--force"
    """
    from tokenmill.report.hits import SearchCommand
    from tokenmill.report.target import InspectedRun
    from tokenmill.report.terminal import Terminal

    whole_number("--context", context, least=0)
    command = SearchCommand(
        InspectedRun(target, flags, state),
        phrase,
        source=source,
        before=before if before is None else whole_number("--before", before, least=0),
        limit=whole_number("--limit", limit, least=1),
        workers=workers,
        executor=executor,
        ray_address=ray_address,
        progress=progress,
    )
    if as_json:
        print(json.dumps(command.as_json(), indent=2))
    else:
        print("\n".join(command.lines(Terminal(colour), context=context, full=full)))

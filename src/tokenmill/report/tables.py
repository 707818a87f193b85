"""A plan in words and tables of text, whose first rows are headings."""

from collections.abc import Iterator

from tokenmill.errors import counted
from tokenmill.load.packing.packer import Counts
from tokenmill.report.passages import one_line
from tokenmill.report.plan import RunPlan, RunTotals
from tokenmill.report.terminal import Terminal

_COUNTS = ["rows", "tokens", "padding", "padded", "cut documents", "discarded"]


def plan_lines(plan: RunPlan, terminal: Terminal) -> Iterator[str]:
    yield terminal.paint(headline(plan), "bold")
    yield ""
    scope = "One epoch of each source" if plan.run is None else "The whole run"
    yield f"{scope}, packed by {plan.packing}"
    yield from terminal.table(source_table(plan))
    yield from notes(plan)
    if plan.packings:
        yield ""
        yield "Packings at this length, over one epoch of each source"
        own = 1 + list(plan.packings).index(plan.packing)
        yield from terminal.table(packing_table(plan), strong=own)


def headline(plan: RunPlan) -> str:
    length = "Endless steps" if plan.steps is None else counted(plan.steps, "step")
    (_, first), *later = plan.global_batch_size.items()
    ramp = "".join(f", then {counted(size, 'row')} from step {step:,}" for step, size in later)
    return f"{length} of {counted(first, 'row')} of {plan.seq_len:,} tokens{ramp}"


def source_table(plan: RunPlan) -> list[list[str]]:
    """Of the whole run, or of one epoch if it is endless."""
    if plan.run is None:
        rows = [[one_line(name), *_cells(source.epoch)] for name, source in plan.sources.items()]
        return _with_scored([["source", *_COUNTS], *rows], plan)
    table = [["source", "epochs", "share", *_COUNTS]]
    for name, source in plan.sources.items():
        if source.run and source.epochs is not None:
            share = percent(source.run.tokens, plan.run.tokens)
            table.append([one_line(name), _epochs(source.epochs), share, *_cells(source.run)])
    if [_cells(plan.run)] != [row[3:] for row in table[1:]]:
        table.append(["total", "", "", *_cells(plan.run)])
    return _with_scored(table, plan)


def _with_scored(table: list[list[str]], plan: RunPlan) -> list[list[str]]:
    """If any source has a loss mask, the table with scored tokens beside tokens."""
    sources = plan.sources.values()
    if all(source.scored_tokens is None for source in sources):
        return table
    counts = [
        (source.run or source.epoch).tokens
        if source.scored_tokens is None
        else source.scored_tokens
        for source in sources
    ]
    cells, at = (
        ["scored", *(f"{n:,}" for n in (*counts, sum(counts)))],
        table[0].index("tokens") + 1,
    )
    return [[*row[:at], cell, *row[at:]] for row, cell in zip(table, cells, strict=False)]


def packing_table(plan: RunPlan) -> list[list[str]]:
    rows = [[name, *_cells(one), f"{one.added_tokens:,}"] for name, one in plan.packings.items()]
    return [["packing", *_COUNTS, "added"], *rows]


def notes(plan: RunPlan) -> list[str]:
    found = [
        f"Rows cut {counted(source.epoch.cut_documents, 'conversation')} of {one_line(name)}, out "
        f"of {source.documents:,}, so some answers will lack their prompts. best_fit cuts only "
        "those that are longer than a row."
        for name, source in plan.sources.items()
        if source.scored_tokens is not None and source.epoch.cut_documents
    ]
    if plan.left_out_rows:
        found.append(
            f"The last batch is not full, so {counted(plan.left_out_rows, 'row')} with "
            f"{counted(plan.left_out_tokens, 'token')} would be left out. "
            "drop_last = false pads it."
        )
    return found


def percent(part: float, whole: float) -> str:
    """It never rounds something to nothing."""
    return "<0.1%" if 0 < part < whole / 2000 else f"{part / whole:.1%}"


def _epochs(epochs: float) -> str:
    return f"{epochs:,.3f}" if epochs >= 0.001 else f"{epochs:.2g}"


def _cells(counts: Counts | RunTotals) -> list[str]:
    return [
        f"{counts.rows:,}",
        f"{counts.tokens:,}",
        f"{counts.padding:,}",
        percent(counts.padding, max(counts.tokens + counts.padding, 1)),
        f"{counts.cut_documents:,}",
        f"{counts.discarded_tokens:,}",
    ]

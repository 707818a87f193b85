"""A plan as sentences and tables of text. A table's first row is its heading."""

from collections.abc import Iterator

from tokenmill.errors import counted
from tokenmill.load.packing.packer import Counts
from tokenmill.report.passages import one_line
from tokenmill.report.plan import RunPlan, RunTotals, StagePlan
from tokenmill.report.terminal import Terminal

_COUNTS = ["rows", "tokens", "padding", "padded", "cut documents", "discarded"]


def plan_lines(plan: RunPlan, terminal: Terminal) -> Iterator[str]:
    yield terminal.paint(headline(plan), "bold")
    if staged := len(plan.stages) > 1:
        for number, stage in enumerate(plan.stages, 1):
            yield from ("", stage_headline(number, stage))
            yield from terminal.table(source_table(stage, scored=True))
            yield from _group_lines(stage, terminal)
            yield from views(stage)
            yield long_pieces(stage)
    if plan.run or not staged:
        scope = "One epoch of each source" if plan.run is None else "The whole run"
        yield from ("", scope if staged else f"{scope}, packed by {plan.packing}")
        yield from terminal.table(source_table(plan))
        yield from _group_lines(plan, terminal)
    if not staged:
        yield from views(plan.stages[0])
    yield from notes(plan)
    if plan.saved_step is not None:
        yield from ("", f"Before the saved step, {plan.saved_step:,}")
        yield from terminal.table(progress_table(plan))
    if plan.packings:
        length = "the first stage's length" if staged else "this length"
        yield from ("", f"Packings at {length}, over one epoch of each source")
        own = 1 + list(plan.packings).index(plan.packing)
        yield from terminal.table(packing_table(plan), strong=own)


def headline(plan: RunPlan) -> str:
    if len(plan.stages) > 1:
        return f"{_length(plan.steps)} in {len(plan.stages)} stages"
    return _shape(plan.stages[0])


def stage_headline(number: int, stage: StagePlan) -> str:
    start = f"Stage {number}, from step {stage.first_step:,}"
    epoch = " (one epoch of each source is counted)" if stage.steps is None else ""
    return f"{start}: {_shape(stage)}, packed by {stage.packing}{epoch}"


def views(stage: StagePlan) -> Iterator[str]:
    for name, source in stage.sources.items():
        if source.view:
            copies = source.documents / source.distinct_documents
            repeats = f", in {copies:.2f} copies each on average" if copies > 1 else ""
            yield (
                f"{one_line(name)} is {one_line(source.view)}: "
                f"{counted(source.distinct_documents, 'document')} of the cache's "
                f"{source.cache_documents:,}{repeats}, "
                f"with {counted(source.stored_tokens, 'token')}"
            )


def long_pieces(stage: StagePlan) -> str:
    shares = (f"{percent(share, 1)} over {length:,}" for length, share in stage.long_pieces.items())
    return f"Tokens in long pieces: {', '.join(shares)}"


def progress_table(plan: RunPlan) -> list[list[str]]:
    table = [["source", "epochs", "tokens", "to come"]]
    for name, done in plan.before_saved_step.items():
        whole = plan.sources[name].run
        left = "endless" if whole is None else f"{whole.tokens - done.tokens:,}"
        table.append([one_line(name), _epochs(done.epochs), f"{done.tokens:,}", left])
    return table


def source_table(plan: RunPlan | StagePlan, *, scored: bool = False) -> list[list[str]]:
    """Each source's figures in a run or a stage, or in one epoch if that is endless.

    With `scored`, or if a source has a loss mask, there is a column of scored tokens.
    """
    scored = scored or any(each.scored_tokens is not None for each in plan.sources.values())
    if plan.run is None:
        rows = [[one_line(name), *_cells(source.epoch)] for name, source in plan.sources.items()]
        table = [["source", *_COUNTS], *rows]
        return _with_scored(table, plan) if scored else table
    table = [["source", "epochs", "share", *_COUNTS]]
    for name, source in plan.sources.items():
        if source.run and source.epochs is not None:
            share = percent(source.run.tokens, plan.run.tokens)
            table.append([one_line(name), _epochs(source.epochs), share, *_cells(source.run)])
    if [_cells(plan.run)] != [row[3:] for row in table[1:]]:
        table.append(["total", "", "", *_cells(plan.run)])
    return _with_scored(table, plan) if scored else table


def group_table(plan: RunPlan | StagePlan) -> list[list[str]]:
    """Both levels of nested mixtures: the size, weight and repeats of each. Empty if none is."""
    if not plan.groups:
        return []
    table = [["name", "documents", "size in tokens", "share", "of its mixture", "epochs"]]
    every = plan.sources | plan.groups
    for name in sorted(every, key=lambda name: name.split("/")):
        each, cells = every[name], ["", "", ""]
        if plan.run and each.run and each.epochs is not None:
            outer = max((n for n in plan.groups if name.startswith(f"{n}/")), key=len, default=None)
            within = plan.groups[outer].run if outer else None
            cells = [
                percent(each.run.tokens, plan.run.tokens),
                percent(each.run.tokens, within.tokens or 1) if within else "",
                _epochs(each.epochs),
            ]
        table.append([one_line(name), f"{each.documents:,}", f"{each.stored_tokens:,}", *cells])
    return table


def _group_lines(plan: RunPlan | StagePlan, terminal: Terminal) -> Iterator[str]:
    if table := group_table(plan):
        yield ""
        yield from terminal.table(table)


def _with_scored(table: list[list[str]], plan: RunPlan | StagePlan) -> list[list[str]]:
    counts = [source.targets for source in plan.sources.values()]
    cells = ["scored", *(f"{count:,}" for count in (*counts, sum(counts)))]
    at = table[0].index("tokens") + 1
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
    for each in plan.exclusions:
        when = " and ".join(step_range(first, stop) for first, stop in each.steps) or "at no step"
        sources = one_line(", ".join(each.sources))
        found.append(
            f"Excluded from {sources}, {when}: {counted(each.documents, 'document')} "
            f"with {counted(each.stored_tokens, 'token')}. The counts include their places."
        )
    for gone in plan.erased:
        found.append(
            f"Erased from {one_line(gone.source)}: {counted(gone.documents, 'document')} with "
            f"{counted(gone.stored_tokens, 'token')}. The counts include their places, which hold "
            "padding."
        )
    if plan.left_out_rows:
        found.append(
            f"The last batch is not full, so {counted(plan.left_out_rows, 'row')} with "
            f"{counted(plan.left_out_tokens, 'token')} would be left out. "
            "drop_last = false pads it."
        )
    return found


def percent(part: float, whole: float) -> str:
    """A percentage with one decimal. A tiny share is "<0.1%", and never zero."""
    return "<0.1%" if 0 < part < whole / 2000 else f"{part / whole:.1%}"


def step_range(first: int, stop: int | None) -> str:
    return f"from step {first:,} on" if stop is None else f"from step {first:,} to {stop - 1:,}"


def _length(steps: int | None) -> str:
    return "Endless steps" if steps is None else counted(steps, "step")


def _shape(stage: StagePlan) -> str:
    (_, first), *later = stage.global_batch_size.items()
    ramp = "".join(
        f", then {counted(size, 'row')} from step {stage.first_step + step:,}"
        for step, size in later
    )
    if len(later) > 4:
        step, size = later[-1]
        last = f"{counted(size, 'row')} from step {stage.first_step + step:,}"
        ramp = f", changing {len(later):,} times to {last}"
    inputs = f" ({stage.input_len:,} as inputs)" if stage.input_len != stage.seq_len else ""
    rows = f"{counted(first, 'row')} of {stage.seq_len:,} tokens{inputs}"
    return f"{_length(stage.steps)} of {rows}{ramp}"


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

"""The report: one HTML file with no script, which asks the network for nothing.

It is made for passing on, so it gets the corpus's text, file names and strings only on request.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2

from tokenmill.errors import counted
from tokenmill.load.choices import describe, serialize
from tokenmill.load.packing.packer import Packer
from tokenmill.report import figures, measures, plan_text
from tokenmill.report.attributes import AttributeSummary, shown, summarize_attributes
from tokenmill.report.card import Section
from tokenmill.report.passages import DecodedBatch, TokenDecoder, decode_batch, one_line
from tokenmill.report.plan import RunPlan, make_plan, rival_packers
from tokenmill.report.removals import removals
from tokenmill.report.target import InspectedRun

_PICTURED_ROWS = 24
_SAMPLE_ROWS = 4
_PASSAGE_TOKENS = 96
_ROW_PASSAGES = 32


def write_report(
    inspected: InspectedRun, out: Path, card: Sequence[Section], *, show_text: bool
) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tokenmill.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "counted": counted,
        "number": "{:,}".format,
        "one_line": one_line,
        "percent": plan_text.percent,
        "shown": shown,
        "colour": figures.colour,
    }
    with figures.style():
        page = environment.get_template("page.html").render(_facts(inspected, show_text), card=card)
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(page, encoding="utf-8")


def _facts(inspected: InspectedRun, show_text: bool) -> dict[str, Any]:
    plan, run = make_plan(inspected), inspected.run
    lengths = [measures.lengths(cache) for cache in inspected.by_label.values()]
    largest = max(run.stages[0].sources, key=lambda name: run.source(name).packer.num_rows)
    size = run.source(largest).packer.num_rows
    rows = {name: _pictured(packers) for name, packers in rival_packers(inspected)}
    mixing = measures.own_mixing(run, largest), measures.buffer_mixing(size)
    drops = {label: measures.drops(cache) for label, cache in inspected.by_label.items()}
    has_sources = inspected.has_sources
    skipped = []
    for cache in inspected.by_label.values():
        skipped += [bad for part in cache.parts for bad in part.manifest.skipped][:3]
    return {
        "name": inspected.name,
        "plan": plan,
        "settings": _settings(inspected, plan),
        "headline": plan_text.headline(plan),
        "notes": plan_text.notes(plan),
        "source_table": plan_text.source_table(plan),
        "group_table": plan_text.group_table(plan),
        "stages": [
            (
                plan_text.stage_headline(n, s),
                plan_text.source_table(s, scored=True),
                plan_text.long_pieces(s),
            )
            for n, s in enumerate(plan.stages, 1)
        ],
        "stage_figure": len(plan.stages) > 1 and figures.stages(plan),
        "progress_table": plan_text.progress_table(plan),
        "packing_table": plan_text.packing_table(plan),
        "longest": max(source.longest for source in lengths),
        "largest": largest,
        "histogram": figures.length_histogram(lengths, plan.seq_len),
        "packed_rows": figures.packed_rows(rows, plan.seq_len),
        "shuffle": figures.shuffle_quality(*mixing, size),
        "mixture": has_sources and figures.mixture_over_time(measures.history(inspected)),
        "drops": drops,
        "attributes": [
            (
                label if has_sources else None,
                cache,
                summary if show_text else _without_strings(summary),
            )
            for label, cache in inspected.by_label.items()
            for summary in summarize_attributes(cache)
        ],
        "removals": list(removals(inspected, with_samples=show_text)),
        "most_dropped": max((d.number / d.whole for ds in drops.values() for d in ds), default=0),
        "skipped": skipped if show_text else [],
        "batches": _samples(inspected) if show_text else [],
        "most_passages": _ROW_PASSAGES,
    }


def _without_strings(summary: AttributeSummary) -> AttributeSummary:
    commonest = [share for share in summary.commonest if not isinstance(share.value, str)]
    return replace(summary, commonest=commonest)


def _settings(inspected: InspectedRun, plan: RunPlan) -> dict[str, object]:
    settings = inspected.run.configs[0]
    shuffle = settings.shuffle
    return {
        "packing": plan.packing,
        "transforms": ", ".join(map(describe, settings.transforms)) or "none",
        "objective": describe(settings.objective),
        "layout": settings.layout,
        "shuffle": str(shuffle).lower() if isinstance(shuffle, bool) else serialize(shuffle),
        "seed": settings.seed,
    } | {
        one_line(f"view of {label}"): one_line(str(cache))
        for label, cache in inspected.by_label.items()
        if cache.steps
    }


def _pictured(packers: dict[str | None, Packer]) -> list[list[int]]:
    """The widths of the pieces in the rows to draw. Each source has about its share of them."""
    total = sum(packer.num_rows for packer in packers.values())
    rows: list[list[int]] = []
    passed = 0
    for packer in packers.values():
        passed += packer.num_rows
        if count := min(_PICTURED_ROWS, total) * passed // total - len(rows):
            rows += measures.sample_rows(packer, count)
    return rows


def _samples(inspected: InspectedRun) -> list[DecodedBatch]:
    run, decoder = inspected.run, TokenDecoder(inspected.caches.values())
    steps = {0, 1, 2} if run.steps is None else {0, run.steps // 2, run.steps - 1}
    steps |= {stage.first_step for stage in run.stages}
    return [
        decode_batch(
            inspected,
            step,
            range(min(run.schedule.batch_size(step), _SAMPLE_ROWS)),
            decoder,
            _PASSAGE_TOKENS,
        )
        for step in sorted(steps)
    ]

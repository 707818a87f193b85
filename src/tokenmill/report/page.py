"""The report: one HTML file with no script, which asks the network for nothing."""

from pathlib import Path
from typing import Any

import jinja2

from tokenmill.cache.reader import reader_of
from tokenmill.errors import counted
from tokenmill.load.packing.packer import Packer, spelled
from tokenmill.report import figures, measures, tables
from tokenmill.report.plan import Plan, make_plan, name_of, rival_packers
from tokenmill.report.spelling import Speller
from tokenmill.report.subject import Subject
from tokenmill.report.views import BatchView, one_line, view_batch

_PICTURED_ROWS = 24
_SAMPLE_ROWS = 4
_PASSAGE_TOKENS = 96


def write_report(subject: Subject, out: Path) -> None:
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
        "percent": tables.percent,
        "colour": figures.colour,
    }
    with figures.style():
        page = environment.get_template("page.html").render(_facts(subject))
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(page, encoding="utf-8")


def _facts(subject: Subject) -> dict[str, Any]:
    plan, run = make_plan(subject), subject.loader._run
    lengths = [measures.lengths(cache) for cache in subject.caches.values()]
    largest = max(subject.caches, key=lambda source: run.supply.packers[source].num_rows)
    size = run.supply.packers[largest].num_rows
    rows = {name: _pictured(packers) for name, packers in rival_packers(subject)}
    mixing = measures.own_mixing(run, largest), measures.buffer_mixing(size)
    drops = {subject.label(name): measures.drops(cache) for name, cache in subject.caches.items()}
    is_mixture = None not in subject.caches
    return {
        "name": subject.name,
        "plan": plan,
        "settings": _settings(subject, plan),
        "headline": tables.headline(plan),
        "notes": tables.notes(plan),
        "source_table": tables.source_table(plan),
        "packing_table": tables.packing_table(plan),
        "longest": max(source.longest for source in lengths),
        "largest": largest,
        "histogram": figures.length_histogram(lengths, plan.seq_len),
        "packed_rows": figures.packed_rows(rows, plan.seq_len),
        "shuffle": figures.shuffle_quality(*mixing, size),
        "mixture": is_mixture and figures.mixture_over_time(measures.course(subject)),
        "drops": drops,
        "most_dropped": max((d.number / d.whole for ds in drops.values() for d in ds), default=0),
        "skipped": [
            bad for c in subject.caches.values() for bad in reader_of(c).manifest.skipped[:3]
        ],
        "batches": _samples(subject),
    }


def _settings(subject: Subject, plan: Plan) -> dict[str, object]:
    settings = subject.loader._run.settings
    shuffle = settings.shuffle
    return {
        "packing": plan.packing,
        "objective": name_of(settings.objective),
        "layout": settings.layout,
        "shuffle": str(shuffle).lower() if isinstance(shuffle, bool) else spelled(shuffle),
        "seed": settings.seed,
    }


def _pictured(packers: dict[str | None, Packer]) -> list[list[int]]:
    """Each source has about its share of an epoch's rows, as in the table."""
    total = sum(packer.num_rows for packer in packers.values())
    rows: list[list[int]] = []
    passed = 0
    for packer in packers.values():
        passed += packer.num_rows
        if count := min(_PICTURED_ROWS, total) * passed // total - len(rows):
            rows += measures.sample_rows(packer, count)
    return rows


def _samples(subject: Subject) -> list[BatchView]:
    run, speller = subject.loader._run, Speller(subject.caches.values())
    steps = range(3) if run.steps is None else sorted({0, run.steps // 2, run.steps - 1})
    return [
        view_batch(
            subject,
            step,
            range(min(run.timeline.span(step)[2], _SAMPLE_ROWS)),
            speller,
            _PASSAGE_TOKENS,
        )
        for step in steps
    ]

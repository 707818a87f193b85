"""The data card: what a run has really served, and what was done to its data on the way.

It is a list of tables, which the report shows and which `as_markdown` writes for a model's page.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tokenmill.cache.lineage import lineage_of
from tokenmill.cache.parts.part import Part
from tokenmill.cache.parts.union import Parts
from tokenmill.cache.stored.commits import key_of
from tokenmill.cache.views.steps import Group
from tokenmill.errors import TokenmillError, counted, message_of
from tokenmill.load.inspection import rows_by_source
from tokenmill.load.run.seen import seen_documents
from tokenmill.report.largest import largest_values
from tokenmill.report.passages import one_line
from tokenmill.report.plan import exclusion_plans
from tokenmill.report.plan_text import percent, step_range
from tokenmill.report.target import InspectedRun


class Section(NamedTuple):
    title: str
    text: str
    table: list[list[str]]  # with a heading; empty if there is nothing to list


@dataclass
class _Served:
    documents: int = 0
    tokens: int = 0
    most_repeats: int = 0
    excluded_tokens: int = 0
    erased_tokens: int = 0


def data_card(inspected: InspectedRun, largest: str | None, top: int) -> list[Section]:
    """The card up to the saved step, or else of the whole run."""
    sections = [_served(inspected), _made(inspected), _selected(inspected), _withdrawn(inspected)]
    if largest is not None:
        sections.append(_largest(inspected, largest, top))
    return sections


def as_markdown(sections: Sequence[Section]) -> str:
    lines = ["## Training data"]
    for title, text, table in sections:
        lines += ["", f"### {_escaped(title)}", "", _escaped(text)]
        if table:
            heading, *rows = (f"| {' | '.join(map(_escaped, row))} |" for row in table)
            lines += ["", heading, "|---" * len(table[0]) + "|", *rows]
    return "\n".join(lines) + "\n"


def _escaped(text: str) -> str:
    """Text that stays text in Markdown: no markup, no HTML and no link."""
    return re.sub(r"[\\`*_\[\]<>|&~$@#!]|:(?=//)|(?<=www)\.", r"\\\g<0>", text)


def _served(inspected: InspectedRun) -> Section:
    run, before, title = inspected.run, inspected.saved_step, "Tokens served"
    if before is None and run.steps is None:
        return Section(title, "The run is endless, so this needs a saved state.", [])
    try:
        served = _count_served(inspected)
    except TokenmillError as error:  # a source was removed
        return Section(title, message_of(error), [])
    total = sum(each.tokens for each in served.values())
    table = [["source", "documents", "tokens", "share", "epochs", "most repeats"]]
    table[0] += ["excluded tokens", "erased tokens"]
    for name, epochs in sorted(_epochs(inspected).items(), key=lambda each: each[0].split("/")):
        own = [served[str(each)] for each in {name, *run.sources_of(name)}]
        tokens = sum(each.tokens for each in own)
        table.append(
            [
                one_line(name),
                f"{sum(each.documents for each in own):,}",
                f"{tokens:,}",
                percent(tokens, max(total, 1)),
                f"{epochs:,.3f}",
                f"{max(each.most_repeats for each in own):,}",
                f"{sum(each.excluded_tokens for each in own):,}",
                f"{sum(each.erased_tokens for each in own):,}",
            ]
        )
    steps = f"The {counted(run.steps or 0, 'step')} of the whole run serve"
    if before is not None:
        steps = f"The first {counted(before, 'step')} served"
    text = (
        f"{steps} {counted(total, 'token')} of text. An epoch is a pass over a source, which may "
        "itself repeat a document. Padding stands in the place of excluded and erased tokens. An "
        "erased document's tokens are counted as erased even if they were served before that."
    )
    return Section(title, text, table)


def _label(inspected: InspectedRun, source: str | None, parts: Parts) -> str:
    """A source's name, or that of a cache which a stage reads on its own."""
    return source or inspected.label(None, inspected.whole(None, parts))


def _epochs(inspected: InspectedRun) -> dict[str, float]:
    """The passes by label. `usage` would add up all the caches that have no name."""
    run, before = inspected.run, inspected.saved_step
    epochs = {name: usage.epochs for name, usage in run.usage(before).items() if name}
    for stage in run.stages:
        if (order := stage.sources.get(None)) is not None:
            label = _label(inspected, None, order.reader.parts)
            rows = rows_by_source(stage, run.rows_before(stage, before))[None]
            epochs[label] = epochs.get(label, 0) + order.epochs(rows)
    return epochs


def _count_served(inspected: InspectedRun) -> dict[str, _Served]:
    served = defaultdict[str, _Served](_Served)
    for block in seen_documents(inspected.run, inspected.saved_step):
        own = served[_label(inspected, block.source, block.parts)]
        starts, ends = block.parts.store.spans(block.documents)
        erased = int(block.excluded_tokens[block.parts.is_erased(block.documents)].sum())
        own.documents += int(np.count_nonzero(block.tokens))
        own.tokens += int(block.tokens.sum())
        own.most_repeats = max(own.most_repeats, int((-(-block.tokens // (ends - starts))).max()))
        own.excluded_tokens += int(block.excluded_tokens.sum()) - erased
        own.erased_tokens += erased
    return served


def _members(inspected: InspectedRun) -> Iterator[tuple[str, Part]]:
    """Each stored cache that the run reads, with its folder's name."""
    parts = (part for _, each in inspected.every_source for part in each.parts.members)
    for part in {part.location: part for part in parts}.values():
        yield one_line(part.location.rstrip("/").rpartition("/")[2]), part


def _made(inspected: InspectedRun) -> Section:
    table = [["cache", "step", "documents left", "tokens left", "removed"]]
    listed = set()
    for name, part in _members(inspected):
        for step in lineage_of(part).steps:
            if key_of(step) in listed:  # two caches were made from one
                continue
            listed.add(key_of(step))
            removed = [f"{reason}: {count:,}" for reason, count in step.dropped.items()]
            for edit, counts in step.edits.items():
                removed.append(
                    f"{edit}: {', '.join(f'{n:,} {what}' for what, n in counts.items())}"
                )
            sizes = ["unknown" if n is None else f"{n:,}" for n in (step.documents, step.tokens)]
            table.append([name, step.name, *sizes, one_line("; ".join(removed)) or "nothing"])
    return Section("How the caches were made", "Each step, over all of a cache's splits.", table)


def _selected(inspected: InspectedRun) -> Section:
    rows: dict[tuple[str, ...], list[str]] = {}
    for _, view in inspected.every_source:
        left = view.documents_left() if view.steps else []
        for number, step in enumerate(view.steps):
            if isinstance(step, Group):  # it divides the documents among sources, and removes none
                break
            key = (view.parts.fingerprint, *map(str, view.steps[: number + 1]))
            counts = left[number] - left[number + 1], left[number + 1]
            rows[key] = [
                one_line(view.parts.name),
                one_line(str(step)),
                *(f"{n:,}" for n in counts),
            ]
    title, heading = "Documents chosen", ["cache", "step", "documents removed", "documents left"]
    if not rows:
        return Section(title, "The run reads its caches whole.", [])
    return Section(title, "The steps of each view, in order.", [heading, *rows.values()])


def _withdrawn(inspected: InspectedRun) -> Section:
    rows = [
        [
            one_line(", ".join(each.sources)),
            "excluded "
            + (" and ".join(step_range(*steps) for steps in each.steps) or "at no step"),
            f"{each.documents:,}",
            f"{each.stored_tokens:,}",
        ]
        for each in exclusion_plans(inspected)
    ]
    for name, part in _members(inspected):
        documents, tokens = Counter[str](), Counter[str]()
        for erasure in part.manifest.erasures:
            documents[erasure.time[:10]] += erasure.documents
            tokens[erasure.time[:10]] += erasure.tokens
        rows += [
            [name, f"erased on {day}", f"{documents[day]:,}", f"{tokens[day]:,}"] for day in tokens
        ]
    title, heading = "Exclusions and erasures", ["from", "when", "documents", "stored tokens"]
    if not rows:
        return Section(title, "No document was excluded or erased.", [])
    return Section(title, "These documents keep their places in the run.", [heading, *rows])


def _largest(inspected: InspectedRun, expression: str, top: int) -> Section:
    found = largest_values(inspected.run, inspected.saved_step, expression, top)
    rows = [
        [one_line(value), f"{documents:,}", f"{tokens:,}", percent(tokens, found.tokens)]
        for value, documents, tokens in found.values
    ]
    text = (
        f"By tokens served, of which {percent(found.without_value, max(found.tokens, 1))} have no "
        "value. A document counts once for each source that served it."
    )
    table = [["value", "documents", "tokens", "share"], *rows]
    return Section(f"Largest values of {one_line(expression)}", text, table if rows else [])

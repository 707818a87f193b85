"""A cache's lineage as lines of `info`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tokenmill.cache.stored.commits import key_of
from tokenmill.cache.stored.lineage import Lineage, Step
from tokenmill.errors import counted

_MOST_STEPS = 5  # this and the next hold unless everything is asked for
_MOST_NAMES = 6


def lineage_lines(lineage: Lineage, *, full: bool) -> Iterator[str]:
    """The steps that made the tokens, and then those that made the attributes."""
    yield "lineage:"
    hidden = 0 if full else max(len(lineage.steps) - _MOST_STEPS, 0)
    if hidden:
        yield f"  ({counted(hidden, 'earlier step')}, which --full lists)"
    for number, step in enumerate(lineage.steps[hidden:], hidden + 1):
        yield f"  {number}. {_title(step)}"
        yield from (f"     {line}" for line in _details(step, is_last=step is lineage.steps[-1]))
    if lineage.attributes:
        yield "attributes, and what made them:"
    for steps in _alike(lineage.attributes):
        names = list(dict.fromkeys(name for step in steps for name in step.attributes))
        yield f"  {_listed(names, len(names) if full else _MOST_NAMES)}"
        yield f"     {_title(steps[0])}"
        if full:
            yield from (f"     read {_pairs(step.inputs)}" for step in steps if step.inputs)


def _alike(steps: Sequence[Step]) -> list[list[Step]]:
    """The steps in groups that differ only in their inputs, as those of a union's members do."""
    groups: dict[str, list[Step]] = {}
    for step in steps:
        groups.setdefault(key_of([_title(step), step.attributes]), []).append(step)
    return list(groups.values())


def _title(step: Step) -> str:
    release = f"tokenmill {step.version}" if step.version else "an earlier release"
    settings = ", ".join(f"{name}={value!r}" for name, value in step.settings.items())
    return f"{step.name}, by {release}" + (f": {settings}" if settings else "")


def _details(step: Step, *, is_last: bool) -> Iterator[str]:
    if step.inputs:
        yield f"read {_pairs(step.inputs)}"
    if step.version and step.documents is not None and step.tokens is not None:
        dropped = ", ".join(f"{count:,} {reason}" for reason, count in step.dropped.items())
        size = f"{counted(step.documents, 'document')} with {counted(step.tokens, 'token')}"
        yield f"gave {size}, and dropped {dropped or 'nothing'}"
    for name, counts in () if is_last else step.edits.items():  # the last one's stand above
        yield f"{name}: " + ", ".join(f"{what} {count:,}" for what, count in counts.items())


def _pairs(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{label} {value}" for label, value in values.items())


def _listed(names: Sequence[str], most: int) -> str:
    """Up to `most` names, with the shortest first, since those tend to be the verdicts."""
    if len(names) <= most:
        return ", ".join(names)
    return f"{', '.join(sorted(names, key=len)[:most])} and {len(names) - most} more"

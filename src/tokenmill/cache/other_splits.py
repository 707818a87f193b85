"""What a view means for the other splits of its cache, when they are written out with it.

Its conditions hold in them too. A sample or a number of repeats only says how much to train on, so
it leaves them whole.
"""

from collections.abc import Sequence

from tokenmill.cache.attributes.reader import AttributeReader
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.parts.union import Parts
from tokenmill.cache.views.formulas import Formula
from tokenmill.cache.views.nested_steps import Member, Members, Shared, Without
from tokenmill.cache.views.steps import Group, Grouping, Repeat, Sample, ViewStep, Where
from tokenmill.cache.views.upsampling import Upsample
from tokenmill.errors import TokenmillError, warn
from tokenmill.option_names import option


def other_splits_in_view(view: Dataset, *, may_leave_out: bool) -> list[Dataset]:
    """The other splits, each under the view's conditions. One that they empty is left out.

    One in which they cannot be evaluated is an error, unless `may_leave_out`. None holds an erased
    document.
    """
    kept, steps = [], view.with_erased.steps
    for split in view.other_splits():
        try:
            reader = Dataset(split.parts, steps and _conditions(steps, split.parts)).without_erased
            if reader.num_documents:
                kept.append(reader)
            else:
                warn(f"The {split.split} split is left out: {reader} keeps none of its documents.")
        except TokenmillError as error:
            if not may_leave_out:
                raise TokenmillError(
                    f"The view must hold in the {split.split} split too, which would be written "
                    f"with it. {error} Or leave that split out, by passing "
                    f"{option('split', view.split)}."
                ) from None
            warn(f"The {split.split} split is left out, since the view cannot be applied to it.")
    return kept


def _conditions(steps: Sequence[ViewStep], parts: Parts) -> tuple[ViewStep, ...]:
    """The steps that choose by a document's attributes, over those of another split."""
    conditions: list[ViewStep] = []
    attributes = AttributeReader(parts)
    for step in steps:
        if isinstance(step, Where):
            conditions.append(Where(Formula(step.condition.text, attributes, "BOOLEAN")))
        elif isinstance(step, Repeat) and isinstance(step.times, Formula):
            conditions.append(Where(Formula(f"({step.times.text}\n) > 0", attributes, "BOOLEAN")))
        elif isinstance(step, Upsample):
            kept = f"({step.percentile.text}\n) >= {step.drop}"
            conditions.append(Where(Formula(kept, attributes, "BOOLEAN")))
        elif isinstance(step, Group):
            formula = Formula(step.grouping.formula.text, attributes, "VARCHAR")
            conditions.append(Group(Grouping(formula), step.name))
        elif isinstance(step, Without):
            if not _samples(step.steps):
                conditions.append(Without(_conditions(step.steps, parts)))
        elif isinstance(step, Members):
            members = (each for each in step.members if parts.split in each.parts.splits)
            conditions.append(_each_once([_in_split(each, parts.split) for each in members]))
        elif isinstance(step, Shared):
            if parts.split in step.parts.splits:
                other = _in_split(Member(step.parts, step.steps), parts.split)
                conditions.append(Shared(*other, parts.shared_with(other.parts)))
            else:
                conditions.append(Shared(parts, (), []))
        elif not isinstance(step, Sample | Repeat):
            raise TokenmillError(
                f"But {step} chooses from one split only. Choose by a condition, with where()."
            )
    return tuple(conditions)


def _in_split(member: Member, split: str) -> Member:
    parts = member.parts.with_split(split)
    return Member(parts, _conditions(member.steps, parts))


def _each_once(members: Sequence[Member]) -> Members:
    """Give each document to the first member that holds it.

    Two samples of one cache may share no training document, but each has all of its other splits.
    """
    earlier: dict[str, list[Dataset]] = {}
    distinct = []
    for member in members:
        whole = own = Dataset(*member)
        for location in dict.fromkeys(part.location for part in member.parts):
            for other in earlier.setdefault(location, []):
                own = own.without(other)
            earlier[location].append(whole)
        distinct.append(Member(own.parts, own.steps))
    return Members(tuple(distinct))


def _samples(steps: Sequence[ViewStep]) -> bool:
    """Whether a view is a sample, or holds one."""
    inner = [each.steps for step in steps if isinstance(step, Members) for each in step.members]
    inner += [step.steps for step in steps if isinstance(step, Shared)]
    return any(isinstance(step, Sample | Upsample) for step in steps) or any(map(_samples, inner))

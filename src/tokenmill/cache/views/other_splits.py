"""What a view means for the other splits of its cache, when they are written out with it.

Its conditions hold in them too. A sample or a number of repeats only says how much to train on, so
it leaves them whole.
"""

from collections.abc import Sequence

from tokenmill.cache.attributes.reader import AttributeReader
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.views.steps import Formula, Repeat, Sample, ViewStep, Where, Without
from tokenmill.cache.views.view import ViewReader
from tokenmill.errors import TokenmillError, message_of, warn
from tokenmill.option_names import option


def other_splits_in_view(view: Dataset, *, may_leave_out: bool) -> list[Dataset]:
    """The other splits, each under the view's conditions. One that they empty is left out.

    One in which they cannot be evaluated is an error, unless `may_leave_out`.
    """
    if not view.steps:
        return view.other_splits()
    kept = []
    for split in view.other_splits():
        try:
            steps = _conditions(view.steps, split.attributes)
            reader = ViewReader(split, steps) if steps else split
            if reader.num_documents:
                kept.append(reader)
            else:
                warn(f"The {split.split} split is left out: {reader} keeps none of its documents.")
        except TokenmillError as error:
            if not may_leave_out:
                raise TokenmillError(
                    f"The view must hold in the {split.split} split too, which would be written "
                    f"with it. {message_of(error)} Or leave that split out, by passing "
                    f"{option('split', view.split)}."
                ) from None
            warn(f"The {split.split} split is left out, since the view cannot be applied to it.")
    return kept


def _conditions(steps: Sequence[ViewStep], attributes: AttributeReader) -> tuple[ViewStep, ...]:
    """The steps that choose by a document's attributes, over those of another split."""
    conditions: list[ViewStep] = []
    for step in steps:
        if isinstance(step, Where):
            conditions.append(Where(Formula(step.condition.text, attributes, "BOOLEAN")))
        elif isinstance(step, Repeat) and isinstance(step.times, Formula):
            conditions.append(Where(Formula(f"({step.times.text}\n) > 0", attributes, "BOOLEAN")))
        elif isinstance(step, Without):
            if not any(isinstance(inner, Sample) for inner in step.steps):
                conditions.append(Without(_conditions(step.steps, attributes)))
        elif not isinstance(step, Sample | Repeat):
            raise TokenmillError(
                f"But {step} chooses from one split only. Choose by a condition, with where()."
            )
    return tuple(conditions)

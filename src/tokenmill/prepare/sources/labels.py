"""Ready-made `labels`, as transformers takes them, read as a loss mask over the ids beside them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

LABELS = "labels"
_IGNORED = -100
MISMATCH = f"its {LABELS} leave tokens out, but are not its ids, unshifted, with -100 for those"


def scored_by(labels: Any, ids: NDArray[Any]) -> NDArray[np.bool_] | None:
    """Which ids the labels score, or None if they cannot be told.

    Labels with no -100 leave nothing out, whatever else they are, such as a record's class.
    """
    try:
        values = np.asarray(labels)
    except ValueError:  # lists of unequal lists
        values = np.empty(0)
    if values.ndim != 1 or values.dtype.kind not in "if" or (scored := values != _IGNORED).all():
        return np.ones(len(ids), bool)
    fits = len(values) == len(ids) and np.array_equal(values[scored], ids[scored])
    return np.asarray(scored) if fits else None

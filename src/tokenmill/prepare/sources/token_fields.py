"""The fields beside ready-made ids that say what is padding, what is scored and what is packed."""

from collections.abc import Collection, Mapping
from functools import lru_cache, reduce
from operator import and_, or_
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints
from tokenmill.prepare.sources.padding import MASK, PaddedIds, attended

IDS = "input_ids"
LABELS = "labels"
_IGNORED = -100
_LOSS_MASKS = (
    *("assistant_masks", "assistant_mask", "assistant_tokens_mask", "completion_mask"),
    *("loss_mask", "loss_masks", "label_mask", "labels_mask", "response_mask", "action_mask"),
    *("loss_weights", "loss_scale"),
)
LOSS_FIELDS = (LABELS, *_LOSS_MASKS)
_LENGTHS = ("seq_lengths", "seq_lens", "doc_lens")
_OFFSETS = ("cu_seqlens", "cu_seq_lens", "cu_seq_lens_q")
_POSITIONS = "position_ids"
_NUMBERINGS = ("document_ids", "doc_ids", "sequence_ids", "inputs_segmentation")
_LENGTH = "length"
FIELDS = (*LOSS_FIELDS, *_LENGTHS, *_OFFSETS, _POSITIONS, *_NUMBERINGS)


class UnfitField(Exception):
    """A field that does not fit the ids beside it. The text says how."""

    def __init__(self, problem: str, *, is_loss: bool = False) -> None:
        super().__init__(problem)
        self.is_loss = is_loss


def token_fields(ids_name: str, beside: Collection[Any], *, masked: bool) -> dict[str, str]:
    """The names of those fields that belong to the ids, by their usual name.

    `decoder_input_ids` has `decoder_attention_mask`, and so on. A plain `attention_mask` belongs
    to `input_ids` if the record has those, so it is never applied to `labels`.

    Unless `masked`, those that only say what is scored are left out.
    """
    return _token_fields(ids_name, tuple(beside), masked)


@lru_cache(64)
def _token_fields(ids_name: str, beside: tuple[Any, ...], masked: bool) -> dict[str, str]:
    names = {str(name).strip().lower(): name for name in beside if name != ids_name}
    own = ids_name.lower()
    if IDS in own:
        wanted = {field: own.replace(IDS, field) for field in (*FIELDS, _LENGTH, MASK)}
    else:
        wanted = {} if IDS in beside else {field: field for field in (*FIELDS, _LENGTH, MASK)}
    mask = wanted.pop(MASK, None)
    found = {field: names[name] for field, name in wanted.items() if name in names}
    if LABELS in beside and ids_name != LABELS:
        found.setdefault(LABELS, LABELS)
    if not {LABELS, _POSITIONS} <= found.keys():
        found.pop(_LENGTH, None)
    if mask is not None and mask in beside:
        found[MASK] = mask
    return {field: name for field, name in found.items() if masked or field not in LOSS_FIELDS}


def with_fields(ids: Ints, fields: Mapping[str, Any]) -> Ints | PaddedIds:
    """Apply a record's masks, labels and lengths to its ids.

    The fields go by their usual names, and none is null.
    """
    scored, shown = scored_by(ids, fields), None
    numberings = [_numbers(fields[name]) for name in _NUMBERINGS if name in fields]
    if MASK in fields:
        if (shown := attended(fields[MASK], len(ids))) is None:
            raise UnfitField(f"its {MASK} is not a 0 or 1 for each of its {len(ids):,} ids")
        if (numbers := np.atleast_1d(fields[MASK])).max(initial=0) > 1:
            numberings.append(numbers)  # some packers number a row's documents
    if (length := _exported_length(ids, fields, scored)) is not None:
        shown = np.arange(len(ids)) < length
    kept = slice(None) if shown is None else shown
    changes = [np.diff(each[kept]) != 0 for each in numberings if len(each) == len(ids)]
    changes += _listed_starts(fields, len(ids), shown)
    if _POSITIONS in fields:
        if len(positions := _numbers(fields[_POSITIONS])) != len(ids):
            raise UnfitField(f"its {_POSITIONS} are not a number for each of its {len(ids):,} ids")
        changes.append(positions[kept][1:] <= positions[kept][:-1])
    starts = reduce(or_, changes).nonzero()[0] + 1 if changes else np.empty(0, np.int64)
    own, scored = ids[kept], None if scored is None else scored[kept]
    if length is not None and scored is not None and len(own):
        # A loader leaves out each document's first token only because nothing predicts it.
        firsts = np.append(0, starts)
        alone = np.diff(firsts, append=len(own)) == 1
        scored[firsts] = alone | scored[np.minimum(firsts + 1, len(own) - 1)]
    scored = None if scored is None or scored.all() else scored
    if len(own) == len(ids) and scored is None and not len(starts):
        return ids
    return PaddedIds(own, len(ids) - len(own), scored, starts if len(starts) else None)


def _numbers(value: Any) -> NDArray[Any]:
    """A list of numbers, or an empty one if the value is anything else."""
    try:
        values = np.atleast_1d(value)
    except ValueError:  # lists of unequal lists
        return np.empty(0)
    return values if values.ndim == 1 and values.dtype.kind in "biuf" else np.empty(0)


def scored_by(ids: Ints, fields: Mapping[str, Any]) -> NDArray[np.bool_] | None:
    """Which ids the labels and every mask score. None if the record has no such field."""
    masks = []
    labels = _numbers(fields[LABELS]) if LABELS in fields else np.empty(0)
    if len(labels) == len(ids) and ((labels == ids) | (labels < 0)).all():
        labels = np.where(labels < 0, _IGNORED, labels)  # older code leaves a token out with -1
    # Labels with no -100 leave nothing out, whatever else they are, such as a record's class.
    if not (scored := labels != _IGNORED).all():
        if len(labels) != len(ids) or ((labels != ids) & scored).any():
            raise UnfitField(
                f"its {LABELS} leave tokens out, but are not its ids, unshifted, with -100 for "
                "those",
                is_loss=True,
            )
        masks.append(scored)
    for name in fields:
        if name in _LOSS_MASKS:
            values = _numbers(fields[name])
            if len(values) != len(ids) or not ((values == 0) | (values == 1)).all():
                raise UnfitField(
                    f"the values of its {name} are not a 0 or 1 for each of its {len(ids):,} ids",
                    is_loss=True,
                )
            masks.append(values == 1)
    return reduce(and_, masks) if masks else None


def _exported_length(ids: Ints, fields: Mapping[str, Any], scored: Any) -> int | None:
    """The row's `length`, if it counts the tokens before the padding, as in our packed exports."""
    if _LENGTH not in fields or MASK in fields:
        return None
    given = _numbers(fields[_LENGTH])
    if len(given) != 1 or not 0 <= given[0] <= len(ids):
        return None
    length = int(given[0])
    is_padding = (ids[length:] == ids[-1:]).all()
    return length if is_padding and (scored is None or not scored[length:].any()) else None


def _listed_starts(
    fields: Mapping[str, Any], tokens: int, shown: NDArray[np.bool_] | None
) -> list[NDArray[np.bool_]]:
    """For each list of the documents' sizes, which shown tokens after the first start one."""
    found, count = [], tokens if shown is None else int(shown.sum())
    for name in fields:
        if name in _LENGTHS or name in _OFFSETS:
            values = _numbers(fields[name])
            lengths = values if name in _LENGTHS else np.diff(values, prepend=0)
            if (lengths < 0).any() or (lengths % 1).any() or lengths.sum() not in (tokens, count):
                raise UnfitField(f"its {name} do not add up to its {count:,} ids")
            numbers = np.repeat(np.arange(len(lengths)), lengths.astype(np.int64))
            found.append(np.diff(numbers if len(numbers) == count else numbers[shown]) != 0)
    return found

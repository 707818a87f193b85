"""Sorting records into those that can become documents and those that are dropped."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from tokenmill.prepare.sources.records import BadRecord, Block, Fields, Records, Row

BAD = "bad record"


class Drop(NamedTuple):
    """A record that gives no document, or what is taken out of one that does."""

    record: int
    reason: str
    problem: str | None = None  # what is wrong with a bad record
    amount: int = 1
    step: str | None = None  # the step that edited the record; `reason` is then what it counted


class UsableRecords(NamedTuple):
    """The records that give documents, as parallel sequences, and the drops of the others."""

    values: Sequence[Any]
    numbers: ArrayLike
    held_out: ArrayLike  # by `validation_key`
    drops: list[Drop]
    fields: list[Fields]
    unread: set[str]  # as in `Records`


def is_usable(value: Any) -> bool:
    """Whether a record's value is neither bad, null, empty nor blank."""
    if value is None or isinstance(value, BadRecord):
        return False
    return bool(len(value)) and not (type(value) is str and value.isspace())


def usable_records(
    blocks: Iterable[Block], first: int = 0, check: Callable[[Any], Any] | None = None
) -> UsableRecords:
    """Sort some blocks' records, numbering them from `first` on.

    `check` returns each usable value as it is to be stored, or a `BadRecord`.
    """
    values: list[Any] = []
    numbers: list[int] = []
    held_out: list[bool] = []
    drops: list[Drop] = []
    fields: list[Fields] = []
    unread: set[str] = set()
    for block in blocks:
        records = block.records()
        unread.update(records.unread)
        if not check and _are_texts(records.values):  # as nearly always, so with no loop
            values += records.values
            numbers += map(first.__add__, records.numbers)
            held_out += map(records.held_out.__contains__, records.numbers)
            fields += records.fields or [None] * len(records.values)
            rows: Iterable[Row] = ()
        else:
            rows = records.rows()
        for number, value, own_fields in rows:
            if check and is_usable(value):
                value = check(value)
            if is_usable(value):
                values.append(value)
                fields.append(own_fields)
                numbers.append(first + number)
                held_out.append(number in records.held_out)
            elif isinstance(value, BadRecord):
                drops.append(Drop(first + number, BAD, value.problem))
            else:
                drops.append(Drop(first + number, "empty"))
        drops += dropped_earlier(records, first)
        first += block.count
    return UsableRecords(values, numbers, held_out, drops, fields, unread)


def dropped_earlier(records: Records, first: int) -> list[Drop]:
    """The drops that a block's reader and cleaning steps made, numbered from `first`."""
    drops = [Drop(first + number, reason) for number, reason in records.dropped]
    for number, step, what, amount in records.edits:
        drops.append(Drop(first + number, what, None, amount, step))
    return drops + [Drop(first, "not text, in an archive")] * records.passed_over


def _are_texts(values: Sequence[Any]) -> bool:
    return set(map(type, values)) == {str} and all(values) and not any(map(str.isspace, values))


def count_drops(drops: Iterable[Drop]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for drop in drops:
        if drop.step is None:
            counts[drop.reason] += drop.amount
    return counts


def count_edits(drops: Iterable[Drop], counts: defaultdict[str, Counter[str]]) -> None:
    """Add what each cleaning step has counted to `counts`, by step."""
    for drop in drops:
        if drop.step is not None:
            counts[drop.step][drop.reason] += drop.amount

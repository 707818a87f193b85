"""Sorting records into those that can become documents and those that are dropped."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tokenmill.prepare.sources.records import BadRecord, Block

BAD = "bad record"


class Drop(NamedTuple):
    """A record that gives no document."""

    record: int
    reason: str
    problem: str | None = None  # what is wrong with a bad record


def usable_records(
    blocks: Iterable[Block], first: int = 0, check: Callable[[Any], Any] | None = None
) -> tuple[list[Any], list[int], list[Drop]]:
    """The texts or ids, their records' numbers from `first` on, and the drops.

    `check` returns each value as it is to be used, or a `BadRecord`.
    """
    values, numbers, drops = [], [], []
    for block in blocks:
        records = block.records()
        for number, found in zip(records.numbers, records.values, strict=True):
            if isinstance(found, BadRecord):
                drops.append(Drop(first + number, BAD, found.problem))
            elif found is None or not len(found) or (type(found) is str and found.isspace()):
                drops.append(Drop(first + number, "empty"))
            elif isinstance(value := check(found) if check else found, BadRecord):
                drops.append(Drop(first + number, BAD, value.problem))
            else:
                values.append(value)
                numbers.append(first + number)
        drops += [Drop(first + number, reason) for number, reason in records.dropped]
        drops += [Drop(first, "not text, in an archive")] * records.passed_over
        first += block.count
    return values, numbers, drops

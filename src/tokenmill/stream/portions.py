"""Slices to documents, about a megabyte at a time."""

from collections import Counter
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tokenmill.cache.documents import Documents
from tokenmill.errors import TokenmillError, printable
from tokenmill.prepare.build.converter import BAD, Converted, Converter, Drop
from tokenmill.prepare.sources.records import ReadOptions
from tokenmill.stream.lanes import Cursor
from tokenmill.stream.slices import Slice
from tokenmill.tokenization.encoder import EngineMismatch


class Portion(NamedTuple):
    """Documents that can be made again, alone, from `start`."""

    start: Cursor
    stop: Cursor
    documents: Documents
    dropped: Counter[str]
    warnings: dict[str, str]  # by kind


@dataclass(frozen=True, kw_only=True)
class Portions:
    conversion: Converter
    options: ReadOptions
    reference: bool
    skip: bool
    held_out: bool  # which side of `validation_fraction` to keep

    def prepare(self, line_ends: bool) -> None:
        """Load the tokenizer's engines now, so that their errors come before the loop."""
        self._convert([], line_ends, self.reference)

    def of(
        self, slices: Iterable[tuple[Slice, Cursor]], start: Cursor, size: int, line_ends: bool
    ) -> Generator[Portion, None, None]:
        """A portion for each run of slices that holds `size` bytes."""
        run: list[Slice] = []
        held, stop = 0, start
        for found, stop in slices:
            run.append(found)
            held += found.block.size
            if held >= size:
                yield self._portion(run, start, stop, line_ends)
                run, held, start = [], 0, stop
        if run:
            yield self._portion(run, start, stop, line_ends)

    def _portion(self, run: list[Slice], start: Cursor, stop: Cursor, line_ends: bool) -> Portion:
        warnings = {}
        try:
            documents, held_out, drops = self._convert(run, line_ends, self.reference)
        except EngineMismatch as error:
            documents, held_out, drops = self._convert(run, line_ends, reference=True)
            warnings["engine"] = printable(
                f"In or near {run[0].block.file}: {error} That text was redone with the "
                "reference. To use it throughout, pass reference_engine=True."
            )
        if bad := next((drop for drop in drops if drop.problem), None):
            found, number = _find(run, bad)
            if not self.skip:
                raise TokenmillError(
                    f"{found.place(number, self.options)}: {bad.problem}. Pass on_error='skip' to "
                    "leave out bad records and count them; a saved state still loads."
                )
            warnings[BAD] = printable(
                f"A bad record of {found.part.file.location} was left out: {bad.problem}. "
                "The stream's `dropped` counts it and any others."
            )
        dropped = Counter(drop.reason for drop in drops)
        return Portion(start, stop, documents.where(held_out == self.held_out), dropped, warnings)

    def _convert(self, run: list[Slice], line_ends: bool, reference: bool) -> Converted:
        blocks = [found.block for found in run]
        return self.conversion.convert(blocks, reference=reference, line_ends=line_ends)


def _find(run: list[Slice], drop: Drop) -> tuple[Slice, int]:
    """The slice of a record, and the record's number in it."""
    index, number = 0, drop.record
    while number >= run[index].block.count:
        number -= run[index].block.count
        index += 1
    return run[index], number

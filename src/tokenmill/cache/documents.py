"""A batch of tokenized documents in memory, with named columns that every operation keeps aligned.

To add a column, define a `Column`, fill it where the documents are made and read it where it is
used. To store it in a cache, also list it in `cache/stored/format.py`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, TypeAlias, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tokenmill.arrays import Ints, bounds_of, copy_ranges, intervals_of, ranges, starts_of

if TYPE_CHECKING:
    import pyarrow as pa

Values: TypeAlias = NDArray[Any]


class Column(NamedTuple):
    """Values that go with documents: one for each token, one for each document, or marks.

    Marks are distinct, ascending offsets into the tokens. Each belongs to the token before it.
    """

    name: str
    kind: Literal["token", "document", "marks"]
    dtype: str = "<i8"
    default: int | None = None  # of a per-token column, for documents that come without it
    is_table: bool = False  # its values are `AttributeValues`, and bytes in `arrays`


ORIGINS = Column("origins", "document")  # the number of each document's source record
ATTRIBUTES = Column("attributes", "document", "u1", is_table=True)
LINE_ENDS = Column("line_ends", "marks")
LOSS_MASK = Column("loss_mask", "token", "u1", default=1)  # 1 for a token that is scored


@dataclass(frozen=True)
class Documents:
    """Documents as one flat array of ids, a length for each, and any further columns."""

    tokens: Values
    lengths: Ints  # only documents of at least one token can be stored
    columns: Mapping[Column, Values] = field(default_factory=dict)

    @staticmethod
    def array_types(token_type: DTypeLike, columns: Iterable[Column]) -> list[DTypeLike]:
        """The types of what `arrays` returns."""
        return [token_type, np.int64, *(column.dtype for column in columns)]

    @staticmethod
    def from_arrays(arrays: Sequence[Values], columns: Iterable[Column]) -> "Documents":
        """The inverse of `arrays`."""
        given = zip(columns, arrays[2:], strict=True)
        found = {c: _attributes_from_array(values) if c.is_table else values for c, values in given}
        return Documents(arrays[0], arrays[1], found)

    @staticmethod
    def empty(token_type: DTypeLike, columns: Sequence[Column] = ()) -> "Documents":
        types = Documents.array_types(token_type, columns)
        return Documents.from_arrays([np.empty(0, dtype) for dtype in types], columns)

    @staticmethod
    def concatenate(parts: Sequence["Documents"]) -> "Documents":
        """One or more batches with the same columns, but for defaults, one after another."""
        optional = {c for part in parts for c in part.columns if c.default is not None}
        parts = [part.with_defaults(optional) for part in parts]
        if any(part.columns.keys() != parts[0].columns.keys() for part in parts):
            raise ValueError("Only batches with the same columns can be joined.")
        offsets = starts_of(np.array([len(part.tokens) for part in parts]))

        def joined(column: Column) -> Values:
            arrays = [part.columns[column] for part in parts]
            if column.is_table:
                return cast(Values, AttributeValues.concatenate(arrays))
            if column.kind == "marks":
                arrays = [marks + offset for marks, offset in zip(arrays, offsets, strict=True)]
            return np.concatenate(arrays)

        return Documents(
            np.concatenate([part.tokens for part in parts]),
            np.concatenate([part.lengths for part in parts]),
            {column: joined(column) for column in parts[0].columns},
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, run: slice) -> Self:
        """Consecutive documents. No tokens are copied."""
        first = int(self.lengths[: run.start or 0].sum())
        last = first + int(self.lengths[run].sum())
        return self._edited(
            token=lambda values: values[first:last],
            document=lambda values: values[run],
            marks=lambda at: at[slice(*at.searchsorted([first, last], "right"))] - first,
        )

    def arrays(self, columns: Iterable[Column]) -> list[Values]:
        """The tokens, the lengths and the given columns, such as for a spill file."""
        more = (
            _attributes_as_array(self.columns[c]) if c.is_table else self.columns[c]
            for c in columns
        )
        return [self.tokens, self.lengths, *more]

    def with_column(self, column: Column, values: Any) -> Self:
        return replace(self, columns={**self.columns, column: values})

    def without_column(self, column: Column) -> Self:
        return replace(self, columns={c: each for c, each in self.columns.items() if c != column})

    def with_defaults(self, columns: Iterable[Column]) -> Self:
        """These documents, with defaults in those of some per-token columns that they lack."""
        lacking = (column for column in columns if column not in self.columns)
        filled = {c: np.full(len(self.tokens), c.default, c.dtype) for c in lacking}
        return replace(self, columns={**self.columns, **filled})

    def where(self, kept: NDArray[np.bool_]) -> Self:
        """The documents that a mask keeps."""
        return self if kept.all() else self.take(np.flatnonzero(kept))

    def take(self, order: Ints) -> Self:
        """The documents with the given numbers, in that order."""
        bounds, lengths = bounds_of(self.lengths), self.lengths[order]
        starts, places, filled = bounds[order], starts_of(lengths), np.flatnonzero(lengths)

        def copied(values: Values) -> Values:
            out = np.empty(lengths.sum(), values.dtype)
            source = np.ascontiguousarray(values)
            copy_ranges(source, starts[filled], lengths[filled], out, places[filled])
            return out

        def moved(marks: Ints) -> Values:
            firsts = marks.searchsorted(bounds, "right")
            counts = np.diff(firsts)[order]
            return marks[ranges(firsts[order], counts)] + np.repeat(places - starts, counts)

        return self._edited(token=copied, document=lambda values: values[order], marks=moved)

    def recut(self, ends: Ints) -> Self:
        """The same tokens, in documents that end at other offsets.

        Each has the values of the old document that held its first token.
        """
        lengths = np.diff(ends, prepend=0)
        owners = np.cumsum(self.lengths).searchsorted(ends - lengths, "right")
        return replace(self._edited(document=lambda values: values[owners]), lengths=lengths)

    def insert(self, offsets: Ints, ids: Values | int) -> Self:
        """These documents with more tokens, put in at ascending offsets.

        Each joins the document of the token before it, has that token's values, and follows any
        mark there.
        """

        def moved(at: Ints) -> Ints:
            return at + offsets.searchsorted(at)

        owners = np.cumsum(self.lengths).searchsorted(offsets)
        result = self._edited(token=lambda v: np.insert(v, offsets, v[offsets - 1]), marks=moved)
        result.tokens[offsets + np.arange(len(offsets))] = ids
        return replace(result, lengths=self.lengths + np.bincount(owners, minlength=len(self)))

    def without_tokens(self, removed: NDArray[np.bool_]) -> Self:
        """These documents without the masked tokens. Each stays, even if it is now empty."""
        firsts, ends = intervals_of(removed)
        gone, kept, bounds = bounds_of(ends - firsts), ~removed, bounds_of(self.lengths)

        def moved(at: Ints) -> Ints:
            begun = firsts.searchsorted(at)
            return np.asarray(np.maximum(at, np.append(0, ends)[begun]) - gone[begun])

        def surviving(marks: Ints) -> Ints:
            starts = bounds[bounds.searchsorted(marks) - 1]
            return np.unique(moved(marks)[moved(marks) > moved(starts)])

        result = self._edited(token=lambda values: values[kept], marks=surviving)
        return replace(result, lengths=np.diff(moved(bounds)))

    def with_marks(self, offsets: Ints) -> Self:
        """These documents, with more offsets in every column of marks."""
        return self._edited(marks=lambda marks: np.union1d(marks, offsets))

    def clip_marks(self, head: int = 0, tails: Values | int = 0) -> Self:
        """Move marks back out of each document's last `tails` tokens, and drop any in its head."""
        ends = np.cumsum(self.lengths)

        def clipped(marks: Ints) -> Ints:
            owners = ends.searchsorted(marks)
            marks = np.minimum(marks, (ends - tails)[owners])
            return np.unique(marks[marks > (ends - self.lengths)[owners] + head])

        return self._edited(marks=clipped)

    def _edited(self, **by_kind: Callable[[Values], Values]) -> Self:
        """Apply to each array the function for its kind. Lengths are values of documents."""

        def edit(kind: str, values: Values) -> Values:
            return by_kind[kind](values) if kind in by_kind else values

        return replace(
            self,
            tokens=edit("token", self.tokens),
            lengths=edit("document", self.lengths),
            columns={column: edit(column.kind, values) for column, values in self.columns.items()},
        )


@dataclass(frozen=True)
class AttributeValues:
    """A batch's attributes: an Arrow table with a row for each document, indexed like an array."""

    table: "pa.Table"

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: slice | NDArray[Any]) -> "AttributeValues":
        table = self.table
        return AttributeValues(table[index] if isinstance(index, slice) else table.take(index))

    @staticmethod
    def concatenate(parts: Sequence[Any]) -> Any:
        """Join the attributes of several batches. One of no documents may have an empty array."""
        import pyarrow as pa

        tables = [part.table for part in parts if len(part)]
        return AttributeValues(pa.concat_tables(tables)) if tables else parts[0]

    def to_bytes(self, compression: str | None = None) -> bytes:
        import pyarrow as pa

        sink = pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
        with pa.ipc.new_stream(sink, self.table.schema, options=options) as stream:
            stream.write_table(self.table)
        return bytes(sink.getvalue())

    @staticmethod
    def from_bytes(data: Any) -> "AttributeValues":
        import pyarrow as pa

        options = pa.ipc.IpcReadOptions(use_threads=False)
        return AttributeValues(pa.ipc.open_stream(pa.py_buffer(data), options=options).read_all())


def _attributes_as_array(values: Any) -> NDArray[np.uint8]:
    """A batch's attributes as bytes, such as for a spill file."""
    return np.frombuffer(values.to_bytes() if len(values) else b"", np.uint8)


def _attributes_from_array(data: NDArray[np.uint8]) -> Any:
    return AttributeValues.from_bytes(data) if len(data) else data

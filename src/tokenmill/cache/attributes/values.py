"""Attributes in a batch of documents."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True)
class AttributeValues:
    """An Arrow table with a row for each document, indexed like an array."""

    table: "pa.Table"

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: slice | NDArray[Any]) -> "AttributeValues":
        table = self.table
        return AttributeValues(table[index] if isinstance(index, slice) else table.take(index))

    @staticmethod
    def concatenate(parts: Sequence[Any]) -> Any:
        """Those of several batches. One of no documents may have an empty array."""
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


def to_array(values: Any) -> NDArray[np.uint8]:
    """A batch's attributes as bytes, such as for a spill file."""
    return np.frombuffer(values.to_bytes() if len(values) else b"", np.uint8)


def from_array(data: NDArray[np.uint8]) -> Any:
    return AttributeValues.from_bytes(data) if len(data) else data

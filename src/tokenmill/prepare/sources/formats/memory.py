"""Documents that are in memory already: any iterable, a `datasets` object or a data frame."""

from collections.abc import Iterator
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.prepare.sources.records import BadFile, Block, ReadOptions
from tokenmill.prepare.sources.values import gather, gather_runs, with_unread

_BATCH_ROWS = 256


class OneShotIterator:
    """Wraps an iterator, so that a second pass over it is an error and not silently empty."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items: Iterator[Any] | None = items

    def __iter__(self) -> Iterator[Any]:
        items, self._items = self._items, None
        if items is None:
            raise TokenmillError(
                "The source is an iterator, and has to be read more than once. Pass a list or "
                "another iterable that can start again; for ids with no tokenizer, vocab_size "
                "saves the first pass."
            )
        return items


def read(items: Any, options: ReadOptions) -> Iterator[Block]:
    if hasattr(items, "iloc"):
        items = _pandas_rows(items)
    batches = _arrow_batches(items)
    if batches is None:
        yield from gather(items, options)
        return
    from tokenmill.prepare.sources.formats.arrow import records_of

    try:
        names = getattr(items, "column_names", None) or list(items.columns)
        yield from with_unread(gather_runs(records_of(batches, options), options), names, options)
    except BadFile as error:
        raise TokenmillError(f"Cannot read the {type(items).__name__}: {error}.") from None


def _pandas_rows(frame: Any) -> Iterator[Any]:
    """A frame's rows. Arrow would refuse the whole frame for one column of mixed types."""
    for start in range(0, len(frame), _BATCH_ROWS):
        rows = frame.iloc[start : start + _BATCH_ROWS]
        rows = rows.astype(object).where(rows.notna(), None)
        yield from rows.to_dict("records") if hasattr(rows, "columns") else rows


def _arrow_batches(items: Any) -> Iterator[Any] | None:
    # A Dataset, unless a transform changes its rows on their way out.
    if hasattr(items, "cache_files") and items.format["type"] != "custom":
        tables = items.with_format("arrow").iter(_BATCH_ROWS)
        return (batch for table in tables for batch in table.to_batches())
    # Iterating over a table would give its columns.
    if hasattr(items, "__arrow_c_stream__") and hasattr(items, "columns"):
        import pyarrow as pa

        batches: Iterator[Any] = iter(pa.RecordBatchReader.from_stream(items))
        return batches
    return None

"""Parquet with a list of ids in each row, laid out as `datasets` lays out a data set on the Hub."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.arrays import bounds_of
from tokenmill.cache.attributes.types import wider_type
from tokenmill.cache.documents import LOSS_MASK, Documents
from tokenmill.cache.reader import CacheReader
from tokenmill.convert.inputs import (
    BLOCK_RECORDS,
    BLOCK_TOKENS,
    PADDING_COUNTS,
    ImportOptions,
    InputPosition,
    RawDocuments,
    TokenInput,
    check_fetched,
    check_length,
    damaged,
    refusal,
)
from tokenmill.convert.listing import TokenFiles
from tokenmill.convert.outputs import ExportFormat, ExportUnit
from tokenmill.errors import TokenmillError, warn
from tokenmill.prepare.jobs.executors.base import emit
from tokenmill.prepare.jobs.progress import ProgressEvent
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.prepare.sources.labels import LABELS, MISMATCH, scored_by
from tokenmill.prepare.sources.padding import MASK, attended, mask_name

if TYPE_CHECKING:
    from tokenmill.load.loader import Loader

_ROW_COLUMNS = ("input_ids", "labels", "position_ids")


def inputs(files: TokenFiles, options: ImportOptions) -> list[TokenInput]:
    found = files.take(".parquet")
    for file in found:
        check_fetched(file)
        with file.open() as stream:
            names = pq.ParquetFile(stream).schema_arrow.names
        if set(_ROW_COLUMNS) <= set(names) and MASK not in names:
            warn(
                f"{file.name} seems to hold packed rows, or padded ones. Each row becomes one "
                "document, and any padding becomes tokens. Import the documents that it was made "
                "from, if you have them."
            )
            break
    return [TokenInput([file], partial(read, file, options)) for file in found]


def read(file: SourceFile, options: ImportOptions, start: InputPosition) -> Iterator[RawDocuments]:
    check_fetched(file)
    with file.open() as stream:
        # With a buffer, a row group is read page by page and not whole.
        reader = pq.ParquetFile(
            stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        )
        leaf = _leaf(file, reader, options.ids_field)
        names = reader.schema_arrow.names
        mask = mask_name(options.ids_field, names) or ""
        labelled = LABELS in names and options.ids_field != LABELS and not options.drop_loss_mask
        columns = [options.ids_field, *[mask] * (mask in names), *[LABELS] * labelled]
        groups = [reader.metadata.row_group(n) for n in range(reader.num_row_groups)]
        if sum(group.num_rows for group in groups) != reader.metadata.num_rows:
            raise damaged(file, "its row groups do not add up to its rows")
        skip = start.records
        for number, group in enumerate(groups):
            if skip >= (rows := group.num_rows) >= 0:
                skip -= rows
                continue
            mean = group.column(leaf).num_values // max(rows, 1)
            check_length(file, mean, options)  # before any page is expanded
            for batch in reader.iter_batches(
                max(1, min(BLOCK_RECORDS, BLOCK_TOKENS // 4 // max(mean, 1))),
                row_groups=[number],
                columns=columns,
                use_threads=False,
            ):
                if skip < len(batch):
                    run = _run(file, batch.column(options.ids_field), options)
                    run = _with_labels(run, batch.column(LABELS)) if labelled else run
                    yield (_without_padding(run, batch, mask) if mask in names else run)[skip:]
                rows, skip = rows - len(batch), max(skip - len(batch), 0)
            if rows:
                raise damaged(file, f"row group {number} does not hold the rows that it lists")


def _leaf(file: SourceFile, reader: Any, field: str) -> int:
    """The number of the column that stores the ids."""
    schema = reader.schema_arrow
    kind = schema.field(field).type if schema.names.count(field) == 1 else None
    if not pa.types.is_integer(getattr(kind, "value_type", pa.null())):
        columns = ", ".join(f"{each.name} ({each.type})" for each in schema)[:300]
        raise refusal(
            file,
            f"it has no column {field!r} of lists of ids, but {columns}. Name one with "
            "--ids-field, or use `tokenmill build` for text",
        )
    paths = [reader.schema.column(n).path for n in range(reader.metadata.num_columns)]
    return next(n for n, path in enumerate(paths) if f"{path}.".startswith(f"{field}."))


def _run(file: SourceFile, column: Any, options: ImportOptions) -> RawDocuments:
    import pyarrow.compute as pc

    tokens = column.flatten()
    if tokens.null_count:
        raise damaged(file, "a document has a null among its ids")
    lengths = pc.list_value_length(column).fill_null(0).to_numpy().astype(np.int64)
    check_length(file, int(lengths.max()), options)
    return RawDocuments(tokens.to_numpy(), lengths, file=file)


def _with_labels(run: RawDocuments, labels: Any) -> RawDocuments:
    """The rows with the loss mask that their labels give. Null labels leave nothing out."""
    import pyarrow.compute as pc

    is_list = hasattr(labels.type, "value_field")
    if not is_list or not pa.types.is_signed_integer(labels.type.value_type):
        return run
    masks, bounds = [], bounds_of(run.lengths).tolist()
    values = labels.flatten().fill_null(-1).to_numpy()
    if values.min(initial=0) >= 0:
        return run
    own = bounds_of(pc.list_value_length(labels).fill_null(0).to_numpy()).tolist()
    for (start, stop), (low, high) in zip(pairwise(bounds), pairwise(own), strict=True):
        if (scored := scored_by(values[low:high], run.tokens[start:stop])) is None:
            raise refusal(run.file, f"in a row, {MISMATCH}. To ignore them, pass --drop-loss-mask")
        masks.append(scored)
    return run.with_column(LOSS_MASK, np.concatenate(masks).view(np.uint8))


def _without_padding(run: RawDocuments, batch: Any, name: str) -> RawDocuments:
    """The rows without the tokens that their mask hides. A null mask hides none."""
    import pyarrow.compute as pc

    masks, shown = batch.column(name), None
    if masks.null_count == len(masks):
        return run
    has_mask = masks.is_valid().to_numpy(zero_copy_only=False)
    if hasattr(masks.type, "value_type") and not pa.types.is_dictionary(masks.type):
        lengths = pc.list_value_length(masks).drop_null().to_numpy()
        if np.array_equal(lengths, run.lengths[has_mask]):
            shown = attended(masks.flatten().to_numpy(zero_copy_only=False), int(lengths.sum()))
    if shown is None:
        raise refusal(run.file, f"a row's {name} is not a 0 or 1 for each of its ids")
    if shown.all():
        return run
    hidden = np.zeros(len(run.tokens), bool)
    hidden[np.repeat(has_mask, run.lengths)] = ~shown
    kept = run.without_tokens(hidden)
    return kept.with_column(PADDING_COUNTS, run.lengths - kept.lengths)


def write(unit: ExportUnit) -> None:
    documents = map(_columns, unit.blocks())
    tables: Iterator[Any] = map(pa.table, _rows(unit, unit.rows) if unit.rows else documents)
    tables = _with_attributes(tables, unit) if unit.attributes else tables
    first = next(tables)
    options = {"compression": "zstd", "use_dictionary": False, "write_page_checksum": True}
    with unit.create() as file, pq.ParquetWriter(file, first.schema, **options) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _columns(documents: Documents) -> dict[str, Any]:
    arrays = {"input_ids": documents.tokens}
    if LOSS_MASK in documents.columns:
        arrays[LABELS] = np.where(documents.columns[LOSS_MASK], documents.tokens, -100)
    return {name: _lists(array, bounds_of(documents.lengths)) for name, array in arrays.items()}


def attributes_schema(splits: Sequence[CacheReader]) -> Any:
    """The stored attributes of any of the splits, since `datasets` needs one schema for all."""
    types: dict[str, Any] = {}
    for attributes in (reader.attributes for reader in splits):
        for name in attributes.stored_names:
            kind = wider_type(types.get(name, pa.null()), attributes.schema.field(name).type)
            if kind is None or name in (*_ROW_COLUMNS, MASK):
                raise TokenmillError(
                    f"The attribute {name!r} has another type in each split, or the name of a "
                    "column of tokens. Export one --split, or keep it under another name."
                )
            types[name] = kind
    return pa.schema(types)


def _with_attributes(tables: Iterator[Any], unit: ExportUnit) -> Iterator[Any]:
    attributes, start = unit.reader.attributes, unit.span.start
    for table in tables:
        own = attributes.read(attributes.stored_names, start, start := start + len(table))
        for field in unit.attributes:
            values = own[field.name] if field.name in own.column_names else pa.nulls(len(table))
            table = table.append_column(field, values.cast(field.type))
        yield table


def cut_rows(
    reader: CacheReader, rows: Mapping[str, Any], files: int
) -> tuple[list[range], dict[str, Any]]:
    """For one epoch of packed rows: the steps of each file, and the keywords of their loader."""
    probe = row_loader(reader, **rows, global_batch_size=1)
    counts = probe.counts()
    if counts.discarded_tokens:
        warn(
            f"This packing leaves out {counts.discarded_tokens:,} tokens of the "
            f"{reader.split} split."
        )
    size = max(1, min(BLOCK_TOKENS // 4 // probe.seq_len, counts.rows // files))
    steps = -(-counts.rows // size)
    files = min(files, steps)
    marks = [steps * file // files for file in range(files + 1)]
    return [range(*each) for each in pairwise(marks)], {**rows, "global_batch_size": size}


def row_loader(reader: CacheReader, **keywords: Any) -> "Loader":
    from tokenmill.load.loader import Loader

    return Loader(reader.as_cache(), **keywords, drop_last=False, rank=0, world_size=1)


def _rows(unit: ExportUnit, keywords: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """A loader's rows, with the number of tokens before each one's padding."""
    loader = row_loader(unit.reader, **keywords)
    segmented = row_loader(unit.reader, **keywords, layout="shifted")
    size, total = keywords["global_batch_size"], loader.counts().rows
    for step in unit.span:
        batch, rows = loader[step], min(size, total - step * size)
        bounds = np.arange(rows + 1) * loader.seq_len
        columns = {
            name: _lists(batch[name][:rows].ravel().astype(unit.dtype), bounds)
            for name in _ROW_COLUMNS
        }
        lengths = np.count_nonzero(segmented[step]["inputs_segmentation"][:rows], axis=1)
        yield columns | {"length": lengths.astype(np.int32)}
        emit(ProgressEvent(int(lengths.sum()) * unit.dtype.itemsize, int(lengths.sum())))


def _lists(values: Any, bounds: Any) -> Any:
    return pa.ListArray.from_arrays(pa.array(bounds, pa.int32()), values)


EXPORT = ExportFormat(
    write=write,
    name="data/{split}-{number}-of-{count}",
    suffixes=(".parquet",),
    loss_mask="",
    types=("int32", "int64"),
    file_tokens=2**27,
)

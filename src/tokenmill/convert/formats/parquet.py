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
from tokenmill.cache.cache import Cache
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.documents import LOSS_MASK, Documents
from tokenmill.convert.inputs import (
    BLOCK_RECORDS,
    BLOCK_TOKENS,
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
from tokenmill.option_names import option
from tokenmill.prepare.jobs.executors.base import emit
from tokenmill.prepare.jobs.progress import ProgressEvent
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.prepare.sources.id_rows import PADDING_COUNTS, rows_of
from tokenmill.prepare.sources.padding import MASK, attended
from tokenmill.prepare.sources.token_fields import (
    FIELDS,
    LABELS,
    LOSS_FIELDS,
    UnfitField,
    scored_by,
    token_fields,
    with_fields,
)

if TYPE_CHECKING:
    from tokenmill.load.loader import Loader

_ROW_COLUMNS = ("input_ids", "labels", "position_ids")


def inputs(files: TokenFiles, options: ImportOptions) -> list[TokenInput]:
    found = []
    for file in files.take(".parquet"):
        check_fetched(file)
        with file.open() as stream:
            names = pq.ParquetFile(stream).schema_arrow.names
        unread = set(names) - {options.ids_field, *_describing(names, options).values()}
        found.append(
            TokenInput(files=[file], read=partial(read, file, options), unread=tuple(unread))
        )
    return found


def read(file: SourceFile, options: ImportOptions, start: InputPosition) -> Iterator[RawDocuments]:
    check_fetched(file)
    with file.open() as stream:
        # With a buffer, a row group is read page by page and not whole.
        reader = pq.ParquetFile(
            stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        )
        leaf = _leaf(file, reader, options.ids_field)
        fields = _describing(reader.schema_arrow.names, options)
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
                columns=[options.ids_field, *fields.values()],
                use_threads=False,
            ):
                if skip < len(batch):
                    run = _run(file, batch.column(options.ids_field), options)
                    columns = {usual: batch.column(name) for usual, name in fields.items()}
                    yield _described(run, columns)[skip:]
                rows, skip = rows - len(batch), max(skip - len(batch), 0)
            if rows:
                raise damaged(file, f"row group {number} does not hold the rows that it lists")


def _describing(names: list[str], options: ImportOptions) -> dict[str, str]:
    """The columns that describe the ids, by their usual names."""
    return token_fields(options.ids_field, names, masked=not options.drop_loss_mask)


def _leaf(file: SourceFile, reader: Any, field: str) -> int:
    """The number of the column that stores the ids."""
    schema = reader.schema_arrow
    kind = schema.field(field).type if schema.names.count(field) == 1 else None
    if not pa.types.is_integer(getattr(kind, "value_type", pa.null())):
        columns = ", ".join(f"{each.name} ({each.type})" for each in schema)[:300]
        raise refusal(
            file,
            f"it has no column {field!r} of lists of ids, but {columns}. Name one with "
            f"{option('ids_field')}, or use `tokenmill build` for text",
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


def _described(run: RawDocuments, columns: dict[str, Any]) -> RawDocuments:
    """The rows with what the other columns say of padding, loss and documents."""
    columns = {name: each for name, each in columns.items() if each.null_count < len(each)}
    if LABELS in columns and not _leaves_out(columns[LABELS]):
        del columns[LABELS]
    kept = _all_at_once(run, columns)
    return _row_by_row(run, columns) if kept is None else kept


def _all_at_once(run: RawDocuments, columns: dict[str, Any]) -> RawDocuments | None:
    """The usual case: no row is packed, and each column has a sound value for each token."""
    import pyarrow.compute as pc

    for name, column in columns.items():
        if name not in (MASK, *LOSS_FIELDS) or column.null_count or not _is_numbers(column):
            return None
        if not np.array_equal(pc.list_value_length(column).to_numpy(), run.lengths):
            return None
    fields = {name: each.flatten().to_numpy(zero_copy_only=False) for name, each in columns.items()}
    try:
        if (scored := scored_by(run.tokens, fields)) is not None:
            run = run.with_column(LOSS_MASK, scored.view(np.uint8))
    except UnfitField:
        return None
    if MASK not in fields:
        return run
    shown = attended(fields[MASK], len(run.tokens))
    if shown is None or fields[MASK].max(initial=0) > 1:
        return None
    if shown.all():
        return run
    kept = run.without_tokens(~shown)
    return kept.with_column(PADDING_COUNTS, run.lengths - kept.lengths)


def _row_by_row(run: RawDocuments, columns: dict[str, Any]) -> RawDocuments:
    rows = []
    values = zip(*map(_row_values, columns.values()), strict=True)
    for ids, row in zip(np.split(run.tokens, run.lengths.cumsum()[:-1]), values, strict=True):
        fields = {name: v for name, v in zip(columns, row, strict=True) if v is not None}
        try:
            rows.append(with_fields(ids, fields))
        except UnfitField as unfit:
            advice = (
                f". To ignore them, pass {option('drop_loss_mask', True)}" if unfit.is_loss else ""
            )
            raise refusal(run.file, f"in a row, {unfit}{advice}") from None
    kept = rows_of(rows)
    # A shard's stored key hashes these columns, and labels count even if they only mark padding.
    mask = {LOSS_MASK: np.ones(len(kept.tokens), np.uint8)} if LABELS in columns else {}
    return RawDocuments(kept.tokens, kept.lengths, {**mask, **kept.columns}, file=run.file)


def _is_numbers(column: Any) -> bool:
    """Whether a column holds lists of numbers, with no null among them."""
    if not hasattr(column.type, "value_field") or column.flatten().null_count:
        return False
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
    return any(is_kind(column.type.value_type) for is_kind in kinds)


def _leaves_out(labels: Any) -> bool:
    """Whether some labels may leave tokens out. Others, such as classes, change nothing."""
    if not hasattr(labels.type, "value_field"):
        return False
    kind = labels.type.value_type
    if not pa.types.is_signed_integer(kind) and not pa.types.is_floating(kind):
        return False
    return bool(labels.flatten().fill_null(-1).to_numpy().min(initial=0) < 0)


def _row_values(column: Any) -> list[Any]:
    if not _is_numbers(column):
        return list(column.to_pylist())
    return [row.values.to_numpy(zero_copy_only=False) if row.is_valid else None for row in column]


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


def attributes_schema(splits: Sequence[Dataset]) -> Any:
    """The stored attributes of any of the splits, since `datasets` needs one schema for all."""
    types: dict[str, Any] = {}
    for attributes in (reader.attributes for reader in splits):
        for name in attributes.stored_names:
            kind = wider_type(types.get(name, pa.null()), attributes.schema.field(name).type)
            if kind is None or name in (*_ROW_COLUMNS, MASK, *FIELDS):
                raise TokenmillError(
                    f"The attribute {name!r} has another type in each split, or the name of a "
                    f"column of tokens. Export one {option('split')}, or keep it under another "
                    "name."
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
    reader: Dataset, rows: Mapping[str, Any], files: int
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


def row_loader(reader: Dataset, **keywords: Any) -> "Loader":
    from tokenmill.load.loader import Loader

    return Loader(Cache(reader), **keywords, drop_last=False, rank=0, world_size=1)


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

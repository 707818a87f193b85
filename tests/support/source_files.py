"""Source files in every format, written without tokenmill's help."""

import bz2
import csv
import gzip
import io
import json
import lzma
import struct
import tarfile
import tempfile
import zipfile
from pathlib import Path

import google_crc32c
import pyarrow as pa
import pyarrow.parquet as pq

import tokenmill
from support.caches import texts_of
from tokenmill.prepare.sources.listing import list_sources
from tokenmill.prepare.sources.records import ReadOptions
from tokenmill.prepare.sources.units import cut_into_units

COMPRESSORS = {
    "gz": lambda data: gzip.compress(data, 1),
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "bz2": lambda data: bz2.compress(data, 1),
    "xz": lambda data: lzma.compress(data, preset=0),
}


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def json_array(rows):
    return json.dumps(rows, ensure_ascii=False, indent=2).encode()


def table(rows, delimiter=","):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue().encode()


def _arrow_table(rows):
    return rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows)


def parquet(rows, **options):
    out = io.BytesIO()
    pq.write_table(_arrow_table(rows), out, **{"row_group_size": 7, **options})
    return out.getvalue()


def arrow(rows, new=pa.ipc.new_stream):
    out, data = io.BytesIO(), _arrow_table(rows)
    with new(out, data.schema) as writer:
        writer.write_table(data, max_chunksize=7)
    return out.getvalue()


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, data):
    return bytes([number << 3 | 2]) + _varint(len(data)) + data


def example(row):
    """A tf.train.Example, from the protobuf wire format."""

    def feature(value):
        if value is None:
            return b""
        if isinstance(value, str | bytes):
            return _field(1, _field(1, value.encode() if isinstance(value, str) else value))
        numbers = value if isinstance(value, list) else [value]
        return _field(3, _field(1, b"".join(map(_varint, numbers))))

    entries = (_field(1, name.encode()) + _field(2, feature(value)) for name, value in row.items())
    return _field(1, b"".join(_field(1, entry) for entry in entries))


def checked(data):
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def tfrecord(rows):
    records = map(example, rows)
    return b"".join(checked(struct.pack("<Q", len(data))) + checked(data) for data in records)


def array_record(rows):
    from array_record.python.array_record_module import ArrayRecordWriter

    with tempfile.NamedTemporaryFile() as file:
        writer = ArrayRecordWriter(file.name, "group_size:4")
        for row in rows:
            writer.write(example(row))
        writer.close()
        return Path(file.name).read_bytes()


def tar(members):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return out.getvalue()


def zipped(members):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return out.getvalue()


def _members(rows):
    return {f"docs/{n}.txt": (row["text"] or "").encode() for n, row in enumerate(rows)}


WRITERS = {
    "jsonl": jsonl,
    "json": json_array,
    "csv": table,
    "tsv": lambda rows: table(rows, "\t"),
    "parquet": parquet,
    "arrow": arrow,
    "feather": lambda rows: arrow(rows, pa.ipc.new_file),
    "tfrecord": tfrecord,
    "array_record": array_record,
    "tar": lambda rows: tar(_members(rows)),
    "zip": lambda rows: zipped(_members(rows)),
}
WITH_FIELDS = [suffix for suffix in WRITERS if suffix not in ("tar", "zip")]
COMPRESSED = [f"jsonl.{suffix}" for suffix in COMPRESSORS] + [
    *("json.gz", "csv.zst", "tfrecord.gz", "feather.gz", "tar.gz", "tar.xz")
]
EVERY_FORMAT = [*WRITERS, *COMPRESSED]


def encoded(suffix, rows):
    """Texts or dicts as the bytes of a file with this suffix."""
    format, _, compression = suffix.partition(".")
    data = WRITERS[format]([row if isinstance(row, dict) else {"text": row} for row in rows])
    return COMPRESSORS[compression](data) if compression else data


def save(path, content):
    """Write bytes, a string, or a list of texts or dicts in the format that the name says."""
    if isinstance(content, list):
        content = encoded(path.name.lower().partition(".")[2], content)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read_values(source, *, unit_bytes=2**24, **options):
    """What the readers give, for tests that try too many inputs to build each."""
    options = ReadOptions(**options)
    units = cut_into_units(list_sources(source, options).files, unit_bytes, options)
    blocks = (block for unit in units for block in unit.blocks(options))
    return [value for block in blocks for value in block.records().values]


class Builder:
    """Builds each cache in a new folder, in this process, with the `bytes` tokenizer."""

    def __init__(self, folder):
        self._folder = folder
        self.out = None

    def __call__(self, source, **options):
        self.out = Path(tempfile.mkdtemp(dir=self._folder)) / "cache"
        # The reference engine starts sooner, which is all that counts for a few lines of text.
        defaults = {"tokenizer": "bytes", "workers": 1, "progress": False, "reference_engine": True}
        return tokenmill.build(source, self.out, **defaults | options)

    def texts(self, source, **options):
        return texts_of(self(source, **options))

    def splits(self, source, **options):
        self(source, **options)
        names = self.manifest["splits"]
        return {name: texts_of(tokenmill.open_cache(self.out, split=name)) for name in names}

    def error(self, source, **options):
        """The message of a build that must fail and leave no finished cache."""
        try:
            self(source, **options)
        except tokenmill.TokenmillError as error:
            assert not (self.out / "manifest.json").exists()
            return str(error)
        raise AssertionError("the build did not fail")

    @property
    def manifest(self):
        return json.loads((self.out / "manifest.json").read_text())

"""What decides a stream's batches, and what its saved state stores. None of it may change.

The structs are the stored JSON, by their fields' names or, where `array_like`, their order. A new
field needs a default. How files are cut into blocks is frozen in `prepare/frozen.py`.
"""

from typing import Annotated, Any, TypeAlias

import msgspec

_Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]

# The purposes that are hashed with the seed.
FILE_ORDER = "stream files"
ROW_ORDER = "stream rows"

# How much of a source its fingerprint reads.
END_BYTES = 2**16  # of each end of a file; a gzip file ends in a checksum of all that it holds
SAMPLED_FILES = 32
LOCAL_FILES = 2**13
LOCAL_BYTES = 2**30


def range_bytes(window_tokens: int, files_open: int) -> int:
    """The size of the ranges that a file is shuffled in. With few files they are small."""
    return max(window_tokens // 2 * files_open, 2**14)


def slice_bytes(window_tokens: int, open_files: int) -> int:
    """How much an open file gives in its turn."""
    return max(window_tokens // open_files, 1)


def group_bytes(window_tokens: int) -> int:
    """How much text is tokenized at once. A window is a whole number of such groups."""
    return min(window_tokens // 4, 2**20)


# Added to a cursor's 32-bit digest once it covers a bad record with `TAG_OTHER`. The first release
# hashed that record's message instead. Its digests lack this and are not compared, so the source's
# fingerprint and the window's digest have to vouch for the place.
OTHER_FAULTS = 2**32


class FileCursor(msgspec.Struct, frozen=True, array_like=True):
    """How far an open file has been read."""

    file: _Count  # its index in this epoch's order of files
    range: _Count = 0  # the same, among the file's ranges
    slices: _Count = 0  # taken from that range
    digest: _Count = 0  # of their blocks


class EpochCursor(msgspec.Struct, frozen=True, array_like=True):
    """How far an epoch has been read. The first open file gives the next slice."""

    opened: _Count = 0
    open_files: tuple[FileCursor, ...] = ()


class WindowStart(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Where a shuffle window starts: all that it takes to make it and those after it."""

    row: _Count = 0
    epoch: _Count = 0
    cursor: EpochCursor = EpochCursor()
    # Joined documents go on across windows. The next begins with the last row that this one gave,
    # so that a packer sees the same neighbours as in a cache, and does not give that row again.
    repeats_row: bool = False
    offset: _Count = 0  # that row's first token, counted from the cursor
    dropped: dict[str, int] = {}  # before the cursor, in the first epoch


class SavedWindow(msgspec.Struct, frozen=True, array_like=True):
    """A window's start, and a hash of the documents that it held."""

    start: WindowStart
    digest: str


class StreamFingerprint(msgspec.Struct, frozen=True, kw_only=True):
    """What recognizes a stream's settings and source, wherever the files have moved."""

    settings: dict[str, Any]
    files: int
    size: int
    digests: dict[str, str]  # of whatever the files' location allows
    revision: str | None


class StreamState(msgspec.Struct, tag="stream", tag_field="kind", omit_defaults=True):
    """A stream's part of a loader's state."""

    source: StreamFingerprint
    ranks: tuple[int, int] | None  # the rank and world size that saved it, under `shard=True`
    window: SavedWindow | None = msgspec.field(name="place")  # of the last row that was used
    whole: bool = False  # conversations are packed whole, in place of the default packing

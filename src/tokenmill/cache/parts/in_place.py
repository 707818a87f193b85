"""A part whose tokens lie in another tool's files, because it was imported in place.

Such a cache is what a copying import would write, less its files of tokens and loss masks. A
split's tokens are ranges of another tool's files, one after another. The manifest vouches for the
list of those ranges. The folder that holds the files is stored apart, so that it can change while
the manifest, and all that is tied to it, stays the same.
"""

import os
import posixpath
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from tokenmill.arrays import bounds_of
from tokenmill.cache.parts.shard_files import ShardFiles
from tokenmill.cache.reading.checked_files import OpenFolder, PagedFile, matches_checksums
from tokenmill.cache.stored.format import MASK, PAGE_BYTES, TOKEN_FOLDER, TOKEN_RANGES, StoredColumn
from tokenmill.cache.stored.manifest import DamagedCache, Manifest, read_listed, to_json
from tokenmill.cache.stored.shards import ShardTable
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.storage.bucket import concurrently
from tokenmill.storage.folder import Folder
from tokenmill.storage.local import LocalFolder
from tokenmill.storage.locations import open_folder

_VERIFIED_AT_ONCE = 256 * PAGE_BYTES


class TokenRange(msgspec.Struct, frozen=True):
    """Consecutive tokens of one file."""

    file: str  # below the folder of token files
    size: int  # of the whole file, in bytes
    dtype: Annotated[str, msgspec.Meta(pattern=r"\A[<>|][iu][1248]\Z")]
    offset: int  # in bytes
    tokens: int
    mask: str | None = None  # a file with a byte for each of these tokens


class _TokenFolder(msgspec.Struct):
    folder: str  # a URL, or a path that is absolute or starts from the cache's folder


class ChangedTokenFile(TokenmillError):
    def __init__(self, cache: Folder, files: list[str], problem: str) -> None:
        self.name, self.problem = " or ".join(files), problem
        super().__init__(f"{self.name} {problem}. {repair_advice(cache)}")

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenmillError, (self.message,)


class InPlaceFiles(ShardFiles):
    """The files of a part's shards, where those of tokens and masks are other files' ranges."""

    def __init__(self, cache: Folder, manifest: Manifest, table: ShardTable, verify: bool) -> None:
        super().__init__(cache, table, verify)
        self._cache, self._ranges = cache, read_ranges(cache, manifest)[table.split]
        self._token_folder = OpenFolder(read_token_folder(cache))
        self._range_starts = list(accumulate((each.tokens for each in self._ranges), initial=0))
        self._shard_starts = bounds_of(table.rows["tokens"].astype(np.int64))
        self.remote |= self._token_folder.remote

    def changed_files(self) -> dict[str, str]:
        """Read every token and mask, and return each file that has changed, with its problem."""
        changed = {}
        for slot, column in enumerate(self.table.columns):
            for shard in np.flatnonzero(self.table.lengths(column)) if column.per_token else ():
                file = self.file(slot, int(shard))
                assert isinstance(file, _JoinedRanges)
                for start, stop in file.runs_of_pages():
                    try:
                        file.read(start, stop)
                    except ChangedTokenFile as error:
                        changed[error.name] = error.problem
        return changed

    def _open(self, shard: int, column: StoredColumn, file: PagedFile) -> PagedFile:
        if not column.per_token:
            return file
        first, stop = self._shard_starts[shard : shard + 2].tolist()
        dtype = np.dtype(column.dtype or self.table.token_type)
        pieces, number = [], bisect_right(self._range_starts, first) - 1
        while number < len(self._ranges) and (start := self._range_starts[number]) < stop:
            pieces.append(self._piece(self._ranges[number], column, start - first))
            number += 1
        return _JoinedRanges(self._cache, self._token_folder, file, pieces, dtype)

    def _piece(self, held: TokenRange, column: StoredColumn, first: int) -> "_Piece":
        folder, stop = self._token_folder, first + held.tokens
        if column is MASK:
            file = PagedFile(folder, held.mask, held.tokens, None) if held.mask else None
            return _Piece(file, np.dtype("u1"), 0, first, stop)
        file = PagedFile(folder, held.file, held.size, None)
        return _Piece(file, np.dtype(held.dtype), held.offset, first, stop)


class _Piece(NamedTuple):
    """A range of another tool's file, and the values of a shard that it holds."""

    file: PagedFile | None  # None for tokens with no mask, which are all scored
    dtype: np.dtype[Any]
    offset: int  # in bytes
    first: int  # negative if the range begins in an earlier shard
    stop: int


class _JoinedRanges(PagedFile):
    """Reads as the file that a copying import would have written, and checks its pages."""

    def __init__(
        self,
        cache: Folder,
        place: OpenFolder,
        copy: PagedFile,
        pieces: Sequence[_Piece],
        dtype: np.dtype[Any],
    ) -> None:
        super().__init__(place, copy.name, copy.size, copy.checksums)
        self._cache, self._pieces, self._dtype = cache, pieces, dtype
        self._stops = [piece.stop for piece in pieces]
        # Most shards lie in one file of the cache's type, and their reads need no arithmetic.
        only = pieces[0]
        self._plain = only.file if len(pieces) == 1 and only.dtype == dtype else None
        self._origin = only.offset - only.first * dtype.itemsize

    def read(self, start: int, stop: int) -> bytes:
        if self._plain:
            try:
                block = self._plain.read(self._origin + start, self._origin + min(stop, self.size))
                if matches_checksums(block, self.checksums, start):
                    return block
            except DamagedCache:
                pass  # the next read names the fault
        if (data := self._checked(start, stop)) is not None:
            return data
        self.place.descriptors.clear()  # the file may have been replaced by a sound one
        if (data := self._checked(start, stop)) is not None:
            return data
        raise ChangedTokenFile(self._cache, self._suspects(start, stop), "has changed")

    def advise(self, start: int, stop: int) -> None:
        for piece, low, high in self._located(start, stop):
            if piece.file:
                piece.file.advise(low, high)

    def runs_of_pages(self) -> Iterator[tuple[int, int]]:
        """Ranges that cover the file. A page that two files share is a range of its own."""
        shared = [stop * self._dtype.itemsize // PAGE_BYTES * PAGE_BYTES for stop in self._stops]
        edges = {*range(0, self.size, _VERIFIED_AT_ONCE), *shared}
        edges |= {edge + PAGE_BYTES for edge in shared}
        starts = sorted(edge for edge in edges if edge < self.size)
        return zip(starts, [*starts[1:], self.size], strict=True)

    def _checked(self, start: int, stop: int) -> bytes | None:
        """Some pages, or None if they are not those that were imported."""
        blocks = []
        for piece, low, high in self._located(start, stop):
            try:
                block = piece.file.read(low, high) if piece.file else b"\1" * (high - low)
            except DamagedCache as error:
                location = error.folder.locate(error.name)
                raise ChangedTokenFile(self._cache, [location], error.problem) from None
            if piece.dtype != self._dtype:
                values = np.frombuffer(block, piece.dtype)
                converted = values.astype(self._dtype)
                if (converted != values).any():  # in bytes that the checksums do not cover
                    return None
                block = converted.tobytes()
            blocks.append(block)
        data = b"".join(blocks)
        return data if matches_checksums(data, self.checksums, start) else None

    def _located(self, start: int, stop: int) -> Iterator[tuple[_Piece, int, int]]:
        """Each piece that holds some of these bytes, and where they lie in its file."""
        first, last = start // self._dtype.itemsize, min(stop, self.size) // self._dtype.itemsize
        number = bisect_right(self._stops, first)
        while first < last:
            piece = self._pieces[number]
            end, width = min(last, piece.stop), piece.dtype.itemsize
            origin = piece.offset - piece.first * width
            yield piece, origin + first * width, origin + end * width
            first, number = end, number + 1

    def _suspects(self, start: int, stop: int) -> list[str]:
        """The files that make up the first page that has changed."""
        pages = ((at, min(at + PAGE_BYTES, stop)) for at in range(start, stop, PAGE_BYTES))
        changed = next((page for page in pages if self._checked(*page) is None), (start, stop))
        files = (piece.file for piece, _, _ in self._located(*changed))
        return list(dict.fromkeys(self.place.folder.locate(file.name) for file in files if file))


def repair_advice(cache: Folder) -> str:
    return (
        f"The cache at {cache.location} reads its tokens in place. If their files have moved, say "
        "where with `tokenmill relocate`. If one has changed, restore it, or repeat the import "
        f"with {option('overwrite', True)}."
    )


def read_ranges(cache: Folder, manifest: Manifest) -> dict[str, list[TokenRange]]:
    """The ranges that make up each split."""
    data = read_listed(cache, manifest, TOKEN_RANGES)
    return msgspec.json.decode(data, type=dict[str, list[TokenRange]])


def file_sizes(ranges: dict[str, list[TokenRange]]) -> dict[str, int]:
    """The size of every file that a cache reads in place, by its name."""
    every = [each for split in ranges.values() for each in split]
    masks = {each.mask: each.tokens for each in every if each.mask}
    return {each.file: each.size for each in every} | masks


def wrong_sizes(token_folder: Folder, ranges: dict[str, list[TokenRange]]) -> dict[str, str]:
    """The location of each file that is missing or has another size, with its problem.

    This reads each file's last byte. A listing of the folder could take hours, or be forbidden.
    """
    sizes = file_sizes(ranges)

    def last_bytes(name: str) -> bytes:
        return token_folder.read_range(name, sizes[name] - 1, sizes[name] + 1)

    problems = {}
    for name, found in zip(sizes, concurrently(last_bytes, sizes), strict=True):
        if not found:
            problems[token_folder.locate(name)] = "is missing or cut short"
        elif len(found) > 1:
            problems[token_folder.locate(name)] = f"has grown past its {sizes[name]:,} bytes"
    return problems


def read_token_folder(cache: Folder) -> Folder:
    """The folder that holds a cache's token files."""
    try:
        location = msgspec.json.decode(cache.read(TOKEN_FOLDER) or b"", type=_TokenFolder).folder
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise TokenmillError(
            f"{cache.locate(TOKEN_FOLDER)} is missing or damaged. Say where the cache's token "
            "files are with `tokenmill relocate`."
        ) from None
    if "://" in location or location.startswith("/"):
        return open_folder(location, cache.storage_options)
    if isinstance(cache, LocalFolder):
        return LocalFolder(os.path.join(os.path.realpath(cache.location), location))
    return cache.child(location)


def write_token_folder(cache: Folder, files: Folder, *, replace: bool = True) -> None:
    """Store where a cache's token files are: by a relative path, if both are on one store."""
    (store, path), (cache_store, cache_path) = store_and_path(files), store_and_path(cache)
    location = posixpath.relpath(path, cache_path) if store == cache_store else store + path
    data = to_json(_TokenFolder(location)) + b"\n"
    if cache.read(TOKEN_FOLDER) != data:
        try:
            cache.write(TOKEN_FOLDER, data, replace=replace)
        except OSError as error:
            raise TokenmillError(f"Cannot write {cache.locate(TOKEN_FOLDER)}: {error}.") from error
        cache.delete([])  # which removes the folder of scratch files, if that is empty


def store_and_path(folder: Folder) -> tuple[str, str]:
    """A folder's protocol and bucket, or "" on a disk; and its path there, with links resolved."""
    if isinstance(folder, LocalFolder):
        return "", os.path.realpath(folder.location)
    protocol, _, rest = folder.location.partition("://")
    bucket, _, path = rest.partition("/")
    return f"{protocol}://{bucket}", f"/{path}"


def resolved(folder: Folder, name: str) -> str:
    """A file's location in a form that is the same however it was reached.

    A URL loses its protocol, since one bucket has several, such as `s3` and `s3a`.
    """
    if isinstance(folder, LocalFolder):
        return os.path.realpath(folder.locate(name))
    return posixpath.normpath(folder.locate(name).rpartition("://")[2])

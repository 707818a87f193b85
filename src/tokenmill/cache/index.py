"""Derived indexes: arrays worked out from a cache's documents, such as the rows of a packing.

An index is a folder, named by all that decides it, and is planned a block of documents at a time:

    N.COLUMN      block N's part of a column
    N.json        its totals, and the checksum and first value of each page of those files
    N.claim       there while a process plans the block, so that others take the next
    blocks.json   every block's totals and lengths; written last

Each JSON file starts with a line of its checksum and the documents in a block. Whatever is missing
or damaged is planned again, even while the index is in use, so the folder is always safe to delete.
Processes that build it at once share the blocks. A claim is no lock: two processes that plan the
same block write the same bytes.
"""

import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar
from urllib.parse import quote, unquote_to_bytes

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from tokenmill.arrays import Ints, bounds_of, starts_of
from tokenmill.cache.parts.store import locate
from tokenmill.cache.reading.checked_files import TABLE_BYTES, BoundedDict, OpenFolder, PagedFile
from tokenmill.cache.reading.paged_array import PagedArray
from tokenmill.cache.stored.format import PAGE_BYTES
from tokenmill.cache.stored.manifest import DamagedCache, checksum, to_json
from tokenmill.cache.stored.pages import page_checksums
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.storage.home import all_remembered, home, remembered
from tokenmill.storage.local import LocalFolder, atomic_write

T = TypeVar("T")

_VERSION = 5  # raise it when the files or any index's content change
_READABLE = "v[45]"  # the versions whose views `stored_index` can read
_MANY_RANKS = 8
_MANY_DOCUMENTS = 800_000_000  # tens of seconds, if only one machine's ranks share them
_PATIENCE_SECONDS = 5.0  # with claims that bring no block, since their process may have died
_BLOCKS = "blocks.json"
_NOTED = "index-folders"  # in the user's own folder
_MEMBERS = "members.json"  # beside the indexes of a union


class Running(NamedTuple):
    """A block's part of a column that goes on from one of the earlier blocks' totals.

    That total is added as the column is read, so blocks can be planned in any order.
    """

    values: Ints
    total: str


class Index(NamedTuple):
    """Columns of whole numbers and their totals."""

    columns: Mapping[str, "NDArray[Any] | IndexColumn"]
    totals: Mapping[str, int]  # added up over the blocks


class IndexBlock(NamedTuple):
    """The same for one block of documents, as it is planned."""

    columns: Mapping[str, NDArray[Any] | Running]
    totals: Mapping[str, int]


# From a block's first document and its last one's successor.
BlockPlanner: TypeAlias = Callable[[int, int], IndexBlock]


def index_folder(index_dir: Path | None, fingerprint: str) -> Path:
    """The folder for the indexes of the documents that have this fingerprint."""
    return (index_dir or home() / "indexes") / f"v{_VERSION}-{fingerprint}"


def after_erasure(folder: Path, erased: Ints, *, reuse: bool = True) -> Path:
    """The folder for an index that would read erased values, from the one that it had before.

    That one stays for what was planned with all the values: an untouched copy of the cache may
    use it. If it is finished and `reuse` allows, it serves here too.
    """
    if not erased.size or (reuse and (folder / _BLOCKS).exists()):
        return folder
    return folder.with_name(f"{folder.name}.{checksum(erased.astype('<i8').tobytes())}")


def note_index_folder(folder: Path, members: Sequence[tuple[str, int]]) -> None:
    """Let `erase` find a folder of views' indexes, with each part's fingerprint and place."""
    root = os.fsencode(folder.parent.absolute())
    remembered(_NOTED, checksum(root), lambda: quote(root))
    if len(members) > 1 and not (folder / _MEMBERS).exists():
        with suppress(OSError), atomic_write(folder / _MEMBERS, durable=False) as file:
            file.write(to_json(members))


def index_folders(index_dir: Path | None) -> Iterator[tuple[Path, str, list[tuple[str, int]]]]:
    """The folders that this user's indexes are in, and those in `index_dir`.

    Each comes with the fingerprint of its documents, and with its parts as they were noted.
    """
    noted = (os.fsdecode(unquote_to_bytes(each)) for each in all_remembered(_NOTED).values())
    for root in dict.fromkeys(filter(None, [home() / "indexes", index_dir, *map(Path, noted)])):
        for folder in sorted(root.glob(f"{_READABLE}-*")):
            fingerprint = folder.name.partition("-")[2]
            members = [(fingerprint, 0)]
            with suppress(OSError, msgspec.DecodeError):
                data = (folder / _MEMBERS).read_bytes()
                members += msgspec.json.decode(data, type=list[tuple[str, int]])
            yield folder, fingerprint, members


def stored_views(index_dir: Path | None, fingerprint: str) -> list[Path]:
    """The folders of all the views of some documents, also those that an older release built."""
    return sorted(index_folder(index_dir, "").parent.glob(f"{_READABLE}-{fingerprint}/view-*"))


def stored_index(folder: Path, block_documents: int) -> Index | None:
    """The index in a folder, if it is finished. Damage is an error, since nothing can plan it."""

    def refuse(number: int) -> IndexBlock:
        raise TokenmillError(f"Block {number} of the index at {folder} is damaged.")

    files = _IndexFiles(folder, refuse, block_documents)
    return _index_of(files) if files.open() else None


def load_index(
    folder: Path | None,
    documents: int,
    plan: BlockPlanner,
    block_documents: int,
    *,
    ranks: int = 1,
    starts: Sequence[int] | None = None,
) -> Index:
    """The index in a folder, built first if need be. With no folder, it is built in memory.

    `ranks` is how many processes would be waiting for the same index. `starts` are the blocks'
    first documents, if the blocks are not all of one size.
    """
    starts = range(0, documents, block_documents) if starts is None else starts

    def plan_block(number: int) -> IndexBlock:
        return plan(starts[number], starts[number + 1] if number + 1 < len(starts) else documents)

    if folder is None:
        totals: Counter[str] = Counter()
        parts = []
        for number in range(len(starts)):
            columns, own = plan_block(number)
            parts.append(
                {
                    name: each.values + totals[each.total] if isinstance(each, Running) else each
                    for name, each in columns.items()
                }
            )
            totals.update({name: int(count) for name, count in own.items()})
        names = parts[0] if parts else ()
        return Index({name: np.concatenate([p[name] for p in parts]) for name in names}, totals)

    files = _IndexFiles(folder, plan_block, block_documents)
    if not files.open():
        if ranks > _MANY_RANKS and documents > _MANY_DOCUMENTS:
            raise TokenmillError(
                f"This run needs an index of {documents:,} documents, and {ranks} ranks would "
                "all wait to build it. Run `tokenmill plan` with the same settings first, with an "
                f"index folder that every rank can read. It goes in {folder}."
            )
        files.build(len(starts))
    return _index_of(files)


def _index_of(files: "_IndexFiles") -> Index:
    totals: Counter[str] = Counter()
    for block in files.blocks:
        totals.update(block.totals)
    stored = files.blocks[0].columns if files.blocks else ()
    return Index({name: IndexColumn(files, name) for name in stored}, totals)


def kept_bytes(folder: Path, make: Callable[[], bytes]) -> bytes:
    """A small result of a long pass, which is kept as an index of one block."""

    def plan(*_: int) -> IndexBlock:
        return IndexBlock({"bytes": np.frombuffer(make(), np.uint8)}, {})

    return load_index(folder, 1, plan, 1).columns["bytes"][:].tobytes()


def damaged_indexes(root: Path) -> dict[Path, str]:
    """Each damaged file of the indexes below a folder. An unfinished index is not damaged."""
    damage = {}
    for path in sorted(root.rglob("*.json")):
        if path.name != _BLOCKS and not path.stem.isdecimal():
            continue
        folder = LocalFolder(path.parent)
        stated, _, body = (folder.read(path.name) or b"").partition(b"\n")
        if stated != _seal(path, stated.partition(b" ")[2].decode("latin-1"), body):
            damage[path] = "does not match its checksum"
        elif path.name != _BLOCKS:
            for column, (checksums, _) in msgspec.json.decode(body)[1].items():
                file = path.with_suffix(f".{column}")
                if (data := folder.read(file.name)) is None:
                    damage[file] = "is missing"
                elif page_checksums(data) != checksums:
                    damage[file] = "does not match its checksum"
    return damage


def _seal(path: Path, block_documents: int | str, body: bytes) -> bytes:
    """The checksum covers the file's place too, so that another index's file is refused."""
    place = to_json([*path.parts[-3:], str(block_documents)])
    return f"{checksum(place + body)} {block_documents}".encode()


class _Extent(NamedTuple):
    dtype: str
    length: int
    first_value: int
    running: str  # the total that it goes on from, if any


class _Block(msgspec.Struct):
    totals: dict[str, int]
    columns: dict[str, _Extent]
    pages_checksum: str


_Pages: TypeAlias = dict[str, tuple[list[int], list[int]]]  # checksums and first values, by column


class _IndexFiles:
    """An index's folder: reading its files, and writing those that are missing or damaged."""

    def __init__(self, path: Path, plan: Callable[[int], IndexBlock], block_documents: int) -> None:
        self._path, self._plan, self._block_documents = path, plan, block_documents
        self._described: BoundedDict[int, dict[str, PagedFile]] = BoundedDict()
        self._folder = OpenFolder(LocalFolder(path))
        self.blocks: list[_Block] = []

    def open(self) -> bool:
        self.blocks = self._read(_BLOCKS, list[_Block]) or []
        return bool(self.blocks)

    def build(self, count: int) -> None:
        """Plan the blocks that no other builder has stored or claimed, and wait for those."""
        # Once glibc has freed this much at once, it keeps each block's memory for the next.
        np.empty(24 * 2**20, np.uint8)
        found: dict[int, _Block] = {}
        deadline = math.inf
        while missing := [number for number in range(count) if number not in found]:
            given_up = time.monotonic() > deadline
            if new := {n: block for n in missing if (block := self._obtain(n, given_up))}:
                found |= new
                deadline = math.inf
            else:
                deadline = min(deadline, time.monotonic() + _PATIENCE_SECONDS)
                time.sleep(0.02)
        self.blocks = [found[number] for number in range(count)]
        self._write_json(_BLOCKS, self.blocks)

    def _obtain(self, number: int, despite_claim: bool) -> _Block | None:
        """A block as it is stored, or planned now. None while another process is at it."""
        claim, name, kind = self._path / f"{number}.claim", f"{number}.json", tuple[_Block, _Pages]
        if stored := self._read(name, kind):
            return stored[0]
        with self._explaining():
            self._path.mkdir(parents=True, exist_ok=True)
            try:
                claim.touch(exist_ok=False)
            except FileExistsError:
                if not despite_claim:
                    return None
        try:  # it may have been stored since the first look
            return (self._read(name, kind) or self._write_block(number))[0]
        finally:
            with suppress(OSError):
                claim.unlink()

    def describe(self, column: str, number: int) -> PagedFile:
        if not (files := self._described.get(number)):
            block, files = self.blocks[number], {}
            stored = self._read(f"{number}.json", tuple[_Block, _Pages])
            pages = stored[1] if stored and stored[0] == block else self._rebuild(number)
            for name, (dtype, length, *_) in block.columns.items():
                checksums, first_values = (np.array(each, np.int64) for each in pages[name])
                size = length * np.dtype(dtype).itemsize
                files[name] = PagedFile(
                    self._folder, f"{number}.{name}", size, checksums.data, first_values.data
                )
            cost = sum(file.size for file in files.values()) // (PAGE_BYTES // 16) + 2**11
            self._described.add(number, files, TABLE_BYTES, cost)
        return files[column]

    def repairing(self, read: Callable[..., T], *arguments: Any) -> T:
        """Call `read`, and plan again each block in which it finds damage."""
        rebuilt: set[int] = set()
        while True:
            try:
                return read(*arguments)
            except DamagedCache as damage:
                if damage.folder is not self._folder.folder:  # the cache, read to plan a block
                    raise
                number = int(damage.name.partition(".")[0])
                if number in rebuilt:
                    raise self._unusable(f"{damage.name} was damaged again once rebuilt") from None
            rebuilt.add(number)
            self._rebuild(number)

    def _rebuild(self, number: int) -> _Pages:
        return self._write_block(number, self.blocks[number])[1]

    def _write_block(self, number: int, expected: _Block | None = None) -> tuple[_Block, _Pages]:
        planned, totals = self._plan(number)
        columns = {n: c if isinstance(c, Running) else Running(c, "") for n, c in planned.items()}
        arrays = {name: np.ascontiguousarray(each.values) for name, each in columns.items()}
        pages = {
            name: (page_checksums(a.data.cast("B")), a[:: PAGE_BYTES // a.itemsize].tolist())
            for name, a in arrays.items()
        }
        block = _Block(
            {name: int(count) for name, count in totals.items()},
            {
                name: _Extent(a.dtype.str, len(a), int(a[:1].sum()), columns[name].total)
                for name, a in arrays.items()
            },
            checksum(to_json(pages)),
        )
        if expected not in (None, block):
            raise self._unusable("it was damaged, and its packing now gives other rows than before")
        for name, array in arrays.items():
            self._write(f"{number}.{name}", array.data)
        self._write_json(f"{number}.json", (block, pages))
        return block, pages

    def _read(self, name: str, kind: type[T]) -> T | None:
        with self._explaining():
            stated, _, body = (self._folder.folder.read(name) or b"").partition(b"\n")
        return msgspec.json.decode(body, type=kind) if stated == self._seal(name, body) else None

    def _write_json(self, name: str, value: object) -> None:
        body = to_json(value)
        self._write(name, b"\n".join([self._seal(name, body), body]))

    def _write(self, name: str, data: bytes | memoryview) -> None:
        # Nothing is synced, since the checksums find what a power cut has damaged.
        with self._explaining(), atomic_write(self._path / name, durable=False) as file:
            file.write(data)

    def _seal(self, name: str, body: bytes) -> bytes:
        return _seal(self._path / name, self._block_documents, body)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._unusable(str(error)) from None

    def _unusable(self, problem: str) -> TokenmillError:
        return TokenmillError(
            f"The index at {self._path} cannot be used: {problem}. It is safe to delete that "
            f"folder. To keep indexes elsewhere, pass {option('index_dir')}."
        )


class IndexColumn:
    """A column of a stored index, with the few methods of a NumPy array that look values up."""

    def __init__(self, files: _IndexFiles, name: str) -> None:
        extents = (block.columns[name] for block in files.blocks)
        types, lengths, first_values, (running, *_) = zip(*extents, strict=True)
        self._bases = starts_of(np.array([b.totals.get(running, 0) for b in files.blocks]))
        self._has_bases = self._bases.any()
        counts, describe = np.array(lengths, np.int64), partial(files.describe, name)
        self._array = PagedArray(describe, counts, np.dtype(types[0]))
        self._repairing = files.repairing
        self._firsts = bounds_of(counts)
        self._filled = np.flatnonzero(counts)
        self._first_values = (np.array(first_values, np.int64) + self._bases)[self._filled]

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, at: ArrayLike | slice) -> NDArray[Any]:
        places = np.arange(*at.indices(len(self))) if isinstance(at, slice) else np.asarray(at)
        flat = places.ravel()
        if len(flat) and flat.min() < 0:
            flat = np.where(flat < 0, flat + len(self), flat)
        blocks, within = locate(self._firsts, flat)
        values = self._repairing(self._array.take, blocks, within)
        if self._has_bases:
            values += self._bases[blocks]
        return values.reshape(places.shape)

    def take(self, at: Ints, mode: Literal["clip"]) -> NDArray[Any]:
        return self[at.clip(0, len(self) - 1)]

    def searchsorted(self, values: ArrayLike, side: Literal["left", "right"] = "left") -> Ints:
        asked = np.asarray(values, np.int64)
        if not len(self):
            return np.zeros_like(asked)
        flat = asked.ravel() - (side == "left")
        blocks = self._filled[np.maximum(self._first_values.searchsorted(flat, "right") - 1, 0)]
        own = flat - self._bases[blocks] if self._has_bases else flat
        found = self._firsts[blocks] + self._repairing(self._array.search, blocks, own)
        return found.reshape(asked.shape)

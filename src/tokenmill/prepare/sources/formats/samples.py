"""WebDataset's samples: a text in an archive, and the JSON file that describes it."""

import io
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any, NamedTuple

import xxhash

from tokenmill.prepare.frozen import FILE_BYTES
from tokenmill.prepare.sources.membership.census import (
    LARGEST_SIDECAR,
    reads_sample_text,
    sample_key,
)
from tokenmill.prepare.sources.records import BadRecord, Block, ReadOptions, Records
from tokenmill.prepare.sources.values import TOLERANT_JSON

_WINDOW_BYTES = 2**24  # how far apart the two may lie. WebDataset puts them side by side


class Member(NamedTuple):
    """A file in an archive."""

    name: str
    size: int
    file: IO[bytes] | None  # None if it is passed over
    sidecar: bytes | None = None  # the JSON that describes it


def has_samples(members: Iterable[Member]) -> bool:
    keys: dict[bool, set[str]] = {True: set(), False: set()}
    for member in members:
        if key := _key(member):
            keys[_is_text(member)].add(key)
    return not keys[True].isdisjoint(keys[False])


def _is_text(member: Member) -> bool:
    return member.name.lower().endswith(".txt")


def _key(member: Member) -> str | None:
    small = _is_text(member) or member.size <= LARGEST_SIDECAR
    return sample_key(member.name) if member.file and small else None


@dataclass
class _Held:
    member: Member
    key: str | None
    weight: int  # the bytes of memory that it takes


def as_samples(members: Iterable[Member], options: ReadOptions) -> Iterator[Member]:
    """The members in order, with only one file of each pair of text and JSON to be read."""
    reads_text = reads_sample_text(options)
    window: deque[_Held] = deque()
    single: dict[str, _Held] = {}  # those that still lack their other half
    size = 0
    for member in members:
        held = _Held(member, _key(member), FILE_BYTES + (member.size if member.file else 0))
        if member.file and held.weight <= _WINDOW_BYTES:
            held.member = member._replace(file=io.BytesIO(member.file.read()))
        if held.key is not None:
            other = single.setdefault(held.key, held)
            if _is_text(other.member) != _is_text(member):
                del single[held.key]
                text, sidecar = (held, other) if _is_text(member) else (other, held)
                _join(text, sidecar, reads_text=reads_text)
        window.append(held)
        size += held.weight
        # One that is too large to hold empties the window, and is read before the archive moves on.
        while size > _WINDOW_BYTES:
            oldest = window.popleft()
            size -= oldest.weight
            if oldest.key is not None and single.get(oldest.key) is oldest:
                del single[oldest.key]
            yield oldest.member
    yield from (held.member for held in window)


def _join(text: _Held, sidecar: _Held, *, reads_text: bool) -> None:
    if reads_text and sidecar.member.file:
        text.member = text.member._replace(sidecar=sidecar.member.file.read())
    passed = sidecar if reads_text else text
    passed.member = passed.member._replace(file=None)


def with_sidecar(block: Block, sidecar: bytes, options: ReadOptions) -> Block:
    """A text's block, whose records also have the fields of its JSON."""
    digest = xxhash.xxh3_128_digest(block.digest + sidecar)
    return replace(block, digest=digest, content=partial(_records, block, sidecar, options))


def _records(block: Block, sidecar: bytes, options: ReadOptions) -> Records:
    records = block.records()
    found: Any = None
    with suppress(ValueError, RecursionError):
        found = TOLERANT_JSON.decode(sidecar.decode("utf-8-sig", "replace"))
    if not isinstance(found, dict):
        problem = BadRecord("the JSON file beside it is not one valid object")
        return replace(records, values=[problem] * len(records.values))
    shared = {name: value for name, value in found.items() if options.reads(name)}
    return replace(records, fields=[shared | (own or {}) for _, _, own in records.rows()])

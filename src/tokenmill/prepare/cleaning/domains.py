"""Lists of blocked domains: reading them, and finding whether a URL's host is in or below one."""

import re
import unicodedata
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from tokenmill.errors import TokenmillError
from tokenmill.prepare.cleaning.steps import WITH_FIELD, Edited
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.prepare.sources.listing import list_sources, report_passed_over
from tokenmill.prepare.sources.names import type_of
from tokenmill.prepare.sources.records import BadRecord, ReadOptions
from tokenmill.prepare.sources.units import FileRange
from tokenmill.prepare.sources.values import reach
from tokenmill.storage.folder import Location, StorageOptions

BLOCK_DOMAINS = "block-domains"
_ARGUMENT = re.compile(r"(?:([\w.-]+)=)?(.+)", re.DOTALL)
# WARC files put a URL in angle brackets, and browsers take a backslash for a slash.
_HOST = re.compile(r"[\s<]*(?:[a-zA-Z][a-zA-Z0-9+.-]*:(?=//))?/*(?:[^/\\?#]*@)?([^/\\?#:>\s]*)")

_PLAIN_DOMAIN = re.compile(r"[a-z0-9_-]+(?:\.[a-z0-9_-]+)+")
_COMMENT = re.compile(r"^(?:[!\[]|//).*|(?:^|(?<=\s))#.*")
_CELL_BREAK = re.compile(r"[,;\t]")
_HEADING = re.compile(r"(?:blocked[ _-]?)?(?:domain|host|url|site|website)[ _-]?(?:name)?s?", re.I)
_HOSTS_ADDRESS = re.compile(r"(?:0\.0\.0\.0|127\.0\.[01]\.1|255\.255\.255\.255|\S*::\S*)\s+")
# A name, perhaps with the marks that URLs, wildcards or ad blockers put around it.
_ENTRY = re.compile(r"(?:https?://|\|\|)?(\*?\.)?([^\s/:^*|$@]+)(?::\d+)?[/^]?", re.IGNORECASE)
_TABLES = "json", "jsonl", "parquet", "arrow"


class DomainList:
    """Domains as sorted 64-bit hashes, so that a million take 8 MB in each worker."""

    def __init__(self, lists: Location | Sequence[Location], storage_options: StorageOptions):
        options = ReadOptions(format="text", documents="line", storage_options=storage_options)
        report_passed_over(listing := list_sources(lists, options))
        domains = (domain for file in listing.files for domain in _domains_in(file, options))
        hashes = np.sort(np.fromiter(map(_hash, domains), np.uint64))
        if not len(hashes):
            raise TokenmillError(f"{listing.files[0].location} lists no domain. Check the path.")
        hashes = hashes[np.append(True, hashes[1:] != hashes[:-1])]
        self._hashes = array("Q", hashes.tobytes())
        self.digest = xxhash.xxh3_64_hexdigest(hashes.astype("<u8").data)

    def blocks(self, url: str) -> bool:
        """Whether a URL's host is a listed domain, or a subdomain of one."""
        host = _canonical(_HOST.findall(url)[0])
        while host:
            key = _hash(host)
            place = bisect_left(self._hashes, key)
            if place < len(self._hashes) and self._hashes[place] == key:
                return True
            host = host.partition(".")[2]
        return False


@dataclass(frozen=True)
class DomainFilter:
    """The step `block-domains`, which drops the records whose URL a list blocks."""

    field: str
    domains: DomainList

    @classmethod
    def of(cls, argument: str, storage_options: StorageOptions) -> "DomainFilter":
        if not (match := _ARGUMENT.fullmatch(argument)):
            raise TokenmillError(f"Write {BLOCK_DOMAINS}:FILE, or {BLOCK_DOMAINS}:FIELD=FILE.")
        return cls(match[1] or "url", DomainList(match[2], storage_options))

    @cached_property
    def identity(self) -> str:
        """It holds a hash of the domains, and not the file's name."""
        return f"{BLOCK_DOMAINS}:{self.field}={self.domains.digest}"

    def __call__(self, text: str, fields: dict[str, Any], _: ReadOptions) -> str | Edited:
        if not (urls := urls_in(reach(fields, self._where))):
            return text
        is_blocked = any(map(self.domains.blocks, urls))
        return Edited(None if is_blocked else text, [(self.identity, WITH_FIELD, 1)])

    @cached_property
    def _where(self) -> ReadOptions:
        return ReadOptions(text_field=self.field)


def urls_in(value: Any) -> list[str]:
    """A field's URLs: none, one, or those of a list."""
    if isinstance(value, list | np.ndarray):
        return [url for each in value for url in urls_in(each)]
    if isinstance(value, bytes):  # a binary column
        value = value.decode(errors="replace")
    return [value] if isinstance(value, str) and value else []


def _hash(domain: str) -> int:
    return xxhash.xxh3_64_intdigest(domain.encode())


def _canonical(host: str) -> str:
    """A host in lower case and in ASCII, as DNS has it."""
    if host.isascii():
        return host.lower().rstrip(".")
    labels = unicodedata.normalize("NFKC", host).lower().replace("。", ".").rstrip(".").split(".")
    # The codec "idna" follows an old standard, by which faß.de is fass.de.
    return ".".join(
        label if label.isascii() else f"xn--{label.encode('punycode').decode()}" for label in labels
    )


def _domains_in(file: SourceFile, options: ReadOptions) -> Iterator[str]:
    column = None  # of the domains, once a heading has named it
    is_at_top = True
    for number, line in _lines(file, options):
        if column is None and _PLAIN_DOMAIN.fullmatch(line):  # as nearly always
            is_at_top = False
            yield line
            continue
        line = _COMMENT.sub("", line.strip())
        if address := _HOSTS_ADDRESS.match(line):  # such a file also names `localhost`
            entries = [name for name in line[address.end() :].split() if "." in name]
        else:
            cells = [cell.strip().strip("\"'") for cell in _CELL_BREAK.split(line)]
            if is_at_top and any(headings := [bool(_HEADING.fullmatch(cell)) for cell in cells]):
                column, is_at_top = headings.index(True), False
                continue
            entries = " ".join(cells if column is None else cells[column : column + 1]).split()
        for entry in entries:
            is_at_top = False
            yield _domain_of(entry, f"{file.location}, line {number}")


def _lines(file: SourceFile, options: ReadOptions) -> Iterator[tuple[int, str]]:
    """A text file's lines, or the field `domain` of a table's records, with their numbers."""
    if type_of(file.name).format in _TABLES:
        options = replace(options, format=None, text_field="domain")
    first = 1
    for block in FileRange(file, 0, None, file.size).blocks(options):
        for number, value, _ in block.records().rows():
            if isinstance(value, BadRecord):
                raise TokenmillError(
                    f"{file.location}, {block.noun} {first + number}: a list of domains is UTF-8 "
                    "text, or a table with the field 'domain'. Save it as one of those."
                )
            if isinstance(value, str):
                yield from ((first + number, line) for line in value.splitlines())
        first += block.count


def _domain_of(entry: str, place: str) -> str:
    if match := _ENTRY.fullmatch(entry):
        domain = _canonical(match[2])
        # One label is a whole top-level domain, so it must be marked as meant.
        if _PLAIN_DOMAIN.fullmatch(f"any.{domain}" if match[1] else domain):
            return domain
    raise TokenmillError(
        f"{place}: {entry!r:.80} is not a domain. Write each as example.com, with no path, and a "
        "top-level one as .example. Start a comment with #, and head a table's column `domain`."
    )

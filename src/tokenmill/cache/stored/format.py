"""The stored format, which never changes except by addition. `docs/format.md` explains it.

No checksum, fingerprint, key or file depends on anything but the values here. A cache that uses
nothing new keeps its bytes and stays version 1.
"""

from typing import NamedTuple

import numpy as np

from tokenmill.cache import documents

FORMAT = "tokenmill"
VERSION = 4  # the newest that this release reads
IN_PLACE_VERSION = 3  # the first whose tokens may lie in another tool's files
ERASED_VERSION = 4  # the first in which documents may be erased
KEY_VERSION = 1  # part of each commit record's key, whatever the cache's version

MANIFEST = "manifest.json"
SOURCES = "sources.json"
RECEIPTS = "receipts.json"
LINEAGE = "lineage.json"
PADDING = "padding tokens"  # among the counts of what was dropped, where the others are records
TOKENIZER = "tokenizer/"
SHARD_TABLE = "shards.bin"
TOKEN_RANGES = "token_ranges.json"  # this and the next are only for tokens in place
TOKEN_FOLDER = "token_folder.json"
MEMBER_LIST = "members.json"  # in the folder of the caches that a recipe's `each` has made
ERASED = "erased-{}.json"  # with its own checksum
ATTACHED_TOKENIZER = "attached_tokenizer.json"
OWN_VOCABULARY = "tokenmill_vocabulary.json"  # among an attached tokenizer's files

# These fields are always written, in this order. Any other field of any stored record is written
# after them, and only if it differs from its default.
MANIFEST_FIELDS = (
    *("format", "version", "settings", "vocabulary", "line_ends"),
    *("splits", "dropped", "skipped", "files", "checksum"),
)
VOCABULARY_FIELDS = (
    *("size", "kind", "digest", "before", "after", "bos_id", "eos_id"),
    *("pad_id", "cls_id", "sep_id", "mask_id", "unk_id", "special_ids"),
)

SHARD_COUNTS = ("documents", "tokens", "lines", "first_record")  # before a row's checksums

FINGERPRINT_PRIME = 2**127 - 1
FINGERPRINT_BASE = 0x1E3779B97F4A7C15F39CC0605CEDC835
PAGE_BYTES = 2**14
EMPTY_CHECKSUM = 0x2D06800538D394C2  # XXH3-64 of no bytes: such a file is not stored


class StoredColumn(NamedTuple):
    """One of a shard's files: an array of little-endian numbers."""

    suffix: str
    counted_by: str | None  # the field of the shard table that has its length
    dtype: str | None = "<i8"  # None for the vocabulary's token type
    column: documents.Column | None = None  # what it is called in a batch of documents
    fingerprint_weight: int = 0  # the multiple of its hash that is added to each document's
    version: int = 1  # the first whose shards have it

    @property
    def per_token(self) -> bool:
        """Whether it has a value for each token. A cache in place has no file of such a column."""
        return self.counted_by == "tokens"


TOKENS = StoredColumn(".ds", "tokens", None, fingerprint_weight=1)
ENDS = StoredColumn(".ds.index", "documents")  # in tokens from the shard's start, as marks are
ORIGINS = StoredColumn(".origins", "documents", column=documents.ORIGINS)  # less `first_record`
LINES = StoredColumn(".lines", "lines", column=documents.LINE_ENDS, fingerprint_weight=2)
PAGES = StoredColumn(".pages", None, "u1")  # the checksums of the other files' pages
# A column with a default has no file in a shard, and no part in a document's hash, where it holds
# nothing else. So a mask that scores every token leaves a cache as it would be without one.
MASK = StoredColumn(".mask", "tokens", "u1", documents.LOSS_MASK, fingerprint_weight=3, version=2)

# In the order of their checksums. A new one goes last, under a new version, and the manifest gets
# a flag with its column's name, as it has `line_ends`.
STORED_COLUMNS = [TOKENS, ENDS, ORIGINS, LINES, PAGES, MASK]


def version_of(files: int) -> int:
    """The first version whose shards have so many files."""
    return STORED_COLUMNS[files - 1].version


def stored_columns(version: int) -> list[StoredColumn]:
    return [stored for stored in STORED_COLUMNS if stored.version <= version]


def shard_row(files: int = 5) -> np.dtype[np.void]:
    """A row of the shard table, for shards of so many files."""
    counts = [(name, "<u8") for name in SHARD_COUNTS]
    return np.dtype([*counts, ("checksums", "<u8", (files,))])

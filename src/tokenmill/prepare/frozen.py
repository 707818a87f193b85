"""Definitions that decide a stream's batches, its saved state or a cache's shards.

None may change, or a released run would resume on other batches; `tests/golden` pins them. Sizes
that only tune speed or memory stay beside the code that uses them.
"""

from typing import Any

# A block of records ends once it holds this much. A stream cuts its slices from blocks.
BLOCK_BYTES = 2**20
RECORD_BYTES = 16  # counted for each parsed record, beside its characters or ids
ID_BYTES = 4  # counted for each ready-made id

# Files are cut into ranges, which a stream shuffles, and joined into units, which become shards.
HEAD_BYTES = 4096  # the start of a file that shows its format, and whether it can be cut
EXPANSION = 4  # what a compressed file is assumed to grow by
FILE_BYTES = 1024  # counted for each file, so that tiny files are shared out too
SHORTEST_RANGE = 16  # longer than a byte order mark
TAIL_DIVISOR = 4  # a last range of at most a quarter of the size joins the one before
BOUNDED_UNITS = 2  # a range known to be within this many times the size makes one shard

# A block's digest is in saved states and commit records. A bad record enters it as a tag under this
# key. The tags read like messages, but nobody is shown them, and the messages are free to change.
PROBLEM_KEY = "problem"
TAG_TOO_LARGE = "it is larger than the limit of {:,} bytes; raise that with --max-document-bytes"
TAG_TOO_DEEP = "it nests deeper than the limit of {}; raise --max-depth"
TAG_UNDECODABLE = (
    "it is not valid {}; name the file's encoding with --encoding, such as cp1252 or utf-16"
)
TAG_INVALID_JSON = "it is not valid JSON ({} at character {}, near {!r})"
TAG_OPEN_QUOTE = "a quote in the row on line {} is not closed, or not doubled"
TAG_IN_TSV = "; if quotes are ordinary text here, pass --format tsv-unquoted"
TAG_CELL_COUNT = (
    "the row on line {} has {} cells, but the {} has {}; "
    "a cell with {!r} or a line break needs quotes"
)
TAG_OTHER = "bad"  # any fault that has no tag of its own


def field_tag(
    field: str,
    keyword: str,
    names: list[Any],
    *,
    found_type: str | None = None,
    wants_ids: bool = False,
    other_ids: bool = False,
    other_messages: bool = False,
) -> str:
    """The tag of a record that lacks the field, or whose field is of `found_type`."""
    shown = ", ".join(repr(name)[:60] for name in names[:30])
    if len(names) > 30:
        shown += ", ..."
    listed = f" (its fields are {shown})" if names else ""
    flag = "--" + keyword.replace("_", "-")
    if found_type is None:
        tag = f"it has no field {field!r}{listed}; choose one with {flag}"
    else:
        wanted = "a list of whole numbers" if wants_ids else "a string"
        tag = f"its {field!r} is of type {found_type}, not {wanted}{listed}; "
        tag += f"choose another field with {flag}"
    if other_ids:
        tag += ", or read token ids with --ids-field"
    if other_messages:
        tag += ", or read conversations with --messages-field"
    return tag

"""The options that readers take, and what they give: blocks of records."""

import codecs
import dataclasses
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import TokenmillError, one_of, whole_number
from tokenmill.option_names import option, option_name
from tokenmill.prepare.frozen import TAG_OTHER
from tokenmill.prepare.sources.conversations import Companions, companions
from tokenmill.prepare.sources.names import parse_format
from tokenmill.prepare.sources.padding import NO_PADDING, PaddedIds
from tokenmill.storage.folder import StorageOptions

# The JSON parsers recurse, and must stay clear of Python's own limit.
_DEEPEST = 512
# With `fields`, these are part of a conversation's block digest, which is frozen.
_HASHED_WITH_MESSAGES = ("tools", "system", "chat_template_kwargs")


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Every option that says how a source is listed and read, under `build`'s keywords."""

    text_field: str = "text"
    ids_field: str | None = None
    messages_field: str | None = None
    prompt_field: str | None = None
    chat_template: Any = dataclasses.field(default=None, repr=False)
    loss_on: str = "assistant"
    pad_id: int | None = None
    format: str | None = None
    encoding: str = "utf-8"
    documents: str = "file"
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    source_id: str | None = None
    on_error: str = "stop"
    max_document_bytes: int = 128 * 2**20
    max_depth: int = 128
    storage_options: StorageOptions = dataclasses.field(default=None, repr=False)
    whole_records: bool = False  # also give each record as a dict; no keyword of `build`
    also_read: tuple[str, ...] = ()  # or a dict with at least these fields
    any_field: bool = False  # a whole record needs no text field, and has no value

    def __post_init__(self) -> None:
        one_of("on_error", self.on_error, ("stop", "skip"))
        if not isinstance(self.field, str) or not self.field:
            raise TokenmillError(
                f"{option(self.field_keyword)} must name a field, not {self.field!r}."
            )
        if self.prompt_field is not None and not (
            isinstance(self.prompt_field, str) and self.prompt_field
        ):
            raise TokenmillError(
                f"{option('prompt_field')} must name a field, not {self.prompt_field!r}."
            )
        if self.pad_id is not None:
            object.__setattr__(
                self, "pad_id", whole_number("pad_id", self.pad_id, least=NO_PADDING)
            )
            if not self.ids:
                raise TokenmillError(
                    f"{option('pad_id')} is only for ready-made ids, under {option('ids_field')}."
                )
        if self.format is not None:
            parse_format(self.format)
        one_of("documents", self.documents, ("file", "line", "paragraph"))
        whole_number("max_document_bytes", self.max_document_bytes, least=1)
        if whole_number("max_depth", self.max_depth, least=1) > _DEEPEST:
            raise TokenmillError(
                f"{option_name('max_depth')} can be at most {_DEEPEST}, not {self.max_depth}."
            )
        try:
            "".encode(self.encoding)
        except (LookupError, TypeError, ValueError):
            raise TokenmillError(
                f"{option('encoding', text=repr(self.encoding))} is not a text encoding that "
                "Python knows. Common ones are utf-8, utf-16, cp1252 and latin-1."
            ) from None
        # One spelling for each encoding. A byte order mark is always dropped.
        name = codecs.lookup(self.encoding).name.removesuffix("-sig")
        object.__setattr__(self, "encoding", name)

    @property
    def field(self) -> str:
        """The name of the field that is read. It may be dotted."""
        named = self.ids_field if self.ids else self.messages_field
        return self.text_field if named is None else named

    @cached_property
    def conversations(self) -> bool:
        """Whether a record's value is a conversation, or a prompt and its completion."""
        return self.messages_field is not None or self.prompt_field is not None

    @property
    def templated(self) -> bool:
        return self.messages_field is not None or self.chat_template is not None

    @cached_property
    def prompt(self) -> "ReadOptions | None":
        """The options for finding the prompt as the field."""
        return ReadOptions(text_field=self.prompt_field) if self.prompt_field else None

    @cached_property
    def companions(self) -> Companions:
        """The fields beside a conversation that bear on it."""
        if not self.conversations:
            return Companions(frozenset(), frozenset())
        return companions(self.field, self.prompt_field, templated=self.templated)

    @property
    def reads_labels(self) -> bool:
        return self.ids and self.loss_on != "all"

    @property
    def ids(self) -> bool:
        return self.ids_field is not None

    @cached_property
    def with_fields(self) -> bool:
        return self.whole_records or bool(self.also_read)

    @cached_property
    def named(self) -> set[str]:
        """The top-level fields that the options name, other than `field`, in lower case."""
        fields = self.also_read + ((self.prompt_field,) if self.prompt_field else ())
        return {n.strip().casefold() for f in fields for n in (f, f.partition(".")[0])}

    def keeps(self, name: Any) -> bool:
        """Whether a record's `fields` hold this top-level one, which may be in any letter case."""
        folded = str(name).strip().casefold()
        is_hashed = self.templated and folded in _HASHED_WITH_MESSAGES
        return self.whole_records or folded in self.named or is_hashed

    def reads(self, name: Any) -> bool:
        """Whether a reader has to give this top-level field."""
        return self.keeps(name) or self.companions.has(name)

    @property
    def skip(self) -> bool:
        return self.on_error == "skip"

    @property
    def field_keyword(self) -> str:
        """The keyword that named `field`."""
        if self.messages_field is not None:
            return "messages_field"
        return "ids_field" if self.ids else "text_field"


@dataclass(frozen=True)
class BadRecord:
    """A record that cannot be read."""

    problem: str  # for people: what is wrong with it, and any option that would help
    tag: str = TAG_OTHER  # for its block's digest: frozen, and never shown


class Cell(str):
    """A field from a format that has no types, such as CSV. It may spell a number."""

    __slots__ = ()


class Features(dict[str, Any]):
    """A `tf.train.Example`'s fields. One that is no list may stand for a list of one item."""


class BadFile(Exception):
    """A fault of a whole file, which cannot be skipped. `SourceFile.open` adds its name."""


Value: TypeAlias = str | list[int] | NDArray[np.integer[Any]] | PaddedIds | BadRecord | None
Fields: TypeAlias = dict[str, Any] | None
Row: TypeAlias = tuple[int, Value, Fields]  # a record's number, value and fields
Edit: TypeAlias = tuple[int, str, str, int]  # a record's number, a step, what is counted, how many


@dataclass(frozen=True)
class Records:
    """The parsed records of a block, as parallel lists."""

    values: Sequence[Value]  # empty and blank texts are passed on
    numbers: Sequence[int]  # of each value within the block; a blank line has no value
    fields: list[Fields] | None = None  # only `with_fields`
    passed_over: int = 0  # members of an archive that are not data, such as images
    dropped: Sequence[tuple[int, str]] = ()  # by cleaning: each record's number and the reason
    edits: Sequence[Edit] = ()  # by cleaning
    held_out: Container[int] = ()  # the numbers of those that `validation_key` holds out
    unread: Collection[str] = ()  # fields beside conversations or ids that play no part

    def rows(self) -> Iterator[Row]:
        fields = self.fields or [None] * len(self.values)
        return zip(self.numbers, self.values, fields, strict=True)

    def with_rows(self, rows: Sequence[Row], dropped: Sequence[tuple[int, str]] = ()) -> "Records":
        numbers, values, fields = map(list, zip(*rows, strict=True) if rows else [()] * 3)
        dropped = [*self.dropped, *dropped]
        return dataclasses.replace(
            self, values=values, numbers=numbers, fields=fields, dropped=dropped
        )


@dataclass
class Block:
    """About 1 MB of one file's records. The input alone decides where it ends."""

    count: int  # records, or lines, that it spans
    size: int  # decompressed bytes
    digest: bytes  # of everything in the input that its records depend on
    content: Records | Callable[[], Records]  # a function, where parsing can wait
    noun: str = "record"  # what its numbers count: "line", "row" or "record"
    file: str = ""
    consumed: int = 0  # stored bytes read for it, for progress
    other_faults: bool = False  # its digest covers a bad record that has `TAG_OTHER`

    def records(self) -> Records:
        return self.content if isinstance(self.content, Records) else self.content()

"""Reading evaluation sets, in any source format, as the texts of their items."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.arrays import Ints
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.prepare.annotate.texts import Texts
from tokenmill.prepare.annotators.words import split_words
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.prepare.sources.listing import list_sources, report_passed_over
from tokenmill.prepare.sources.records import BadRecord, Cell, ReadOptions
from tokenmill.prepare.sources.units import FileRange
from tokenmill.prepare.sources.values import decoded, reach, undecodable

_MOST_CHARACTERS = 200_000_000  # every machine holds an index of them


class Items(NamedTuple):
    """The items of all the sets, one after another."""

    sets: list[str]
    set_numbers: Ints  # each item's place in `sets`
    records: Ints  # its line or row there, from 1

    def labels(self, items: Ints) -> pa.Array:
        """Some items' names, such as `quiz.jsonl:1`."""
        sets, records = pa.array(self.sets).take(self.set_numbers[items]), self.records[items]
        return pc.binary_join_element_wise(sets, pa.array(records).cast(pa.string()), ":")


def read_items(sets: Any, options: ReadOptions, min_words: int) -> tuple[Items, Texts, Ints]:
    """The items, their texts in the fields `options.also_read` or in all, and each text's item."""
    reader, names, characters = _RecordReader(options), list[str](), 0
    data, bounds = bytearray(), array("q", [0])
    set_numbers, records, owners = array("q"), array("q"), array("q")
    for name, files in _listed(sets, options).items():
        before = len(records)
        for record, strings in reader.read(name, files):
            for string in strings:
                data += string.encode(errors="surrogatepass")
                data += b" "  # in case it is joined to the next
                bounds.append(len(data))
                owners.append(len(records))
                characters += len(string)
            set_numbers.append(len(names))
            records.append(record)
            if characters > _MOST_CHARACTERS:
                raise TokenmillError(
                    f"With {name!r}, the evaluation sets pass the limit of {_MOST_CHARACTERS:,} "
                    f"characters. Choose less of them with {option('fields')} or "
                    f"{option('eval_split')}. To compare two corpora, use NearDuplicates with "
                    f"{option('against')}."
                )
        if len(records) == before:
            raise TokenmillError(f"The evaluation set {name!r} holds no item. Leave it out.")
        names.append(name)
    reader.check_fields()
    items = Items(names, np.array(set_numbers), np.array(records))
    items.set_numbers.flags.writeable = items.records.flags.writeable = False  # workers share them
    texts = Texts(np.frombuffer(data, np.uint8), np.array(bounds))
    if options.also_read:
        return items, *_short_fields_joined(texts, np.array(owners), min_words)
    return items, texts, np.array(owners)


def _short_fields_joined(texts: Texts, owners: Ints, min_words: int) -> tuple[Texts, Ints]:
    """The texts and their items, with one text for an item whose texts are all too short."""
    has_long_text = np.zeros(owners.max(initial=0) + 1, bool)
    has_long_text[owners[np.diff(split_words(texts).bounds) >= min_words]] = True
    is_start = has_long_text[owners] | (np.diff(owners, prepend=-1) != 0)
    return Texts(texts.data, texts.bounds[np.append(is_start, True)]), owners[is_start]


def _listed(sets: Any, options: ReadOptions) -> dict[str, list[SourceFile]]:
    """Each set's files. Without names, each file is a set."""

    def files(source: Any) -> list[SourceFile]:
        report_passed_over(listing := list_sources(source, options))
        return listing.files

    if not isinstance(sets, Mapping):
        return {file.name: [file] for file in files(sets)}
    if not sets or not all(isinstance(name, str) and name.isprintable() for name in sets):
        raise TokenmillError('Name each evaluation set, as in {"gsm8k": "evals/gsm8k.jsonl"}.')
    return {name: files(source) for name, source in sets.items()}


class _RecordReader:
    """Sets name their fields differently, so each needs only one of those that were chosen."""

    def __init__(self, options: ReadOptions) -> None:
        chosen = options.also_read
        self._fields = {name: ReadOptions(text_field=name) for name in chosen}
        # As in a build, `examples.input` makes a record of each element of a list of examples.
        in_one = len({name.partition(".")[0] for name in chosen}) == 1 and "." in chosen[0]
        self._options = replace(options, text_field=chosen[0]) if in_one else options
        self._found = set[str]()  # the chosen fields that have held text
        self._names = dict[Any, None]()  # the fields of the records that were read

    def read(self, name: str, files: Sequence[SourceFile]) -> Iterator[tuple[int, list[str]]]:
        """The number and the texts of each record that is not empty, counted through the files."""
        first, has_text, names = 1, False, dict[Any, None]()
        for file in files:
            before = first - 1
            for block in FileRange(file, 0, None, file.size).blocks(self._options):
                for number, value, record in block.records().rows():
                    try:
                        texts = self._texts(value, record or {})
                    except _BadText as bad:
                        place = f"{file.location}, {block.noun} {first + number - before}"
                        raise TokenmillError(f"{place}: {bad}.") from None
                    if texts or any(map(_is_filled, (record or {}).values())):
                        has_text |= bool(texts)
                        names |= dict.fromkeys(() if isinstance(value, str) else record or ())
                        yield first + number, texts
                first += block.count
        self._names |= names
        if names and not has_text:
            wanted = " or ".join(map(repr, self._fields)) or "any field"
            raise TokenmillError(
                f"The evaluation set {name!r} has no text in {wanted}. Its fields are "
                f"{_shown(names)}. Choose among them with {option('fields')}."
            )

    def check_fields(self) -> None:
        if missing := [name for name in self._fields if name not in self._found]:
            raise TokenmillError(
                f"No evaluation set has text in a field {missing[0]!r}. Their fields are "
                f"{_shown(self._names)}. Correct {option('fields')}."
            )

    def _texts(self, value: Any, record: Mapping[str, Any]) -> list[str]:
        if isinstance(value, BadRecord):
            raise _BadText(value.problem)
        if isinstance(value, str):  # it has no fields, such as a line of a text file
            self._found.add("text")
            return list(self._strings(value))
        if not self._fields:
            return list(self._strings(record))
        texts = []
        for name, options in self._fields.items():
            if own := list(self._strings(reach(record, options))):
                self._found.add(name)
                texts += own
        return texts

    def _strings(self, value: Any) -> Iterator[str]:
        """Every string in a value, however it is nested."""
        if isinstance(value, bytes):
            value = decoded(value, self._options, self._options.encoding)  # or else, an image
        if isinstance(value, Cell) and not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise _BadText(undecodable(self._options).problem) from None
        if isinstance(value, str):
            if value.strip():
                yield str(value)
        elif isinstance(value, Mapping | list | tuple) or _holds_text(value):
            for each in value.values() if isinstance(value, Mapping) else value:
                yield from self._strings(each)


class _BadText(Exception):
    pass


def _holds_text(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "OUS"


def _is_filled(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value is not None


def _shown(names: Mapping[Any, None]) -> str:
    return ", ".join(f"{name!r:.60}" for name in list(names)[:30]) or "none"

"""`Contamination`: the documents that hold items of evaluation sets, as attributes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from tokenmill.arrays import Ints, bounds_of
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.stored.manifest import checksum, to_json
from tokenmill.errors import TokenmillError, checks_keywords, warn, whole_number
from tokenmill.option_names import option, option_name
from tokenmill.prepare.annotate.annotator import (
    AnnotationInputs,
    BuiltInAnnotator,
    DocumentBatch,
)
from tokenmill.prepare.annotate.summary import Results, how_to_drop, part_of
from tokenmill.prepare.annotate.texts import Texts
from tokenmill.prepare.annotators.contamination.escapes import unescaped
from tokenmill.prepare.annotators.contamination.pattern_index import PatternIndex
from tokenmill.prepare.annotators.contamination.patterns import are_informative, unshared_patterns
from tokenmill.prepare.annotators.contamination.sets import Items, read_items
from tokenmill.prepare.annotators.words import Words, split_words
from tokenmill.prepare.kernels import compiling
from tokenmill.prepare.sources.records import ReadOptions
from tokenmill.prepare.sources.splits import EVERYTHING

_NAMES = "contaminated", "contaminated_set", "contaminated_item", "contaminated_items"
_MOST_NGRAM = 1000
_VERSION = 2  # raise it with any change to what matches, so that no older work is reused


class Contamination(BuiltInAnnotator):
    """Marks the documents that share a word n-gram with an item of an evaluation set.

    It adds `contaminated`; `contaminated_set` and `contaminated_item`, for the item that matched
    best; and `contaminated_items`, a list of all that matched. Letter case, accents, punctuation
    and spacing are ignored, and so are the escapes of JSON and HTML.

    A match starts and ends at the edge of a word, and needs key words. Those are all words but
    numbers, single letters, Roman numerals, English months and weekdays, "and" and "or". A number
    of 100 or more is a key word if it is above or below both of its neighbours, as in data and not
    in a series. An n-gram needs half of `min_words` different key words. A whole string needs one,
    and three different words.

    Boilerplate is a run of `min_words` words that more than `max_shared` different items share. An
    n-gram needs `min_words` words that are not boilerplate. What lies between a string's
    boilerplate is also matched whole, so questions that are made from one template are each found.

    Args:
        sets: Any source that `build` takes, in which each file is a set. In Python, also a dict
            of sources, by the name of each set.
        fields: The fields to look for. A set needs only one of them. By default all that hold text.
        ngram: The words that a document must share with an item.
        min_words: An item with fewer words than the n-gram is matched whole, down to this many.
        max_shared: Words that more items than this share are boilerplate, and match nothing.
        format: The sets' format, if their names do not tell it.
        encoding: The sets' text encoding.
        documents: What one item of a plain text file is.
        config: The configuration of a set on the Hub.
        eval_split: The one split of the sets to read. By default all their files.
    """

    names = _NAMES

    @checks_keywords
    def __init__(
        self,
        sets: Any,
        *,
        fields: str | Sequence[str] | None = None,
        ngram: int = 13,
        min_words: int = 8,
        max_shared: int = 10,
        format: str | None = None,
        encoding: str = "utf-8",
        documents: Literal["line", "paragraph", "file"] = "line",
        config: str | None = None,
        eval_split: str | None = None,
    ) -> None:
        if (ngram := whole_number("ngram", ngram, least=1)) > _MOST_NGRAM:
            raise TokenmillError(
                f"{option_name('ngram')} can be at most {_MOST_NGRAM:,} words, not {ngram:,}."
            )
        self._sets = sets
        self._rules = {
            "ngram": ngram,
            "min_words": min(whole_number("min_words", min_words, least=1), ngram),
            "max_shared": whole_number("max_shared", max_shared, least=1),
        }
        self._options = ReadOptions(
            format=format,
            encoding=encoding,
            documents=documents,
            config=config,
            split=eval_split or EVERYTHING,
            whole_records=True,
            any_field=True,
            also_read=_field_names(fields),
        )

    def opened(self, inputs: AnnotationInputs) -> BuiltInAnnotator:
        for reader in inputs.splits:
            _ = reader.tokenizer  # refuses a cache that has none
        options = replace(self._options, storage_options=inputs.storage_options)
        with compiling(progress=inputs.progress):
            items, texts, owners = read_items(self._sets, options, self._rules["min_words"])
            words, owners = _words_of(texts, owners)
            del texts
            return _ItemSearch(items, words, owners, self._rules)


class _ItemSearch(BuiltInAnnotator):
    """`Contamination`, once its sets have been read."""

    kind = "_ItemSearch"
    names = _NAMES

    def __init__(self, items: Items, words: Words, owners: Ints, rules: Mapping[str, int]) -> None:
        """`words` are those of the items' texts, and `owners` is each text's item."""
        self._items = items
        arrays = words.letters[: words.offsets[-1]], words.offsets, words.bounds, owners
        digests = [xxhash.xxh3_128_hexdigest(array.data) for array in arrays]
        labels = items.labels(np.arange(len(items.records))).to_pylist()
        self._digest = checksum(to_json([_VERSION, rules, labels, digests]))
        del labels

        long, own, sought = np.zeros((3, len(items.records)), bool)
        long[owners[np.diff(words.bounds) >= rules["min_words"]]] = True
        patterns, is_whole = unshared_patterns(words, owners, **rules)
        own[patterns.items] = True
        patterns = patterns.take(are_informative(words, patterns, is_whole, rules["min_words"]))
        sought[patterns.items] = True
        self._index = PatternIndex.of(words, *patterns)
        self._unsought = {
            f"with fewer than {rules['min_words']} words": np.flatnonzero(~long),
            "with only boilerplate": np.flatnonzero(long & ~own),
            "with only numbers, lists or repeats": np.flatnonzero(own & ~sought),
        }
        self._report_unsought(sought)

    def _report_unsought(self, sought: NDArray[np.bool_]) -> None:
        """Warn of items that cannot be found. A set of only those would make any corpus clean."""
        remedies = (
            f"lower {option('min_words')} or name",
            f"raise {option('max_shared')} or name",
            "name",
        )
        items = self._items
        hopeless = ~np.isin(items.set_numbers, items.set_numbers[sought])
        problems = []
        for (why, unsought), remedy in zip(self._unsought.items(), remedies, strict=True):
            advice = f"To look for them, {remedy} more {option('fields')}."
            if len(lost := unsought[hopeless[unsought]]):
                raise TokenmillError(
                    f"No item of the evaluation set {items.sets[items.set_numbers[lost[0]]]!r} can "
                    f"be found in any corpus: it has items {why}. {advice} Or leave the set out."
                )
            if len(unsought):
                problems.append(
                    f"Evaluation items {why}, which cannot be found: "
                    f"{part_of(len(unsought), len(sought), 'items')}, such as "
                    f"{items.labels(unsought[:1])[0].as_py()!r}. {advice}"
                )
        for problem in problems:
            warn(problem)

    def identity(self, splits: Sequence[Dataset]) -> Any:
        return self._digest

    def compile(self, sample: DocumentBatch) -> None:
        self.annotate(sample)
        split_words(Texts.of(["é"]))

    def annotate(self, batch: DocumentBatch) -> dict[str, Any]:
        count = len(self._items.records)
        documents, items = self._index.find(unescaped(batch.known_utf8))
        distinct, matches = np.unique(documents * count + items, return_counts=True)
        documents, items = np.divmod(distinct, count)
        items = items[np.lexsort((-matches, documents))]  # each document's best item comes first
        counts = np.bincount(documents, minlength=len(batch))
        bounds = bounds_of(counts).astype(np.int32)
        best, is_clean = np.append(items, 0)[bounds[:-1]], counts == 0
        columns = [
            ~is_clean,
            pa.array(self._items.sets).take(pa.array(self._items.set_numbers[best], mask=is_clean)),
            pa.array(self._items.records[best], mask=is_clean),
            pa.ListArray.from_arrays(bounds, self._items.labels(items)),
        ]
        return dict(zip(_NAMES, columns, strict=True))

    def summary(self, results: Results) -> str:
        sets, set_numbers, _ = self._items
        found = np.zeros(len(set_numbers), bool)
        every_label = self._items.labels(np.arange(len(found)))
        for reader in results.splits:
            for block in results.blocks(reader, ["contaminated_items"]):
                labels = pc.list_flatten(block.column(0)).unique()
                found |= np.asarray(pc.is_in(every_label, labels))

        def by_set(items: Ints) -> list[int]:
            return list(np.bincount(set_numbers[items], minlength=len(sets)).tolist())

        lines = [*results.findings("contaminated", "contaminated"), "Found of each set:"]
        sizes, hits = by_set(np.arange(len(found))), by_set(np.flatnonzero(found))
        unsought = {why: by_set(items) for why, items in self._unsought.items()}
        for number, name in enumerate(sets):
            left = [f"{each[number]:,} {why}" for why, each in unsought.items() if each[number]]
            note = f"; not looked for: {', '.join(left)}" if left else ""
            lines.append(f"  {name}: {part_of(hits[number], sizes[number], 'items')}{note}")
        return "\n".join([*lines, how_to_drop(f"NOT {results.in_sql('contaminated')}")])


def _words_of(texts: Texts, owners: Ints) -> tuple[Words, Ints]:
    """The words of the items' texts, and each text's item.

    A text with escapes is also kept as it is, for a document that has lost its backslashes.
    """
    plain = unescaped(texts)
    changed = []
    if plain is not texts:
        changed = [n for n in range(len(texts)) if plain.utf8(n) != texts.utf8(n)]
        parts = [texts.data[: texts.bounds[-1]].data, *map(plain.utf8, changed)]
        ends = texts.bounds[-1] + np.diff(plain.bounds)[changed].cumsum()
        data = np.frombuffer(bytearray().join(parts), np.uint8)
        texts = Texts(data, np.append(texts.bounds, ends))
    return split_words(texts), np.append(owners, owners[changed])


def _field_names(fields: Any) -> tuple[str, ...]:
    given = [] if fields is None else [fields] if isinstance(fields, str) else fields
    if isinstance(given, list | tuple) and all(isinstance(each, str) for each in given):
        names = tuple(dict.fromkeys(part.strip() for each in given for part in each.split(",")))
        if all(names):
            return names
    raise TokenmillError(
        f"{option_name('fields')} must be a list of the fields' names, not {fields!r}."
    )

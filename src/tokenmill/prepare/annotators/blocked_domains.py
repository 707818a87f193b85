"""`BlockedDomains`: whether a list blocks each document's URL, as an attribute."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Self

import pyarrow as pa

from tokenmill.cache.dataset import Dataset
from tokenmill.errors import TokenmillError, checks_keywords
from tokenmill.option_names import option
from tokenmill.prepare.annotate.annotator import (
    AnnotationInputs,
    AnnotationJob,
    Annotations,
    BuiltInAnnotator,
)
from tokenmill.prepare.annotate.summary import Results, how_to_drop
from tokenmill.prepare.cleaning.domains import DomainList, urls_in
from tokenmill.storage.folder import Location

_NAME = "blocked"


class BlockedDomains(BuiltInAnnotator):
    """Adds `blocked`, which is true where a document's URL is in a listed domain or below one.

    It reads no tokens. A document without a URL is not blocked.

    Letter case, ports and a final dot do not matter, and a name in another script equals its `xn--`
    form. List a top-level domain as `.example`. A CSV list needs a single column, or one headed
    `domain`, `host`, `site` or `url`. JSON and Parquet hold strings, or the field `domain`. A
    million domains take 8 MB in each worker.

    Args:
        lists: A file, folder, glob or URL of domains, or a list of them.
        url_field: The attribute that holds the URLs.
    """

    names = (_NAME,)
    kind = "BlockedDomains"
    runs_in_arrays = False
    describes_text = False
    _domains: DomainList

    @checks_keywords
    def __init__(self, lists: Location | Sequence[Location], *, url_field: str = "url") -> None:
        self._lists, self._field = lists, url_field

    def opened(self, inputs: AnnotationInputs) -> Self:
        for attributes in (split.attributes for split in inputs.splits):
            attributes.require_values(name := attributes.resolve(self._field))
            kind = attributes.schema.field(name).type
            if kind not in (pa.string(), pa.list_(pa.string())):
                raise TokenmillError(
                    f"The attribute {name!r} is of type {kind}, so it holds no URLs. Name another "
                    f"with {option('url_field')}."
                )
        opened = copy.copy(self)
        opened._domains = DomainList(self._lists, inputs.storage_options)
        return opened

    def identity(self, splits: Sequence[Dataset]) -> Any:
        return [self._domains.digest, [split.attributes.digest(self._field) for split in splits]]

    def reads(self, splits: Sequence[Dataset]) -> Sequence[Dataset]:
        return []

    def finish(self, run: AnnotationJob) -> Annotations:
        return {split: self._tables(split) for split in run.splits}

    def _tables(self, split: Dataset) -> Iterator[pa.Table]:
        for block in split.attributes.blocks([self._field]):
            urls = map(urls_in, block.column(0).to_pylist())
            yield pa.table({_NAME: [any(map(self._domains.blocks, own)) for own in urls]})

    def summary(self, results: Results) -> str:
        lines = results.findings(_NAME, "blocked")
        return "\n".join([*lines, how_to_drop(f"NOT {results.in_sql(_NAME)}")])

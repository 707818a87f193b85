"""`Formula`: an SQL expression that a view evaluates, and that needs DuckDB only then."""

import re
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.cache.attributes.reader import AttributeReader
from tokenmill.cache.stored.manifest import checksum, to_json
from tokenmill.errors import TokenmillError
from tokenmill.storage.home import remembered

if TYPE_CHECKING:
    from tokenmill.cache.views.conditions import Expression

MOST_GROUPS = 30_000
_LONGEST_EXPRESSION = 2**16
_MEANING = 2  # raised when an expression may give other values, so that no old index is used


class Classes(NamedTuple):
    """The values that a formula gives in a block, as text."""

    names: list[str]
    codes: Ints  # each document's place in `names`, or -1 if it is null or not held


class Formula:
    """An SQL expression, over the attributes as they were when it was given."""

    def __init__(self, text: Any, attributes: AttributeReader, kind: str) -> None:
        if not isinstance(text, str) or not text.strip() or len(text) > _LONGEST_EXPRESSION:
            raise TokenmillError(
                "A condition is an SQL expression of up to 65,536 characters, such as "
                f'"score >= 3", not {text!r:.80}. For a list of documents, use select().'
            )
        self.text, self._attributes, self._kind = text, attributes, kind
        # Any attribute that the text mentions counts, so that naming an index needs no parser.
        words = text.lower().replace('""', '"')
        named = (
            n for n in attributes.names if re.search(rf"(?<!\w){re.escape(n.lower())}(?!\w)", words)
        )
        digests = {name: attributes.digest(name) for name in named}
        self.key = [_MEANING, text, kind, digests]
        self.reads_values = any(name in attributes.stored_names for name in digests)
        # Once it has been checked, a loader that finds the view's index never imports DuckDB.
        remembered("conditions", checksum(to_json(self.key)), lambda: str(self._expression.names))

    @classmethod
    def of(cls, given: Any, attributes: AttributeReader, kind: str) -> "Formula":
        """The formula of an attribute's name, which then needs no quotes, or of an expression."""
        if not isinstance(given, str):
            raise TokenmillError(
                f"Name an attribute, or give an SQL expression over some, not {given!r:.80}."
            )
        if given.lower() in map(str.lower, attributes.names):
            given = '"' + given.replace('"', '""') + '"'
        return cls(given, attributes, kind)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_expression"}

    @property
    def label(self) -> str:
        """Its text, without the quotes around a lone name."""
        return self.text[1:-1] if re.fullmatch(r'"[^"]*"', self.text) else self.text

    @property
    def gives_floats(self) -> bool:
        """Whether its values are floats already, so that `evaluate` rounds none."""
        return bool(self._expression.gives_floats)

    def evaluate(self, counts: Ints, start: int, null: bool | float) -> Any:
        """A value for each count. It never sees a document that an earlier step has left out."""
        held, values = counts > 0, np.full(len(counts), null)
        if held.any():
            found = self._expression.evaluate(start, held).fill_null(null).to_numpy()
            values[slice(None) if len(found) == len(held) else held] = found
        return values

    def classes(self, counts: Ints, start: int) -> Classes:
        """The same for a formula of text, which may have up to `MOST_GROUPS` values."""
        held, codes = counts > 0, np.full(len(counts), -1)
        if not held.any():
            return Classes([], codes)
        found = self._expression.evaluate(start, held).combine_chunks().dictionary_encode()
        self.check_count(len(found.dictionary))
        own = found.indices.fill_null(-1).to_numpy()
        codes[slice(None) if len(own) == len(held) else held] = own
        return Classes(found.dictionary.to_pylist(), codes)

    def check_count(self, values: int) -> None:
        if values > MOST_GROUPS:
            raise TokenmillError(
                f"{self.label!r} has more than {MOST_GROUPS:,} values, which is too many groups. "
                "Group by an expression with fewer, such as floor(score * 10)."
            )

    @cached_property
    def _expression(self) -> "Expression":
        from tokenmill.cache.views.conditions import Expression

        return Expression(self.text, self._attributes, self._kind)

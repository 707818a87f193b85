"""The values of an attribute that a run has served the most tokens of, exactly.

DuckDB adds them up, and spills to disk if there are more distinct values than fit in memory.
"""

import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import duckdb
import pyarrow as pa

from tokenmill.cache.attributes.reader import AttributeReader
from tokenmill.cache.parts.union import Parts
from tokenmill.cache.views.conditions import Expression
from tokenmill.errors import TokenmillError
from tokenmill.load.run.run import Run
from tokenmill.load.run.seen import seen_documents
from tokenmill.storage.home import home

_ROWS_AT_ONCE = 2**18
_LARGEST = """
    SELECT value, sum(documents)::BIGINT, sum(tokens)::BIGINT AS total FROM served
    WHERE value IS NOT NULL GROUP BY value ORDER BY total DESC, value LIMIT ?
"""


class LargestValues(NamedTuple):
    values: list[tuple[str, int, int]]  # each with its documents and tokens
    tokens: int  # all that were served
    without_value: int  # those of null values, and of sources that lack the attribute


def largest_values(run: Run, before: int | None, expression: str, top: int) -> LargestValues:
    home().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home()) as spill:
        settings = {
            "memory_limit": "512MB",
            "threads": "1",
            "autoinstall_known_extensions": "false",
        }
        with duckdb.connect(f"{spill}/served.db", config={**settings}) as database:
            database.execute("CREATE TABLE served (value VARCHAR, documents BIGINT, tokens BIGINT)")
            for table in _sums(run, before, expression):
                database.from_arrow(table).insert_into("served")
            values = database.execute(_LARGEST, [top]).fetchall()
            totals = "SELECT sum(tokens), sum(tokens) FILTER (value IS NULL) FROM served"
            [(tokens, without_value)] = database.execute(totals).fetchall()
    return LargestValues(values, tokens or 0, without_value or 0)


def _sums(run: Run, before: int | None, text: str) -> Iterator[pa.Table]:
    """Tables of values with their documents and tokens. A value may be in several."""
    expressions = _expressions(run, text)
    for block in seen_documents(run, before):
        served = block.tokens > 0
        documents, tokens = block.documents[served], block.tokens[served]
        expression = expressions[block.parts]
        for start in range(0, len(documents), _ROWS_AT_ONCE):
            own = slice(start, start + _ROWS_AT_ONCE)
            nulls = pa.nulls(len(tokens[own]), pa.string())
            values = expression.values_of(documents[own]) if expression else nulls
            table = pa.table({"value": values, "tokens": tokens[own]})
            sums = table.group_by("value").aggregate([("tokens", "count"), ("tokens", "sum")])
            yield sums.select(["value", "tokens_count", "tokens_sum"])


def _expressions(run: Run, text: str) -> dict[Parts, Expression | None]:
    """The expression over each source's caches. Some may lack its attributes, but not all."""
    expressions: dict[Parts, Expression | None] = {}
    problems: dict[Parts, TokenmillError] = {}
    for parts in {order.reader.parts: None for s in run.stages for order in s.sources.values()}:
        try:
            expressions[parts] = Expression(text, AttributeReader(parts), "VARCHAR")
        except TokenmillError as error:
            problems[parts] = error
    read = {name.lower() for each in expressions.values() if each for name in each.names}
    for parts, problem in problems.items():
        if not read or read <= {name.lower() for name in AttributeReader(parts).names}:
            raise problem
    return expressions | dict.fromkeys(problems)

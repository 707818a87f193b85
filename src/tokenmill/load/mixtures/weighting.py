"""How a mixture, and the mixtures inside it, divide a run among their sources.

A sampler knows only caches, under names such as "web/news". This module turns the tree of weights
into one number for each of them. Most weights give shares of the tokens, whatever the run's length.
`UniMax` and a source's `epochs` depend on the length, so they give whole numbers of rows.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

from tokenmill.errors import TokenmillError
from tokenmill.load.mixtures.rules import Rule, Temperature, UniMax
from tokenmill.load.sampling.source_order import SourceOrder

Weights: TypeAlias = dict[str, float] | Rule | None  # None follows the sizes

_SLACK = 1 + 1e-12  # for the rounding of floats


class Member(NamedTuple):
    """A source of a mixture: a cache, or another mixture."""

    inner: "Weighting | None"
    epochs: float | None


@dataclass(frozen=True, eq=False)
class Weighting:
    """A mixture's members and their weights. Names are whole, such as "web/news"."""

    members: dict[str, Member]
    weights: dict[int, Weights]  # from each step on, for the members that ask for no epochs

    def under(self, name: str) -> "Weighting":
        """The same, as the source of another mixture that has this name."""
        members = {
            f"{name}/{key}": Member(inner and inner.under(name), epochs)
            for key, (inner, epochs) in self.members.items()
        }
        weights = {
            step: {f"{name}/{key}": n for key, n in each.items()}
            if isinstance(each, dict)
            else each
            for step, each in self.weights.items()
        }
        return Weighting(members, weights)

    def levels(self) -> Iterator["Weighting"]:
        """Itself, and every mixture inside it."""
        yield self
        for inner, _ in self.members.values():
            yield from inner.levels() if inner else ()

    @cached_property
    def caches(self) -> dict[str, list[str]]:
        """The names of the caches that each member holds. A cache holds itself."""
        return {
            name: [each for own in inner.caches.values() for each in own] if inner else [name]
            for name, (inner, _) in self.members.items()
        }

    @cached_property
    def groups(self) -> dict[str, list[str]]:
        """The same, for each mixture inside it at any depth."""
        return {
            name: level.caches[name]
            for level in self.levels()
            for name, member in level.members.items()
            if member.inner
        }

    @cached_property
    def weighed(self) -> list[str]:
        """The members that take a weight. The others' epochs decide how much they give."""
        return [
            name
            for name, (inner, epochs) in self.members.items()
            if epochs is None and (inner is None or inner.weighed)
        ]

    @property
    def steps(self) -> list[int]:
        """The steps at which any weights begin to hold."""
        return sorted({step for level in self.levels() for step in level.weights})

    @property
    def needs_length(self) -> bool:
        return any(
            len(level.weighed) < len(level.members)
            or any(isinstance(each, UniMax) for each in level.weights.values())
            for level in self.levels()
        )

    def description(self) -> str:
        """All that it says, for a state's digest. It is frozen."""

        def written(weights: Weights) -> object:
            return [*vars(weights).items()] if isinstance(weights, Rule) else weights

        return repr(
            [
                (
                    {name: member.epochs for name, member in level.members.items()},
                    {step: written(each) for step, each in level.weights.items()},
                )
                for level in self.levels()
            ]
        )


class Division:
    """Divides a stage among its caches, which are given as their orders."""

    def __init__(self, root: Weighting, orders: Mapping[str, SourceOrder]) -> None:
        self._root, self._orders = root, orders
        self._sizes = {name: order.packer.num_tokens for name, order in orders.items()}
        self._known: dict[tuple[Weighting, str], dict[str, float]] = {}

    def shares(self) -> dict[int, dict[str, float] | None]:
        """Each cache's share of the tokens, from each step on. None follows the sizes."""
        root = self._root
        if all(level.weights == {0: None} for level in root.levels()):
            return {0: None}
        shares: dict[int, dict[str, float] | None] = {}
        for step in root.steps:
            given = None if root.groups else root.weights[step]
            if isinstance(given, Rule) or root.groups:
                given = {name: n for name, n in self._divide(root, 1.0, step).items() if n}
            shares[step] = given
        return shares

    def rows(self, total: int | None) -> dict[str, int]:
        """The rows that each cache gives of `total`. With None, all ask for epochs."""
        root = self._root

        def rows_of(tokens: float, *, strict: bool = False) -> dict[str, float]:
            parts = self._divide(root, tokens, 0, strict=strict)
            return {name: self._rows(name, parts[name]) for name in sorted(parts)}

        if total is None:
            exact = rows_of(math.fsum(self._asked(root).values()), strict=True)
            return _rounded(exact, round(math.fsum(exact.values())))
        # Rows hold different amounts of padding, so search for the tokens that fill the run.
        tokens = _largest(
            total * max(order.packer.seq_len for order in self._orders.values()),
            lambda tokens: math.fsum(rows_of(tokens).values()) * _SLACK < total,
        )
        return _rounded(rows_of(tokens, strict=True), total)

    def past_limits(self, used: Mapping[str, int]) -> list[str]:
        """The sources for which so many rows are more than `UniMax` or their epochs allow."""
        over = set()
        for level in self._root.levels():
            for name, (inner, epochs) in level.members.items():
                if isinstance(rule := level.weights[0], UniMax) and name in level.weighed:
                    caches = level.caches[name]
                    over |= {n for n in caches if used[n] > self._room(n, rule.max_epochs)}
                elif epochs and not inner and used[name] > self._turns(name, epochs):
                    over.add(name)
                elif epochs and inner:  # each of its caches may have been rounded up by a row
                    tokens = sum(self._tokens(n, max(used[n] - 1, 0)) for n in level.caches[name])
                    if tokens > self._asked(level)[name]:
                        over.add(name)
        return sorted(over)

    def _divide(
        self, level: Weighting, tokens: float, step: int, *, strict: bool = False
    ) -> dict[str, float]:
        """The tokens of each cache. If they cannot add up to `tokens`, `strict` raises an error."""
        asked = self._asked(level)
        rest = tokens - math.fsum(asked.values())
        if strict and rest < -0.5:
            raise TokenmillError(
                f"The epochs of {_listed(asked)} come to {tokens - rest:,.0f} tokens, which is "
                "more than there is room for. Lower them, or lengthen the run."
            )
        parts = asked | self._by_weight(level, max(rest, 0.0), step)
        given = math.fsum(parts.values())
        if strict and given * _SLACK + 0.5 < tokens:
            raise TokenmillError(
                f"Under {level.weights[0]}, {_listed(parts)} can give at most {given:,.0f} tokens, "
                "and the run needs more of them. Shorten the run, or raise max_epochs."
            )
        divided: dict[str, float] = {}
        for name, part in parts.items():
            inner = level.members[name].inner
            divided |= self._divide(inner, part, step, strict=strict) if inner else {name: part}
        return divided

    def _by_weight(self, level: Weighting, tokens: float, step: int) -> dict[str, float]:
        if not level.weighed:
            return {}
        weights = level.weights[max(first for first in level.weights if first <= step)]
        if isinstance(weights, UniMax):
            return weights.divide(tokens, self._limits(level, weights))
        if not isinstance(weights, dict):
            weights = self._by_size(level, weights)
        total = math.fsum(weights.values())
        return {name: tokens * weight / total for name, weight in weights.items()}

    def _by_size(self, level: Weighting, rule: Temperature | None) -> dict[str, float]:
        if (key := (level, repr(rule))) not in self._known:
            sizes = {name: self._size(level, name) for name in level.weighed}
            self._known[key] = rule.weights(sizes) if rule else {**sizes}
        return self._known[key]

    def _asked(self, level: Weighting) -> dict[str, float]:
        """The tokens of the members whose epochs decide them."""
        if (key := (level, "asked")) not in self._known:
            self._known[key] = asked = {}
            for name, (inner, epochs) in level.members.items():
                if inner and epochs:
                    asked[name] = epochs * self._size(level, name)
                elif epochs:
                    asked[name] = self._tokens(name, self._turns(name, epochs))
                elif inner and not inner.weighed:
                    asked[name] = math.fsum(self._asked(inner).values())
        return self._known[key]

    def _limits(self, level: Weighting, rule: UniMax) -> dict[str, float]:
        if (key := (level, repr(rule))) not in self._known:
            self._known[key] = {name: self._limit(level, name, rule) for name in level.weighed}
        return self._known[key]

    def _limit(self, level: Weighting, name: str, rule: UniMax) -> float:
        """The most tokens that a member can give before one of its caches passes the cap."""
        room = {n: self._tokens(n, self._room(n, rule.max_epochs)) for n in level.caches[name]}
        if (inner := level.members[name].inner) is None:
            return room[name]

        def fits(tokens: float) -> bool:
            parts = self._divide(inner, tokens, 0)
            adds_up = tokens <= math.fsum(parts.values()) * _SLACK
            return adds_up and all(part <= room[cache] for cache, part in parts.items())

        return _largest(math.fsum(room.values()), fits)

    def _size(self, level: Weighting, name: str) -> int:
        return sum(self._sizes[cache] for cache in level.caches[name])

    def _tokens(self, name: str, rows: int) -> float:
        """The tokens in a cache's first rows of this stage."""
        return self._orders[name].epochs(rows) * self._sizes[name]

    def _rows(self, name: str, tokens: float) -> float:
        """The inverse. The rows that earlier stages left have their own amount of padding."""
        order = self._orders[name]
        left = max(order.rest - order.first_turn, 0)
        if tokens < (in_those := self._tokens(name, left)):
            return tokens / in_those * left
        return left + (tokens - in_those) / self._sizes[name] * order.packer.num_rows

    def _room(self, name: str, max_epochs: float) -> int:
        """The rows that a cache can give under a cap, after those of the earlier stages."""
        return self._turns(name, max_epochs - self._orders[name].epochs_with_earlier(0))

    def _turns(self, name: str, epochs: float) -> int:
        """The most rows of a cache that make no more than some passes over it."""
        return max(
            bisect_right(range(2**60), epochs * _SLACK, key=self._orders[name].epochs) - 1, 0
        )


def _largest(most: float, holds: Callable[[float], bool]) -> float:
    """The largest number from 0 to `most` for which a condition holds, by bisection."""
    low, high = 0.0, most
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return high


def _rounded(exact: Mapping[str, float], total: int) -> dict[str, int]:
    """Whole numbers that add up to `total`, by largest remainders. Zeros are left out."""
    rows = {name: math.floor(number) for name, number in exact.items()}
    by_remainder = sorted(rows, key=lambda name: rows[name] - exact[name])
    for name in by_remainder[: total - sum(rows.values())]:
        rows[name] += 1
    return {name: number for name, number in rows.items() if number}


def _listed(names: Mapping[str, float]) -> str:
    return ", ".join(sorted(names)[:5]) + (
        f" and {len(names) - 5:,} more" if len(names) > 5 else ""
    )

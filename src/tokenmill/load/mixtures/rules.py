"""Rules that work out a mixture's weights from the sizes of its sources."""

from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Context, Decimal
from typing import Any

from tokenmill.errors import TokenmillError, above_zero
from tokenmill.load.tables import from_table, suggestion


@dataclass(frozen=True)
class UniMax:
    """Weights that are as even as they can be while no source is repeated too often.

    This is the rule of Chung et al. (2023). Small sources give `max_epochs` passes, and the others
    share the rest of the run equally. The run needs `steps=` or `tokens=`.

    Args:
        max_epochs: The most passes over any source. Those of earlier stages count too.
    """

    max_epochs: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "max_epochs", above_zero("max_epochs", self.max_epochs))

    def divide(self, budget: float, limits: Mapping[str, float]) -> dict[str, float]:
        """Equal parts of a budget, none past its limit. They fall short if the limits do."""
        parts = {}
        for done, name in enumerate(sorted(limits, key=limits.__getitem__)):
            parts[name] = min(limits[name], budget / (len(limits) - done))
            budget -= parts[name]
        return parts


@dataclass(frozen=True)
class Temperature:
    """Weights that follow each source's tokens to the power of `1 / temperature`.

    Args:
        temperature: 1 follows the sizes, and more evens them out. It is the inverse of the
            exponent that some papers call alpha: 3.3 is about an alpha of 0.3.
    """

    temperature: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "temperature", above_zero("temperature", self.temperature))

    def weights(self, sizes: Mapping[str, int]) -> dict[str, float]:
        # Unlike a float's, a decimal's power is the same on every machine.
        exact, largest = Context(prec=20), max(sizes.values())
        exponent = exact.divide(1, Decimal(repr(self.temperature)))
        return {
            name: float(exact.power(exact.divide(size, largest), exponent))
            for name, size in sizes.items()
        }


Rule = UniMax | Temperature
_RULES: dict[str, type[Rule]] = {"unimax": UniMax, "temperature": Temperature}


def rule_of(where: str, weights: Any) -> Rule | None:
    """The rule that some weights are, as itself or as a table with its name. None for numbers."""
    if isinstance(weights, Rule):
        return weights
    if not isinstance(weights, Mapping) or not isinstance(name := weights.get("name"), str):
        return None
    if name.lower() not in _RULES:
        raise TokenmillError(f"{where} names no rule: {name!r}. {suggestion(name, _RULES)}")
    rule: Rule = from_table(_RULES[name.lower()], where, weights, named=True)
    return rule

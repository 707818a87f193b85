"""The `clean` setting: steps, written as `NAME` or `NAME:ARGUMENT`, that run in the order given."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from tokenmill.errors import TokenmillError, message_of
from tokenmill.option_names import option
from tokenmill.prepare.cleaning.function import CleaningFunction, named_function, step_of
from tokenmill.prepare.cleaning.keep import FieldFilter
from tokenmill.prepare.cleaning.steps import (
    CUTOFF,
    Cutoff,
    CutoffStep,
    JoinStep,
    RecordStep,
    number_or_nan,
    within_length,
)
from tokenmill.prepare.cleaning.transforms import TRANSFORMS, electra_lines
from tokenmill.prepare.cleaning.validation import ValidationKey
from tokenmill.prepare.sources.records import Block, ReadOptions

Clean: TypeAlias = str | CleaningFunction | Sequence[str | CleaningFunction] | None
Step: TypeAlias = RecordStep | JoinStep | CutoffStep

_WITH_ARGUMENTS = (
    "electra-lines:N, join:N, min-length:N, max-length:N, keep:FIELD=VALUE, "
    f"function:FILE.py:NAME@VERSION, {CUTOFF}:X and {CUTOFF}:X:TOKENIZER"
)


@dataclass(frozen=True)
class Cleaning:
    """The parsed `clean` setting."""

    steps: tuple[Step, ...] = ()
    cutoff: Cutoff | None = None  # it needs the tokens, so whoever makes them applies it
    validation_key: ValidationKey | None = None  # it sees the records before any step does

    @classmethod
    def of(cls, clean: Clean) -> "Cleaning":
        given = clean if isinstance(clean, list | tuple) else [] if clean is None else [clean]
        parsed = [_parse(item) for item in given]
        cutoff = parsed[-1] if parsed and isinstance(parsed[-1], Cutoff) else None
        steps = tuple(step for step in parsed if isinstance(step, Step))
        if len(steps) + bool(cutoff) < len(parsed):
            raise TokenmillError(f"{CUTOFF} judges the finished text: give it once, and last.")
        return cls(steps, cutoff)

    @property
    def identity(self) -> list[str]:
        cutoff = [self.cutoff.identity] if self.cutoff else []
        return [step.identity for step in self.steps] + cutoff

    @property
    def function_code(self) -> list[str]:
        """A hash of each of the user's own functions."""
        return [step.code for step in self.steps if isinstance(step, RecordStep) and step.code]

    @property
    def reads_fields(self) -> bool:
        return any(step.reads_fields for step in self.steps)

    @property
    def reads_text(self) -> bool:
        """Whether it does more than to filter by fields."""
        functions = (step.function if isinstance(step, RecordStep) else None for step in self.steps)
        return bool(self.cutoff) or not all(isinstance(each, FieldFilter) for each in functions)

    @property
    def needs_whole_files(self) -> bool:
        return any(isinstance(step, JoinStep) for step in self.steps)

    def blocks(self, blocks: Iterable[Block], options: ReadOptions) -> Iterator[Block]:
        if self.validation_key:
            blocks = self.validation_key.blocks(blocks)
        for step in self.steps:
            blocks = step.blocks(blocks, options)
        return iter(blocks)


def _parse(item: object) -> Step | Cutoff:
    if isinstance(item, CleaningFunction):
        return step_of(item)
    if not isinstance(item, str):
        raise TokenmillError(
            f"clean takes a list of steps, each a string or a CleaningFunction, not {item!r}. Wrap "
            "a function as tokenmill.CleaningFunction(function, name=..., version=...)."
        )
    name, _, argument = item.partition(":")
    try:
        return _step(name.strip().lower().replace("_", "-"), argument.strip())
    except TokenmillError as error:
        raise TokenmillError(
            f"{option('clean', text=repr(item))}: {message_of(error)}"
        ) from error.__cause__


def _step(name: str, argument: str) -> Step | Cutoff:
    if name in TRANSFORMS and not argument:
        return RecordStep(name, TRANSFORMS[name])
    if name == "keep":
        condition = FieldFilter(argument)
        return RecordStep(condition.identity, condition, reads_fields=True)
    if name == "function":
        return step_of(named_function(argument))
    if name == CUTOFF:
        ratio, named, tokenizer = argument.partition(":")
        if not 0 < number_or_nan(ratio) < math.inf:
            raise TokenmillError(f"{CUTOFF} takes a number above 0, as in {CUTOFF}:0.3.")
        cutoff = Cutoff(float(ratio))
        return CutoffStep.of(cutoff, tokenizer.strip()) if named else cutoff
    if name not in ("electra-lines", "join", "min-length", "max-length"):
        raise TokenmillError(f"The steps are {', '.join(TRANSFORMS)}, {_WITH_ARGUMENTS}.")
    if not argument.isdecimal() or not (number := int(argument)):
        raise TokenmillError(f"{name} takes a whole number above 0, as in {name}:80.")
    identity = f"{name}:{number}"
    if name == "electra-lines":
        return RecordStep(identity, partial(electra_lines, shortest=number))
    if name == "join":
        return JoinStep(identity, number)
    bounds = (number, math.inf) if name == "min-length" else (0, number)
    return RecordStep(identity, partial(within_length, *bounds))

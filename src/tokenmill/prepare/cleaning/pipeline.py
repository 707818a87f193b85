"""The `clean` setting: steps, written as `NAME` or `NAME:ARGUMENT`, that run in the order given."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from tokenmill.errors import TokenmillError, message_of
from tokenmill.option_names import option
from tokenmill.prepare.cleaning.domains import BLOCK_DOMAINS, DomainFilter
from tokenmill.prepare.cleaning.function import CleaningFunction, named_function, step_of
from tokenmill.prepare.cleaning.keep import FieldFilter
from tokenmill.prepare.cleaning.line_rules import LINE_RULES, c4_lines, refinedweb_lines
from tokenmill.prepare.cleaning.pii import AddressReplacer
from tokenmill.prepare.cleaning.spans import REMOVE_SPANS, REPLACE_SPANS, SpanEdit, SpanEditor
from tokenmill.prepare.cleaning.steps import (
    CUTOFF,
    WITH_FIELD,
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
from tokenmill.storage.folder import StorageOptions

Clean: TypeAlias = str | CleaningFunction | Sequence[str | CleaningFunction] | None
Step: TypeAlias = RecordStep | JoinStep | CutoffStep

_WITH_ARGUMENTS = (
    "electra-lines:N, join:N, min-length:N, max-length:N, keep:FIELD=VALUE, "
    f"pii, c4-lines, refinedweb-lines, {BLOCK_DOMAINS}:FILE, "
    f"{REMOVE_SPANS}:FIELD, {REPLACE_SPANS}:FIELD:TEXT, "
    f"function:FILE.py:NAME@VERSION, {CUTOFF}:X and {CUTOFF}:X:TOKENIZER"
)


@dataclass(frozen=True)
class Cleaning:
    """The parsed `clean` setting."""

    steps: tuple[Step, ...] = ()
    cutoff: Cutoff | None = None  # it needs the tokens, so whoever makes them applies it
    validation_key: ValidationKey | None = None  # it sees the records before any step does

    @classmethod
    def of(cls, clean: Clean, storage_options: StorageOptions = None) -> "Cleaning":
        given = clean if isinstance(clean, list | tuple) else [] if clean is None else [clean]
        parsed = [_parse(item, storage_options) for item in given]
        cutoff = parsed[-1] if parsed and isinstance(parsed[-1], Cutoff) else None
        steps = tuple(step for step in parsed if isinstance(step, Step))
        if len(steps) + bool(cutoff) < len(parsed):
            raise TokenmillError(f"{CUTOFF} judges the finished text: give it once, and last.")
        return cls(_with_spans_together(steps), cutoff)

    @property
    def identity(self) -> list[str]:
        cutoff = [self.cutoff.identity] if self.cutoff else []
        own: list[str] = []
        for step in self.steps:
            spans = _span_edits(step)
            own += [edit.identity for edit in spans] if spans else [step.identity]
        return own + cutoff

    @property
    def function_code(self) -> list[str]:
        """A hash of each of the user's own functions."""
        return [step.code for step in self.steps if isinstance(step, RecordStep) and step.code]

    @property
    def reads_fields(self) -> bool:
        return any(step.reads_fields for step in self.steps)

    @property
    def fields(self) -> tuple[str, ...]:
        """The fields that the steps name. A user's function may read any other."""
        return tuple(dict.fromkeys(field for step in self.steps for field in step.fields))

    @property
    def span_fields(self) -> tuple[str, ...]:
        """Those of `fields` that hold spans."""
        return tuple(edit.field for step in self.steps for edit in _span_edits(step))

    @property
    def changes_text(self) -> bool:
        return any(step.changes_text for step in self.steps)

    @property
    def reads_text(self) -> bool:
        """Whether it does more than to filter by fields."""
        return bool(self.cutoff) or any(step.changes_text or not step.fields for step in self.steps)

    @property
    def needs_whole_files(self) -> bool:
        return any(isinstance(step, JoinStep) for step in self.steps)

    def check_fields_found(self, counts: Mapping[str, Mapping[str, int]]) -> None:
        """Refuse a step that passes records without its field, if none had it, as after a typo."""
        for step in self.steps:
            function = step.function if isinstance(step, RecordStep) else None
            for each in [function] if isinstance(function, DomainFilter) else _span_edits(step):
                if WITH_FIELD not in counts.get(each.identity, ()):
                    raise TokenmillError(
                        f"{option('clean', text=repr(each.identity))}: no record has a value for "
                        f"{each.field!r}, so the step did nothing. Check the name, and use dots "
                        "to reach a nested field."
                    )

    def blocks(self, blocks: Iterable[Block], options: ReadOptions) -> Iterator[Block]:
        if self.validation_key:
            blocks = self.validation_key.blocks(blocks)
        for step in self.steps:
            blocks = step.blocks(blocks, options)
        return iter(blocks)


def _span_edits(step: Step) -> tuple[SpanEdit, ...]:
    function = step.function if isinstance(step, RecordStep) else None
    return function.edits if isinstance(function, SpanEditor) else ()


def _span_step(edits: tuple[SpanEdit, ...]) -> RecordStep:
    return RecordStep(
        " and ".join(edit.identity for edit in edits),
        SpanEditor(edits),
        reads_fields=True,
        fields=tuple(edit.field for edit in edits),
    )


def _with_spans_together(steps: Iterable[Step]) -> tuple[Step, ...]:
    """The steps, with span steps in a row made one, since all spans count in the original text."""
    joined: list[Step] = []
    for step in steps:
        if edits := _span_edits(step):
            if joined and (earlier := _span_edits(joined[-1])):
                joined.pop()
                step = _span_step(earlier + edits)
            if changer := next((each for each in joined if each.changes_text), None):
                raise TokenmillError(
                    f"{option('clean', text=repr(edits[0].identity))}: spans count the characters "
                    f"of the text as it was, and {changer.identity} would change it first. Put all "
                    "the steps for spans in a row, before any other that changes text."
                )
        joined.append(step)
    return tuple(joined)


def _parse(item: object, storage_options: StorageOptions) -> Step | Cutoff:
    if isinstance(item, CleaningFunction):
        return step_of(item)
    if not isinstance(item, str):
        raise TokenmillError(
            f"clean takes a list of steps, each a string or a CleaningFunction, not {item!r}. Wrap "
            "a function as tokenmill.CleaningFunction(function, name=..., version=...)."
        )
    name, _, argument = item.partition(":")
    try:
        return _step(name.strip().lower().replace("_", "-"), argument, storage_options)
    except TokenmillError as error:
        raise TokenmillError(
            f"{option('clean', text=repr(item))}: {message_of(error)}"
        ) from error.__cause__


def _step(name: str, argument: str, storage_options: StorageOptions) -> Step | Cutoff:
    if name in (REMOVE_SPANS, REPLACE_SPANS):  # a replacement keeps the spaces around it
        return _span_step((SpanEdit.of(name, argument),))
    argument = argument.strip()
    if name in TRANSFORMS and not argument:
        return RecordStep(name, TRANSFORMS[name])
    if name == "keep":
        condition = FieldFilter(argument)
        return _field_filter(condition.identity, condition, condition.field)
    if name == BLOCK_DOMAINS:
        blocker = DomainFilter.of(argument, storage_options)
        return _field_filter(blocker.identity, blocker, blocker.field)
    if name == "pii":
        replacer = AddressReplacer.of(argument)
        return RecordStep(replacer.identity, replacer)
    if name in LINE_RULES and not argument:
        return RecordStep(name, LINE_RULES[name])
    if name == "refinedweb-lines":
        if not 0 <= (share := number_or_nan(argument)) < 1:
            raise TokenmillError(f"{name} takes a share below 1, as in {name}:0.05.")
        return RecordStep(f"{name}:{share}", partial(refinedweb_lines, most_removed=share))
    if name == "function":
        return step_of(named_function(argument))
    if name == CUTOFF:
        ratio, named, tokenizer = argument.partition(":")
        if not 0 < number_or_nan(ratio) < math.inf:
            raise TokenmillError(f"{CUTOFF} takes a number above 0, as in {CUTOFF}:0.3.")
        cutoff = Cutoff(float(ratio))
        return CutoffStep.of(cutoff, tokenizer.strip()) if named else cutoff
    if name not in ("c4-lines", "electra-lines", "join", "min-length", "max-length"):
        raise TokenmillError(f"The steps are {', '.join(TRANSFORMS)}, {_WITH_ARGUMENTS}.")
    if not argument.isdecimal() or not (number := int(argument)):
        raise TokenmillError(f"{name} takes a whole number above 0, as in {name}:80.")
    identity = f"{name}:{number}"
    if name == "c4-lines":
        return RecordStep(identity, partial(c4_lines, fewest_words=number))
    if name == "electra-lines":
        return RecordStep(identity, partial(electra_lines, shortest=number))
    if name == "join":
        return JoinStep(identity, number)
    bounds = (number, math.inf) if name == "min-length" else (0, number)
    return RecordStep(identity, partial(within_length, *bounds), changes_text=False)


def _field_filter(identity: str, function: Callable[..., Any], field: str) -> RecordStep:
    return RecordStep(identity, function, reads_fields=True, fields=(field,), changes_text=False)

"""A whole run, as a pure function from a step and some of its rows to a batch."""

import copy
import itertools
import operator
import pickle
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tokenmill.cache.parts.union import Parts, covering_parts
from tokenmill.errors import TokenmillError, counted, warn, whole_number
from tokenmill.load.batching.objective import Batch
from tokenmill.load.config import RunConfig, in_stage
from tokenmill.load.frozen import BatchPhase, LaterExclusion, StepRange
from tokenmill.load.mixtures.mixture import Mixture, with_saved_groups
from tokenmill.load.mixtures.vocabularies import shared_vocabulary, warn_of_stage_ends
from tokenmill.load.packing.packer import Counts
from tokenmill.load.run.exclusions import check_later_exclusions, exclusions_of, within
from tokenmill.load.run.stage_run import StageRun
from tokenmill.load.sampling.sampler import Pick, SequentialSampler
from tokenmill.load.sampling.source_order import EarlierStages, SourceOrder
from tokenmill.load.schedule import BatchSchedule
from tokenmill.load.state import LoaderState, decode_state, encode_state
from tokenmill.option_names import option
from tokenmill.tokenization.agreement import NamedVocabulary


class Piece(NamedTuple):
    """A part of a row: the ids `cache[document][start : start + length]`."""

    source: str | None
    """Its name in a mixture. None for a lone cache."""
    document: int
    start: int
    length: int

    @property
    def excluded(self) -> bool:
        """Whether padding is served in its place, because of `Exclude` or `erase`."""
        return isinstance(self, ExcludedPiece)

    @property
    def erased(self) -> bool:
        """Whether `erase` has removed its document from the cache."""
        return isinstance(self, ErasedPiece)


class ExcludedPiece(Piece):
    __slots__ = ()


class ErasedPiece(ExcludedPiece):
    __slots__ = ()


class Usage(NamedTuple):
    """What a run takes from one source."""

    rows: int
    epochs: float


class Use(NamedTuple):
    """A place where a run uses a document."""

    step: int
    row: int
    """Counted through the global batch, not one rank's slice."""


class Run:
    """Every batch of a series of stages. It has no ranks and no current step, and never changes."""

    def __init__(
        self, configs: Sequence[RunConfig], states: Sequence[LoaderState] = (), processes: int = 1
    ) -> None:
        """`states` are those of the first stages. `processes` are starting this run at once."""
        self.configs, self.stages = configs, list[StageRun]()
        configs = with_saved_groups(configs, states)
        lanes = states[0].run.lanes if states else configs[0].lanes
        self.source_names = names = tuple(dict.fromkeys(n for c in configs for n in _names(c.data)))
        # For each stage, the sources of each mixture that is inside another.
        self.groups = [c.data.groups if isinstance(c.data, Mixture) else {} for c in configs]
        exclusions = exclusions_of(configs)
        for number, (config, state) in enumerate(itertools.zip_longest(configs, states)):
            earlier = self.stages[-1].handed_on() if number else EarlierStages()
            with in_stage(number, len(configs)):
                config = replace(config, lanes=lanes, processes=processes, source_names=names)
                self.stages.append(StageRun(config, earlier, state, exclusions[number]))
        shared_vocabulary(
            [
                NamedVocabulary(f"'stage {n}'", each.sampler.vocabulary, each.sampler.tokenizer)
                for n, each in enumerate(self.stages, 1)
            ]
        )
        last = self.stages[-1]
        # None if the run is endless, or its end is not known.
        self.steps = None if last.steps is None else last.first_step + last.steps
        self.schedule = BatchSchedule(
            BatchPhase(stage.first_step + step, stage.first_position + position, size)
            for stage in self.stages
            for step, position, size in stage.schedule.phases
            if stage is last or step < (stage.steps or 0)
        )
        self.batch_sizes = {size for each in configs for size in each.batch_sizes.values()}
        self.layout, self.per_rank = last.config.layout, last.sampler.per_rank
        self._checked = False

    def resumed(self, states: Sequence[LoaderState], processes: int) -> "Run":
        """This run after a saved state, which must have the same past."""
        if len(states) > len(self.configs):
            raise TokenmillError(
                f"The state is in stage {len(states)}, and this run has "
                f"{counted(len(self.configs), 'stage')}. Keep the finished stages in the list."
            )
        run = Run(self.configs, states, processes)
        for number, (stage, state) in enumerate(zip(run.stages, states, strict=False)):
            if number < len(states) - 1 and state.step != stage.steps:
                raise TokenmillError(
                    f"The state finished stage {number + 1} after {state.step:,} steps, and it "
                    f"now has {stage.steps:,}. Give it {option('steps', state.step)}."
                )
            if stage.steps is not None and state.step > stage.steps:
                whose = "this run's" if len(run.stages) == 1 else f"stage {number + 1}'s"
                raise TokenmillError(
                    f"The state is at step {state.step:,}, past the end of {whose} "
                    f"{stage.steps:,} steps. Raise {option('steps')} or {option('epochs')}."
                )
        later = run.stages[len(states) :]
        check_later_exclusions(
            states[-1].run.later_exclusions,
            {each.reader.parts.fingerprint for s in later for each in s.sampler.sources.values()},
            _exclusions_in(later),
            [each for stage in later for each in stage.exclusions],
        )
        run.check()
        return run

    def check(self) -> None:
        """Check, once, what depends on the whole run. A loaded state may change that."""
        if self._checked:
            return
        for number, stage in enumerate(self.stages):
            with in_stage(number, len(self.stages)):
                stage.sampler.check()
        self._checked = True
        warn_of_stage_ends([stage.sampler.sources for stage in self.stages])
        if self.steps is not None and not self.stages[0].sampler.sequential:
            # Most runs soon use every source, and counting to the end of a long schedule is slow.
            for step in [
                *(16**n for n in range(1, (self.steps.bit_length() + 3) // 4)),
                self.steps,
            ]:
                usage = self.usage(step)
                if not (unused := [name for name in self.source_names if not usage[name].rows]):
                    break
            for name in filter(None, unused):
                warn(f"The run never uses the source {name!r}. Check its weight and the steps.")

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle  # a user's transform may be a lambda, or come from a recipe's file

        if self.stages[0].sampler.sequential:  # it has learnt where its steps are
            return _restored, (cloudpickle.dumps(vars(self)),)
        states = [stage.state(0) for stage in self.stages]
        saved = [decode_state(encode_state([each]))[0] for each in states]
        return _remade, (cloudpickle.dumps(self.configs), saved, self._checked)

    def for_ranks(self, rank: int | None, world_size: int | None) -> "Run":
        """Itself, unless each rank has data of its own."""
        if not self.per_rank:
            return self
        stage, other = copy.copy(self.stages[0]), object.__new__(Run)
        stage.sampler = stage.sampler.for_ranks(rank, world_size)
        vars(other).update(vars(self), stages=[stage])
        return other

    def stage_at(self, step: int) -> StageRun:
        """The stage that makes a step's batch. The last takes any step past the end."""
        return self.stages[bisect_right(self.stages, step, key=_FIRST_STEP) - 1]

    def position(self, step: int) -> int:
        """How many rows the run takes before a step."""
        stage = self.stage_at(step)
        return stage.first_position + stage.position(step - stage.first_step)

    def state(self, step: int, recipe: str | None = None) -> dict[str, Any]:
        """The state from which `step` is the next. Of later stages it knows only exclusions."""
        begun = [stage for stage in self.stages if stage.first_step < step] or self.stages[:1]
        ends = [*map(_FIRST_STEP, begun[1:]), step]
        states = [s.state(end - s.first_step) for s, end in zip(begun, ends, strict=True)]
        return encode_state(states, _exclusions_in(self.stages[len(begun) :], planned=True), recipe)

    def checked_step(self, step: int) -> int:
        """A step of the run, counted from 0. A negative one counts from the end."""
        if not hasattr(step, "__index__"):
            raise _NoSuchStep(f"A step is a whole number, not {step!r}.")
        step, steps = operator.index(step), self.steps
        if steps is not None and -steps <= step < steps:
            return step % steps
        if steps is None and step >= 0 and self.position(step) < 2**60:
            return step
        extent = "an endless run counts from 0" if steps is None else f"the run has {steps:,}"
        raise _NoSuchStep(f"There is no step {step:,}: {extent}.")

    def batches(
        self, steps: Iterable[int], pick: Pick, extras: Sequence[str] = ()
    ) -> Iterator[Batch]:
        """The batches of some ascending steps, with these extras beside the run's own."""
        for stage, own in itertools.groupby(steps, self.stage_at):
            local = map(operator.sub, own, itertools.repeat(stage.first_step))
            with closing(stage.rows(local, pick)) as gathered:
                yield from map(stage.batcher.batch, gathered, itertools.repeat(extras))
            if stage is self.stages[-1]:
                return  # a stream ends before the steps do, and `groupby` would skip them for ever

    def trace(self, step: int, pick: Pick) -> list[list[Piece]]:
        self.require_random_access()
        stage = self.stage_at(step)
        traced: list[list[Piece]] = [[] for _ in pick(self.schedule.batch_size(step))]
        for source, packer, rows, slots in stage.select(step - stage.first_step, pick):
            pieces = packer.cache_pieces(rows)
            table = np.stack([slots[pieces.row], pieces.document, pieces.start, pieces.length], 1)
            kinds = np.full(len(table), Piece)
            kinds[stage.excluded(step, source, pieces.document)] = ExcludedPiece
            kinds[stage.erased(source, pieces.document)] = ErasedPiece
            for (slot, *piece), kind in zip(table.tolist(), kinds, strict=True):
                traced[slot].append(kind(source, *piece))
        return traced

    def find(
        self,
        document: int,
        sources: Collection[str | None],
        cache: Parts,
        before: int | None,
        tokens: range | None = None,
    ) -> list[Use]:
        """The steps and rows in which some sources use a document, by its number in a cache."""
        if whole_number("document", document, least=0) >= cache.num_documents:
            raise TokenmillError(
                f"There is no document {document}: the source has {cache.num_documents:,}."
            )
        uses = []
        for stage, order, number in self._reading(document, sources, cache):
            stop = stage.sampler.rows_used(self.rows_before(stage, before))[order.name]
            turns = order.turns_of(number, tokens, stop)
            positions = stage.sampler.positions_of(order.name, turns)
            steps, rows = self.schedule.locate(stage.first_position + positions)
            without = self.steps_without(document, order.name, cache)
            found = map(self._use, steps.tolist(), rows.tolist())
            uses += [use for use in found if not within(without, use.step)]
        return sorted(uses)

    def cache_of(self, source: str | None) -> Parts:
        """The cache that a source reads, or the largest if its union grows between stages."""
        orders = [order for name in self.sources_of(source) for _, order in self._orders(name)]
        if cache := covering_parts([order.reader.parts for order in orders]):
            return cache
        raise TokenmillError(
            "Each cache numbers its own documents, and the run reads several under one name. "
            "Pass the cache that you mean, as in source=tokenmill.open_cache(path)."
        )

    def steps_without(self, document: int, source: str | None, cache: Parts) -> list[StepRange]:
        """The steps from which a document is excluded."""
        steps: list[StepRange] = []
        for stage, _, number in self._reading(document, [source], cache):
            if stage.erased(source, np.array([number]))[0]:
                return [(0, None)]
            for each in stage.exclusions:
                if each.saved.source == source and each.holds(np.array([number]))[0]:
                    steps = each.steps_with(steps, stage.first_step, stage.next_first_step)
        return steps

    def usage(self, before: int | None = None) -> dict[str | None, Usage]:
        self.require_random_access()
        usage: dict[str | None, Usage] = {}
        for stage, groups in zip(self.stages, self.groups, strict=True):
            used, orders = stage.sampler.rows_used(self.rows_before(stage, before)), stage.sources
            own = {
                name: Usage(used[name], each.epochs(used[name])) for name, each in orders.items()
            }
            for group, names in groups.items():
                sizes = [orders[name].packer.num_tokens for name in names]
                epochs = np.average([own[name].epochs for name in names], weights=sizes)
                own[group] = Usage(sum(used[name] for name in names), float(epochs))
            for name, (rows, epochs) in own.items():
                so_far = usage.get(name, Usage(0, 0.0))
                usage[name] = Usage(so_far.rows + rows, so_far.epochs + epochs)
        return usage

    def counts(self, name: str | None, step: int) -> Counts:
        """One epoch of a source as a step's stage has it, or of all those of an inner mixture."""
        stage = self.stage_at(step)
        groups, names = self.groups[self.stages.index(stage)], self.sources_of(name)
        if name in stage.sources:
            names = [name]
        elif name in groups:
            names = [*groups[name]]
        counts = [vars(self.source(each, step).packer.counts()) for each in names]
        return Counts(**{key: sum(each[key] for each in counts) for key in counts[0]})

    def sources_of(self, name: str | None) -> list[str | None]:
        """The sources that a name stands for: itself, or those of a mixture inside another."""
        inner = {each for groups in self.groups if name in groups for each in groups[name]}
        return [each for each in self.source_names if each in inner or each == name] or [name]

    def source(self, name: str | None, step: int = 0) -> SourceOrder:
        """A source as the stage of a step has it, or else the nearest stage that does."""
        current = self.stage_at(step).first_step
        return min(self._orders(name), key=lambda each: abs(each[0].first_step - current))[1]

    def require_random_access(self) -> None:
        if isinstance(sampler := self.stages[0].sampler, SequentialSampler):
            sampler.refuse()

    def _use(self, step: int, row: int) -> Use:
        stage = self.stage_at(step)
        return Use(step, stage.row_in_batch(step - stage.first_step, row))

    def _orders(self, name: str | None) -> list[tuple[StageRun, SourceOrder]]:
        self.require_random_access()
        if found := [
            (s, s.sampler.sources[name]) for s in self.stages if name in s.sampler.sources
        ]:
            return found
        names = dict.fromkeys(repr(each) for stage in self.stages for each in stage.sampler.sources)
        raise TokenmillError(f"source must be one of {', '.join(names)}, not {name!r}.")

    def _reading(
        self, document: int, sources: Collection[str | None], cache: Parts
    ) -> Iterator[tuple[StageRun, SourceOrder, int]]:
        """The stages and sources whose parts hold a cache's document, with its number there."""
        named = (each for name in sources for each in self._orders(name))
        reading = [(stage, order) for stage, order in named if order.reader.parts.overlaps(cache)]
        if not reading:
            raise TokenmillError("No source of the run reads that cache and split.")
        for stage, order in reading:
            for number in order.reader.parts.renumbered(np.array([document]), cache).tolist():
                yield stage, order, number

    def rows_before(self, stage: StageRun, step: int | None) -> int:
        """How many of a stage's rows come before a step of the run."""
        if step is not None:
            step = max(whole_number("before", step, least=0) - stage.first_step, 0)
        if not (ends := [each for each in (step, stage.steps) if each is not None]):
            raise TokenmillError(
                f"The run is endless. Say how far to look with {option('before', text='STEP')}."
            )
        return stage.position(min(ends))


class _NoSuchStep(TokenmillError, IndexError):
    pass


_FIRST_STEP = operator.attrgetter("first_step")


def _exclusions_in(stages: Sequence[StageRun], *, planned: bool = False) -> list[LaterExclusion]:
    """The stages' exclusions. With `planned`, only those that hold in some step."""
    found = set()
    for stage in stages:
        for source, digest, documents, _, steps in (each.saved for each in stage.exclusions):
            if not planned or (steps and documents):
                cache = stage.sampler.sources[source].reader.parts.fingerprint
                found.add(LaterExclusion(cache, digest, documents))
    return sorted(found)


def _names(data: Any) -> Iterable[str | None]:
    return data.sources if isinstance(data, Mixture) else [None]


def _remade(configs: bytes, states: list[LoaderState], checked: bool) -> Run:
    run = Run(pickle.loads(configs), states)
    run._checked = checked
    return run


def _restored(members: bytes) -> Run:
    run = object.__new__(Run)
    vars(run).update(pickle.loads(members))
    return run

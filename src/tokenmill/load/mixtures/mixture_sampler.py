"""A mixture's rows, by position, and how it goes on from a state."""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import combinations, product
from typing import Any

import msgspec
import numpy as np
import xxhash

from tokenmill.arrays import Ints
from tokenmill.errors import TokenmillError
from tokenmill.load.config import RunConfig
from tokenmill.load.frozen import RowWeights, SavedMixture, SavedRemainder
from tokenmill.load.mixtures.blends import Blends, LazyWeights, changes, row_weights
from tokenmill.load.mixtures.vocabularies import (
    shared_vocabulary,
    warn_of_source_ends,
)
from tokenmill.load.mixtures.weighting import Division, Weighting
from tokenmill.load.sampling.cache_sampler import StoredSampler
from tokenmill.load.sampling.overlaps import passes_through_others, warn_of_overlaps
from tokenmill.load.sampling.source_order import EarlierStages, SourceOrder
from tokenmill.load.schedule import BatchSchedule, before_step, from_step
from tokenmill.load.source import Source
from tokenmill.load.state import LoaderState
from tokenmill.option_names import option
from tokenmill.tokenization.agreement import NamedVocabulary, are_equal, signature

_LONG_SCHEDULE = 2000  # weights in all; a state then holds only the past, and a digest
_GIVE_LENGTH = f"Give the run {option('steps', text='N')} or {option('tokens', text='N')}"
_NEEDS_LENGTH = f"UniMax and a source's epochs depend on the run's length. {_GIVE_LENGTH}."


@dataclass(frozen=True)
class MixtureSettings:
    """A `Mixture`'s arguments, checked."""

    sources: dict[str, Source]  # its caches, also those of the mixtures inside it
    weighting: Weighting
    max_epochs: dict[str, float]
    allow_changes: bool


class MixtureSampler(StoredSampler):
    def __init__(
        self,
        mixture: MixtureSettings,
        config: RunConfig,
        schedule: BatchSchedule,
        earlier: EarlierStages,
        state: LoaderState | None,
    ) -> None:
        readers = {name: source.dataset for name, source in mixture.sources.items()}
        self.vocabulary = shared_vocabulary(
            [
                NamedVocabulary(repr(name), each.vocabulary, partial(getattr, each, "tokenizer"))
                for name, each in readers.items()
            ]
        )
        saved = state and state.data(SavedMixture)
        step = state.step if state else 0
        known = saved.sources if saved else {}
        super().__init__(mixture.sources, config, schedule, earlier, known, step)
        self._mixture = mixture
        self._late = [n for n in mixture.weighting.steps if config.steps and n >= config.steps]
        # A state from another batch size changes how many steps `tokens` makes.
        self.may_change |= mixture.allow_changes or bool(self._late and config.tokens)
        self._numbers = {name: number for number, name in enumerate(readers)}
        self._division = Division(mixture.weighting, {name: self.sources[name] for name in readers})
        self._planned = _plan_digest(mixture.weighting)
        self._shares: Mapping[int, Mapping[str, float] | None]  # None follows the sizes
        self._asked: LazyWeights
        if self._planned:
            rows = self._planned_rows(saved, step)
            self._shares, self._asked = {0: rows}, {0: rows.copy}
            if config.epochs is not None:
                self.total_rows = config.epochs * sum(rows.values())
        else:
            self._shares = self._division.shares()
            self._asked = {n: partial(self._row_weights, each) for n, each in self._shares.items()}
            if config.epochs is not None and self._shares != {0: None}:
                raise TokenmillError(
                    "A mixture with weights has no epochs, since each source repeats at its own "
                    f"pace. {_GIVE_LENGTH}, or make it endless with {option('epochs', text='inf')}."
                )
        self._sources = {name: self.sources[name].saved() for name in readers}
        # What each union holds, in case its source is removed.
        self._unions = (saved.unions if saved else {}) | {
            each.parts.fingerprint: [part.fingerprint for part in each.parts]
            for each in readers.values()
            if len(each.parts) > 1
        }
        self._resumed_at = 0
        # Epochs must come out exact, so nothing that earlier stages owe may tilt them.
        with_epochs = bool(earlier.step) and config.epochs is not None
        self._began_with_epochs = saved.began_with_epochs if saved else with_epochs
        if with_epochs and not self._began_with_epochs:
            raise TokenmillError(
                "The state was saved when this stage had no epochs, and its sources cannot take "
                f"them up halfway. Give it {option('steps', text='N')} or "
                f"{option('tokens', text='N')}."
            )
        followed = self._resume(saved, step) if saved else self._asked
        self._remainders = self._uneven_remainders(step) | (saved.remainders if saved else {})
        owed = {} if self._began_with_epochs else earlier.owed
        self._blends = Blends(followed, schedule, owed, self._remainders)
        if saved and saved.latest:
            self._blends.take_up(saved.latest)

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        sources, turns = np.empty((2, len(positions)), np.int64)
        waiting = np.arange(len(positions))
        while len(waiting):
            blend, stop = self._blends.span(int(positions[waiting].min()))
            inside = positions[waiting] < stop
            chosen, waiting = waiting[inside], waiting[~inside]
            leaves, taken = blend.interleaving.locate(positions[chosen] - blend.position)
            sources[chosen] = np.array([self._number(name) for name in blend.weights])[leaves]
            turns[chosen] = np.array([blend.used.get(n, 0) for n in blend.weights])[leaves] + taken
        return sources, turns

    def window(self, position: int) -> Hashable:
        size = self.config.order.window
        return position // size if size else None

    def saved(self, position: int) -> Any:
        saved = SavedMixture(self._sources, signature(self.vocabulary), {}, {})
        saved.began_with_epochs, saved.remainders = self._began_with_epochs, self._remainders
        saved.unions, saved.planned = self._unions, self._planned
        if (
            self._planned
            or sum(len(each or ()) for each in self._shares.values()) <= _LONG_SCHEDULE
        ):
            return msgspec.structs.replace(
                saved, asked=self._all_asked, followed=self._blends.weights()
            )
        step, row = (int(each[0]) for each in self.schedule.locate(np.array([position])))
        until = max(step + (row > 0), self._resumed_at)
        saved.latest = self._blends.first_of_entry(position - 1).saved() if position else None
        return msgspec.structs.replace(
            saved, followed=self._blends.weights(until), until=until, digest=self._digest
        )

    def rows_used(self, stop: int) -> dict[str | None, int]:
        used = self._blends.at(stop).used_before(stop)
        return {name: used.get(name, 0) for name in self._sources}

    def owed(self, stop: int) -> dict[str, int]:
        return self._blends.at(stop - 1).owed_at(stop) if stop else {}

    def positions_of(self, source: str | None, turns: Ints) -> Ints:
        assert source is not None
        found, stop = [turns[:0]], 0
        while len(turns):
            blend, stop = self._blends.span(stop)
            later = blend.used_before(stop).get(source, 0)
            if len(taken := turns[turns < later] - blend.used.get(source, 0)):
                leaf, turns = list(blend.weights).index(source), turns[len(taken) :]
                found.append(blend.position + blend.interleaving.positions(leaf, taken))
        return np.concatenate(found)

    def check(self) -> None:
        super().check()
        steps, late = self.config.steps, self._late
        if late and not self._finished:
            whose = "stage" if self._earlier.step or not self.config.last else "run"
            raise TokenmillError(
                f"schedule has an entry for step {late[0]:,}, which never holds: the {whose} has "
                f"{steps:,} steps, counted from its own start. Move the entry, or leave it out."
            )
        if self._mixture.max_epochs:
            self._check_cap(self._mixture.max_epochs)
        if self._planned and steps and not (self.config.replays or self._finished):
            self._refuse_longer_run(steps)
        warn_of_source_ends(self._weighted())
        warn_of_overlaps(self._weighted(), self.config)

    def _weighted(self) -> Mapping[str | None, SourceOrder]:
        names = set().union(*(each or self._numbers for each in self._shares.values()))
        return {name: each for name, each in self.sources.items() if name in names}

    def _check_cap(self, most: Mapping[str, float]) -> None:
        steps = self.config.steps
        if steps is None and self.total_rows is None:
            raise TokenmillError(
                "An endless run passes any max_epochs. Give the loader "
                f"{option('steps', text='N')}."
            )
        used = self.rows_used(self.total_rows or self.schedule.position(steps or 0))
        orders = self._earlier.orders_after(self.sources, used)
        others, over = passes_through_others(most, self.sources, orders, self.config), []
        for name in most:
            epochs = self.sources[name].epochs_with_earlier(used[name]) + others[name]
            if epochs > most[name] * (1 + 1e-12):
                shared = " where other sources overlap it" if others[name] else ""
                over.append(f"{name} {epochs:.4g} times{shared}, past {most[name]:g}")
        if over:
            raise TokenmillError(
                f"{f'In {steps:,} steps the' if steps else 'The'} run would pass over "
                f"{'; '.join(over)}. Lower the weight or the steps, or raise max_epochs."
            )

    def _planned_rows(self, saved: SavedMixture | None, step: int) -> dict[str, int]:
        """Each source's rows under `UniMax` or its epochs. A state keeps those it began with."""
        config, weighting = self.config, self._mixture.weighting
        if weighting.weighed and config.epochs is not None:
            raise TokenmillError(_NEEDS_LENGTH)
        if saved and saved.planned == self._planned:
            return dict(saved.asked[0])
        if step:
            raise TokenmillError(
                "The state was saved with another mixture, and UniMax and a source's epochs plan a "
                "whole stage. End the stage at the saved step, with the mixture that it had, and "
                "give the new one to a later Stage."
            )
        total = None if config.steps is None else self.schedule.position(config.steps)
        if total is None and config.epochs is None:
            raise TokenmillError(_NEEDS_LENGTH)
        if weighting.weighed:
            return self._division.rows(total)
        rows = self._division.rows(None)
        if not rows:
            raise TokenmillError("The sources' epochs come to less than a row. Raise them.")
        whole = int(self.schedule.locate(np.array([sum(rows.values())]))[0][0])
        if config.steps not in (None, whole):
            raise TokenmillError(
                f"Every source asks for epochs, and they fill {whole:,} steps, not "
                f"{config.steps:,}. Give the run {option('steps', whole)}, or no length."
            )
        return rows

    def _refuse_longer_run(self, steps: int) -> None:
        if (stop := self.schedule.position(steps)) <= sum(self._asked[0]().values()):
            return
        used = self._blends.at(stop).used_before(stop)
        if over := self._division.past_limits(dict.fromkeys(self._numbers, 0) | used):
            raise TokenmillError(
                "The run keeps the weights in its state, which were worked out for a shorter run. "
                f"So it would pass over {', '.join(over[:5])}{', ...' * (len(over) > 5)} more "
                "often than asked. End this stage at the length that it had, or at the saved step, "
                "and give the other steps to a later Stage."
            )

    def _uneven_remainders(self, step: int) -> dict[str, SavedRemainder]:
        """The remainders whose extra padding the weights allow for.

        One that a state does not list counts from the state's step, so that its past is unchanged.
        """
        if self.config.epochs is not None or self._planned:  # each source gives so many rows
            return {}
        found = {name: self.sources[name].uneven_remainder(step) for name in self._numbers}
        return {name: each for name, each in found.items() if each}

    def _row_weights(self, shares: Mapping[str, float] | None) -> dict[str, int]:
        if shares is not None:
            return row_weights(self._rows_per_token, shares)
        epochs = self.config.epochs
        rows = {
            name: self.sources[name].turns_in(epochs)
            if epochs
            else self.sources[name].packer.num_rows
            for name in self._numbers
        }
        return row_weights(rows, None)

    @cached_property
    def _rows_per_token(self) -> dict[str, int]:
        """Times a common denominator. A source with more padding needs more rows for its share."""
        packers = {name: self.sources[name].packer for name in self._numbers}
        common = math.lcm(*(packer.num_tokens for packer in packers.values()))
        return {name: each.num_rows * common // each.num_tokens for name, each in packers.items()}

    @cached_property
    def _all_asked(self) -> RowWeights:
        return changes(self._asked)

    @cached_property
    def _digest(self) -> str:
        """A hash of the schedule. It is part of a state, so it is frozen."""
        digest = xxhash.xxh3_64()
        for step, shares in self._shares.items():
            numbers = np.array([*(shares or {}).values()])
            digest.update(msgspec.json.encode([step, list(shares or self._numbers)]))
            digest.update((numbers / math.fsum(numbers)).astype("<f4").tobytes())
        return digest.hexdigest()

    def _resume(self, saved: SavedMixture, step: int) -> LazyWeights:
        """The weights to follow: the state's before its step, and from there those asked for."""
        for name in self._sources.keys() & saved.sources.keys():
            self.sources[name].check(saved.sources[name], f"the source {name!r}")
        for (gone, was), (name, kept) in combinations(saved.sources.items(), 2):
            only_one_left = gone not in self.sources and name in self.sources
            if only_one_left and was.rows == kept.rows and self.sources[name].continues:
                raise TokenmillError(
                    f"Without the source {gone!r}, which has the same rows, {name!r} would change "
                    "its order. Put it back, with a weight of 0."
                )
        removed = [gone for gone in saved.sources if gone not in self.sources]
        added = [name for name in self._sources if name not in saved.sources]
        for gone, name in product(removed, added if self._mixture.allow_changes else ()):
            if any(map(self.sources[name].reader.parts.named, saved.caches_of(gone))):
                raise TokenmillError(
                    f"The new source {name!r} reads the cache of {gone!r}, which was removed, and "
                    "could repeat what that gave. End the stage at the saved step, and give the "
                    "new mixture to a later Stage, which reads what is left. To accept any "
                    f"repeats, keep {gone!r} with a weight of 0."
                )
        self._sources, self._resumed_at = saved.sources | self._sources, step
        if (steps := self.config.steps) and max(self._asked) < steps and not self.config.replays:
            # Entries that now lie past the end may have been left out.
            saved = msgspec.structs.replace(
                saved,
                asked=before_step(saved.asked, steps),
                followed=before_step(saved.followed, steps),
            )
        followed: LazyWeights = {first: each.copy for first, each in saved.followed.items()}
        if self.config.replays or saved.digest == self._digest or not self._changed(saved, step):
            if saved.digest is None:
                return followed
            self._resumed_at = step = max(step, saved.until)
        return before_step(followed, step) | from_step(self._asked, step)

    def _changed(self, saved: SavedMixture, step: int) -> bool:
        """Whether the weights differ from a state's. That is an error, unless it is allowed."""
        was, asked = saved.followed if saved.digest else saved.asked, self._all_asked
        if finished := self._finished:
            was, asked = before_step(was, step), before_step(asked, step)
        if was == asked and (finished or not saved.digest):
            return False
        is_unweighted = self._shares == {0: None}
        if finished and saved.began_with_epochs and is_unweighted and _names(was) == _names(asked):
            return False  # it was cut short, and its weights had followed what its epochs had left
        if finished or not self._mixture.allow_changes or self.config.epochs is not None:
            remedy = "To go on with the new one, set allow_changes=True in the Mixture or recipe"
            if finished:
                remedy = "It has finished this stage, so change only later ones"
            elif self._mixture.allow_changes:
                remedy = (
                    "A changed mixture has no epochs, so give the loader "
                    f"{option('steps', text='N')}"
                )
            names = [saved.sources, self._numbers] if saved.digest else map(_names, (was, asked))
            raise TokenmillError(
                f"The state was saved with another mixture: {_difference(*names)}. {remedy}."
            )
        vocabularies = (signature(each.reader.vocabulary) for each in self.sources.values())
        is_known = any(are_equal(each, saved.vocabulary) for each in vocabularies)
        if not is_known and saved.sources.keys().isdisjoint(self.sources):
            raise TokenmillError(
                "The state was saved with sources of another vocabulary. "
                "Build the new sources with the tokenizer that the run began with."
            )
        _refuse_past_changes(was, saved.followed, asked, step)
        return True

    def _number(self, name: str) -> int:
        if name not in self._numbers:
            raise TokenmillError(
                f"This step is from before the source {name!r} was removed. To read it, put the "
                "source back into the mixture, with a weight of 0."
            )
        return self._numbers[name]


def _plan_digest(weighting: Weighting) -> str | None:
    """A hash of weights that depend on the run's length. It is part of a state, so it is frozen."""
    if not weighting.needs_length:
        return None
    return xxhash.xxh3_64_hexdigest(weighting.description().encode())


def _refuse_past_changes(
    was: RowWeights, followed: RowWeights, asked: RowWeights, step: int
) -> None:
    """A change to an entry that a later one has replaced would do nothing."""
    holding, coming = max(first for first in asked if first <= step), from_step(asked, step)
    past = before_step(asked, holding)
    # Removing a source, or writing down what the run really did, changes the past on purpose.
    tidied = _names(was) - _names(asked) or past in (before_step(followed, holding), {})
    is_same = coming == from_step(was, step) and past != before_step(was, holding)
    unused = sorted(_names(asked) - _names(was) - _names(followed) - _names(coming))
    if unused or (is_same and not tidied):
        lost = f"{', '.join(map(repr, unused))} gets no rows" if unused else "nothing changes"
        raise TokenmillError(
            f"The state is at step {step:,}, where the weights of schedule[{holding}] hold, so "
            f"{lost}. Change that entry too, or add one for step {step:,}."
        )


def _names(schedule: RowWeights) -> set[str]:
    return {name for weights in schedule.values() for name in weights}


def _difference(old: Iterable[str], new: Iterable[str]) -> str:
    was, now = set(old), set(new)
    changes = [f"{name!r} was added" for name in sorted(now - was)]
    changes += [f"{name!r} was removed" for name in sorted(was - now)]
    return ", ".join(changes) or "the weights, or their schedule, differ"

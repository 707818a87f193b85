"""A mixture's rows, by position, and how it goes on from a state."""

import math
from collections.abc import Hashable, Iterable, Mapping
from functools import cached_property, partial
from itertools import combinations
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
import xxhash

from tokenmill.arrays import Ints
from tokenmill.cache.reader import open_reader
from tokenmill.errors import TokenmillError, warn
from tokenmill.load.blends import Blends, LazyWeights, changes, row_weights
from tokenmill.load.cache_sampler import StoredSampler
from tokenmill.load.config import RunConfig
from tokenmill.load.frozen import RowWeights, SavedMixture
from tokenmill.load.mixture_checks import agree, shared_vocabulary, signature, warn_of_mismatches
from tokenmill.load.schedule import BatchSchedule, before_step, from_step
from tokenmill.load.source_order import EarlierStages
from tokenmill.load.state import LoaderState

if TYPE_CHECKING:
    from tokenmill.load.mixture import Mixture

_LONG_SCHEDULE = 2000  # weights in all; a state then holds only the past, and a digest


class MixtureSampler(StoredSampler):
    def __init__(
        self,
        mixture: "Mixture",
        config: RunConfig,
        schedule: BatchSchedule,
        earlier: EarlierStages,
        state: LoaderState | None,
    ) -> None:
        readers = {name: open_reader(cache) for name, cache in mixture.sources.items()}
        self.vocabulary = shared_vocabulary({n: r.vocabulary for n, r in readers.items()})
        saved = state and state.data(SavedMixture)
        super().__init__(
            mixture._sources, config, schedule, earlier, saved.sources if saved else {}
        )
        self._mixture, self.may_change = mixture, mixture._allow_changes
        self._numbers = {name: number for number, name in enumerate(readers)}
        self._asked: LazyWeights = {
            step: partial(self._row_weights, shares) for step, shares in mixture._shares.items()
        }
        self._sources = {name: self.sources[name].saved() for name in readers}
        self._resumed_at = 0
        # Epochs must come out exact, so nothing that earlier stages owe may tilt them.
        with_epochs = bool(earlier.step) and config.epochs is not None
        self._began_with_epochs = saved.began_with_epochs if saved else with_epochs
        if with_epochs and not self._began_with_epochs:
            raise TokenmillError(
                "The state was saved when this stage had no epochs, and its sources cannot take "
                "them up halfway. Give it steps=N or tokens=N."
            )
        followed = self._resume(saved, state.step) if saved and state else self._asked
        self._blends = Blends(followed, schedule, {} if self._began_with_epochs else earlier.owed)
        if saved and saved.latest:
            self._blends.take_up(saved.latest)

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        sources, turns = np.empty((2, len(positions)), np.int64)
        in_blend = self._blends.indices(positions)
        for index in np.flatnonzero(np.bincount(in_blend)).tolist():
            blend, chosen = self._blends[index], np.flatnonzero(in_blend == index)
            leaves, taken = blend.interleaving.locate(positions[chosen] - blend.position)
            sources[chosen] = np.array([self._number(name) for name in blend.weights])[leaves]
            turns[chosen] = np.array([blend.used.get(n, 0) for n in blend.weights])[leaves] + taken
        return sources, turns

    def window(self, position: int) -> Hashable:
        size = self.config.order.window
        return position // size if size else None

    def saved(self, position: int) -> Any:
        saved = SavedMixture(self._sources, signature(self.vocabulary), {}, {})
        saved.began_with_epochs = self._began_with_epochs
        if sum(len(each or ()) for each in self._mixture._shares.values()) <= _LONG_SCHEDULE:
            return msgspec.structs.replace(
                saved, asked=self._all_asked, followed=self._blends.weights()
            )
        step, row = (int(each[0]) for each in self.schedule.locate(np.array([position])))
        until = max(step + (row > 0), self._resumed_at)
        saved.latest = self._blends.at(position - 1).saved() if position else None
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
        found, count = [turns[:0]], len(self._blends.firsts)
        for index in range(count):
            if not len(turns):
                break
            later = self._blends[index + 1].used.get(source, 0) if index + 1 < count else math.inf
            blend = self._blends[index]
            if len(taken := turns[turns < later] - blend.used.get(source, 0)):
                leaf, turns = list(blend.weights).index(source), turns[len(taken) :]
                found.append(blend.position + blend.interleaving.positions(leaf, taken))
        return np.concatenate(found)

    def check(self) -> None:
        steps, most = self.config.steps, self._mixture._max_epochs
        if most and steps is None and self.total_rows is None:
            raise TokenmillError("An endless run passes any max_epochs. Give the loader steps=N.")
        used = self.rows_used(self.total_rows or self.schedule.position(steps or 0)) if most else {}
        epochs = {name: self.sources[name].epochs(used[name], with_earlier=True) for name in most}
        over = [
            f"{name} {epochs[name]:.4g} times, past {most[name]:g}"
            for name in most
            if epochs[name] > most[name] * (1 + 1e-12)
        ]
        if over:
            raise TokenmillError(
                f"{f'In {steps:,} steps the' if steps else 'The'} run would pass over "
                f"{'; '.join(over)}. Lower the weight or the steps, or raise max_epochs."
            )
        if steps and (late := [step for step in self._mixture._shares if step >= steps]):
            warn(
                f"schedule has an entry for step {late[0]:,}, which never holds: the "
                f"{'run' if self.config.last else 'stage'} has {steps:,} steps, counted from 0."
            )
        weighted = (each or self._numbers for each in self._mixture._shares.values())
        warn_of_mismatches(self.sources, set().union(*weighted), self.config)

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
        """Of the schedule. It is part of a state, so it is frozen."""
        digest = xxhash.xxh3_64()
        for step, shares in self._mixture._shares.items():
            numbers = np.array([*(shares or {}).values()])
            digest.update(msgspec.json.encode([step, list(shares or self._numbers)]))
            digest.update((numbers / math.fsum(numbers)).astype("<f4").tobytes())
        return digest.hexdigest()

    def _resume(self, saved: SavedMixture, step: int) -> LazyWeights:
        """The weights to follow: the state's before its step, and from there those asked for."""
        for name in self._sources.keys() & saved.sources.keys():
            self.sources[name].check(saved.sources[name], f"the source {name!r}")
        for (gone, was), (name, kept) in combinations(saved.sources.items(), 2):
            removed = gone not in self.sources and name in self.sources
            if removed and was == kept and self.sources[name].continues:
                raise TokenmillError(
                    f"Without the source {gone!r}, which has the same rows, {name!r} would change "
                    "its order. Put it back, with a weight of 0."
                )
        self._sources, self._resumed_at = saved.sources | self._sources, step
        followed: LazyWeights = {first: each.copy for first, each in saved.followed.items()}
        if self.config.replays or saved.digest == self._digest or not self._changed(saved, step):
            if saved.digest is None:
                return followed
            self._resumed_at = step = max(step, saved.until)
        return before_step(followed, step) | from_step(self._asked, step)

    def _changed(self, saved: SavedMixture, step: int) -> bool:
        """Whether the weights differ from a state's. That is an error, unless it is allowed."""
        was, asked = saved.followed if saved.digest else saved.asked, self._all_asked
        if finished := self.config.finished_at(step):
            was, asked = before_step(was, step), before_step(asked, step)
        if was == asked and (finished or not saved.digest):
            return False
        is_unweighted = self._mixture._shares == {0: None}
        if finished and saved.began_with_epochs and is_unweighted and _names(was) == _names(asked):
            return False  # it was cut short, and its weights had followed what its epochs had left
        if finished or not self.may_change or self.config.epochs is not None:
            remedy = "To go on with the new one, pass allow_changes=True to Mixture"
            if finished:
                remedy = "It has finished this stage, so change only later ones"
            elif self.may_change:
                remedy = "A changed mixture has no epochs, so give the loader steps=N"
            names = [saved.sources, self._numbers] if saved.digest else map(_names, (was, asked))
            raise TokenmillError(
                f"The state was saved with another mixture: {_difference(*names)}. {remedy}."
            )
        if not agree(signature(self.vocabulary), saved.vocabulary):
            raise TokenmillError(
                "The state was saved with sources of another vocabulary. "
                "Build the new sources with the tokenizer that the run began with."
            )
        _warn_of_past_changes(was, asked, step)
        return True

    def _number(self, name: str) -> int:
        if name not in self._numbers:
            raise TokenmillError(
                f"This step is from before the source {name!r} was removed. To read it, put the "
                "source back into the mixture, with a weight of 0."
            )
        return self._numbers[name]


def _warn_of_past_changes(was: RowWeights, asked: RowWeights, step: int) -> None:
    """A change to an entry that a later one has replaced does nothing."""
    holding, coming = max(first for first in asked if first <= step), from_step(asked, step)
    unused = sorted(_names(asked) - _names(was) - _names(coming))
    if unused or coming == from_step(was, step):
        lost = f"{', '.join(map(repr, unused))} gets no rows" if unused else "nothing changes"
        warn(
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

"""A mixture's rows, by position.

A run is a series of blends. Each interleaves some sources by whole-number weights of rows, and
takes each source up at the turn where the earlier blends left it.
"""

from collections import Counter
from collections.abc import Hashable
from fractions import Fraction
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from tokenmill.arrays import Ints
from tokenmill.cache.reader import open_reader
from tokenmill.errors import TokenmillError, warn
from tokenmill.load.cache_sampler import StoredSampler
from tokenmill.load.config import RunConfig
from tokenmill.load.frozen import TOTAL_WEIGHT, RowWeights, SavedMixture
from tokenmill.load.mixture_checks import agree, shared_vocabulary, signature, warn_of_mismatches
from tokenmill.load.ordering.interleaving import Interleaving
from tokenmill.load.schedule import BatchSchedule, before_step, from_step
from tokenmill.load.source_order import EarlierStages
from tokenmill.load.state import LoaderState

if TYPE_CHECKING:
    from tokenmill.load.mixture import Mixture

Shares: TypeAlias = dict[str, Fraction]  # of tokens


class _Blend(NamedTuple):
    position: int
    names: list[str]
    interleaving: Interleaving
    used: Counter[str]  # before it

    def used_before(self, position: int) -> Counter[str]:
        counts = self.interleaving.counts(position - self.position)
        return self.used + Counter(dict(zip(self.names, counts, strict=True)))

    def owed_at(self, position: int) -> dict[str, int]:
        return dict(zip(self.names, self.interleaving.owed(position - self.position), strict=True))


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
        super().__init__(mixture._sources, config, schedule, earlier)
        self._mixture, self.may_change = mixture, mixture._allow_changes
        self._numbers = {name: number for number, name in enumerate(readers)}
        shares = mixture._shares.items()
        asked = _changes_only({step: self._row_weights(entry) for step, entry in shares})
        saved = {name: self.sources[name].saved() for name in readers}
        self._saved = SavedMixture(saved, signature(self.vocabulary), asked, asked)
        if state:
            self._resume(state.data(SavedMixture), state.step)
        owed = earlier.owed if config.epochs is None else {}
        self._blends = _blends(self._saved.followed, schedule, dict(owed))
        self._firsts = np.array([blend.position for blend in self._blends])

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        sources, turns = np.empty((2, len(positions)), np.int64)
        in_blend = self._firsts.searchsorted(positions, side="right") - 1
        for index in np.flatnonzero(np.bincount(in_blend)):
            blend, chosen = self._blends[index], np.flatnonzero(in_blend == index)
            leaves, taken = blend.interleaving.locate(positions[chosen] - blend.position)
            sources[chosen] = np.array([self._number(name) for name in blend.names])[leaves]
            turns[chosen] = np.array([blend.used[name] for name in blend.names])[leaves] + taken
        return sources, turns

    def window(self, position: int) -> Hashable:
        size = self.config.order.window
        return position // size if size else None

    def saved(self, position: int) -> Any:
        return self._saved

    def rows_used(self, stop: int) -> dict[str | None, int]:
        used = self._blends[self._firsts.searchsorted(stop, side="right") - 1].used_before(stop)
        return {name: used[name] for name in self._saved.sources}

    def owed(self, stop: int) -> dict[str, int]:
        owed: dict[str, int] = {}
        begun = self._blends[: self._firsts.searchsorted(stop)]
        for blend, end in zip(begun, [*(each.position for each in begun[1:]), stop], strict=True):
            owed |= blend.owed_at(end)
        return owed

    def positions_of(self, source: str | None, turns: Ints) -> Ints:
        assert source is not None
        edges = [*turns.searchsorted([blend.used[source] for blend in self._blends]), len(turns)]
        found = [turns[:0]]
        for blend, (low, high) in zip(self._blends, pairwise(edges), strict=True):
            if low < high:
                leaf, taken = blend.names.index(source), turns[low:high] - blend.used[source]
                found.append(blend.position + blend.interleaving.positions(leaf, taken))
        return np.concatenate(found)

    def check(self) -> None:
        steps, most = self.config.steps, self._mixture._max_epochs
        if most and steps is None and self.total_rows is None:
            raise TokenmillError("An endless run passes any max_epochs. Give the loader steps=N.")
        used = self.rows_used(self.total_rows or self.schedule.position(steps or 0))
        epochs = {name: self.sources[name].epochs(used[name], with_earlier=True) for name in most}
        over = [
            f"{name} {epochs[name]:.4g} times, past {float(most[name]):g}"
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
        warn_of_mismatches(
            self.sources, {n for each in self._blends for n in each.names}, self.config
        )

    def _row_weights(self, shares: Shares | None) -> dict[str, int]:
        """A source whose rows hold more padding needs more of them for the same tokens."""
        packers = {name: self.sources[name].packer for name in shares or self._numbers}
        rows = {name: Fraction(packer.num_rows) for name, packer in packers.items()}
        if self.config.epochs is not None:
            rows = {
                name: Fraction(self.sources[name].turns_in(self.config.epochs)) for name in rows
            }
        for name, share in (shares or {}).items():
            rows[name] *= share / packers[name].num_tokens
        total = sum(rows.values())
        return {name: max(round(part / total * TOTAL_WEIGHT), 1) for name, part in rows.items()}

    def _resume(self, saved: SavedMixture, step: int) -> None:
        now, followed = self._saved, saved.followed
        for name in now.sources.keys() & saved.sources.keys():
            self.sources[name].check(saved.sources[name], f"the source {name!r}")
        was, asked = saved.asked, now.asked
        if finished := self.config.finished_at(step):
            was, asked = before_step(was, step), before_step(asked, step)
        if was != asked and not self.config.replays:
            if finished or not self.may_change or self.config.epochs is not None:
                remedy = "To go on with the new one, pass allow_changes=True to Mixture"
                if finished:
                    remedy = "It has finished this stage, so change only later ones"
                elif self.may_change:
                    remedy = "A changed mixture has no epochs, so give the loader steps=N"
                raise TokenmillError(
                    f"The state was saved with another mixture: {_difference(was, asked)}. "
                    f"{remedy}."
                )
            if not agree(now.vocabulary, saved.vocabulary):
                raise TokenmillError(
                    "The state was saved with sources of another vocabulary. "
                    "Build the new sources with the tokenizer that the run began with."
                )
            followed = _changes_only(before_step(followed, step) | from_step(asked, step))
            _warn_of_past_changes(was, asked, step)
        self._saved = SavedMixture(saved.sources | now.sources, now.vocabulary, now.asked, followed)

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
    known = {name for weights in [*was.values(), *coming.values()] for name in weights}
    unused = sorted({name for weights in asked.values() for name in weights} - known)
    if unused or coming == from_step(was, step):
        lost = f"{', '.join(map(repr, unused))} gets no rows" if unused else "nothing changes"
        warn(
            f"The state is at step {step:,}, where the weights of schedule[{holding}] hold, so "
            f"{lost}. Change that entry too, or add one for step {step:,}."
        )


def _blends(by_step: RowWeights, schedule: BatchSchedule, owed: dict[str, int]) -> list[_Blend]:
    blends: list[_Blend] = []
    used: Counter[str] = Counter()
    for step, weights in by_step.items():
        position = schedule.position(step)
        if blends:
            used = blends[-1].used_before(position)
            owed |= blends[-1].owed_at(position)
        interleaving = Interleaving(list(weights.values()), [owed.get(n, 0) for n in weights])
        blends.append(_Blend(position, list(weights), interleaving, used))
    return blends


def _changes_only(schedule: RowWeights) -> RowWeights:
    entries: list[tuple[int, dict[str, int]]] = [(-1, {}), *schedule.items()]
    return {step: new for (_, old), (step, new) in pairwise(entries) if new != old}


def _difference(old: RowWeights, new: RowWeights) -> str:
    was, now = ({name for weights in each.values() for name in weights} for each in (old, new))
    changes = [f"{name!r} was added" for name in sorted(now - was)]
    changes += [f"{name!r} was removed" for name in sorted(was - now)]
    return ", ".join(changes) or "the weights, or their schedule, differ"

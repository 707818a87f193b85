"""A mixture's rows, by position.

A run is a series of blends. Each interleaves some sources by whole-number weights of rows, and
takes each source up at the turn where the earlier blends left it.
"""

from collections import Counter
from collections.abc import Hashable, Mapping
from fractions import Fraction
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenmill.arrays import Ints
from tokenmill.cache.copying import runs
from tokenmill.cache.reader import CacheReader
from tokenmill.errors import TokenmillError
from tokenmill.load.batching.gather import RowSelection
from tokenmill.load.config import RunConfig
from tokenmill.load.frozen import TOTAL_WEIGHT, RowWeights, SavedMixture, VocabularySignature
from tokenmill.load.ordering.interleaving import Interleaving
from tokenmill.load.ordering.orders import order_key
from tokenmill.load.sampler import RowSampler, pack
from tokenmill.load.schedule import BatchSchedule, from_step
from tokenmill.load.state import LoaderState, check_source, saved_source
from tokenmill.tokenization.vocabulary import Vocabulary

Shares: TypeAlias = dict[str, Fraction]  # of tokens


class _Blend(NamedTuple):
    position: int
    names: list[str]
    interleaving: Interleaving
    used: Counter[str]  # before it

    def used_before(self, position: int) -> Counter[str]:
        counts = self.interleaving.counts(position - self.position)
        return self.used + Counter(dict(zip(self.names, counts, strict=True)))


class MixtureSampler(RowSampler):
    def __init__(
        self,
        caches: Mapping[str, CacheReader],
        shares: Mapping[int, Shares | None],
        config: RunConfig,
        schedule: BatchSchedule,
        state: LoaderState | None,
        allow_changes: bool,
    ) -> None:
        self._caches = caches
        self.config, self.schedule = config, schedule
        self.vocabulary = _shared_vocabulary(caches)
        self.packers = {name: pack(cache, config.packing, config) for name, cache in caches.items()}
        asked = _changes_only({step: self._row_weights(entry) for step, entry in shares.items()})
        identities = {
            name: saved_source(cache, self.packers[name]) for name, cache in caches.items()
        }
        self._saved = SavedMixture(identities, _signature(self.vocabulary), asked, asked)
        if state:
            self._resume(state.data(SavedMixture), state.step, allow_changes)

        self._blends = _blends(self._saved.followed, schedule)
        self._firsts = np.array([blend.position for blend in self._blends])
        self._names = list(caches)
        self._numbers = {name: number for number, name in enumerate(caches)}
        self._sizes = np.array([packer.num_rows for packer in self.packers.values()])
        self._keys = np.concatenate([order_key(config.seed, name) for name in caches])

    def select(self, positions: Ints) -> list[RowSelection]:
        sources, turns = np.empty((2, len(positions)), np.int64)
        in_blend = self._firsts.searchsorted(positions, side="right") - 1
        for index in np.flatnonzero(np.bincount(in_blend)):
            blend, chosen = self._blends[index], np.flatnonzero(in_blend == index)
            leaves, taken = blend.interleaving.locate(positions[chosen] - blend.position)
            sources[chosen] = np.array([self._number(name) for name in blend.names])[leaves]
            turns[chosen] = np.array([blend.used[name] for name in blend.names])[leaves] + taken
        rows = self.config.order.rows_at(turns, self._sizes[sources], self._keys[sources])
        slots = np.argsort((np.cumsum(self._sizes) - self._sizes)[sources] + rows)
        rows = rows[slots]
        present, bounds = runs(sources[slots])
        names = [self._names[number] for number in present]
        return [
            RowSelection(name, self.packers[name], rows[low:high], slots[low:high])
            for name, (low, high) in zip(names, pairwise(bounds), strict=True)
        ]

    def window(self, position: int) -> Hashable:
        size = self.config.order.window
        return position // size if size else None

    def saved(self, position: int) -> Any:
        return self._saved

    def rows_used(self, stop: int) -> dict[str | None, int]:
        used = self._blends[self._firsts.searchsorted(stop, side="right") - 1].used_before(stop)
        return {name: used[name] for name in self._saved.sources}

    def positions_of(self, source: str | None, rows: Ints, stop: int) -> Ints:
        assert source is not None
        number, last = self._numbers[source], self.rows_used(stop)[source]
        key = self._keys[number : number + 1]
        turns = self.config.order.turns_of(rows, int(self._sizes[number]), key, last)
        edges = turns.searchsorted([*(blend.used[source] for blend in self._blends), last])
        found = [turns[:0]]
        for blend, (low, high) in zip(self._blends, pairwise(edges), strict=True):
            if low < high:
                leaf, taken = blend.names.index(source), turns[low:high] - blend.used[source]
                found.append(blend.position + blend.interleaving.positions(leaf, taken))
        return np.concatenate(found)

    def word_starts(self) -> NDArray[np.bool_]:
        cache = max(self._caches.values(), key=lambda c: c.vocabulary.kind is not None)
        return cache.tokenizer.word_starts()

    def check_repeats(self, max_epochs: Mapping[str, Fraction]) -> None:
        steps = self.config.steps
        if max_epochs and steps is None:
            raise TokenmillError("An endless run passes any max_epochs. Give the loader steps=N.")
        used = self.rows_used(self.schedule.position(steps or 0))
        over = [
            f"{name} {used[name] / self.packers[name].num_rows:.4g} times, past {float(most):g}"
            for name, most in max_epochs.items()
            if used[name] > most * self.packers[name].num_rows
        ]
        if over:
            raise TokenmillError(
                f"In {steps:,} steps the run would pass over {'; '.join(over)}. "
                "Lower the weight or the steps, or raise max_epochs."
            )

    def _row_weights(self, shares: Shares | None) -> dict[str, int]:
        """A source whose rows hold more padding needs more of them for the same tokens."""
        rows = {name: Fraction(self.packers[name].num_rows) for name in shares or self._caches}
        for name, share in (shares or {}).items():
            rows[name] *= share / self.packers[name].num_tokens
        total = sum(rows.values())
        return {name: max(round(part / total * TOTAL_WEIGHT), 1) for name, part in rows.items()}

    def _resume(self, saved: SavedMixture, step: int, allow_changes: bool) -> None:
        now = self._saved
        for name in self._caches.keys() & saved.sources.keys():
            what = f"the source {name!r}"
            check_source(saved.sources[name], self._caches[name], self.packers[name], what)
        followed = saved.followed
        if now.asked != saved.asked:
            if not allow_changes:
                raise TokenmillError(
                    f"The state was saved with another mixture: "
                    f"{_difference(saved.asked, now.asked)}. "
                    "To go on with the new one, pass allow_changes=True to Mixture."
                )
            if not _agree(now.vocabulary, saved.vocabulary):
                raise TokenmillError(
                    "The state was saved with sources of another vocabulary. "
                    "Build the new sources with the tokenizer that the run began with."
                )
            past = {first: weights for first, weights in followed.items() if first < step}
            followed = _changes_only(past | from_step(now.asked, step))
        self._saved = SavedMixture(saved.sources | now.sources, now.vocabulary, now.asked, followed)

    def _number(self, name: str) -> int:
        if name not in self._numbers:
            raise TokenmillError(
                f"This step is from before the source {name!r} was removed. To read it, put the "
                "source back into the mixture, with a weight of 0."
            )
        return self._numbers[name]


def _blends(by_step: RowWeights, schedule: BatchSchedule) -> list[_Blend]:
    blends: list[_Blend] = []
    used: Counter[str] = Counter()
    owed: dict[str, int] = {}
    for step, weights in by_step.items():
        position = schedule.position(step)
        if blends:
            last = blends[-1]
            used = last.used_before(position)
            owed |= zip(last.names, last.interleaving.owed(position - last.position), strict=True)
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


def _signature(vocabulary: Vocabulary) -> VocabularySignature:
    return vocabulary.size, vocabulary.digest, vocabulary.eos_id


def _agree(a: VocabularySignature, b: VocabularySignature) -> bool:
    """Imported ids have no digest, so for them the size and any end token must do."""
    if a[1] and b[1]:
        return a[:2] == b[:2]
    return a[0] == b[0] and (a[2] == b[2] or None in (a[2], b[2]))


def _shared_vocabulary(caches: Mapping[str, CacheReader]) -> Vocabulary:
    vocabularies = {name: cache.vocabulary for name, cache in caches.items()}
    best_known = max(vocabularies, key=lambda name: vocabularies[name].digest is not None)
    chosen = vocabularies[best_known]
    for name, other in vocabularies.items():
        if not _agree(_signature(chosen), _signature(other)):
            raise TokenmillError(
                f"The sources {best_known!r} and {name!r} have different vocabularies (of "
                f"{chosen.size:,} and {other.size:,} ids). Build both with the same tokenizer."
            )
    special = {i for v in vocabularies.values() for i in (*v.special_ids, *v.before, *v.after)}
    return msgspec.structs.replace(chosen, special_ids=tuple(sorted(special)))

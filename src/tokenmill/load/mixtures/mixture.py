"""Several caches in one run, mixed by weight."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from tokenmill.cache.cache import CacheSource
from tokenmill.errors import TokenmillError, message_of, switch, whole_number
from tokenmill.load.config import RunConfig
from tokenmill.load.mixtures.mixture_sampler import MixtureSampler, MixtureSettings
from tokenmill.load.sampling.sampler import RowSampler, SampledData
from tokenmill.load.sampling.source_order import EarlierStages
from tokenmill.load.schedule import BatchSchedule
from tokenmill.load.source import Source
from tokenmill.load.state import LoaderState
from tokenmill.option_names import option


class Mixture(SampledData):
    """Named caches that take turns by weight. Each is shuffled on its own, anew as it repeats.

    With weights, its loader needs `steps=`, `tokens=` or `epochs=None`. Without, an epoch passes
    over each source once.

    Args:
        sources: Caches, views, paths, URLs or `Source`s, by name. They must share a vocabulary,
            but one may add tokens to it.
        weights: Each source's share of the tokens, not counting padding. Only the ratios matter.
            By default they follow the sources' sizes.
        schedule: Later weights, by the step from which they hold. A source that is left out of
            an entry has weight 0.
        max_epochs: Refuse a run that would pass over a source more often than this: one number
            for all, or a dict. Passes of earlier stages and of overlapping sources count too.
        allow_changes: Let a state load although sources or weights differ from the saved ones.
            Each source then goes on from where it was.
    """

    def __init__(
        self,
        sources: Mapping[str, "CacheSource | Source"],
        weights: Mapping[str, float] | None = None,
        *,
        schedule: Mapping[int, Mapping[str, float]] | None = None,
        max_epochs: float | Mapping[str, float] | None = None,
        allow_changes: bool = False,
    ) -> None:
        if not (isinstance(sources, Mapping) and sources and all(map(_is_name, sources))):
            raise TokenmillError(
                'A mixture takes caches by name, as in Mixture({"web": web, "code": code}).'
            )
        self.configured_sources = {name: _source(name, sources[name]) for name in sorted(sources)}
        self.sources = {name: source.cache for name, source in self.configured_sources.items()}
        shares = {0: None if weights is None else self._checked_shares("weights", weights)}
        if weights is not None and (missing := sorted(set(sources) - set(weights))):
            raise TokenmillError(
                f"weights has no entry for {', '.join(missing)}. Give every source a weight: "
                "0 for one that is not used at first."
            )
        if not isinstance(schedule, Mapping | None):
            raise TokenmillError('schedule takes weights by step, as in {9000: {"web": 1}}.')
        later = {
            whole_number("A step of schedule", step, least=0): entry
            for step, entry in (schedule or {}).items()
        }
        if 0 in later and weights is not None:
            raise TokenmillError("weights and schedule both say how the run begins. Drop one.")
        for step in sorted(later):
            shares[step] = self._checked_shares(f"schedule[{step}]", later[step])
        if not isinstance(max_epochs, Mapping):
            max_epochs = {} if max_epochs is None else dict.fromkeys(sources, max_epochs)
        self._settings = MixtureSettings(
            self.configured_sources,
            shares,
            self._by_source("max_epochs", max_epochs),
            switch("allow_changes", allow_changes),
        )

    def __repr__(self) -> str:
        return f"<Mixture of {', '.join(self.sources)}>"

    def make_sampler(
        self,
        config: RunConfig,
        schedule: BatchSchedule,
        earlier: EarlierStages,
        state: LoaderState | None,
    ) -> RowSampler:
        if config.epochs is not None and self._settings.shares != {0: None}:
            raise TokenmillError(
                "A mixture with weights has no epochs, since each source repeats at its own pace. "
                f"Give the run {option('steps', text='N')} or {option('tokens', text='N')}, or "
                f"make it endless with {option('epochs', text='inf')}."
            )
        return MixtureSampler(self._settings, config, schedule, earlier, state)

    def _checked_shares(self, what: str, weights: Any) -> dict[str, float]:
        shares = {name: number for name, number in self._by_source(what, weights).items() if number}
        if not shares:
            raise TokenmillError(f"{what} must give some source a weight above 0.")
        return shares

    def _by_source(self, what: str, numbers: Any) -> dict[str, float]:
        if not isinstance(numbers, Mapping):
            raise TokenmillError(f"{what} must be a dict from source name to number.")
        for name, number in numbers.items():
            if name not in self.sources:
                raise TokenmillError(
                    f"{what} names {name!r}, which is not a source. "
                    f"The sources are: {', '.join(self.sources)}."
                )
            if isinstance(number, bool) or not (
                isinstance(number, (float, int, Real)) and 0 <= float(number) < math.inf
            ):
                raise TokenmillError(f"{what} needs a number of 0 or more, not {number!r}.")
        return {name: float(numbers[name]) for name in sorted(numbers)}


def _is_name(name: object) -> bool:
    return isinstance(name, str)


def _source(name: str, given: Any) -> Source:
    try:
        return given if isinstance(given, Source) else Source(given)
    except TokenmillError as error:
        raise TokenmillError(f"In the source {name!r}: {message_of(error)}") from None

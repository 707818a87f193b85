"""Several caches in one run, mixed by weight."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from numbers import Real
from typing import Any

from tokenmill.cache.cache import CacheSource
from tokenmill.cache.dataset import Dataset
from tokenmill.errors import TokenmillError, message_of, switch, whole_number
from tokenmill.load.config import RunConfig
from tokenmill.load.frozen import SavedSource
from tokenmill.load.mixtures.erased_groups import erased_group, may_have_been, weighted_sources
from tokenmill.load.mixtures.mixture_sampler import MixtureSampler, MixtureSettings
from tokenmill.load.mixtures.rules import Rule, rule_of
from tokenmill.load.mixtures.weighting import Member, Weighting, Weights
from tokenmill.load.sampling.sampler import RowSampler, SampledData
from tokenmill.load.sampling.source_order import EarlierStages
from tokenmill.load.schedule import BatchSchedule
from tokenmill.load.source import Source
from tokenmill.load.state import LoaderState


class Mixture(SampledData):
    """Named caches that take turns by weight. Each is shuffled on its own, anew as it repeats.

    With weights, its loader needs `steps=`, `tokens=` or `epochs=None`. Without, an epoch passes
    over each source once, though only `drop_last=False` serves a last batch that is not full.

    Args:
        sources: Caches, views, paths, URLs, `Source`s or other mixtures, by name. They must share
            a vocabulary, but one may add tokens to it. The source "news" of the mixture "web" has
            the name "web/news".
        weights: Each source's share of the tokens, not counting padding; or `UniMax` or
            `Temperature`, to work them out. Only the ratios matter. By default they follow the
            sources' sizes. A `Source` that asks for `epochs` takes no weight.
        schedule: Later weights, by the step from which they hold. A source that is left out of
            an entry has weight 0.
        max_epochs: Refuse a run that would pass over a source more often than this: one number
            for all, or a dict. Passes of earlier stages and of overlapping sources count too.
        allow_changes: Let a state load although sources or weights differ from the saved ones.
            Each source then goes on from where it was.
    """

    def __init__(
        self,
        sources: Mapping[str, "CacheSource | Source | Mixture"],
        weights: Mapping[str, Any] | Rule | None = None,
        *,
        schedule: Mapping[int, Mapping[str, Any] | Rule] | None = None,
        max_epochs: float | Mapping[str, float] | None = None,
        allow_changes: bool = False,
    ) -> None:
        if not (isinstance(sources, Mapping) and sources and all(map(_is_name, sources))):
            raise TokenmillError(
                'A mixture takes caches by name, as in Mixture({"web": web, "code": code}).'
            )
        given = {name: _source(name, sources[name]) for name in sorted(sources)}
        given |= _erased_but_named(given, weights, schedule, max_epochs)
        self._given, self._weights = given, weights
        self._keywords: dict[str, Any] = {
            "schedule": schedule,
            "max_epochs": max_epochs,
            "allow_changes": allow_changes,
        }
        members: dict[str, Member] = {}
        self.configured_sources: dict[str, Source] = {}
        caps: dict[str, float] = {}
        for name, source in sorted(given.items()):
            inner = _inner_settings(name, source)
            members[name] = Member(inner.weighting.under(name) if inner else None, source.epochs)
            if inner is None:
                self.configured_sources[name] = source
                continue
            for key, each in inner.sources.items():
                self.configured_sources[f"{name}/{key}"] = each.inside(source)
            caps |= {f"{name}/{key}": cap for key, cap in inner.max_epochs.items()}
        self.configured_sources = dict(sorted(self.configured_sources.items()))
        self.sources = {name: source.cache for name, source in self.configured_sources.items()}

        unweighted = Weighting(members, {})
        _refuse_equal_names(unweighted)
        weighting = Weighting(members, _checked_schedule(unweighted, weights, schedule))
        if weighting.needs_length and len(weighting.steps) > 1:
            raise TokenmillError(
                "UniMax and a source's epochs plan a whole stage, so they do not go with a "
                "schedule. Make each entry of the schedule a Stage."
            )
        self.groups = weighting.groups
        if not isinstance(max_epochs, Mapping):
            max_epochs = {} if max_epochs is None else dict.fromkeys(given, max_epochs)
        names = [*self.sources, *self.groups]
        for name, cap in _by_source("max_epochs", max_epochs, names).items():
            for capped in self.groups.get(name, [name]):
                caps[capped] = min(cap, caps.get(capped, cap))
        self._settings = MixtureSettings(
            self.configured_sources, weighting, caps, switch("allow_changes", allow_changes)
        )

    def __repr__(self) -> str:
        return f"<Mixture of {', '.join(self._settings.weighting.members)}>"

    def _with_erased_groups(
        self, names: Collection[str], fits: Callable[[str, Dataset], bool], prefix: str = ""
    ) -> "Mixture":
        """This mixture, with the groups of these names that `erase` has emptied, if they fit."""
        missing = [name for name in names if name not in self.sources]
        changes = {}
        for own, source in self._given.items():
            if isinstance(inner := source.composite, Mixture):
                inside = [n.removeprefix(f"{own}/") for n in missing if n.startswith(f"{own}/")]
                restored = inner._with_erased_groups(inside, fits, f"{prefix}{own}/")
                if restored is not inner:
                    changes[own] = copy.copy(source)
                    changes[own].composite = restored
        # Weights that leave a group out have removed it.
        for name in () if isinstance(self._weights, Mapping) else missing:
            if (group := erased_group(self._given, name)) and fits(prefix + name, group.dataset):
                changes[name] = group
        return Mixture(self._given | changes, self._weights, **self._keywords) if changes else self

    def make_sampler(
        self,
        config: RunConfig,
        schedule: BatchSchedule,
        earlier: EarlierStages,
        state: LoaderState | None,
    ) -> RowSampler:
        return MixtureSampler(self._settings, config, schedule, earlier, state)


def _erased_but_named(
    sources: Mapping[str, Source], weights: Any, schedule: Any, max_epochs: Any
) -> dict[str, Source]:
    """The groups that the arguments name, and of which `erase` has left only the places."""
    entries = [weights, max_epochs, *(schedule.values() if isinstance(schedule, Mapping) else ())]
    named = {name for each in entries if isinstance(each, Mapping) for name in each}
    groups = {name: erased_group(sources, name) for name in filter(_is_name, named - set(sources))}
    return {name: each for name, each in groups.items() if each and each.dataset.num_documents}


def with_saved_groups(
    configs: Sequence[RunConfig], states: Sequence[LoaderState]
) -> list[RunConfig]:
    """The stages, with the erased groups that their states, or earlier stages, still have."""
    restored: dict[str, Dataset] = {}

    def was_saved(saved: Mapping[str, SavedSource], name: str, view: Dataset) -> bool:
        if fits := may_have_been(view, saved[name]):
            restored[name] = view
        return fits

    def was_earlier(name: str, view: Dataset) -> bool:
        return view.is_same_view(restored[name])

    changed = []
    for config, state in zip_longest(configs, states):
        data = config.data
        if isinstance(data, Mixture) and any(
            len(each.dataset.parts.erased) for each in data.configured_sources.values()
        ):
            if state:
                saved = weighted_sources(state)
                data = data._with_erased_groups(saved, partial(was_saved, saved))
            else:
                data = data._with_erased_groups(restored, was_earlier)
        changed.append(config if data is config.data else replace(config, data=data))
    return changed


def _checked_schedule(mixture: Weighting, weights: Any, schedule: Any) -> dict[int, Weights]:
    """The weights from each step on."""
    checked = {0: None if weights is None else _checked_weights("weights", weights, mixture)}
    if isinstance(checked[0], dict) and (missing := sorted(set(mixture.weighed) - set(weights))):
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
        checked[step] = _checked_weights(f"schedule[{step}]", later[step], mixture)
    return checked


def _checked_weights(what: str, weights: Any, mixture: Weighting) -> Weights:
    if not mixture.weighed:
        raise TokenmillError(f"Every source asks for epochs, so leave out {what}.")
    if rule := rule_of(what, weights):
        return rule
    numbers = _by_source(what, weights, mixture.members)
    if fixed := sorted(numbers.keys() - set(mixture.weighed)):
        raise TokenmillError(
            f"{fixed[0]!r} has epochs, which decide how much it gives, so leave it out of {what}."
        )
    if not any(numbers.values()):
        raise TokenmillError(f"{what} must give some source a weight above 0.")
    return {name: number for name, number in numbers.items() if number}


def _by_source(what: str, numbers: Any, names: Collection[str]) -> dict[str, float]:
    if not isinstance(numbers, Mapping):
        raise TokenmillError(f"{what} must be a dict from source name to number.")
    for name, number in numbers.items():
        if name not in names:
            raise TokenmillError(
                f"{what} names {name!r}, which is not a source. "
                f"The sources are: {', '.join(names)}."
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


def _inner_settings(name: str, source: Source) -> MixtureSettings | None:
    """The settings of a source that is a mixture itself."""
    if source.composite is None:
        return None
    if not isinstance(source.composite, Mixture):
        raise TokenmillError(
            f"In the source {name!r}: A source must be a cache, a view or a Mixture, not a "
            f"{type(source.composite).__name__}. Make a cache with tokenmill.build."
        )
    settings = source.composite._settings
    if settings.allow_changes:
        raise TokenmillError(
            f"allow_changes holds for the whole mixture. Move it from {name!r} to the outermost."
        )
    if source.epochs and not settings.weighting.weighed:
        raise TokenmillError(f"{name!r} and all its sources ask for epochs. Keep one or the other.")
    return settings


def _refuse_equal_names(mixture: Weighting) -> None:
    names = Counter(name for level in mixture.levels() for name in level.members)
    name, count = names.most_common(1)[0]
    if count > 1:
        raise TokenmillError(f"Two sources have the name {name!r}. Rename one.")

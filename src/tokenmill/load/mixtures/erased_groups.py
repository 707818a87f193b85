"""Groups that `erase` has emptied. The cache has lost their names, but a run still has them.

Its weights or its state name such a group, which then keeps its turns and serves padding in them.
"""

import copy
from collections.abc import Mapping

from tokenmill.cache.cache import Cache
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.views.nested_steps import any_repeats
from tokenmill.load.frozen import SavedMixture, SavedSource
from tokenmill.load.source import Source
from tokenmill.load.state import LoaderState


def erased_group(sources: Mapping[str, Source], name: str) -> Source | None:
    """One more source like the groups among these, if only erased documents can be in it."""
    for own_name, source in sources.items():
        if source.composite is None and (view := source.dataset.sibling(own_name, name)):
            if not len(view.undecided) or view.without_erased.num_documents:
                return None
            found = copy.copy(source)
            found.dataset, found.cache = view, Cache(view)
            return found
    return None


def may_have_been(view: Dataset, saved: SavedSource) -> bool:
    """Whether a state's source may have held nothing but documents that are erased now."""
    is_small = saved.documents <= len(view.undecided) or any_repeats(view.steps)
    return is_small and saved.cache == view.parts.fingerprint


def weighted_sources(state: LoaderState) -> dict[str, SavedSource]:
    """The sources of a state's mixture, but for those that an earlier resume has removed."""
    saved = state.data(SavedMixture)
    entries = saved.asked.values() or [*saved.followed.values()][-1:]
    return {name: saved.sources[name] for weights in entries for name in weights}

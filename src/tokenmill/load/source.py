"""What a loader reads besides a plain cache."""

from collections.abc import Sequence
from typing import Any

from tokenmill.cache.cache import Cache, CacheSource, open_dataset
from tokenmill.errors import TokenmillError
from tokenmill.load.batching.exclude import Exclude
from tokenmill.load.batching.rows import Transform
from tokenmill.load.choices import chosen, chosen_transforms
from tokenmill.load.packing.packer import BasePacking


class CompositeData:
    """What a loader takes in place of one cache: a `Mixture` or a `Stream`."""


class Source:
    """One source of a `Mixture`, with its own packing and transforms.

    Args:
        data: A cache or a view, or what `open_cache` takes.
        packing: How this source's rows are filled, in place of the loader's packing.
        transforms: Functions that edit this source's rows, before the loader's transforms do.
    """

    def __init__(
        self,
        data: CacheSource,
        *,
        packing: Any = None,
        transforms: Sequence[Transform | Exclude] = (),
    ) -> None:
        if not isinstance(data, Cache | str | list | tuple) and not hasattr(data, "__fspath__"):
            raise TokenmillError(
                "A source must be a cache or a view, or a cache's path or URL, "
                f"not a {type(data).__name__}. Make one with tokenmill.build."
            )
        self.dataset = open_dataset(data)
        self.cache = data if isinstance(data, Cache) else Cache(self.dataset)
        self.packing: BasePacking | None = None if packing is None else chosen("packing", packing)
        self.transforms, self.exclusions = chosen_transforms(transforms)

    def __repr__(self) -> str:
        return f"<Source of {self.cache!r}>"

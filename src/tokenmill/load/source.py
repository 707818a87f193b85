"""What a loader reads besides a plain cache."""

import copy
import os
from collections.abc import Sequence
from typing import Any

from tokenmill.cache.cache import Cache, CacheSource, open_dataset
from tokenmill.errors import TokenmillError, above_zero
from tokenmill.load.batching.exclude import Exclude
from tokenmill.load.batching.rows import Transform
from tokenmill.load.choices import chosen, chosen_transforms
from tokenmill.load.packing.packer import BasePacking


class CompositeData:
    """What a loader takes in place of one cache: a `Mixture` or a `Stream`."""


class Source:
    """One source of a `Mixture`, with its own packing, transforms or epochs.

    Args:
        data: A cache or a view, what `open_cache` takes, or a `Mixture`.
        packing: How this source's rows are filled, in place of the loader's packing.
        transforms: Functions that edit this source's rows, before the loader's transforms do.
        epochs: The passes over it that the run, or the stage, is to make, such as 2.5. It then
            takes no weight, and the other sources share the rest of the run.
    """

    def __init__(
        self,
        data: CacheSource | CompositeData,
        *,
        packing: Any = None,
        transforms: Sequence[Transform | Exclude] = (),
        epochs: float | None = None,
    ) -> None:
        self.composite = data if isinstance(data, CompositeData) else None
        if isinstance(data, Cache | str | list | tuple | os.PathLike):
            self.dataset = open_dataset(data)
            self.cache = data if isinstance(data, Cache) else Cache(self.dataset)
        elif self.composite is None:
            raise TokenmillError(
                "A source must be a cache or a view, or a cache's path or URL, "
                f"not a {type(data).__name__}. Make one with tokenmill.build."
            )
        self.epochs = None if epochs is None else above_zero("epochs", epochs)
        self.packing: BasePacking | None = None if packing is None else chosen("packing", packing)
        self.transforms, self.exclusions = chosen_transforms(transforms)

    def __repr__(self) -> str:
        return f"<Source of {self.composite or self.cache!r}>"

    def inside(self, outer: "Source") -> "Source":
        """This source, with the settings of the mixture that holds it added to its own."""
        source = copy.copy(self)
        source.packing = self.packing or outer.packing
        source.transforms = self.transforms + outer.transforms
        source.exclusions = self.exclusions + outer.exclusions
        return source

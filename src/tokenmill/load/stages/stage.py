"""`Stage`: a part of a run with its own data and shape."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from tokenmill.load.batching.exclude import Exclude
from tokenmill.load.batching.rows import Transform
from tokenmill.load.schedule import Ramp


@dataclass(frozen=True)
class Stage:
    """A part of a run. Pass a list of them to `Loader`, whose keywords are their defaults.

    A stage first reads what earlier stages left of a cache's epoch, and then whole epochs. Under
    `"truncate"`, only the documents that they did not touch are left. Steps in a stage's ramp, or
    in its mixture's schedule, count from the start of the stage.

    Args:
        data: A cache or a view, what `open_cache` takes, or a `Mixture`.
        seq_len: Tokens in a row.
        global_batch_size: Rows in a step, or a ramp.
        packing: As for `Loader`.
        transforms: As for `Loader`. They take the place of the loader's, but not of its exclusions.
        objective: As for `Loader`.
        shuffle: As for `Loader`.
        balance_attention: As for `Loader`.
        steps: The stage's length. Every stage but the last needs this or `tokens`.
        tokens: Its length in positions, such as `"1.5B"`, rounded up to whole steps.
        epochs: For the last stage: 1 runs to the end of the epoch that is under way, and
            `math.inf` is endless.
        allow_repeats: Let it read a copy of records that an earlier stage read in another cache,
            although it then repeats tokens that were served there.
    """

    data: Any
    _: KW_ONLY
    seq_len: int | None = None
    global_batch_size: int | Mapping[int, int] | Ramp | None = None
    packing: Any = None
    transforms: Sequence[Transform | Exclude] | None = None
    objective: Any = None
    shuffle: Any = None
    balance_attention: bool | None = None
    steps: int | None = None
    tokens: int | float | str | None = None
    epochs: int | float | None = None
    allow_repeats: bool = False

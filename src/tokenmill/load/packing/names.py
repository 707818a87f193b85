"""The packings that go by a name."""

from tokenmill.errors import TokenmillError
from tokenmill.load.packing.best_fit import BestFit
from tokenmill.load.packing.concat import Concat
from tokenmill.load.packing.packer import Packing
from tokenmill.load.packing.split import Split
from tokenmill.load.packing.truncate import Truncate

PACKINGS: dict[str, Packing] = {
    "concat": Concat(),
    "best_fit": BestFit(),
    "split": Split(),
    "truncate": Truncate(),
}


def packing_for(packing: object) -> Packing:
    if isinstance(packing, Packing):
        return packing
    if isinstance(packing, str) and packing in PACKINGS:
        return PACKINGS[packing]
    raise TokenmillError(
        f"packing must be one of {', '.join(PACKINGS)}, or Concat(...), BestFit(...), "
        f"Windows(stride=...) or SentencePairs(...), not {packing!r}."
    )

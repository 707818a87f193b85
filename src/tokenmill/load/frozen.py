"""What batches and saved states depend on. Runs resume across releases, so none of it may change.

The hashes in `randomness.py`, the purposes that key them and the packers' tie-breaks are frozen
too. `tests/golden` pins them all.
"""

from typing import Annotated, Any, NamedTuple, TypeAlias

import msgspec

from tokenmill.cache.views.upsampling import SavedCurve

BLOCK_DOCUMENTS = 2**20  # are packed together: no best-fit or custom row mixes two blocks
INFILLING_DOCUMENTS = 2**16  # the same for infilling, which plans every piece; it divides that
TOTAL_WEIGHT = 2**48  # about what a mixture's weights add up to: its arithmetic needs spare bits
REMAINDER_SCALE = 2**32
REMAINDER_TOLERANCE = 200  # a remainder within one row, or one part in this, needs no other weights
FEISTEL_ROUNDS = 8
FEISTEL_LEAST_SIDE = 4  # narrower grids need more rounds to come out even
SHORTEST_PAIR = 5

# A state says 2 only if it holds what a reader of version 1 would miss, such as earlier stages.
STATE_VERSION = 2

# How a state writes a packing or a shuffle, by its name in a recipe: "BestFit(max_pieces=2)".
# An option is written only if it differs from the value here, so options can be added.
SERIALIZED: dict[str, tuple[str, dict[str, Any]]] = {
    "concat": ("Concat", {"drop_cls": False}),
    "best_fit": ("BestFit", {"max_pieces": None, "block_tokens": None}),
    "split": ("Split", {}),
    "truncate": ("Truncate", {}),
    "windows": ("Windows", {"stride": None}),
    "sentence_pairs": (
        "SentencePairs",
        {"short_probability": 0.05, "single_probability": 0.1, "seed": 0}
        | {"whole_words": False, "truncate": False},
    ),
    "fill_in_the_middle": (
        "FillInTheMiddle",
        {"prefix": None, "middle": None, "suffix": None, "rate": 0.5, "spm_rate": 0.5}
        | {"separator": None},
    ),
    "blocks": ("BlockShuffle", {"block_tokens": 2**18, "window_blocks": 4, "lanes": None}),
}
LONGER_ROWS = "the row length for span corruption"  # a setting, if it is not `seq_len`
CUSTOM = "custom "  # comes before a user's own packing, which is known by its rows' digest

_Count = Annotated[int, msgspec.Meta(ge=0)]
RowWeights: TypeAlias = dict[int, dict[str, int]]  # by the step from which they hold
StepRange: TypeAlias = tuple[int, int | None]  # from, and until
VocabularySignature: TypeAlias = tuple[int, str | None, int | None]  # size, digest, end token


class SavedState(msgspec.Struct):
    """What `state_dict` returns.

    `torch.distributed.checkpoint` loads only the keys that a fresh object has, at every depth, so
    whatever varies in shape is one JSON string.
    """

    version: int
    step: _Count
    position: _Count
    course: str  # a `SavedRun`


class BatchPhase(NamedTuple):
    """Steps of one batch size, from a step and a position on."""

    step: int
    position: int
    batch_size: int


class SavedExclusion(NamedTuple):
    """Documents that one source leaves out. Its steps count through the whole run."""

    source: str | None
    digest: str
    documents: int
    asked: list[StepRange]  # by the loader that saved this
    followed: list[StepRange]  # the same, with what came before each resume


class LaterExclusion(NamedTuple):
    """Documents that a stage that has not begun is to leave out."""

    cache: str  # its fingerprint
    digest: str
    documents: int


class SavedRun(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The saved settings that decide a stage's rows. Its steps count from its own start."""

    settings: dict[str, Any]  # seq_len, packing, shuffle and seed: the same on resuming
    lanes: int  # BlockShuffle's default
    batch_sizes: dict[int, int]  # as the caller gave them
    phases: Annotated[list[BatchPhase], msgspec.Meta(min_length=1)]
    data: Any  # the sampler's part
    exclusions: list[SavedExclusion] = []
    later_exclusions: list[LaterExclusion] = []
    earlier: list[tuple[_Count, _Count, "SavedRun"]] = []  # finished stages, with steps and rows
    recipe: str | None = None  # an adapter's record of where the run came from; it decides nothing


class SavedSource(msgspec.Struct, frozen=True, omit_defaults=True):
    """Enough to recognize a cache wherever it has moved, and to describe it if it is another."""

    fingerprint: str
    documents: int
    tokens: int
    rows_digest: int | None = None  # under a custom packing
    packing: str | None = None  # if the source has its own
    cache: str | None = None  # for a view, the fingerprint of its cache
    sketch: str | None = None  # for a view that reads attributes, in case some are erased
    curve: SavedCurve | None = None  # for an upsampled view, likewise

    @property
    def rows(self) -> tuple[Any, ...]:
        """What decides its rows."""
        return self.fingerprint, self.rows_digest, self.packing


class SavedCache(msgspec.Struct, tag="cache", tag_field="kind"):
    cache: SavedSource


class SavedBlend(NamedTuple):
    """Each source's rows so far, and how far it is behind, where a schedule's entry begins."""

    step: int
    position: int
    used: dict[str, int]
    owed: dict[str, int]


class SavedRemainder(NamedTuple):
    """A source's first turns in a stage, whose rows are fuller or emptier than a whole epoch's."""

    step: int  # from which the weights allow for that
    turns: int
    scale: int  # their rows for each token, over a whole epoch's, in units of `REMAINDER_SCALE`


class SavedMixture(msgspec.Struct, tag="mixture", tag_field="kind", omit_defaults=True):
    sources: dict[str, SavedSource]  # also those that were removed
    vocabulary: VocabularySignature
    asked: RowWeights  # by the loader that saved this
    followed: RowWeights  # the same, with what came before each resume
    # Of a long schedule there is only a digest, and what was followed until a step.
    digest: str | None = None
    until: int = 0
    latest: SavedBlend | None = None  # spares going through the entries before it
    began_with_epochs: bool = False  # in a later stage, which then took over nothing that was owed
    remainders: dict[str, SavedRemainder] = {}  # also of sources that were removed
    unions: dict[str, list[str]] = {}  # the fingerprints of each union's parts, by its own
    planned: str | None = None  # a digest of the rules and epochs that `asked` was worked out from

    def caches_of(self, name: str) -> list[str]:
        """The fingerprints of the cache that a source read, and of its parts if it is a union."""
        cache = self.sources[name].cache or self.sources[name].fingerprint
        return [cache, *self.unions.get(cache, ())]

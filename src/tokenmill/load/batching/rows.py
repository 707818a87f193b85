"""One step's rows, between reading their tokens and labelling them.

`Rows` and its `RowContext` are the interface of every transform and objective, built in or not.
`StepRows` holds the arrays behind it, for the batcher and the layouts. A "place" is an index into
the flattened rows.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tokenmill.arrays import Ints, ranges
from tokenmill.errors import TokenmillError
from tokenmill.load.batching.gather import GridSlice, PlacedPieces, TokenGrid
from tokenmill.load.packing.packer import BasePacking
from tokenmill.load.packing.sentinels import TokenizerReader
from tokenmill.randomness import Hashes, hashes, key_for
from tokenmill.tokenization.vocabulary import Vocabulary

if TYPE_CHECKING:
    from tokenmill.tokenization.tokenizer import Tokenizer

T = TypeVar("T")

IGNORED = -100

Transform: TypeAlias = Callable[["Rows"], object]
# Takes a source's name and some of its documents.
DocumentTest: TypeAlias = Callable[[str | None, Ints], NDArray[np.bool_]]


@dataclass(frozen=True, kw_only=True)
class RowContext:
    """What a transform or an objective may know about its stage. It is `rows.context`."""

    seq_len: int  # of the rows
    input_len: int  # of the model's inputs
    packings: tuple[BasePacking, ...]  # of each source
    layout: str
    position_offset: int
    seed: int
    vocabulary: Vocabulary
    read_tokenizer: TokenizerReader
    source_names: tuple[str | None, ...]  # of all the run's stages
    limits_scoring: bool  # a loss mask or a transform may leave tokens unscored
    numbers_documents: bool  # a stream does not
    _results: dict[object, Any] = field(default_factory=dict, init=False, compare=False)

    def has_packing(self, kind: Any) -> bool:
        """Whether any source is packed by an instance of this class."""
        return any(isinstance(packing, kind) for packing in self.packings)

    @cached_property
    def pad_id(self) -> int:
        """The id of padding: the tokenizer's own, or else its end token, or else 0."""
        return self.vocabulary.padding

    @cached_property
    def word_starts(self) -> NDArray[np.bool_]:
        """For each id, whether its token starts a word."""
        return self.tokenizer.word_starts()

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        return self.read_tokenizer()

    def cached(self, key: object, compute: Callable[["RowContext"], T]) -> T:
        """Return `compute(context)`, which runs once in this stage for each key.

        One objective may serve several stages or loaders, so it cannot keep such a result itself.
        """
        if key not in self._results:
            self._results[key] = compute(self)
        result: T = self._results[key]
        return result


class Rows:
    """One rank's rows of a step, before they are labelled.

    An array with a value for each token is rows by `seq_len`. Under `layout="shifted"` there is one
    more column, for the last token's target. A "place" is an index into such an array when it is
    flattened. Only `tokens` and `scored` can be edited; the rest is worked out on demand.

    Attributes:
        step (int): The step that the rows belong to.
        context (RowContext): The stage's settings: `seq_len` of the rows and `input_len` of the
            model's inputs; `layout`, `position_offset` and `seed`; `vocabulary`, with its `size`
            and special ids, and `pad_id`; `tokenizer`, and `word_starts` for each id; `packings`
            and `has_packing(kind)`. `cached(key, compute)` runs `compute(context)` once a stage.
    """

    def __init__(self, rows: "StepRows", caller: str) -> None:
        self.step: int = rows.step
        self.context: RowContext = rows.context
        self._rows = rows
        self._caller = caller  # which transform, or "objective": each has its own random numbers

    @property
    def tokens(self) -> Ints:
        """The ids, as signed integers."""
        return self._rows.tokens

    @tokens.setter
    def tokens(self, ids: ArrayLike) -> None:
        np.copyto(self._rows.tokens, ids)

    @property
    def scored(self) -> NDArray[np.bool_]:
        """Which tokens may be targets: at first, those that the data's loss mask scores.

        Padding and a window's overlap never are.
        """
        return self._rows.scored

    @scored.setter
    def scored(self, mask: ArrayLike) -> None:
        np.copyto(self._rows.scored, mask)

    @property
    def may_be_unscored(self) -> bool:
        """Whether a loss mask, a transform or an exclusion can leave text out of the loss."""
        return self.context.limits_scoring or self._rows.loss_mask is not None

    @property
    def excluded(self) -> NDArray[np.bool_]:
        """Where padding stands for a document. Transforms see only those that are erased."""
        if self._rows.excluded is None:
            return np.broadcast_to(False, self.tokens.shape)
        return _read_only(self._rows.excluded)

    @property
    def lengths(self) -> Ints:
        """For each row, how many tokens come before its padding."""
        return _read_only(self._rows.lengths)

    @cached_property
    def segments(self) -> Ints:
        """Tokens of a row with the same number attend to each other. Padding has 0."""
        return _read_only(self._rows.segments().astype(np.int64))

    @property
    def segment_starts(self) -> Ints:
        """The places where a segment or a row's padding starts, in order."""
        return _read_only(self._rows.part.segment_starts)

    @cached_property
    def piece_starts(self) -> Ints:
        """The places where a piece of a document starts, in order, whether isolated or not."""
        places = self._rows.pieces().place
        starts: Ints = places[places % self.tokens.shape[1] < self.context.seq_len]
        return starts

    @cached_property
    def positions(self) -> Ints:
        """Each token's position in its segment, from 0."""
        return np.broadcast_to(self._rows.positions(0).astype(np.int64), self.tokens.shape)

    @property
    def sources(self) -> NDArray[np.object_]:
        """Each token's source, by its name in the mixture. None for a lone cache."""
        return np.broadcast_to(self._rows.sources[:, None], self.tokens.shape)

    @property
    def documents(self) -> Ints:
        """Each token's document, by its number in its cache. Padding has -1."""
        self._require_numbered_documents()
        return _read_only(self._rows.documents)

    @property
    def offsets(self) -> Ints:
        """Each token's offset in its document. Padding and ids that the packing adds have -1."""
        self._require_numbered_documents()
        return _read_only(self._rows.offsets)

    def labels(self) -> Ints:
        """A copy of the tokens, with -100 where they are not scored."""
        rows = self._rows
        labels = rows.new_array()
        labels[:] = rows.tokens
        labels.ravel()[rows.part.unscored] = IGNORED
        if rows.loss_mask is not None:
            np.putmask(labels, ~rows.loss_mask, IGNORED)
        return labels

    def new_array(self) -> Ints:
        """An unfilled array like `tokens`. It is faster than `np.empty_like`."""
        return self._rows.new_array()

    def random(self, name: str = "") -> NDArray[np.float64]:
        """A number from 0 up to 1 for each token: the same on any ranks, and after a resume.

        They are new in each epoch, and for each transform. For a second draw, give another name.
        """
        key = key_for(self.context.seed, "user", self._caller, name)
        seeds = hashes(key, self._rows.run_positions)
        return (hashes(seeds[:, None], np.arange(self.tokens.shape[1])) >> np.uint64(11)) * 2.0**-53

    def seeds(self, name: str) -> Hashes:
        """A 64-bit seed for each row, from the loader's seed, the name and the row's position.

        Unlike `random`, it gives every transform the same numbers for the same name.
        """
        return hashes(key_for(self.context.seed, name), self._rows.run_positions)

    def set_label_origins(self, places: ArrayLike, added: ArrayLike = ()) -> None:
        """Say which token each label stands for, if the objective moves them, as T5's does.

        `extras` and `show` need this. The batch is then exactly what the objective returns.

        Args:
            places: Shaped like the labels: the place of each one's token in the rows.
            added: The labels that are no text, such as sentinels, as indexes into the flattened
                labels. They count as 0 bytes.
        """
        self._rows.label_origins = LabelOrigins(np.asarray(places), np.asarray(added, np.int64))

    def _require_numbered_documents(self) -> None:
        if not self.context.numbers_documents:
            raise TokenmillError(
                "A stream's documents have no numbers, so its rows have no documents or offsets. "
                "Use rows.segments, or build a cache with tokenmill.build."
            )


def left_of(columns: Ints, width: int) -> NDArray[np.bool_]:
    """Rows of this width that are true to the left of each given column."""
    narrow = np.min_scalar_type(width)
    return np.arange(width, dtype=narrow) < columns.astype(narrow)[:, None]


def _read_only(array: NDArray[Any]) -> NDArray[Any]:
    view = array.view()
    view.setflags(write=False)
    return view


class LabelOrigins(NamedTuple):
    """The arguments of `Rows.set_label_origins`."""

    places: Ints
    added: Ints


class StepRows:
    """One rank's rows of one step.

    `block` is the memory for the batch's large arrays. The first of them holds the tokens.
    """

    def __init__(
        self, context: RowContext, grid: TokenGrid, part: GridSlice, step: int, block: NDArray[Any]
    ) -> None:
        self.context, self.part, self.step = context, part, step
        self._grid, self._block, self._arrays_used = grid, block, 1
        self.tokens: Ints = block[0]
        self.tokens[:] = grid.tokens[part.rows]
        self.loss_mask: NDArray[np.bool_] | None = None  # until something needs one
        if grid.loss_mask is not None:
            self.loss_mask = grid.loss_mask[part.rows].copy()
        self.excluded: NDArray[np.bool_] | None = None  # the places of excluded documents, if any
        self.label_origins: LabelOrigins | None = None
        self._moves = grid.moves(part.rows, context.seed)
        self._rearrange(self.tokens, self.loss_mask)

    @property
    def scored(self) -> NDArray[np.bool_]:
        """The loss mask, which is made if there is none. Padding and overlaps are cleared in it."""
        if self.loss_mask is None:
            self.loss_mask = np.ones(self.tokens.shape, bool)
        self.loss_mask.ravel()[self.part.unscored] = False
        return self.loss_mask

    @property
    def lengths(self) -> Ints:
        """How many of each row's tokens are not padding."""
        lengths: Ints = self._grid.filled[self.part.rows]
        return lengths

    @property
    def sources(self) -> NDArray[np.object_]:
        """The name of each row's source."""
        names: NDArray[np.object_] = self._grid.sources[self.part.rows]
        return names

    @property
    def run_positions(self) -> Ints:
        """Each row's position in the whole run."""
        positions: Ints = self._grid.positions[self.part.rows]
        return positions

    def pieces(self) -> PlacedPieces:
        return self._grid.pieces(self.part.rows)

    def new_array(self) -> Ints:
        """An unfilled array like the tokens, from the batch's block while that lasts."""
        self._arrays_used += 1
        if self._arrays_used > len(self._block):
            return np.empty_like(self.tokens)
        array: Ints = self._block[self._arrays_used - 1]
        return array

    def segments(self) -> NDArray[Any]:
        """Each token's segment, in the narrowest type that holds it."""
        width = self.tokens.shape[1]
        row, column = np.divmod(self.part.segment_starts, width)
        numbers = np.arange(1, len(row) + 1) - np.flatnonzero(column == 0)[row]
        numbers *= column < self.lengths[row]
        narrow = numbers.astype(np.min_scalar_type(width))
        return narrow.repeat(self.part.segment_lengths).reshape(self.tokens.shape)

    def positions(self, first: int) -> NDArray[Any]:
        """Each token's position, from `first` in each segment, in the narrowest type.

        If every row is one segment, the result has only one row, which broadcasts.
        """
        (count, width), part = self.tokens.shape, self.part
        ramp = _ramp(count * width, first, width)  # places wrap around, and differences do not
        if len(part.segment_starts) == count:
            return ramp[None, :width]
        starts = part.segment_starts.astype(ramp.dtype).repeat(part.segment_lengths)
        np.subtract(ramp, starts, out=starts)
        return starts.reshape(count, width)

    @cached_property
    def documents(self) -> Ints:
        """Each token's document, or -1. Rearranged tokens stay within their piece."""
        pieces, documents = self.pieces(), np.full(self.tokens.shape, -1)
        documents.ravel()[ranges(pieces.place, pieces.width)] = pieces.document.repeat(pieces.width)
        return documents

    @cached_property
    def offsets(self) -> Ints:
        """Each token's offset in its document, or -1."""
        pieces, offsets = self.pieces(), np.full(self.tokens.shape, -1)
        stored = ranges(pieces.place + pieces.lead, pieces.length)
        offsets.ravel()[stored] = ranges(pieces.start, pieces.length)
        self._rearrange(offsets)
        return offsets

    def edit_some(self, slots: Ints, edit: Callable[["StepRows"], None]) -> None:
        """Let a function edit some of the rows, as if there were no others."""
        width = self.tokens.shape[1]
        block = np.empty((1, len(slots), width), self.tokens.dtype)
        some = StepRows(self.context, self._grid, self.part.subset(slots, width), self.step, block)
        some.tokens[:] = self.tokens[slots]
        some.excluded = None if self.excluded is None else self.excluded[slots]
        if self.loss_mask is not None:
            some.scored[:] = self.loss_mask[slots]
        edit(some)
        self.tokens[slots] = some.tokens
        if some.loss_mask is not None:
            self.scored[slots] = some.loss_mask

    def exclude(self, is_excluded: DocumentTest) -> None:
        """Replace pieces by padding."""
        pieces, names = self.pieces(), self.sources
        rows, gone = pieces.place // self.tokens.shape[1], np.zeros(len(pieces.place), bool)
        for name in set(names.tolist()):
            if len(own := np.flatnonzero((names == name)[rows])):
                gone[own] = is_excluded(name, pieces.document[own])
        if gone.any():
            self.excluded = np.zeros(self.tokens.shape, bool)
            self.excluded.ravel()[ranges(pieces.place[gone], pieces.width[gone])] = True
            self.tokens[self.excluded] = self.context.pad_id
            self.scored[self.excluded] = False

    def _rearrange(self, *arrays: NDArray[Any] | None) -> None:
        """Reorder values in place, from the order of the stored tokens to the packing's."""
        if self._moves is not None:
            places, origins = self._moves
            for array in arrays:
                if array is not None:
                    array.ravel()[places] = array.take(origins)


@lru_cache(maxsize=4)
def _ramp(size: int, first: int, width: int) -> NDArray[Any]:
    return np.arange(first, first + size).astype(np.min_scalar_type(first + width))

"""`Rows`: what transforms edit and objectives label."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tokenmill.arrays import Ints, ranges
from tokenmill.errors import TokenmillError
from tokenmill.load.batching.gather import GridSlice, TokenGrid
from tokenmill.load.packing.packer import BasePacking
from tokenmill.load.packing.sentinels import TokenizerReader
from tokenmill.randomness import Hashes, hashes, key_for
from tokenmill.tokenization.vocabulary import Vocabulary

if TYPE_CHECKING:
    from tokenmill.tokenization.tokenizer import Tokenizer

IGNORED = -100

T = TypeVar("T")

Transform: TypeAlias = Callable[["Rows"], object]


@dataclass(frozen=True, kw_only=True)
class RowContext:
    """What all the rows of a run share, and an objective may depend on."""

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

    def has_packing(self, kind: Any) -> bool:
        return any(isinstance(packing, kind) for packing in self.packings)

    @cached_property
    def pad_id(self) -> int:
        return next(i for i in (self.vocabulary.pad_id, self.vocabulary.eos_id, 0) if i is not None)

    @cached_property
    def word_starts(self) -> NDArray[np.bool_]:
        return self.tokenizer.word_starts()

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        return self.read_tokenizer()

    def prepared(self, owner: object, prepare: Callable[["RowContext"], T]) -> T:
        """What an objective works out once for a run. It may serve others, so cannot keep it."""
        known: dict[object, T] = vars(self).setdefault("_prepared", {})
        if owner not in known:
            known[owner] = prepare(self)
        return known[owner]


class LabelOrigins(NamedTuple):
    """Where an objective took its labels from, if they do not stand at their tokens' places."""

    places: Ints  # shaped like the labels: each one's index in the flattened rows
    added: Ints  # the labels that are the objective's own ids, by their index when flattened


class Rows:
    """One rank's rows of a step, before they are labelled.

    Every array is rows by `seq_len`. Under `layout="shifted"` there is one more column, for the
    last token's target. Only `tokens` and `scored` can be edited; the rest is worked out when it
    is first asked for.

    Attributes:
        step (int): The step that the rows belong to.
    """

    _drawer = "objective"  # or the number of the transform that is running
    _arrays_used = 1
    _label_origins: LabelOrigins | None = None
    _excluded: NDArray[np.bool_] | None = None  # the places of excluded documents, if any

    def __init__(
        self, context: RowContext, grid: TokenGrid, part: GridSlice, step: int, block: NDArray[Any]
    ) -> None:
        self.step = step
        self._context, self._grid, self._slice = context, grid, part
        self._block = block  # the batch's arrays: tokens, labels, and any for the layout
        self._tokens: Ints = block[0]
        self._tokens[:] = grid.tokens[part.rows]
        self._scored: NDArray[np.bool_] | None = None
        if grid.loss_mask is not None:
            self._scored = grid.loss_mask[part.rows].copy()
        self._moves = grid.moves(part.rows, context.seed)
        self._move(self._tokens, self._scored)

    @property
    def tokens(self) -> Ints:
        """The ids, as signed integers."""
        return self._tokens

    @tokens.setter
    def tokens(self, ids: ArrayLike) -> None:
        np.copyto(self._tokens, ids)

    @property
    def scored(self) -> NDArray[np.bool_]:
        """Which tokens may be targets: at first, those that the data's loss mask scores.

        Padding and a window's overlap never are.
        """
        if self._scored is None:
            self._scored = np.ones(self._tokens.shape, bool)
        self._scored.ravel()[self._slice.unscored] = False
        return self._scored

    @scored.setter
    def scored(self, mask: ArrayLike) -> None:
        np.copyto(self.scored, mask)

    @property
    def segments(self) -> Ints:
        """Tokens of a row with the same number attend to each other. Padding has 0."""
        return _read_only(self._narrow_segments().astype(np.int64))

    @property
    def positions(self) -> Ints:
        """Each token's place in its segment, from 0."""
        return np.broadcast_to(self._narrow_positions(0).astype(np.int64), self._tokens.shape)

    @property
    def sources(self) -> NDArray[np.object_]:
        """Each token's source, by its name in the mixture. None for a lone cache."""
        return np.broadcast_to(self._grid.sources[self._slice.rows][:, None], self._tokens.shape)

    @property
    def documents(self) -> Ints:
        """Each token's document, by its number in its cache. Padding has -1."""
        return self._numbered()[0]

    @property
    def offsets(self) -> Ints:
        """Each token's place in its document. Padding and ids that the packing adds have -1."""
        return self._numbered()[1]

    def labels(self) -> Ints:
        """A copy of the tokens, with -100 where they are not scored."""
        labels = self._new_array()
        labels[:] = self._tokens
        labels.ravel()[self._slice.unscored] = IGNORED
        if self._scored is not None:
            np.putmask(labels, ~self._scored, IGNORED)
        return labels

    def random(self, name: str = "") -> NDArray[np.float64]:
        """A number from 0 up to 1 for each token: the same on any ranks, and after a resume.

        They are new in each epoch, and for each transform. For a second draw, give another name.
        """
        key = key_for(self._context.seed, "user", self._drawer, name)
        return (self._hashes(key) >> np.uint64(11)) * 2.0**-53

    def _move(self, *arrays: NDArray[Any] | None) -> None:
        """Take values that lie as the tokens were read to where the packing puts those tokens."""
        if self._moves is not None:
            places, origins = self._moves
            for array in arrays:
                if array is not None:
                    array.ravel()[places] = array.take(origins)

    def _new_array(self) -> Ints:
        """An unfilled array like the tokens, from the batch's block while that lasts."""
        self._arrays_used += 1
        if self._arrays_used > len(self._block):
            return np.empty_like(self._tokens)
        array: Ints = self._block[self._arrays_used - 1]
        return array

    def _edit_some(self, slots: Ints, edit: Callable[["Rows"], None]) -> None:
        """Let a function edit some of the rows, as if there were no others."""
        part = self._slice.subset(slots, width := self._tokens.shape[1])
        block = np.empty((1, len(slots), width), self._tokens.dtype)
        some = Rows(self._context, self._grid, part, self.step, block)
        some.tokens = self._tokens[slots]
        if self._scored is not None:
            some.scored = self._scored[slots]
        edit(some)
        self._tokens[slots] = some._tokens
        if some._scored is not None:
            self.scored[slots] = some._scored

    def _exclude(self, excluded: Callable[[str | None, Ints], NDArray[np.bool_]]) -> None:
        """Pad over the pieces that a function picks, given a source and documents of it."""
        pieces = self._grid.pieces(self._slice.rows)
        names = self._grid.sources[self._slice.rows]
        rows, gone = pieces.place // self._tokens.shape[1], np.zeros(len(pieces.place), bool)
        for name in set(names.tolist()):
            if len(own := np.flatnonzero((names == name)[rows])):
                gone[own] = excluded(name, pieces.document[own])
        if gone.any():
            self._excluded = np.zeros(self._tokens.shape, bool)
            self._excluded.ravel()[ranges(pieces.place[gone], pieces.width[gone])] = True
            self._tokens[self._excluded], self.scored[self._excluded] = self._context.pad_id, False

    def _row_keys(self, key: Hashes) -> Hashes:
        return hashes(key, self._grid.positions[self._slice.rows])

    def _hashes(self, key: Hashes) -> Hashes:
        return hashes(self._row_keys(key)[:, None], np.arange(self._tokens.shape[1]))

    @property
    def _filled(self) -> Ints:
        """How many of each row's tokens are not padding."""
        filled: Ints = self._grid.filled[self._slice.rows]
        return filled

    def _left_of(self, columns: Ints) -> NDArray[np.bool_]:
        """True to the left of each row's given column."""
        narrow = np.min_scalar_type(width := self._tokens.shape[1])
        return np.arange(width, dtype=narrow) < columns.astype(narrow)[:, None]

    def _narrow_segments(self) -> NDArray[Any]:
        row, column = np.divmod(self._slice.segment_starts, self._tokens.shape[1])
        numbers = np.arange(1, len(row) + 1) - np.flatnonzero(column == 0)[row]
        numbers *= column < self._filled[row]
        narrow = numbers.astype(np.min_scalar_type(self._tokens.shape[1]))
        return narrow.repeat(self._slice.segment_lengths).reshape(self._tokens.shape)

    def _narrow_positions(self, first: int) -> NDArray[Any]:
        """Positions from `first` in each segment: one row of them, if all rows have the same."""
        (count, width), part = self._tokens.shape, self._slice
        ramp = _ramp(count * width, first, width)  # places wrap around, and differences do not
        if len(part.segment_starts) == count:
            return ramp[None, :width]
        starts = part.segment_starts.astype(ramp.dtype).repeat(part.segment_lengths)
        np.subtract(ramp, starts, out=starts)
        return starts.reshape(count, width)

    def _numbered(self) -> tuple[Ints, Ints]:
        if not self._context.numbers_documents:
            raise TokenmillError(
                "A stream's documents have no numbers, so its rows have no documents or offsets. "
                "Use rows.segments, or build a cache with tokenmill.build."
            )
        return self._origins

    @cached_property
    def _origins(self) -> tuple[Ints, Ints]:
        pieces = self._grid.pieces(self._slice.rows)
        documents, offsets = np.full((2, self._tokens.size), -1)
        documents[ranges(pieces.place, pieces.width)] = pieces.document.repeat(pieces.width)
        stored = ranges(pieces.place + pieces.lead, pieces.length)
        offsets[stored] = ranges(pieces.start, pieces.length)
        self._move(offsets)  # tokens stay within their piece, and so their document
        shape = self._tokens.shape
        return _read_only(documents.reshape(shape)), _read_only(offsets.reshape(shape))


def _read_only(array: Ints) -> Ints:
    array.flags.writeable = False
    return array


@lru_cache(maxsize=4)
def _ramp(size: int, first: int, width: int) -> NDArray[Any]:
    return np.arange(first, first + size).astype(np.min_scalar_type(first + width))

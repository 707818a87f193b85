"""`Loader`: a run as one rank sees it."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

from tokenmill.cache.cache import Cache, open_dataset
from tokenmill.errors import TokenmillError, whole_number
from tokenmill.load.batching.context_parallel import ContextShare
from tokenmill.load.batching.exclude import Exclude
from tokenmill.load.batching.objective import Batch, Objective
from tokenmill.load.batching.rows import Transform
from tokenmill.load.config import LoaderSettings, stage_configs
from tokenmill.load.ordering.orders import BlockShuffle
from tokenmill.load.packing.packer import BasePacking, Counts
from tokenmill.load.run.cursor import RunCursor
from tokenmill.load.run.run import Piece, Run, Usage, Use
from tokenmill.load.sampling.sampler import SampledData
from tokenmill.load.schedule import Ramp
from tokenmill.load.stages.stage import Stage
from tokenmill.storage.folder import Location, StorageOptions
from tokenmill.tokenization.vocabulary import Vocabulary

if TYPE_CHECKING:
    import pyarrow as pa


class Loader:
    """The batches of a whole run, each a pure function of the data, the settings and the step.

    A batch is a dict of fresh NumPy arrays that hold this rank's rows. Loop over the loader once,
    or take any step as `loader[step]`. `len(loader)` counts the steps of the whole run.

    Args:
        data: A cache or a view, a cache's path or URL, a `Mixture` or a `Stream`; or a list of
            `Stage`s, for which the other keywords are defaults.
        seq_len: Tokens in a row.
        global_batch_size: Rows in a step, over all ranks. It may be a dict by step, or a `Ramp`.
        packing: `"concat"`, `"best_fit"`, `"split"` or `"truncate"`; or `Concat`, `BestFit`,
            `FillInTheMiddle`, `Windows` or `SentencePairs`, with their options; or a `Packing` of
            your own. The default is `"concat"`, but documents with a loss mask are kept whole,
            by `"best_fit"`, and one that is longer than a row is an error.
        transforms: Functions that edit each batch's `Rows`, in this order; and any `Exclude`.
        objective: `CausalLM()`, the default, `MaskedLM()`, `SpanCorruption()` or an `Objective` of
            your own.
        layout: `"transformers"`, `"varlen"` or `"shifted"`. In `"varlen"`, the length of the
            `cu_seq_lens` arrays changes from step to step.
        extras: More arrays, aligned with the labels: any of `"source_ids"`, `"document_ids"` and
            `"token_bytes"`. A model does not take them.
        position_offset: The first position of a segment; RoBERTa's is 2. Left out, it is 0, and an
            adapter that has the model adds the model's.
        shuffle: True for a new order of all rows in each epoch, False for the stored order, or a
            `BlockShuffle`.
        balance_attention: Order each step's rows so that ranks get about equal attention work.
            Under a `BlockShuffle`, each rank then reads more blocks.
        seed: Decides the order and the masks.
        epochs: Passes over the data, which follow each other without a gap. None is endless.
        steps: The length of the run, in place of `epochs`. The data repeats as often as that needs.
        tokens: Its length in positions, such as `"1.5B"`, rounded up to whole steps.
        drop_last: Leave out the run's last batch if it is not full, so that its rows are never
            served. False pads it.
        rank: This process's data-parallel rank. By default, that of `torch.distributed` or JAX,
            or else the variable `RANK`.
        world_size: The number of data-parallel ranks. Its default is found as that of `rank` is.
        split: The split to open, when `data` is a path or URL.
        storage_options: For fsspec, when `data` is a URL.
        verify_checksums: Check tokens as they are read, when `data` is a path or URL.
        index_dir: Where packing indexes are kept. By default, in the user's cache directory.
    """

    def __init__(
        self,
        data: Cache | SampledData | Location | Sequence[Stage],
        *,
        seq_len: int | None = None,
        global_batch_size: int | Mapping[int, int] | Ramp | None = None,
        packing: BasePacking | str | Mapping[str, Any] | None = None,
        transforms: Sequence[Transform | Exclude] = (),
        objective: Objective | str | Mapping[str, Any] | None = None,
        layout: str = "transformers",
        extras: Sequence[str] = (),
        position_offset: int | None = None,
        shuffle: bool | BlockShuffle | Mapping[str, Any] = True,
        balance_attention: bool = False,
        seed: int = 0,
        epochs: int | float | None = 1,
        steps: int | None = None,
        tokens: int | float | str | None = None,
        drop_last: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        split: str | None = None,
        storage_options: StorageOptions = None,
        verify_checksums: bool = True,
        index_dir: Location | None = None,
    ) -> None:
        settings = LoaderSettings(
            data=data,
            seq_len=seq_len,
            global_batch_size=global_batch_size,
            packing=packing,
            transforms=transforms,
            objective=objective,
            layout=layout,
            extras=extras,
            position_offset=position_offset,
            shuffle=shuffle,
            balance_attention=balance_attention,
            seed=seed,
            epochs=epochs,
            steps=steps,
            tokens=tokens,
            drop_last=drop_last,
            split=split,
            storage_options=storage_options,
            verify_checksums=verify_checksums,
            index_dir=index_dir,
        )
        self._cursor = RunCursor(stage_configs(settings), rank, world_size)

    @property
    def rank(self) -> int:
        """This process's data-parallel rank."""
        return self._cursor.ranks.rank

    @property
    def world_size(self) -> int:
        """The number of data-parallel ranks."""
        return self._cursor.ranks.world_size

    @property
    def seq_len(self) -> int:
        """Tokens in a row of the next batch."""
        return self._cursor.run.stage_at(self.step).config.input_len

    @property
    def source_names(self) -> tuple[str | None, ...]:
        """The names that `source_ids` index: stage by stage, each one's new sources, sorted."""
        return self._cursor.run.source_names

    @property
    def recipe(self) -> str | None:
        """The recipe that it came from, if any: as TOML, resolved, and with no credentials."""
        return self._cursor.recipe

    @property
    def step(self) -> int:
        """The step of the next batch: what `state_dict` would resume from."""
        return self._cursor.step

    def __len__(self) -> int:
        """The steps of the whole run, wherever it starts. It is the same on every rank."""
        run = self._cursor.run
        if run.steps is None and run.configs[-1].epochs is not None:
            raise _NoLength("A stream's epochs have no known length. For one, pass steps=.")
        if run.steps is None:
            raise _NoLength("An endless run has no length. For one, pass steps= or epochs=.")
        return run.steps

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, step: int) -> Batch:
        """The batch of any step. This does not move the loader."""
        run = self._cursor.run
        run.require_random_access()
        require_offset(run)
        run.check()
        return next(run.batches([run.checked_step(step)], self._cursor.ranks.rows))

    def __getitems__(self, steps: object) -> NoReturn:
        """PyTorch calls this to batch a dataset, which would train on a part of the data."""
        raise TokenmillError(
            "A loader gives whole batches, already shared among the ranks; a DataLoader or Trainer "
            "would batch and shard them again. Use tokenmill.integrations.torch.dataloader(loader) "
            "or tokenmill.integrations.transformers.Trainer."
        )

    def __iter__(self) -> Iterator[Batch]:
        """Start at step 0, or at the step that `seek` or `load_state_dict` set."""
        require_offset(self._cursor.run)
        pick = self._cursor.ranks.rows
        return self._cursor.loop(lambda run, steps: run.batches(steps, pick))

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), _cursor=copy.copy(self._cursor))
        return other

    def __repr__(self) -> str:
        run = self._cursor.run
        data = repr(run.configs[0].data) if len(run.stages) == 1 else f"{len(run.stages)} stages"
        unknown = "endless" if run.configs[-1].epochs is None else "length unknown"
        steps = unknown if run.steps is None else f"{run.steps:,} steps"
        return f"<Loader of {data}: {steps}, at step {self.step:,}>"

    def seek(self, step: int) -> None:
        """Go on from this step, in a loop that is running and in every later one."""
        self._cursor.seek(step)

    def trace(self, step: int) -> list[list[Piece]]:
        """For each of this rank's rows of a step, the pieces of documents that it holds."""
        run = self._cursor.run
        return run.trace(run.checked_step(step), self._cursor.ranks.rows)

    def find(
        self,
        document: int,
        *,
        source: str | Cache | None = None,
        before: int | None = None,
        start: int = 0,
        length: int | None = None,
    ) -> list[Use]:
        """Where the run uses a document, in order, up to the step `before` if that is given.

        `source` is a name in a mixture; or a cache, for every stage and source that reads it.
        With `start` or `length`, only the rows that hold some of those tokens of it are listed.
        """
        tokens, first = None, whole_number("start", start, least=0)
        if first or length is not None:
            count = 2**62 if length is None else whole_number("length", length, least=1)
            tokens = range(first, first + count)
        run = self._cursor.run
        if isinstance(source, Cache):
            cache = open_dataset(source).parts
            return run.find(document, run.source_names, cache, before, tokens)
        return run.find(document, run.sources_of(source), run.cache_of(source), before, tokens)

    def counts(self, source: str | None = None) -> Counts:
        """The rows, tokens, padding, cuts and discarded tokens of this stage's epoch."""
        return self._cursor.run.counts(source, self.step)

    def usage(self, *, before: int | None = None) -> dict[str | None, Usage]:
        """What the run takes from each source, up to the step `before` if that is given.

        A mixture inside another is listed, and so are its own sources, as "web" and "web/news".
        Stages add up by name, and every cache that is read outside a mixture has the name None.
        """
        return self._cursor.run.usage(before)

    def seen(
        self,
        *,
        before: int | None = None,
        attributes: str | Sequence[str] = (),
        out: Location | None = None,
        storage_options: StorageOptions = None,
    ) -> "pa.Table | None":
        """A `pyarrow.Table` of the documents that the run serves, over all ranks. No batch is read.

        It has a row for each `source` and `document`, with the `tokens` served, the `first_step`,
        and the `cache`, `file` and `record` that the document came from. The tokens include
        prompts and the overlap of `Windows`. A joined document has its first file's origin, and
        the attributes `joined_files` and `joined_records` list them all.

        Args:
            before: Count only the steps before this one, such as `loader.step`. By default, all.
            attributes: Attributes to add as columns. They are null for a source that lacks them.
            out: A `.parquet` path or URL. The table is then written there, in bounded memory, and
                is not returned.
            storage_options: For fsspec, when `out` is a URL.
        """
        from tokenmill.load.run.seen_table import SeenTable  # imports pyarrow

        table = SeenTable(self._cursor.run, before, attributes)
        if out is None:
            return table.read()
        table.write(out, storage_options)
        return None

    def context_share(
        self,
        batch: Batch,
        *,
        rank: int,
        world_size: int,
        order: str = "zigzag",
        per_segment: bool = False,
        pad_to_multiple_of: int = 1,
    ) -> Batch:
        """One context-parallel rank's columns of a batch or a micro-batch, of arrays or tensors.

        `labels` become `shift_labels`, which are shifted before the cut, and `segment_ids` are
        added. In `varlen`, `cu_seq_lens_q` and its kin describe the whole padded batch.

        Args:
            batch: A next-token batch of this loader, in any layout.
            rank: This process's rank in its context-parallel group.
            world_size: The size of that group.
            order: `"contiguous"` cuts a part for each rank. `"zigzag"` cuts two for each, and gives
                a rank one from either end, which evens out the work of causal attention.
            per_segment: In `varlen`, cut each segment, padded as that needs, and not the whole row.
            pad_to_multiple_of: In `varlen`, pad each segment to a multiple of this first.
        """
        stages = self._cursor.run.stages
        if any(stage.config.objective.bidirectional for stage in stages):
            raise TokenmillError(
                "context_share() shifts labels and pads after segments, which is right only for "
                "next-token prediction. This loader's objective attends both ways."
            )
        share = ContextShare(rank, world_size, order, per_segment, pad_to_multiple_of)
        return share.of(batch, stages[0].batcher.context.pad_id)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed out. It is small, and the same on every rank."""
        return self._cursor.run.state(self.step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state, with any ranks, batch size or run length.

        Any other difference in the data or its order is an error.
        """
        self._cursor.load(state)

    def for_rank(self, rank: int, world_size: int) -> "Loader":
        """A loader of the same run, at the same place, for other ranks."""
        other = copy.copy(self)
        other._cursor.bind(rank, world_size)
        return other


def require_offset(run: Run) -> None:
    """Refuse RoBERTa's vocabulary with no `position_offset`, if the model is not known."""
    for stage in run.stages:
        unset = stage.config.position_offset is None and stage.config.objective.bidirectional
        if unset and _like_roberta(stage.sampler.vocabulary):
            raise TokenmillError(
                "This tokenizer is laid out as RoBERTa's, whose models count positions from 2. "
                "Give the loader position_offset=2, or 0 if the model starts there. tokenmill's "
                "Trainer and dataloader(loader, model=model) need neither: they ask the model."
            )


def _like_roberta(ids: Vocabulary) -> bool:
    """Whether `<s>` and `<pad>` come first, as in fairseq. CamemBERT has a later `<s>` too."""
    return ids.pad_id == 1 and ids.mask_id is not None and not {0, 5}.isdisjoint(ids.before)


def cursor_of(loader: object, who: str = "This takes") -> RunCursor:
    """A loader's run and place, for the adapters and reports that make its batches themselves."""
    if not isinstance(loader, Loader):
        raise TokenmillError(
            f"{who} a tokenmill.Loader, not a {type(loader).__name__}. "
            "Make one with tokenmill.Loader(cache, seq_len=..., global_batch_size=...)."
        )
    for method in ("__iter__", "__getitem__"):
        if getattr(type(loader), method) is not getattr(Loader, method):
            raise TokenmillError(
                f"{type(loader).__name__} overrides {method}, which an adapter never calls, so "
                "its changes would not reach the model. Pass them to a plain Loader as "
                "transforms=[...], or as an objective of your own."
            )
    return loader._cursor


class _NoLength(TokenmillError, TypeError):
    """A TypeError too, which is how `list` and progress bars learn that there is no length."""

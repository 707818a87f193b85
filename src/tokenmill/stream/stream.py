"""`Stream`: raw text as a loader's data, with no cache."""

from typing import Any, Literal

from tokenmill.errors import TokenmillError, checks_keywords
from tokenmill.load.config import RunConfig
from tokenmill.load.sampling.sampler import RowSampler, SampledData
from tokenmill.load.sampling.source_order import EarlierStages
from tokenmill.load.schedule import BatchSchedule
from tokenmill.load.state import LoaderState
from tokenmill.prepare.build.inputs import VALIDATION
from tokenmill.prepare.cleaning.pipeline import Clean, Cleaning
from tokenmill.prepare.sources.records import ReadOptions
from tokenmill.storage.folder import Location, StorageOptions
from tokenmill.stream.inputs import StreamConfig, StreamInput
from tokenmill.stream.sampler import StreamSampler


class Stream(SampledData):
    """Raw text that a `Loader` tokenizes as it goes, one window at a time.

    Batches are the same for any world size, and resume exactly. Rows are shuffled only within a
    window, every rank reads all the input, and there is no `loader[step]`.

    Args:
        source: Anything that `build` reads, except a cache.
        window_tokens: About how many tokens are packed and shuffled together.
        open_files: How many files a window draws on at a time.
        shard: Have each rank read only its own files, or every n-th record if there are fewer
            files than ranks. The loader then needs `steps=`, batches depend on the world size, and
            each rank has a state of its own.
        split: The one split to read. By default `train`, or the only one. With
            `validation_fraction`, `"validation"` is the documents that are held out.
        vocab_size: For ready-made ids with no tokenizer, which need it.

    The other options are those of `build`. A stream has `split`, `vocab_size`, `eos_id` and
    `pad_id`, as a cache does.
    """

    @checks_keywords
    def __init__(
        self,
        source: Any,
        *,
        tokenizer: Any = None,
        window_tokens: int = 2**23,
        open_files: int = 8,
        shard: bool = False,
        text_field: str = "text",
        ids_field: str | None = None,
        messages_field: str | None = None,
        prompt_field: str | None = None,
        chat_template: Location | None = None,
        loss_on: Literal["assistant", "last_turn", "all"] = "assistant",
        vocab_size: int | None = None,
        pad_id: int | None = None,
        format: str | None = None,
        encoding: str = "utf-8",
        documents: Literal["file", "line", "paragraph"] = "file",
        config: str | None = None,
        split: str | None = None,
        revision: str | None = None,
        source_id: str | None = None,
        clean: Clean = None,
        eos: str | None = None,
        add_bos: bool | None = None,
        add_eos: bool | None = None,
        allow_special: bool = False,
        reference_engine: bool = False,
        validation_fraction: float = 0.0,
        validation_key: str | None = None,
        on_error: Literal["stop", "skip"] = "stop",
        max_document_bytes: int = ReadOptions.max_document_bytes,
        max_depth: int = ReadOptions.max_depth,
        storage_options: StorageOptions = None,
    ) -> None:
        reading = ReadOptions(
            text_field=text_field,
            ids_field=ids_field,
            messages_field=messages_field,
            prompt_field=prompt_field,
            chat_template=chat_template,
            loss_on=loss_on,
            pad_id=pad_id,
            format=format,
            encoding=encoding,
            documents=documents,
            config=config,
            split=split,
            revision=revision,
            source_id=source_id,
            on_error=on_error,
            max_document_bytes=max_document_bytes,
            max_depth=max_depth,
            storage_options=storage_options,
        )
        options = StreamConfig(
            reading=reading,
            cleaning=Cleaning.of(clean, storage_options),
            tokenizer=tokenizer,
            vocab_size=vocab_size,
            eos=eos,
            add_bos=add_bos,
            add_eos=add_eos,
            allow_special=allow_special,
            reference_engine=reference_engine,
            validation_fraction=validation_fraction,
            validation_key=validation_key,
            window_tokens=window_tokens,
            open_files=open_files,
            shard=shard,
        )
        self._inputs = inputs = StreamInput(source, options)
        self.split: str = VALIDATION if inputs.config.held_out else inputs.files[0].split
        ids = inputs.converter.vocabulary
        self.vocab_size, self.eos_id, self.pad_id = ids.size, ids.eos_id, ids.pad_id

    @property
    def dropped(self) -> dict[str, int]:
        """What the first epoch has left out, by reason, up to the end of the window in use."""
        return dict(self._inputs.dropped)

    def decode(self, ids: Any) -> str:
        """The text of a row of ids, with special tokens spelled out."""
        if (tokenizer := self._inputs.converter.tokenizer) is None:
            raise TokenmillError("Decoding needs the stream's tokenizer=.")
        return tokenizer.decode(ids)

    def __repr__(self) -> str:
        files = self._inputs.files
        named = files[0].name if len(files) == 1 else f"{len(files):,} files"
        return f"<Stream of {named}, split {self.split!r}>"

    def make_sampler(
        self,
        config: RunConfig,
        schedule: BatchSchedule,
        earlier: EarlierStages,
        state: LoaderState | None,
    ) -> RowSampler:
        if earlier.step or not config.last:
            raise TokenmillError(
                "A stream cannot be one of several stages, since it cannot tell what is left of "
                "an epoch. Build a cache with tokenmill.build."
            )
        return StreamSampler(self._inputs, config, schedule, state)

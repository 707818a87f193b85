"""`Stream`: raw text as a loader's data, with no cache."""

from dataclasses import replace
from typing import Any, Literal

from tokenmill.errors import TokenmillError, whole_number
from tokenmill.load.supply import Data, Demand, Resumption, Supply
from tokenmill.prepare.build.config import DocumentConfig
from tokenmill.prepare.build.converter import Converter
from tokenmill.prepare.build.workload import VALIDATION
from tokenmill.prepare.cleaning.pipeline import Clean
from tokenmill.prepare.jobs.executors.base import Executor
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.prepare.sources.listing import list_sources, report_passed_over
from tokenmill.prepare.sources.records import ReadOptions
from tokenmill.storage.folder import StorageOptions
from tokenmill.stream.portions import Portions
from tokenmill.stream.source import Source
from tokenmill.stream.supply import StreamSupply


class Stream(Data):
    """Raw text that a `Loader` tokenizes as it goes, one window at a time.

    Batches are the same for any world size, and resume exactly. Rows are shuffled only within a
    window, every rank reads all the input, and there is no `loader[step]`.

    Args:
        source: Anything that `build` reads.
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
        vocab_size: int | None = None,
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
        on_error: Literal["stop", "skip"] = "stop",
        max_document_bytes: int = ReadOptions.max_document_bytes,
        max_depth: int = ReadOptions.max_depth,
        storage_options: StorageOptions = None,
    ) -> None:
        window_tokens = whole_number("window_tokens", window_tokens, least=1)
        open_files = whole_number("open_files", open_files, least=1)
        if not isinstance(shard, bool):
            raise TokenmillError(f"shard must be True or False, not {shard!r}.")
        converting = DocumentConfig.of(locals())
        options, cleaning = converting.reading, converting.cleaning
        if tokenizer is None and vocab_size is None:
            raise TokenmillError(
                "A stream cannot look ahead for the largest id. Pass vocab_size=, or tokenizer=."
            )
        held_out = bool(validation_fraction) and split == VALIDATION
        listing = list_sources(source, replace(options, split=None) if held_out else options)
        report_passed_over(listing)
        files = _one_split(listing.files, bool(validation_fraction))
        conversion = Converter.load(converting, [], Executor(), parallel=True)
        self._source: Source = Source(
            files=files,
            revision=listing.revision,
            source_id=source_id,
            options=options,
            cleaning=cleaning,
            portions=Portions(
                conversion=conversion,
                options=options,
                reference=reference_engine,
                skip=options.skip,
                held_out=held_out,
            ),
            window_tokens=window_tokens,
            open_files=open_files,
            shard=shard,
        )
        self.split: str = VALIDATION if held_out else files[0].split
        ids = conversion.vocabulary
        self.vocab_size, self.eos_id, self.pad_id = ids.size, ids.eos_id, ids.pad_id

    @property
    def dropped(self) -> dict[str, int]:
        """What the first epoch has left out, by reason, up to the end of the window in use."""
        return dict(self._source.dropped)

    def decode(self, ids: Any) -> str:
        """The text of a row of ids, with special tokens spelled out."""
        if (tokenizer := self._source.portions.conversion.tokenizer) is None:
            raise TokenmillError("Decoding needs the stream's tokenizer=.")
        return tokenizer.decode(ids)

    def __repr__(self) -> str:
        files = self._source.files
        named = files[0].name if len(files) == 1 else f"{len(files):,} files"
        return f"<Stream of {named}, split {self.split!r}>"

    def _supply(self, demand: Demand, resumption: Resumption | None) -> Supply:
        return StreamSupply(self._source, demand, resumption)


def _one_split(files: list[SourceFile], holds_out: bool) -> list[SourceFile]:
    splits = sorted({file.split for file in files})
    if holds_out and VALIDATION in splits:
        raise TokenmillError(
            "The source already has a validation split, which held-out documents would mix with. "
            "Leave out validation_fraction=, or name only the training files."
        )
    if len(splits) > 1 and "train" not in splits:
        raise TokenmillError(
            f"A stream reads one split, and the source has several: {', '.join(splits)}. "
            "Choose one with split=."
        )
    return files if len(splits) == 1 else [file for file in files if file.split == "train"]

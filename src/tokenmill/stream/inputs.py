"""A stream's config, and the files and tokenizer that it names."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tokenmill.cache.cache import Cache
from tokenmill.errors import TokenmillError, whole_number
from tokenmill.prepare.build.config import DocumentConfig
from tokenmill.prepare.build.converter import RecordConverter
from tokenmill.prepare.build.inputs import VALIDATION
from tokenmill.prepare.jobs.executors.base import usable_cores
from tokenmill.prepare.jobs.job import Job
from tokenmill.prepare.jobs.options import JobOptions
from tokenmill.prepare.sources.caches import names_caches
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.prepare.sources.listing import list_sources, report_passed_over
from tokenmill.prepare.sources.splits import one_split
from tokenmill.stream.fingerprint import fingerprint_of
from tokenmill.stream.frozen import StreamFingerprint, group_bytes

_THREADED_SOURCE_BYTES = 2**25
_THREADED_GROUP_BYTES = 2**18


@dataclass(frozen=True, kw_only=True)
class StreamConfig(DocumentConfig):
    """Every option of `Stream`."""

    window_tokens: int
    open_files: int
    shard: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("window_tokens", "open_files"):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least=1))
        if not isinstance(self.shard, bool):
            raise TokenmillError(f"shard must be True or False, not {self.shard!r}.")
        if self.tokenizer is None and self.vocab_size is None:
            raise TokenmillError(
                "A stream cannot look ahead for the largest id. Pass vocab_size=, or tokenizer=."
            )

    @property
    def held_out(self) -> bool:
        """Whether the stream gives the documents that `validation_fraction` holds out."""
        return bool(self.validation_fraction) and self.reading.split == VALIDATION


class StreamInput:
    """The listed files and the loaded tokenizer, which all loaders of one stream share."""

    def __init__(self, source: Any, config: StreamConfig) -> None:
        reading = replace(config.reading, split=None) if config.held_out else config.reading
        # With `ids_field`, an open cache is read as any iterable of ids is.
        if not (reading.ids and isinstance(source, Cache)) and names_caches(source, reading):
            raise TokenmillError(
                "The stream's source is a cache, which is tokenized already. Give it to the Loader "
                "itself. For another tokenizer, make a new cache of it with tokenmill.build."
            )
        listing = list_sources(source, reading)
        report_passed_over(listing)
        config.check_splits({file.split for file in listing.files})
        self.files, self._revision = one_split(listing.files), listing.revision
        job = Job(JobOptions(progress=False))
        converter = RecordConverter.load(config, [], job, parallel=True)
        self.converter = replace(converter, threads=_tokenizing_threads(self.files, config))
        self.config = replace(config, tokenizer=self.converter.tokenizer)  # which pickles
        self.dropped: dict[str, int] = {}  # as the latest loop has found
        self.engines_differ = False  # from then on, no thread uses the fast engine

    @cached_property
    def fingerprint(self) -> StreamFingerprint:
        """It reads from the files, so it waits until a state is saved or loaded."""
        config, ids = self.config, self.converter.vocabulary
        settings = self.converter.stored() | {  # the names are frozen
            "source_id": config.reading.source_id,
            "the tokenizer": f"{ids.size} ids ({ids.digest})",
            "each document's start": list(ids.before),
            "each document's end": list(ids.after),
            "split": VALIDATION if config.held_out else None,
            "window_tokens": config.window_tokens,
            "open_files": config.open_files,
            "shard": config.shard,
        }
        # What is not set is not stored, so a later release can add settings.
        return fingerprint_of(self.files, {k: v for k, v in settings.items() if v}, self._revision)


def _tokenizing_threads(files: Sequence[SourceFile], config: StreamConfig) -> int:
    """Two threads if the source is worth a second engine. More would wait for the parser."""
    is_text = not config.reading.ids and not config.reading.conversations
    is_large = sum(file.size for file in files) >= _THREADED_SOURCE_BYTES
    in_large_groups = group_bytes(config.window_tokens) >= _THREADED_GROUP_BYTES
    return min(2, usable_cores()) if is_text and is_large and in_large_groups else 1

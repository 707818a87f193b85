"""`dedup`: a cache without its duplicate documents and repeated spans."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Unpack

import numpy as np

from tokenmill.cache.cache import Cache, CacheSource, open_dataset, open_splits
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.documents import LOSS_MASK
from tokenmill.cache.joined import refuse_joined
from tokenmill.errors import TokenmillError, counted, warn, whole_number
from tokenmill.option_names import option, option_name
from tokenmill.prepare.dedup.passes import SHORTEST_PASSAGE, DedupPasses
from tokenmill.prepare.dedup.repeats import MOST_WIDTH
from tokenmill.prepare.dedup.reuse import needs_no_holding_out
from tokenmill.prepare.jobs.options import JobKeywords, JobOptions, job_function
from tokenmill.prepare.jobs.rewriting import rewrite
from tokenmill.prepare.sources.splits import split_word
from tokenmill.storage.folder import Location, StorageOptions
from tokenmill.storage.locations import open_folder

_SIZE = re.compile(r"(\d+\.?\d*) *(?:([kmgt])(i?))?b?", re.IGNORECASE)
_BLOCK_DOCUMENTS = 2**20
_MEMORY_FOR_A_WORKER = 125 * 10**6  # by default, no worker starts with less


@job_function
def dedup(
    cache: CacheSource,
    out: Location,
    *,
    min_span: int | None = None,
    against: CacheSource | None = None,
    against_splits: bool | None = None,
    split: str | None = None,
    attributes_dir: Location | None = None,
    where: str | None = None,
    allow_missing_attributes: bool = False,
    memory: int | str = "1GB",
    spill_dir: Location | None = None,
    overwrite: bool = False,
    shard_tokens: int | None = None,
    storage_options: StorageOptions = None,
    **job: Unpack[JobKeywords],
) -> Cache:
    """Write a cache without one split's duplicate documents, and return that split.

    The first copy stays, but training text gives way to the held-out splits, which are copied. A
    finished output is reused, and an unfinished one is continued.

    Text is compared as tokens, by 104 bits of hash. Among a trillion spans, the chance that any two
    different ones are taken for copies is one in 40 million. The hashes are not cryptographic, so
    that does not hold for text that is made to collide.

    Beyond `memory`, each process needs about 100 MB, and 8 to 12 bytes for each token of the
    document that it is cutting. With `min_span`, 15 trillion tokens need about 500 MB of `memory`
    for each worker. Give all the tasks of a job array the same `memory` and `workers`.

    Args:
        cache: The cache, view or union to read, as for `open_cache`. It is never changed.
        out: The new cache's folder or URL.
        min_span: Also cut out each span of at least this many tokens that has occurred before.
            Conversations, and other caches with a loss mask, refuse this.
        against: Evaluation caches. The documents and spans that occur in them are removed too.
            A path stands for all its splits. In Python, a `Cache` stands for its own.
        against_splits: The same, for the cache's other splits. By default this holds for `train`,
            with spans of at least 16 tokens. `against_splits=False` leaves held-out text in it.
        split: The split to clean. By default `train`, or the only one. In Python, a `Cache`
            gives its own.
        memory: What a machine's workers may use for sorting, in bytes or as "4GB". The rest spills.
        spill_dir: A local folder to spill to. By default `out`, or if that is a URL, the user's
            cache directory.
        attributes_dir: A folder with more of the cache's attributes, which are copied too.
        where: An SQL condition. Only the documents that meet it are read, in every split.
        allow_missing_attributes: Accept a union in which only some members have an attribute. The
            others' documents get null, so a condition on it leaves them all out.
        overwrite: Replace an output that differs or is damaged.
        shard_tokens: Tokens read for each shard. It changes no batch.
        storage_options: fsspec's options for all the caches.
        **job: `workers`, `executor`, `ray_address`, `share`, `shares` and `progress`.
    """
    options = JobOptions(overwrite=overwrite, **job)
    if min_span is not None:
        min_span = whole_number("min_span", min_span, least=1)
    if min_span and min_span > MOST_WIDTH:
        raise TokenmillError(
            f"{option_name('min_span')} can be at most {MOST_WIDTH:,} tokens, not {min_span:,}."
        )
    budget = _bytes(memory)
    processes = options.workers or min(options.processes, max(budget // _MEMORY_FOR_A_WORKER, 1))
    if options.executor == "local":
        options = replace(options, workers=processes)
    source = open_dataset(cache, split, storage_options, attributes_dir, where).without_erased
    evaluation = _evaluation_splits(against, source, storage_options)
    if against_splits and not source.other_splits():
        raise TokenmillError(
            f"The cache at {source.location} has no split but {source.split!r}. Leave out "
            f"{option('against_splits', True)}, or name an evaluation cache with "
            f"{option('against')}."
        )
    if min_span:
        _refuse_cutting_conversations(source)
        refuse_joined(source, option("min_span"))
    for each in evaluation:
        _check_short_text(each, source, min_span)
    named = evaluation + (_with_text(source.other_splits()) if against_splits else [])
    held_out = _held_out_splits(source) if against_splits is None else []
    folder, each_worker = open_folder(out, storage_options), budget // processes
    passes = DedupPasses(source, named, held_out, min_span, each_worker)
    if (
        held_out
        and not overwrite
        and needs_no_holding_out(
            folder, source.split, held_out, options, memory=each_worker, spill_dir=spill_dir
        )
    ):
        held_out = []  # so that the settings match, and it is reused
    settings = {
        "command": "dedup",
        "min_span": min_span,
        "against": [each.fingerprint for each in evaluation] or None,
        "against_splits": bool(against_splits) or None,
        "held_out_splits": [each.split for each in held_out] or None,
    }
    return rewrite(
        source,
        folder,
        passes,
        options,
        settings=settings,
        vocabulary=source.vocabulary,
        named_split=split is not None,
        allow_missing_attributes=allow_missing_attributes,
        also_read=evaluation,
        shard_tokens=shard_tokens,
        spill_dir=spill_dir,
    )


def _evaluation_splits(
    against: CacheSource | None,
    source: Dataset,
    storage_options: StorageOptions,
) -> list[Dataset]:
    splits = _with_text(open_splits(against, storage_options))
    digests = {part.vocabulary.digest for part in source.parts} - {None}
    for cache in splits:
        if digests and cache.vocabulary.digest not in {None, *digests}:
            raise TokenmillError(
                f"The cache at {cache.location} has another tokenizer, so its ids cannot be "
                f"compared. Build it with {option('tokenizer', text=repr(source.location))}."
            )
    # Spill files are numbered in this order, which a rerun must find again.
    return sorted(splits, key=lambda cache: cache.fingerprint)


def _held_out_splits(source: Dataset) -> list[Dataset]:
    """The splits whose text training must not hold. No other kind of split gives way to any."""
    if split_word(source.split) != "train":
        return []
    return _with_text(each for each in source.other_splits() if split_word(each.split) != "train")


def _with_text(splits: Iterable[Dataset]) -> list[Dataset]:
    return [each.without_erased for each in splits if each.without_erased.num_documents]


def _refuse_cutting_conversations(source: Dataset) -> None:
    builds = (settings for part in source.parts for settings in part.manifest.builds())
    if LOSS_MASK in source.columns or any("messages_field" in each for each in builds):
        raise TokenmillError(
            f"The cache at {source.location} holds conversations or a loss mask, and "
            f"{option('min_span')} would cut the headers, prompts and end tokens that its "
            "documents share. Leave it out to drop whole duplicates, and find similar ones with "
            "tokenmill.NearDuplicates."
        )


def _check_short_text(evaluation: Dataset, source: Dataset, min_span: int | None) -> None:
    """Warn of evaluation documents that are too short to be found inside others, or refuse them.

    Without `min_span` only whole documents are found, and half a usual one counts as short.
    """
    span = min_span or source.num_tokens // max(2 * source.num_documents, 1)
    short, passages, total = 0, 0, evaluation.num_documents
    around = len(evaluation.vocabulary.before) + len(evaluation.vocabulary.after)
    for start in range(0, total, _BLOCK_DOCUMENTS):
        bounds = evaluation.store.bounds(start, min(start + _BLOCK_DOCUMENTS, total))
        lengths = np.diff(bounds) - around
        short += int((lengths < span).sum())
        passages += int(((lengths < span) & (lengths >= SHORTEST_PASSAGE)).sum())
    than = f"the span of {span:,} tokens" if min_span else "half a usual training document"
    finding = (
        f"Of {counted(total, 'evaluation document')}, {short:,} are shorter than {than}, and are "
        f"found only where they are a whole document (in the {evaluation.split} split of "
        f"{evaluation.location}). To find them inside documents, use tokenmill.Contamination, or "
        "`tokenmill annotate CACHE contamination SETS`."
    )
    if min_span and passages > total // 2:  # the search would miss most of what it is for
        raise TokenmillError(f"{finding} Or lower {option('min_span')}.")
    if short > (0 if min_span else total // 2):
        warn(finding)


def _bytes(memory: int | str) -> int:
    if not isinstance(memory, str):
        return whole_number("memory", memory, least=1)
    if not (match := _SIZE.fullmatch(memory.strip())):
        raise TokenmillError(
            f"{option_name('memory')} must be a size such as 500MB or 4GB, not {memory!r}."
        )
    number, prefix, binary = match.groups()
    power = " kmgt".index((prefix or " ").lower())
    return int(float(number) * (1024 if binary else 1000) ** power)

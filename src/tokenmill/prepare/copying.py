"""`copy_cache`: a view or a union, written out as a cache of its own."""

from collections.abc import Mapping
from typing import Any, Unpack

from tokenmill.cache.cache import Cache, CacheSource, open_dataset
from tokenmill.cache.stored.commits import CommitRecord
from tokenmill.prepare.jobs.options import JobKeywords, JobOptions, job_function
from tokenmill.prepare.jobs.rewriting import RewriteJob, copies, rewrite
from tokenmill.storage.folder import Location, StorageOptions
from tokenmill.storage.locations import open_folder


@job_function
def copy_cache(
    cache: CacheSource,
    out: Location,
    *,
    split: str | None = None,
    attributes_dir: Location | None = None,
    where: str | None = None,
    allow_missing_attributes: bool = False,
    overwrite: bool = False,
    shard_tokens: int | None = None,
    storage_options: StorageOptions = None,
    **job: Unpack[JobKeywords],
) -> Cache | Any:  # `Any` stands for None, as in `build`
    """Write a view or a union as a cache of its own, with its attributes, and return it.

    The cache's other splits are copied too, and the view's conditions hold in them.

    A union keeps its line ends if every member has them. If two members have a source file of the
    same name, the later one's origins get a folder such as `member-2/`.

    Args:
        cache: A cache, a view or a union, or whatever `open_cache` takes.
        out: The new cache's folder or URL.
        split: The split that must be copied. By default `train`, or the only one. If you name it,
            any other that the conditions cannot be applied to is left out, and is no error. In
            Python, this split is returned.
        attributes_dir: A folder with more of the cache's attributes, which are copied too.
        where: An SQL condition. Only the documents that meet it are copied, in every split.
        allow_missing_attributes: Accept a union in which only some members have an attribute. The
            others' documents get null, so a condition on it leaves them all out.
        overwrite: Replace an output that differs or is damaged.
        shard_tokens: Tokens in each shard. It changes no batch.
        storage_options: fsspec's options for both caches.
        **job: `workers`, `executor`, `ray_address`, `share`, `shares` and `progress`.
    """
    options = JobOptions(overwrite=overwrite, **job)
    source = open_dataset(cache, split, storage_options, attributes_dir, where).without_erased

    def work(rewriting: RewriteJob) -> tuple[list[CommitRecord], Mapping[str, int]]:
        commits = rewriting.write("Copying", copies([source, *rewriting.other_splits]))
        return commits, {}

    return rewrite(
        source,
        open_folder(out, storage_options),
        work,
        options,
        settings={"command": "copy"},
        vocabulary=source.vocabulary,
        named_split=split is not None,
        allow_missing_attributes=allow_missing_attributes,
        shard_tokens=shard_tokens,
        spills=False,
    )

"""`copy_cache`: a view, written out as a cache of its own."""

from collections.abc import Mapping
from typing import Literal

from tokenmill.cache.cache import Cache, open_dataset
from tokenmill.cache.commits import CommitRecord
from tokenmill.errors import check_types
from tokenmill.prepare.jobs.options import JobOptions
from tokenmill.prepare.jobs.rewriting import RewriteJob, copies, rewrite
from tokenmill.prepare.keywords import from_keywords
from tokenmill.storage.folder import Location, StorageOptions
from tokenmill.storage.locations import open_folder


def copy_cache(
    cache: Cache | Location,
    out: Location,
    *,
    split: str | None = None,
    attributes_dir: Location | None = None,
    where: str | None = None,
    overwrite: bool = False,
    shard_tokens: int | None = None,
    workers: int | None = None,
    executor: Literal["local", "ray"] = "local",
    ray_address: str | None = None,
    storage_options: StorageOptions = None,
    progress: bool = True,
) -> Cache:
    """Write a view as a cache of its own, with its attributes, and return it.

    The cache's other splits are copied too, and the view's conditions hold in them.

    Args:
        cache: A view or a cache, or a cache's folder or URL.
        out: The new cache's folder or URL.
        split: The split to return. By default `train`, or the only one. If you name it, any other
            that the view cannot be applied to is left out, and is no error.
        attributes_dir: A folder with more of the cache's attributes, which are copied too.
        where: An SQL condition. Only the documents that meet it are copied, in every split.
        overwrite: Replace an output that differs or is damaged.
        shard_tokens: Tokens in each shard. It changes no batch.
        workers: How many processes to use. By default, one for each usable core.
        executor: Run on this machine, or on Ray.
        ray_address: The Ray cluster, as for `build`.
        storage_options: fsspec's options for both caches.
        progress: Show progress on standard error.
    """
    check_types(copy_cache, locals())
    options = from_keywords(JobOptions, locals())
    source = open_dataset(cache, split, storage_options, attributes_dir, where)

    def work(job: RewriteJob) -> tuple[list[CommitRecord], Mapping[str, int]]:
        commits = job.write("Copying", copies([source, *job.other_splits]))
        return commits, source.manifest.dropped

    return rewrite(
        source,
        open_folder(out, storage_options),
        work,
        options,
        settings={"command": "copy"},
        vocabulary=source.vocabulary,
        named_split=split is not None,
        shard_tokens=shard_tokens,
        spills=False,
    )

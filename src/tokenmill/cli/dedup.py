"""`tokenmill dedup`."""

from typing import Annotated, Any

from tokenmill.cli import options
from tokenmill.cli.options import flag, switch


def command(
    cache: options.CachePath,
    out: options.Out,
    min_span: Annotated[
        int | None, flag("Also cut out repeated spans of N tokens or more.", "N")
    ] = None,
    against: Annotated[
        list[str] | None, flag("Also remove what occurs in this cache. May be repeated.", "CACHE")
    ] = None,
    against_splits: Annotated[
        bool, switch("--against-splits", "Also remove what occurs in the other splits.")
    ] = False,
    split: Annotated[str | None, flag("The split to clean. [default: train]", "NAME")] = None,
    memory: Annotated[str, flag("Memory for sorting, over all workers.", "SIZE")] = "1GB",
    spill_dir: options.SpillDir = None,
    overwrite: options.Overwrite = False,
    shard_tokens: options.ShardTokens = None,
    workers: options.Workers = None,
    executor: options.Executor = "local",
    ray_address: options.RayAddress = None,
    share: options.Share = None,
    shares: options.Shares = None,
    storage_options: options.StorageOptions = None,
    progress: options.ShowProgress = True,
) -> None:
    """Copy a cache without its repeated text.

    Duplicate documents go, and with --min-span repeated spans too. The first copy stays, and other
    splits are not changed. Run it again to go on after an interruption.

    \b
    Examples:
      tokenmill dedup caches/web --out caches/unique --min-span 50
      tokenmill dedup caches/web --out caches/clean --against caches/eval
    """
    arguments: dict[str, Any] = dict(locals())
    from tokenmill.cli.output import print_summary
    from tokenmill.prepare.dedup.dedup import dedup

    print_summary(dedup(**arguments))

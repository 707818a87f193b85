"""`tokenmill reorder`."""

from typing import Annotated, Any, Literal

from tokenmill.cli import options
from tokenmill.cli.options import flag, switch


def command(
    cache: options.CachePath,
    out: options.Out,
    by: Annotated[
        Literal["random", "length", "characters", "unigram", "count"],
        flag("The key. unigram is the mean log-probability of the tokens; count needs a token."),
    ],
    descending: Annotated[bool, switch("--descending", "Put the largest key first.")] = False,
    seed: Annotated[int | None, flag("For --by random. [default: 0]", "N")] = None,
    token: Annotated[str | None, flag("The token for --by count.", "TEXT")] = None,
    token_id: Annotated[int | None, flag("The same, by its id.", "N")] = None,
    seq_len: Annotated[
        int | None, flag("First cut the stream into rows of N tokens, and order those.", "N")
    ] = None,
    split: Annotated[str | None, flag("The split to sort. [default: train]", "NAME")] = None,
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
    """Copy a cache in another order.

    A loader with shuffle=False reads the result as a curriculum. Run it again to go on after an
    interruption.

    \b
    Examples:
      tokenmill reorder caches/web --out caches/short-first --by length
      tokenmill reorder caches/web --out caches/rows --seq-len 128 --by unigram
    """
    arguments: dict[str, Any] = dict(locals())
    from tokenmill.cli.output import print_summary
    from tokenmill.prepare.reorder.reorder import reorder

    print_summary(reorder(**arguments))

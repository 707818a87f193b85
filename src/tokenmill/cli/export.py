"""`tokenmill export`."""

from typing import Annotated, Any, Literal

from tokenmill.cli import options
from tokenmill.cli.options import flag, switch
from tokenmill.errors import printable


def command(
    cache: options.CachePath,
    out: Annotated[
        str, flag("A folder for every split, a file for one, or Megatron's prefix.", "PATH")
    ],
    format: Annotated[
        Literal["megatron", "raw", "llmc", "datatrove", "parquet"],
        flag("The tool to write for. `raw` is nanoGPT's and OLMo's."),
    ],
    split: Annotated[str | None, flag("The one split to write.", "NAME")] = None,
    dtype: Annotated[
        Literal["uint16", "uint32", "int32", "int64"] | None,
        flag("The type of the ids. [default: the format's narrowest that fits]"),
    ] = None,
    eos_id: Annotated[int | None, flag("The end token, for a cache that names none.", "ID")] = None,
    add_eos: Annotated[bool | None, flag("Add the end token to documents that lack it.")] = None,
    line_ends: Annotated[
        bool, switch("--line-ends", "Make each line one of Megatron's sequences.")
    ] = False,
    seq_len: Annotated[
        int | None, flag("Write packed rows of this length to Parquet.", "N")
    ] = None,
    packing: Annotated[
        Literal["concat", "best_fit", "split", "truncate"], flag("How those rows are filled.")
    ] = "concat",
    shuffle: Annotated[bool, switch("--shuffle", "Write those rows in a shuffled order.")] = False,
    seed: Annotated[int, flag("Decides that order.", "N")] = 0,
    file_tokens: Annotated[
        int | None, flag("About how many tokens go in each file. [default: by the format]", "N")
    ] = None,
    overwrite: Annotated[
        bool, switch("--overwrite", "Replace the files of an earlier export.")
    ] = False,
    workers: options.Workers = None,
    executor: options.Executor = "local",
    ray_address: options.RayAddress = None,
    share: options.Share = None,
    shares: options.Shares = None,
    storage_options: options.StorageOptions = None,
    progress: options.ShowProgress = True,
) -> None:
    """Write a cache in another tool's format.

    The files appear once all are whole, and are listed on standard output. Run it again to
    go on after an interruption.

    \b
    Examples:
      tokenmill export caches/web --format megatron --out web_text_document
      tokenmill export caches/web --format parquet --out rows --seq-len 2048
    """
    arguments: dict[str, Any] = dict(locals())
    from tokenmill.cli.output import share_done
    from tokenmill.convert.exporting import export_tokens

    paths = export_tokens(**arguments)
    print(
        share_done(share, shares, "export")
        if paths is None
        else printable("\n".join(map(str, paths)))
    )

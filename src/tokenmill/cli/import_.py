"""`tokenmill import`."""

from typing import Annotated, Any, Literal

from tokenmill.cli import options
from tokenmill.cli.options import flag, switch


def command(
    source: options.Sources,
    out: options.Out,
    format: Annotated[
        Literal["megatron", "mistral", "raw", "llmc", "datatrove", "parquet"],
        flag("The tool that wrote the files. `raw` is nanoGPT's and OLMo's."),
    ],
    tokenizer: Annotated[
        str | None, flag("The one that made the ids. Decoding and masking need it.", "NAME")
    ] = None,
    eos_id: Annotated[
        int | None, flag("The end token, if there is no tokenizer or it names another.", "ID")
    ] = None,
    vocab_size: Annotated[
        int | None, flag("With no tokenizer. [default: the largest id plus one]", "N")
    ] = None,
    add_eos: Annotated[
        bool, switch("--add-eos", "Add the end token to each document that lacks it.")
    ] = False,
    dtype: Annotated[
        Literal["uint16", "uint32", "int32", "int64"] | None,
        flag("The type of a raw file's ids. [default: by the vocabulary]"),
    ] = None,
    documents: Annotated[
        Literal["eos", "file"], flag("What ends a document in raw and llm.c files.")
    ] = "eos",
    line_ends: Annotated[
        bool, switch("--line-ends", "Keep the ends of Megatron's sequences as line ends.")
    ] = False,
    ids_field: Annotated[str, flag("The Parquet column with the ids.", "FIELD")] = "input_ids",
    split: Annotated[
        str | None, flag("The one split to read, or `all` to train on every file.", "NAME")
    ] = None,
    max_document_tokens: Annotated[int, flag("A longer document is refused.", "N")] = 2**27,
    shard_tokens: Annotated[int, flag("Tokens in each shard.", "N")] = 2**26,
    overwrite: options.Overwrite = False,
    workers: options.Workers = None,
    executor: options.Executor = "local",
    ray_address: options.RayAddress = None,
    share: options.Share = None,
    shares: options.Shares = None,
    storage_options: options.StorageOptions = None,
    progress: options.ShowProgress = True,
) -> None:
    """Make a cache of another tool's token files.

    Run it again to go on after an interruption. A finished cache of the same input is reused.

    \b
    Examples:
      tokenmill import web_text_document --format megatron --out caches/web
      tokenmill import nanogpt --format raw --eos-id 50256 --out caches/owt
    """
    arguments: dict[str, Any] = dict(locals())
    from tokenmill.cli.output import print_summary
    from tokenmill.convert.importing import import_tokens

    print_summary(import_tokens(**arguments), share, shares)

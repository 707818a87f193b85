"""`tokenmill build`."""

from typing import Annotated, Any

from tokenmill.cli import options
from tokenmill.cli.options import flag, switch


def command(
    source: options.Sources,
    out: options.Out,
    tokenizer: Annotated[
        str | None, flag("A Hub name, a folder, a tokenizer's file, or `bytes`.", "NAME")
    ] = None,
    text_field: options.TextField = "text",
    ids_field: Annotated[str | None, flag("The field that holds ready-made ids.", "FIELD")] = None,
    vocab_size: Annotated[int | None, flag("For ready-made ids with no tokenizer.", "N")] = None,
    format: options.Format = None,
    encoding: options.Encoding = "utf-8",
    documents: options.Documents = "file",
    config: options.Config = None,
    split: options.Split = None,
    revision: options.Revision = None,
    clean: options.Clean = None,
    eos: Annotated[str | None, flag("The end token, if the tokenizer names none.", "TOKEN")] = None,
    add_bos: Annotated[
        bool | None, flag("Start each document with BOS. [default: as the tokenizer does]")
    ] = None,
    add_eos: Annotated[
        bool | None, flag("End each document with the end token. [default: on]")
    ] = None,
    allow_special: Annotated[
        bool, switch("--allow-special", "Let text that spells a special token become it.")
    ] = False,
    reference_engine: Annotated[
        bool, switch("--reference-engine", "Use only the tokenizer's own library.")
    ] = False,
    line_ends: Annotated[
        bool, switch("--line-ends", "Also store where lines end, for sentence pairs.")
    ] = False,
    validation_fraction: Annotated[float, flag("The share of documents to hold out.", "X")] = 0.0,
    max_documents: Annotated[int | None, flag("Keep only the first N documents.", "N")] = None,
    max_tokens: Annotated[
        int | None, flag("Keep the first documents that fit in N tokens.", "N")
    ] = None,
    on_error: options.OnError = "stop",
    max_document_bytes: options.MaxDocumentBytes = 128 * 2**20,
    max_depth: options.MaxDepth = 128,
    overwrite: options.Overwrite = False,
    shard_bytes: Annotated[
        int | None, flag("Bytes of input for each shard. [default: by the corpus's size]", "N")
    ] = None,
    workers: options.Workers = None,
    executor: options.Executor = "local",
    ray_address: options.RayAddress = None,
    share: options.Share = None,
    shares: options.Shares = None,
    storage_options: options.StorageOptions = None,
    progress: options.ShowProgress = True,
) -> None:
    """Tokenize sources into a cache.

    Run it again to go on after an interruption. A finished cache of the same input is reused.

    \b
    Examples:
      tokenmill build data --out caches/web --tokenizer openai-community/gpt2
      tokenmill build 'data/*.jsonl.gz' --out caches/web --tokenizer bytes \\
          --clean min-length:200 --validation-fraction 0.001
    """
    arguments: dict[str, Any] = locals() | {"source": tuple(source)}
    from tokenmill.cli.output import print_summary
    from tokenmill.prepare.build.build import build

    print_summary(build(**arguments), share, shares)

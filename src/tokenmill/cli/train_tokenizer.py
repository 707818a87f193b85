"""`tokenmill train-tokenizer`."""

from typing import Annotated, Any, Literal

from typer import Option

from tokenmill.cli import options
from tokenmill.cli.options import flag, switch


def command(
    source: options.Sources,
    out: Annotated[str, Option("--out", metavar="FOLDER", help="The folder to write.")],
    model: Annotated[
        Literal["byte-bpe", "sentencepiece-bpe", "unigram", "wordpiece", "word"],
        flag("The kind of tokenizer."),
    ] = "byte-bpe",
    vocab_size: Annotated[int, flag("The number of ids, with the special tokens.", "N")] = 32_768,
    normalize: Annotated[
        list[str] | None,
        flag(
            "Any of quotes, nfkc, lowercase, strip-accents, collapse-spaces and ascii, with "
            "commas between them. They become part of the tokenizer.",
            "NAMES",
        ),
    ] = None,
    special_token: Annotated[
        list[str] | None,
        flag(
            "Respell the token of a role (bos, eos, pad, cls, sep, mask, unk), or add one. "
            "May be repeated.",
            "[ROLE=]TOKEN",
        ),
    ] = None,
    template: Annotated[
        Literal["none", "bos", "sep", "cls-sep"] | None,
        flag("What goes around a text. [default: cls-sep for wordpiece, else none]"),
    ] = None,
    sample_bytes: Annotated[int, flag("How much text to sample.", "N")] = 100_000_000,
    seed: Annotated[int, flag("Chooses the sample.", "N")] = 0,
    clean: options.Clean = None,
    text_field: options.TextField = "text",
    format: options.Format = None,
    encoding: options.Encoding = "utf-8",
    documents: options.Documents = "file",
    config: options.Config = None,
    split: options.Split = None,
    revision: options.Revision = None,
    on_error: options.OnError = "stop",
    max_document_bytes: options.MaxDocumentBytes = 128 * 2**20,
    max_depth: options.MaxDepth = 128,
    overwrite: Annotated[
        bool, switch("--overwrite", "Replace a tokenizer that is in the folder.")
    ] = False,
    storage_options: options.StorageOptions = None,
    progress: options.ShowProgress = True,
) -> None:
    """Train a tokenizer on a sample of the sources.

    The folder loads in `build` and in transformers' AutoTokenizer.

    \b
    Examples:
      tokenmill train-tokenizer data --out tokenizers/web --vocab-size 50000
      tokenmill train-tokenizer data --out tokenizers/bert --model wordpiece \\
          --normalize nfkc,lowercase,strip-accents
    """
    arguments: dict[str, Any] = locals() | {"source": tuple(source)}
    from tokenmill.errors import printable
    from tokenmill.prepare.tokenizer_training.training import train_tokenizer

    report = train_tokenizer(**arguments)
    print(printable(f"{report.folder}: {model}, {report.vocab_size:,} ids"))
    print(f"  trained on {report.documents:,} documents")
    print(
        f"  on {report.held_out_documents:,} held out: {report.tokens_per_character:.4f} tokens a "
        f"character, {report.unknown_share:.3%} of them unknown"
    )
    for reason, count in report.dropped.items():
        print(printable(f"  dropped {count:,}: {reason}"))

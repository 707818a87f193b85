"""The commands that make something. Each has its function's keywords as flags."""

from typing import Any

import tokenmill
from tokenmill.cli.flags import flags_of
from tokenmill.errors import printable


@flags_of("build")
def build(**keywords: Any) -> None:
    """Tokenize files or a cache into a new cache.

    Run it again to go on after an interruption. A finished cache of the same input is reused.

    \b
    Examples:
      tokenmill build data --out caches/web --tokenizer openai-community/gpt2
      tokenmill build 'data/*.jsonl.gz' --out caches/web --tokenizer bytes \\
          --clean min-length:200 --validation-fraction 0.001
      tokenmill build caches/web --out caches/llama --tokenizer tokenizers/llama
    """
    print_summary(tokenmill.build(**keywords), keywords)


@flags_of("copy_cache")
def copy(**keywords: Any) -> None:
    """Write the documents that meet a condition as a cache.

    The condition holds in every split, and the documents keep their attributes.

    \b
    Examples:
      tokenmill copy caches/web --out caches/long --where 'tokens > 4096'
      tokenmill copy caches/october caches/november --out caches/autumn
    """
    print_summary(tokenmill.copy_cache(**keywords), keywords)


@flags_of("dedup")
def dedup(**keywords: Any) -> None:
    """Copy a cache without its repeated text.

    Duplicate documents go, and with --min-span repeated spans too. The first copy stays, unless a
    held-out split has one. Run it again to go on after an interruption.

    \b
    Examples:
      tokenmill dedup caches/web --out caches/unique --min-span 50
      tokenmill dedup caches/web --out caches/clean --against caches/eval
    """
    print_summary(tokenmill.dedup(**keywords), keywords)


@flags_of("reorder", unlisted=("share", "shares"))
def reorder(**keywords: Any) -> None:
    """Copy a cache in another order, or join its groups.

    A run that does not shuffle reads the result as a curriculum. Run it again to go on after an
    interruption.

    \b
    Examples:
      tokenmill reorder caches/web --out caches/short-first --by length
      tokenmill reorder caches/web --out caches/rows --seq-len 128 --by unigram
      tokenmill reorder caches/web --out caches/best-last --by "score NULLS FIRST"
      tokenmill reorder caches/code --out caches/repos --by repo,path --join repo
    """
    print_summary(tokenmill.reorder(**keywords), keywords)


@flags_of("import_tokens")
def import_(**keywords: Any) -> None:
    """Make a cache of another tool's token files.

    Run it again to go on after an interruption. A finished cache of the same input is reused.

    \b
    Examples:
      tokenmill import web_text_document --format megatron --out caches/web
      tokenmill import nanogpt --format raw --eos-id 50256 --out caches/owt
    """
    print_summary(tokenmill.import_tokens(**keywords), keywords)


@flags_of("relocate_tokens")
def relocate(**keywords: Any) -> None:
    """Say where the files of a cache in place have moved.

    \b
    Example:
      tokenmill relocate caches/old --to archive/tokens
    """
    tokenmill.relocate_tokens(**keywords)
    print(printable(f"The cache now reads its tokens from {keywords['to']}."))


@flags_of("attach_tokenizer")
def attach_tokenizer(**keywords: Any) -> None:
    """Give a tokenizer to a cache that holds only ids.

    \b
    Example:
      tokenmill attach-tokenizer caches/old --tokenizer openai-community/gpt2
    """
    tokenmill.attach_tokenizer(**keywords)
    print("The tokenizer is attached.")


@flags_of("export_tokens")
def export(**keywords: Any) -> None:
    """Write a cache in another tool's format.

    The files appear once all are whole, and are listed on standard output. Run it again to
    go on after an interruption.

    \b
    Examples:
      tokenmill export caches/web --format megatron --out web_text_document
      tokenmill export caches/web --format parquet --out rows --seq-len 2048
    """
    paths = tokenmill.export_tokens(**keywords)
    if paths is None:
        print(share_done(keywords, "export"))
    else:
        print(printable("\n".join(map(str, paths))))


@flags_of("train_tokenizer")
def train_tokenizer(**keywords: Any) -> None:
    """Train a tokenizer on a sample of the sources.

    Give the folder to build as its --tokenizer. The transformers library loads it too.

    \b
    Examples:
      tokenmill train-tokenizer data --out tokenizers/web --vocab-size 50000
      tokenmill train-tokenizer data --out tokenizers/bert --model wordpiece \\
          --normalize nfkc,lowercase,strip-accents
    """
    report, model = tokenmill.train_tokenizer(**keywords), keywords["model"]
    print(printable(f"{report.folder}: {model}, {report.vocab_size:,} ids"))
    print(f"  trained on {report.documents:,} documents")
    print(
        f"  on {report.held_out_documents:,} held out: {report.tokens_per_character:.4f} tokens a "
        f"character, {report.unknown_share:.3%} of them unknown"
    )
    for reason, count in report.dropped.items():
        print(printable(f"  dropped {count:,}: {reason}"))


@flags_of("train_classifier")
def train_classifier(**keywords: Any) -> None:
    """Train a linear model over a cache's token ids.

    It learns an expression of the attributes: true or false, a number, or a class. To score
    documents, give its folder to the annotator named classifier.

    \b
    Examples:
      tokenmill train-classifier caches/web --expression 'edu >= 3' --out edu
      tokenmill train-classifier caches/web --expression topic --out topics
    """
    report = tokenmill.train_classifier(**keywords)
    print(printable(f"{report.folder}: the model {report.digest}"))
    print(f"  trained on {report.documents:,} documents")
    figures = {"AUC": report.auc, "accuracy": report.accuracy}
    figures |= {"correlation": report.correlation, "RMSE": report.rmse}
    found = ", ".join(f"{name} {each:.4g}" for name, each in figures.items() if each is not None)
    print(f"  on {report.held_out_documents:,} held out: {found}")
    for reason, count in report.left_out.items():
        print(f"  left out {count:,}: {reason}")


def print_summary(cache: "tokenmill.Cache | None", keywords: dict[str, Any]) -> None:
    """Print what a job made. A task of a job array that is not the last has no cache yet."""
    from tokenmill.cache.cache import open_dataset
    from tokenmill.cache.dataset import Dataset
    from tokenmill.cache.summary import summarize

    if cache is None:
        print(share_done(keywords, "cache"))
        return
    for part in open_dataset(cache).parts:
        print(summarize(part.location, part.manifest))
        if names := Dataset.of(part).attributes.stored_names:
            print(printable(f"  attributes: {', '.join(names)}"))


def share_done(keywords: dict[str, Any], what: str) -> str:
    """What a task of a job array prints if other tasks are still at work."""
    share, shares = keywords["share"], keywords["shares"]
    return f"Share {share} is done. The last of the {shares} shares finishes the {what}."

"""`train_tokenizer`: from a source to a tokenizer's folder."""

import os
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec

from tokenmill.errors import TokenmillError, checks_keywords, counted, one_of, warn, whole_number
from tokenmill.option_names import option
from tokenmill.prepare.cleaning.pipeline import Clean, Cleaning
from tokenmill.prepare.sources.listing import list_sources, report_passed_over
from tokenmill.prepare.sources.records import ReadOptions
from tokenmill.prepare.sources.splits import one_split
from tokenmill.prepare.tokenizer_training import trainers
from tokenmill.prepare.tokenizer_training.sampling import read_texts, sample_texts
from tokenmill.storage.folder import StorageOptions
from tokenmill.storage.local import atomic_write
from tokenmill.tokenization.backends.huggingface import FILE
from tokenmill.tokenization.encoder import Encoder
from tokenmill.tokenization.loading import load_tokenizer
from tokenmill.tokenization.special_tokens import ROLES
from tokenmill.tokenization.transformers_config import CONFIG_FILE

_HELD_OUT_EVERY = 20


@dataclass(frozen=True, kw_only=True)
class TrainingReport:
    """What `train_tokenizer` made. The last two figures are from held-out text."""

    folder: Path
    vocab_size: int
    documents: int  # trained on
    held_out_documents: int
    dropped: dict[str, int]  # records of the source, by reason
    tokens_per_character: float
    unknown_share: float  # of the tokens


@checks_keywords
def train_tokenizer(
    source: Any,
    out: str | os.PathLike[str],
    *,
    model: Literal["byte-bpe", "sentencepiece-bpe", "unigram", "wordpiece", "word"] = "byte-bpe",
    vocab_size: int = 32_768,
    pre_tokenizer: Literal["bert", "whitespace"] | None = None,
    normalize: str | Sequence[str] | None = None,
    special_token: Mapping[str, str] | str | Sequence[str] | None = None,
    template: Literal["none", "bos", "sep", "cls-sep"] | None = None,
    sample_bytes: int = 100_000_000,
    seed: int = 0,
    clean: Clean = None,
    text_field: str = "text",
    format: str | None = None,
    encoding: str = "utf-8",
    documents: Literal["file", "line", "paragraph"] = "file",
    config: str | None = None,
    split: str | None = None,
    revision: str | None = None,
    on_error: Literal["stop", "skip"] = "stop",
    max_document_bytes: int = ReadOptions.max_document_bytes,
    max_depth: int = ReadOptions.max_depth,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
    progress: bool = True,
) -> TrainingReport:
    """Train a tokenizer on a sample of a source. `build` and `AutoTokenizer` load the folder.

    The sample is the distinct documents with the lowest seeded hashes, each cut to 100,000
    characters, so it does not depend on their order or format. One sampled document in 20 is held
    out, to measure the tokens for each character and the share of unknown tokens.

    Args:
        source: Anything that `build` reads.
        out: A local folder.
        model: The kind of tokenizer.
        vocab_size: The number of ids, with the special tokens.
        pre_tokenizer: How `wordpiece` and `word` cut text into words. `bert` makes a word of each
            punctuation mark, and `whitespace` of each run of them. By default `bert` for
            `wordpiece`, and `whitespace` for `word`.
        normalize: What the tokenizer does to text first: any of `quotes`, `nfkc`, `lowercase`,
            `strip-accents`, `collapse-spaces` and `ascii`, which always run in that order.
        special_token: `ROLE=TOKEN` respells one of `<bos>`, `<eos>`, `<pad>`, `<cls>`, `<sep>`,
            `<mask>` and `<unk>`. Any other string adds a special token.
        template: What goes around a text. By default `cls-sep` for `wordpiece`, and else `none`.
        sample_bytes: How much text to sample. It bounds the memory and the training time.
        seed: Chooses the sample.
        split: The split to train on, or `"all"` for every file. By default `train`, or the only
            one.
        overwrite: Replace a tokenizer that is in `out`.

    The other options are those of `build`.
    """
    one_of("model", model, trainers.MODELS)
    if pre_tokenizer is not None:
        one_of("pre_tokenizer", pre_tokenizer, trainers.PRE_TOKENIZERS)
        if model not in ("wordpiece", "word"):
            raise TokenmillError(
                f"{option('pre_tokenizer')} is for {option('model', 'wordpiece')} or word, since "
                f"{model} keeps spaces."
            )
    template = template or ("cls-sep" if model == "wordpiece" else "none")
    one_of("template", template, trainers.TEMPLATES)
    names = [name.strip() for item in _listed(normalize) for name in str(item).split(",")]
    chosen = [one_of("normalize", name, trainers.NORMALIZERS) for name in names]
    roles, specials = _special_tokens(special_token)
    vocab_size = whole_number("vocab_size", vocab_size, least=len(specials) + 1)
    sample_bytes = whole_number("sample_bytes", sample_bytes, least=1)
    seed = whole_number("seed", seed, least=0)
    cleaning = Cleaning.of(clean, storage_options)
    options = ReadOptions(
        text_field=text_field,
        format=format,
        encoding=encoding,
        documents=documents,
        config=config,
        split=split,
        revision=revision,
        on_error=on_error,
        max_document_bytes=max_document_bytes,
        max_depth=max_depth,
        storage_options=storage_options,
        whole_records=cleaning.reads_fields,
    )
    if cleaning.cutoff:
        raise TokenmillError(
            f"{cleaning.cutoff.identity} needs a tokenizer. Pass it to the build, or name one to "
            f"count with: {cleaning.cutoff.identity}:TOKENIZER."
        )
    trainers.trainer_library()
    folder = _free_folder(out, overwrite=overwrite)

    listing = list_sources(source, options)
    report_passed_over(listing)
    files = one_split(listing.files)
    dropped: Counter[str] = Counter()
    if progress:
        print(f"Sampling from {counted(len(files), 'file')}", file=sys.stderr)
    texts = sample_texts(
        read_texts(files, options, cleaning, dropped), size=sample_bytes, seed=seed
    )
    if len(texts) < 2:
        raise TokenmillError(
            f"Training needs at least 2 different documents, and the source gave {len(texts)} "
            f"(dropped: {dict(dropped)}). To cut up a text file, pass "
            f"{option('documents', 'paragraph')}."
        )
    held_out = texts[::_HELD_OUT_EVERY]
    del texts[::_HELD_OUT_EVERY]

    if progress:
        print(f"Training on {len(texts):,} documents", file=sys.stderr)
    trained = trainers.train(
        texts,
        model=model,
        vocab_size=vocab_size,
        pre_tokenizer=pre_tokenizer,
        normalize=chosen,
        roles=roles,
        specials=specials,
        template=template,
        progress=progress and sys.stderr.isatty(),
    )
    _save(folder, trained, roles)
    return _report(folder, vocab_size, len(texts), held_out, dropped)


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple | set) else [value]


def _special_tokens(given: Any) -> tuple[dict[str, str], list[str]]:
    """Each role's token, and all special tokens in the order of their ids."""
    if isinstance(given, Mapping):
        given = [f"{one_of('A role', role, ROLES)}={token}" for role, token in given.items()]
    roles, extra = {role: f"<{role}>" for role in ROLES}, []
    for item in map(str, _listed(given)):
        role, equals, token = item.partition("=")
        if equals and role in roles:
            roles[role] = token
        else:
            extra.append(token := item)
        if len(token) < 2 or token.split() != [token]:
            raise TokenmillError(
                f"A special token needs two or more characters and no spaces, unlike {token!r}."
            )
    return roles, list(dict.fromkeys([*roles.values(), *extra]))


def _free_folder(out: str | os.PathLike[str], *, overwrite: bool) -> Path:
    if "://" in os.fspath(out):
        raise TokenmillError("A tokenizer is written to a local folder. Copy it from there.")
    folder = Path(out).expanduser()
    if any(path.exists() and not path.is_dir() for path in (folder, *folder.parents)):
        raise TokenmillError(
            f"{option('out')} must be a folder, and {folder} is a file or lies below one."
        )
    if (folder / FILE).exists() and not overwrite:
        raise TokenmillError(
            f"{folder} already holds a tokenizer. Pass {option('overwrite', True)} to replace it."
        )
    return folder


def _save(folder: Path, trained: bytes, roles: Mapping[str, str]) -> None:
    """The main file comes last and whole, so an interrupted run leaves no tokenizer."""
    config = {f"{role}_token": token for role, token in roles.items()}
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / FILE).unlink(missing_ok=True)
    (folder / CONFIG_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(config)))
    with atomic_write(folder / FILE) as file:
        file.write(trained)


def _report(
    folder: Path, wanted: int, documents: int, held_out: list[str], dropped: Counter[str]
) -> TrainingReport:
    tokenizer = load_tokenizer(folder, add_bos=False, add_eos=False)
    vocabulary = tokenizer.vocabulary
    if vocabulary.size < wanted:
        warn(
            f"The sample gave only {vocabulary.size:,} of the {wanted:,} tokens asked for. "
            "For more, train on more text."
        )
    tokens = Encoder(tokenizer, reference=True, parallel=True).encode(held_out).tokens
    return TrainingReport(
        folder=folder,
        vocab_size=vocabulary.size,
        documents=documents,
        held_out_documents=len(held_out),
        dropped=dict(sorted(dropped.items())),
        tokens_per_character=len(tokens) / sum(map(len, held_out)),
        unknown_share=int((tokens == vocabulary.unk_id).sum()) / max(len(tokens), 1),
    )

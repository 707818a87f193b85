"""Loading a tokenizer from a name, a path or another library's object."""

import os
import re
from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from tokenmill.errors import TokenmillError, message_of
from tokenmill.option_names import option_name
from tokenmill.tokenization.backends import huggingface, sentencepiece_model, tiktoken_encoding
from tokenmill.tokenization.backends.llama_encodings import llama_config
from tokenmill.tokenization.byte_tokenizer import byte_tokenizer_files
from tokenmill.tokenization.hub import hub_folder
from tokenmill.tokenization.special_tokens import (
    ROLES,
    config_file,
    vocabulary_of,
)
from tokenmill.tokenization.tokenizer import BACKENDS, Tokenizer
from tokenmill.tokenization.transformers_config import (
    CONFIG_FILE,
    CONFIG_FILES,
    check_bos,
    configured,
)

Files: TypeAlias = dict[str, bytes]

_MAIN_FILES = (huggingface.FILE, "tokenizer.model", "spiece.model")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@.+)?")
_FILE_SUFFIXES = (".json", ".model", ".tiktoken", ".txt")
_CHOICES = (
    "A tokenizer is `bytes`, a Hub name, a folder, a tokenizer.json, a SentencePiece .model, "
    "a tiktoken rank file, tiktoken:NAME, "
    "or a tokenizer object of tokenizers, transformers, sentencepiece or tiktoken."
)


def load_tokenizer(
    spec: Any,
    *,
    eos: str | None = None,
    add_bos: bool | None = None,
    add_eos: bool | None = None,
    makes_documents: bool = False,
    spells_special: bool = False,
) -> Tokenizer:
    """Load a tokenizer from a name, a path or another library's object, which is left unchanged.

    By default a document is the tokenizer's template around the text, ending in exactly one end
    token. `eos` names that token; `add_bos` and `add_eos` switch either side on or off.

    Some doubts about a tokenizer's files matter only to some callers, and are refused for those:
    the BOS token with `makes_documents`, and missing special tokens with `spells_special`.
    """
    for keyword, value in (("add_bos", add_bos), ("add_eos", add_eos)):
        if value is not None and not isinstance(value, bool):
            raise TokenmillError(
                f"{option_name(keyword)} must be True, False or None, not {value!r}."
            )
    if eos is not None and not isinstance(eos, str):
        raise TokenmillError(
            f"{option_name('eos')} must be a token's spelling, such as '</s>', not {eos!r}."
        )
    if isinstance(spec, Tokenizer) and (eos, add_bos, add_eos) == (None, None, None):
        return spec

    named = isinstance(spec, str | os.PathLike)
    try:
        files = _named_files(spec) if named else _object_files(spec)
        main, read = next((each.main_file, each) for each in BACKENDS if each.main_file in files)
        try:
            backend, table = configured(read(files), files, eos=eos, spells_special=spells_special)
            max(table.tokens)
        except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
            pointer = files[main].startswith(b"version https://git-lfs")
            cause = "a Git LFS pointer: run `git lfs pull`" if pointer else f"damaged ({error!r})"
            raise TokenmillError(f"As a {main}, it is {cause}. {_CHOICES}") from None
        if makes_documents and add_bos is None:
            check_bos(files, table)
        vocabulary = vocabulary_of(
            backend.name, table, files, eos=eos, add_bos=add_bos, add_eos=add_eos
        )
    except (TokenmillError, OSError) as error:
        label = repr(os.fspath(spec)) if named else f"of type {type(spec).__name__}"
        raise TokenmillError(f"Cannot use the tokenizer {label}. {message_of(error)}") from None
    stored = backend.files() | {CONFIG_FILE: config_file(vocabulary, table.tokens)}
    tokenizer = Tokenizer(stored, vocabulary)
    if isinstance(backend, huggingface.HuggingFace):
        vars(tokenizer)["backend"] = backend  # spares parsing the same file again
    return tokenizer


def companion_files(spec: Any, names: tuple[str, ...]) -> Files:
    """A tokenizer's files as they were given, with any of these that lie beside them."""
    if isinstance(spec, str | os.PathLike):
        return _named_files(spec, (*CONFIG_FILES, *names))
    return spec.files if isinstance(spec, Tokenizer) else {}


def _named_files(spec: str | os.PathLike[str], others: tuple[str, ...] = CONFIG_FILES) -> Files:
    if spec == "bytes":
        return byte_tokenizer_files()
    if isinstance(spec, str) and spec.startswith("tiktoken:"):
        return _published_encoding(spec.removeprefix("tiktoken:"))
    path = Path(spec).expanduser()
    if path.is_dir():
        return _folder_files(path, others)
    if path.exists():
        return _single_file(path, others)
    if isinstance(spec, str) and _HUB_NAME.fullmatch(spec) and not spec.endswith(_FILE_SUFFIXES):
        advice = (
            "If the repository has only older vocabulary files, load it with transformers' "
            "AutoTokenizer and pass that object, or save it to a folder."
        )
        folder = hub_folder(spec, one_of=_MAIN_FILES, optional=others, advice=advice)
        return _folder_files(folder, others)
    raise TokenmillError(f"There is no such file or folder. {_CHOICES}")


def _folder_files(folder: Path, others: tuple[str, ...]) -> Files:
    for name in (*_MAIN_FILES, tiktoken_encoding.FILE):
        if (folder / name).is_file():
            return _single_file(folder / name, others)
    if (folder / "tokenizer").is_dir():  # a cache, or a data set that ships its tokenizer
        return _folder_files(folder / "tokenizer", others)
    raise TokenmillError(
        f"The folder holds none of {', '.join(_MAIN_FILES)}. Give the tokenizer's file itself, or "
        "load the folder with transformers' AutoTokenizer and pass that object."
    )


def _single_file(path: Path, others: tuple[str, ...]) -> Files:
    """A tokenizer's main file, and its companions if it has one of the usual names."""
    data = path.read_bytes()
    companions = others if path.name in _MAIN_FILES else ()
    if path.suffix.lower() == ".json":
        files = {huggingface.FILE: data}
    elif path.suffix.lower() == ".tiktoken" or tiktoken_encoding.is_rank_file(data):
        files, companions = _rank_files(path, data), (CONFIG_FILE, *companions)
    else:
        files = {sentencepiece_model.FILE: data}
    beside = {name: path.parent / name for name in companions}
    return files | {name: file.read_bytes() for name, file in beside.items() if file.is_file()}


def _rank_files(path: Path, ranks: bytes) -> Files:
    beside = path.with_name(tiktoken_encoding.ENCODING_FILE)
    if beside.is_file():
        return {tiktoken_encoding.FILE: ranks, beside.name: beside.read_bytes()}
    if config := llama_config(ranks):
        return {tiktoken_encoding.FILE: ranks, beside.name: config.encode()}
    raise TokenmillError(
        "It is a tiktoken rank file, which lacks the split pattern and the special tokens. Put "
        f'them beside it in {beside.name}, as {{"pattern": "...", "special_tokens": '
        '{"<|endoftext|>": ID}}, or pass tiktoken:NAME or a tiktoken.Encoding.'
    )


def _published_encoding(name: str) -> Files:
    tiktoken = tiktoken_encoding.library()
    if name not in tiktoken.list_encoding_names():
        raise TokenmillError(f"tiktoken knows only {', '.join(tiktoken.list_encoding_names())}.")
    return tiktoken_encoding.files_of(tiktoken.get_encoding(name))


def _object_files(tokenizer: Any) -> Files:
    """An object's files. Its methods tell its library, so that none is imported to check a type."""
    if isinstance(tokenizer, Tokenizer):
        return tokenizer.files
    if hasattr(tokenizer, "backend_tokenizer"):
        tokens = {
            f"{role}_token": tokenizer.special_tokens_map.get(f"{role}_token") for role in ROLES
        }
        config = msgspec.json.encode(tokens, enc_hook=str)
        return _object_files(tokenizer.backend_tokenizer) | {CONFIG_FILE: config}
    if hasattr(tokenizer, "to_str"):
        try:
            return {huggingface.FILE: tokenizer.to_str().encode()}
        except Exception as error:  # 0.2x raises nothing narrower
            raise TokenmillError(
                f"A cache must store it, and it cannot be saved: {error}"
            ) from None
    if type(tokenizer).__name__ == "CompiledTokenizer":  # 1.x gives its JSON only for pickling
        return {huggingface.FILE: tokenizer.__reduce__()[1][0]}
    if hasattr(tokenizer, "serialized_model_proto"):
        return {sentencepiece_model.FILE: tokenizer.serialized_model_proto()}
    if hasattr(tokenizer, "_mergeable_ranks"):
        return tiktoken_encoding.files_of(tokenizer)
    raise TokenmillError(
        f"{_CHOICES} Of transformers' classes, only those backed by tokenizers do."
    )

"""A model's files, on this machine or on the Hugging Face Hub."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from tokenmill.errors import TokenmillError
from tokenmill.tokenization.hub import hub_folder

CONFIG, TOKENIZER_CONFIG = "config.json", "tokenizer_config.json"
WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
VOCABULARIES = (
    *("tokenizer.json", "vocab.txt", "vocab.json", "tokenizer.model"),
    *("spm.model", "spiece.model", "sentencepiece.bpe.model"),
)
# Only these are fetched from a repository: neither its code nor its pickles.
_FILES = (
    *(WEIGHTS, WEIGHTS_INDEX, TOKENIZER_CONFIG, *VOCABULARIES),
    *("merges.txt", "bpe.codes", "added_tokens.json", "special_tokens_map.json"),
)
_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)(?:/([\w.-]+))?(@[\w./-]+)?")
_ADVICE = "Name a fastText model with its file, as in OWNER/NAME/model.bin."
_READ_BYTES = 2**22


@dataclass(frozen=True)
class ModelFiles:
    """The folder of a Hugging Face model, or the file of a fastText model."""

    path: Path
    name: str  # finds the same files from another machine: a whole path, or a name with its commit
    digest: str

    @classmethod
    def find(cls, name: str) -> "ModelFiles":
        """`name` is a path, or `OWNER/NAME[/FILE][@REVISION]` on the Hub."""
        path = Path(name).expanduser().absolute()
        if path.exists():
            return cls(path, str(path), _digest(path))
        if not (found := _HUB_NAME.fullmatch(name)):
            raise TokenmillError("There is no such file or folder, and it is no name on the Hub.")
        repository, file, revision = found.groups("")
        if file:
            folder = hub_folder(repository + revision, one_of=[file], optional=[], advice=_ADVICE)
            return cls(folder / file, f"{repository}/{file}@{folder.name}", _digest(folder / file))
        folder = hub_folder(name, one_of=[CONFIG], optional=_FILES, advice=_ADVICE)
        pinned = f"{repository}@{folder.name}"
        if shards := _shards(folder):
            hub_folder(pinned, one_of=[CONFIG], optional=shards, advice=_ADVICE)
        return cls(folder, pinned, _digest(folder))

    def here(self) -> Path:
        """The same files on a worker's machine, which may have to download them."""
        found = ModelFiles.find(self.name)
        if found.digest != self.digest:
            raise TokenmillError(
                "Its files have changed since the command began, or differ between machines. Put "
                "that right, and run the command again."
            )
        return found.path


def read_json(path: Path) -> dict[str, Any]:
    """A file's object, which is empty if there is no such file."""
    try:
        value = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise TokenmillError(f"Its {path.name} is not a JSON object. Copy the model again.")
    return value


def _shards(folder: Path) -> list[str]:
    names = sorted({*map(str, read_json(folder / WEIGHTS_INDEX).get("weight_map", {}).values())})
    if others := [name for name in names if not re.fullmatch(r"[\w.-]+\.safetensors", name)]:
        raise TokenmillError(f"Its {WEIGHTS_INDEX} lists {others[0]!r}, which is not safetensors.")
    return names


def _digest(path: Path) -> str:
    """A hash of a file, or of the files in a folder that decide its model's scores."""
    files = [path / name for name in (CONFIG, *_FILES, *_shards(path))] if path.is_dir() else [path]
    digest = xxhash.xxh3_128()
    for each in filter(Path.is_file, files):
        with each.open("rb") as file:
            while data := file.read(_READ_BYTES):
                digest.update(data)
    return digest.hexdigest()

"""Which split each file belongs to, by the conventions of the Hub and of TFDS."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from tokenmill.errors import TokenmillError, printable, warn
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.prepare.sources.names import FileType, type_of

EVERYTHING = "all"  # as `--split`: every file is training data, whatever its name

_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_LETTERS = re.compile(r"[^\W\d_]+")
_PUSHED = re.compile(r"data/(\w+)-\d{5}-of-\d{5}[^/]*")  # as `push_to_hub` names files


def split_word(text: str) -> str | None:
    """The split that a name gives by a whole word. Of several words, the last counts."""
    words = reversed(_LETTERS.findall(text.lower()))
    return next((_WORDS[word] for word in words if word in _WORDS), None)


def text_splits(types: Mapping[str, FileType]) -> list[str]:
    """The files that are splits in plain text, like `train.txt` and `val.txt` beside a script."""
    plain = (name for name, t in types.items() if t.format == "text" and not t.code)
    words = {name: word for name in plain if (word := split_word(name))}
    return list(words) if {"train"} < set(words.values()) else []


def assign_splits(
    files: list[SourceFile], split: str | None, passed_over: Collection[str], format: str | None
) -> list[SourceFile]:
    """The files of the chosen split, or all, each with the split that its path names."""
    labels = (
        {} if split == EVERYTHING else name_splits([f.name for f in files], passed_over, format)
    )
    files = [replace(f, split=labels[f.name]) if f.name in labels else f for f in files]
    return choose_split(files, split)


def name_splits(
    names: list[str], passed_over: Collection[str], format: str | None
) -> dict[str, str]:
    """The split of each file whose folder or name gives one."""
    labels = {
        n: label for n, label in zip(names, _labels(names, passed_over), strict=True) if label
    }
    types = {name: type_of(name, format) for name in names}
    held_out = [name for name, label in labels.items() if label != "train"]
    unlabelled = [name for name in names if name not in labels]
    if held_out and all(t.format == "text" for t in types.values()):
        # Source trees have tests, and books have all kinds of titles.
        source_tree = any(t.code for t in types.values()) and not text_splits(types)
        if source_tree and (unlabelled or "train" not in labels.values()):
            return {}
        if len(unlabelled) > len(names) / 2:
            warn(
                f"{printable(held_out[0])} is named like a held-out split, but most files name no "
                f"split, so all are read as training data. Pass --split {EVERYTHING} to confirm."
            )
            return {}
    if held_out and unlabelled:
        warn(
            f"{printable(held_out[0])} is read as a split of its own, and files that name no "
            f"split, such as {printable(unlabelled[0])}, as train. "
            f"Pass --split {EVERYTHING} to train on every file."
        )
    return labels


def _labels(names: list[str], passed_over: Collection[str]) -> Sequence[str | None]:
    if "dataset_dict.json" in passed_over and all("/" in name for name in names):
        return [name.partition("/")[0] for name in names]
    pushed = [match[1] for name in names if (match := _PUSHED.fullmatch(name))]
    if len(pushed) == len(names) and any(map(split_word, pushed)):
        return pushed
    parts = [name.rpartition("/") for name in names]
    pairs = [(split_word(folder), split_word(name)) for folder, _, name in parts]
    if len({by_folder for by_folder, _ in pairs} - {None}) > 1:
        return [by_folder or by_name for by_folder, by_name in pairs]
    return [by_name or by_folder for by_folder, by_name in pairs]


def one_split(files: list[SourceFile]) -> list[SourceFile]:
    """The files of `train`, or of the only split."""
    splits = sorted({file.split for file in files})
    if len(splits) > 1 and "train" not in splits:
        raise TokenmillError(
            f"One split is read, and the source has several: {', '.join(splits)}. "
            "Choose one with --split."
        )
    return [file for file in files if len(splits) == 1 or file.split == "train"]


def choose_split(files: Sequence[SourceFile], split: str | None) -> list[SourceFile]:
    """The files of the split that was asked for. If none was, a lone split is called train."""
    splits = sorted({file.split for file in files})
    if split is None and len(splits) > 1:
        return list(files)
    if split is None or (split == EVERYTHING and split not in splits):
        return [file if file.split == "train" else replace(file, split="train") for file in files]
    name = split if split in splits else _WORDS.get(str(split).lower())
    if name not in splits:
        raise TokenmillError(
            f"The source has no split {split!r}. Its splits are: {', '.join(splits)}. "
            "Pass one of those as --split, or leave it out to read each."
        )
    return [file for file in files if file.split == name]

"""Which split each file belongs to, by the conventions of the Hub and of TFDS."""

import itertools
import posixpath
import re
from collections.abc import Collection, Sequence, Set
from dataclasses import replace

from tokenmill.errors import TokenmillError, printable, warn
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.prepare.sources.names import type_of

EVERYTHING = "all"  # as `--split`: every file is training data, whatever its name

_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_LETTERS = re.compile(r"[^\W\d_]+")
# Names that say held-out data, but not by one of the words above.
_NEAR_MISS = re.compile(
    r"""h[eo]ld[-_. ]?out|(?<!in)validation
    |(?<![^\W\d_])((test|eval|evaluation)s|validate|tst|dev-?test
      |(test|eval|dev|val|valid)(set|data|split)s?)(?![^\W\d_])""",
    re.VERBOSE,
)
_HELD_OUT_PART = re.compile(r"validation|valid|val|dev|testing|test|evaluation|eval")
_PUSHED = re.compile(r"data/(\w+)-\d{5}-of-\d{5}[^/]*")  # as `push_to_hub` names files


def _split_words(text: str) -> list[str]:
    return [_WORDS[word] for word in _LETTERS.findall(text.lower()) if word in _WORDS]


def split_word(text: str) -> str | None:
    """The split that a name gives by a whole word. Of several words, the last counts."""
    return next(reversed(_split_words(text)), None)


def assign_splits(
    files: list[SourceFile], split: str | None, passed_over: Collection[str], format: str | None
) -> list[SourceFile]:
    """The files of the chosen split, or all, each with the split that its path names."""
    if split == EVERYTHING:
        return [replace(file, split="train") for file in files]
    names = [file.name for file in files]
    labels = _own_names(names, passed_over)
    if not labels:
        # A dataset's card may have held a file out already, whatever its name.
        carded = {f.name: f.split for f in files if (split_word(f.split) or f.split) != "train"}
        labels = _by_words(
            names, carded, format, _WORDS.get(str(split).lower(), "train") == "train"
        )
    pairs = ((file, labels.get(file.name, "train")) for file in files)
    return choose_split([f if f.split == s else replace(f, split=s) for f, s in pairs], split)


def _own_names(names: list[str], passed_over: Collection[str]) -> dict[str, str]:
    """The splits of a saved `DatasetDict` or of `push_to_hub`, which may have any name."""
    if "dataset_dict.json" in passed_over and all("/" in name for name in names):
        return {name: name.partition("/")[0] for name in names}
    pushed = {name: match[1] for name in names if (match := _PUSHED.fullmatch(name))}
    return pushed if len(pushed) == len(names) and any(map(split_word, pushed.values())) else {}


def _by_words(
    names: list[str], carded: dict[str, str], format: str | None, trains: bool
) -> dict[str, str]:
    """The split of each file whose folder or name gives one. `trains`: train is to be read."""
    labels, overruled = _labels(names)
    labels |= {n: split for n, split in carded.items() if labels.get(n, "train") == "train"}
    types = {name: type_of(name, format) for name in names}
    held_out = [name for name, label in labels.items() if label != "train"]
    unlabelled = [name for name in names if name not in labels]
    doubt = unclear_split([name for name in names if name not in carded], near_misses=trains)
    if all(t.format == "text" for t in types.values()) and not carded:
        # Source trees have tests, and books have all kinds of titles.
        plain = {split_word(name) for name, t in types.items() if not t.code} - {None}
        source_tree = any(t.code for t in types.values()) and not {"train"} < plain
        if source_tree and (unlabelled or "train" not in labels.values()):
            return {}
        if len(unlabelled) > len(names) / 2 and (held_out or not _has_training(names)):
            if held_out or doubt:
                problem = doubt or f"{held_out[0]} is named like a held-out split"
                warn(
                    f"{printable(problem)}, but most files name no split, so all are read as "
                    f"training data. To confirm that, pass --split {EVERYTHING}."
                )
            return {}
    if doubt:
        raise TokenmillError(
            f"{printable(doubt)}, so its split is unclear. Put one of the words train, validation "
            f"and test in its name, or read it as a source of its own. To train on every file, "
            f"pass --split {EVERYTHING}."
        )
    if overruled:
        warn(
            f"The name and the folder of {printable(overruled)} give different splits. It is read "
            f"as {labels[overruled]}; rename it if that is wrong."
        )
    if held_out and unlabelled and not carded:
        warn(
            f"{printable(held_out[0])} is read as a split of its own, and files that name no "
            f"split, such as {printable(unlabelled[0])}, as train. "
            f"Pass --split {EVERYTHING} to train on every file."
        )
    return labels


def _has_training(names: list[str]) -> bool:
    """Whether a third of the files say train, even within a word."""
    return 3 * sum("train" in name.lower() for name in names) >= len(names)


def _labels(names: list[str]) -> tuple[dict[str, str], str | None]:
    """Each file's split, and a file whose name and folder disagree where both give splits."""
    parts = {name: name.rpartition("/") for name in names}
    pairs = {n: (split_word(folder), split_word(base)) for n, (folder, _, base) in parts.items()}
    folders_decide = len({by_folder for by_folder, _ in pairs.values()} - {None}) > 1
    labels = {n: (a or b) if folders_decide else (b or a) for n, (a, b) in pairs.items()}
    # In `training_data/{train,test}.jsonl` the folder is only the corpus's name.
    folders_count = folders_decide or any(a and not b for a, b in pairs.values())
    both = (name for name, (a, b) in pairs.items() if folders_count and a and b and a != b)
    return {name: label for name, label in labels.items() if label}, next(both, None)


def unclear_split(names: Sequence[str], *, near_misses: bool = True) -> str | None:
    """What makes a file's split doubtful: a name with two splits, or a near miss of one."""
    for part in (posixpath.basename, posixpath.dirname):
        steps = {name: part(name).split("/") for name in names}
        words = {name: [_split_words(step) for step in each] for name, each in steps.items()}
        # A word that all names have before their last, as in `dev_to.train`, is the corpus's name.
        leading = {tuple(itertools.chain(*each))[:-1] for each in words.values()}
        mixed = (n for n, each in words.items() if any(len(set(step)) > 1 for step in each))
        if len(leading) > 1 and (name := next(mixed, None)):
            return f"{name} is named like two splits"
    labels, _ = _labels(list(names))
    shapes = {name: re.sub(r"\d+", "0", name.lower()) for name in names}
    training = {
        name: shape for name, shape in shapes.items() if labels.get(name, "train") == "train"
    }
    known = set(shapes.values())
    near = [name for name, shape in training.items() if _is_near_miss(shape, known)]
    # If all are near misses of one kind, nothing is mixed.
    kinds = {match and match[0] for match in map(_NEAR_MISS.search, training.values())}
    if near_misses and near and (len(near) < len(training) or len(kinds) > 1):
        return f"{near[0]} is named almost like a held-out split"
    return None


def _is_near_miss(shape: str, known: Set[str]) -> bool:
    """`owttest` is one beside `owttrain`, and `latest` is none."""
    twins = (
        shape[: match.start()] + word + shape[match.end() :]
        for match in _HELD_OUT_PART.finditer(shape)
        for word in ("train", "training")
    )
    return bool(_NEAR_MISS.search(shape)) or not known.isdisjoint(twins)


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

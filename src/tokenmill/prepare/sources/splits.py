"""Which split each file belongs to, by the conventions of the Hub and of TFDS."""

import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Sequence, Set
from dataclasses import replace

from tokenmill.errors import TokenmillError, printable, warn
from tokenmill.option_names import option
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.prepare.sources.names import stem_of, type_of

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
# Beside a file that says train, these words say held-out data too.
_BESIDE_TRAINING = {"testa", "testb", "newstest", "newsdev", "development", "vali", "valids"}
_WHOLE = {"all", "full", "complete", "combined", "merged", "corpus", "data", "dataset", "input"}
_HELD_OUT_PART = re.compile(r"validation|valid|val|dev|testing|test|evaluation|eval")
_TEST = re.compile(r"(?<![^\W\d_])test(ing)?(?![^\W\d_])", re.I)
_TITLE = re.compile(r"[\sA-Z]")
_HINT = re.compile(r"val|dev|test|tst|h[eo]ld")  # which every name of held-out data has
_HARDLY_A_TITLE = re.compile(
    r"(^|[-_.])(validation|valid|val|h[eo]ld[-_.]?out)([-_.]?(\d|set|split|data)[^/]*)?$"
)
_FILLERS = {"set", "split", "data", "part", "shard", "of"}
# Where a project keeps text files that are named after its tests, and are no split.
_PROJECT_FOLDERS = re.compile(r"tests?|testing|testdata|fixtures|docs?|examples|requirements", re.I)
_PUSHED = re.compile(r"data/(\w+)-\d{5}-of-\d{5}[^/]*")  # as `push_to_hub` names files


def _split_words(text: str) -> list[str]:
    return [_WORDS[word] for word in _LETTERS.findall(text.lower()) if word in _WORDS]


def split_word(text: str) -> str | None:
    """The split that a name gives by a whole word. Of several words, the last counts."""
    return next(reversed(_split_words(text)), None)


def has_train_and_more(splits: Set[str | None]) -> bool:
    return "train" in splits and len(splits) > 1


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
    """The split of each file whose folder or name gives one.

    `carded` has the splits that a dataset's card gave. `trains` says that train is to be read.
    """
    labels = _labels(names)
    labels |= {n: split for n, split in carded.items() if labels.get(n, "train") == "train"}
    types = {name: type_of(name, format) for name in names}
    held_out = [name for name, label in labels.items() if label != "train"]
    unlabelled = [name for name in names if name not in labels]
    doubt = unclear_split([name for name in names if name not in carded], near_misses=trains)
    if all(t.format == "text" for t in types.values()) and not carded:
        # Source trees have tests, and books have all kinds of titles.
        plain = {split_word(name) for name, t in types.items() if not t.code} - {None}
        source_tree = any(t.code for t in types.values()) and not has_train_and_more(plain)
        source_tree = source_tree and bool(unlabelled or "train" not in labels.values())
        titled = len(unlabelled) > len(names) / 2 and bool(held_out or not _has_training(names))
        if source_tree or titled:
            meant = held_out_texts(names, source_tree=source_tree)
            titles = [name for name in held_out if name not in meant]
            if not source_tree and (titles or (doubt and not meant)):
                problem = f"{titles[0]} is named like a held-out split" if titles else doubt
                warn(
                    f"{printable(str(problem))}, but most files name no split, so such names are "
                    "taken for titles, and all are read as training data. To confirm that, pass "
                    f"{option('split', EVERYTHING)}."
                )
            labels = {name: label for name, label in meant.items() if label}
            unclear = [name for name in meant if name not in labels and trains]
            unclear = unclear if len(unclear) < len(names) else []  # then nothing is mixed
            doubt = f"{unclear[0]} is named almost like a held-out split" if unclear else None
            held_out, unlabelled = list(labels), [name for name in names if name not in labels]
    if doubt:
        raise TokenmillError(
            f"{printable(doubt)}, so its split is unclear. Leave one of the words train, "
            "validation and test in its path, or choose the other files with a glob. To train on "
            f"every file, pass {option('split', EVERYTHING)}."
        )
    if held_out and unlabelled and not carded:
        warn(
            f"{printable(held_out[0])} is read as a split of its own, and files that name no "
            f"split, such as {printable(unlabelled[0])}, as train. Pass "
            f"{option('split', EVERYTHING)} to train on every file."
        )
    return labels


def _has_training(names: list[str]) -> bool:
    """Whether at least a third of the names contain "train"."""
    return 3 * sum("train" in name.lower() for name in names) >= len(names)


def held_out_texts(names: Collection[str], *, source_tree: bool) -> dict[str, str | None]:
    """Among documents or source code, the plain text files that are named as held-out data.

    Each has its split, or None if that is unclear. `validation.txt` is one, and so is
    `wiki_test.txt` beside `wiki.txt`. `turing_test.txt` and `tests/test.txt` are not.
    """
    stems = {name: stem_of(name) for name in names if not type_of(name).code}
    suspects = {name: stem for name, stem in stems.items() if _HINT.search(stem.lower())}
    if not suspects:
        return {}
    corpora = {
        _corpus_name(stem)
        for stem in stems.values()
        if split_word(base := posixpath.basename(stem)) in (None, "train") or _says_split(base)
    }
    shapes = set(map(str.lower, stems.values()))
    found: dict[str, str | None] = {}
    for name, stem in suspects.items():
        *folders, base = stem.split("/")
        if source_tree and any(map(_PROJECT_FOLDERS.fullmatch, folders)):
            continue
        beside_corpus = (
            split_word(base) and not _TITLE.search(base) and _corpus_name(stem) in corpora
        )
        if _says_split(base) or beside_corpus or _has_training_twin(stem.lower(), shapes):
            label = split_word(base)
        elif telling := [f for f in folders if _says_split(f) and (not source_tree or f != "dev")]:
            label = split_word(telling[-1])
        else:
            continue
        if label != "train":
            found[name] = label
    return found


def _says_split(step: str) -> bool:
    """Whether the name of a folder, or a text file's stem, is that of a split and not a title."""
    words = [word for word in _LETTERS.findall(step.lower()) if word not in _FILLERS]
    if "".join(words) in ("tests", "evaluations"):
        return False
    if "".join(words) in _WORDS or _NEAR_MISS.fullmatch("".join(words)):
        return True
    dotted = any(part in _WORDS for part in step.split(".")[1:])  # as `wiki.test`
    return not _TITLE.search(step) and (dotted or bool(_HARDLY_A_TITLE.search(step)))


def _corpus_name(stem: str, ignored: Collection[str] = ()) -> str:
    """A path with no word for a split, no `ignored` word, no number and no separator."""
    folder, _, base = stem.lower().rpartition("/")
    words = (word for word in _LETTERS.findall(base) if word not in _WORDS and word not in ignored)
    return f"{folder}/{''.join(words)}"


def _name_and_folder(name: str) -> tuple[str | None, str | None]:
    """The split that a file's name gives, and the one that its folders give.

    In a split's folder, a name that is only a title gives none.
    """
    folder, _, base = name.rpartition("/")
    by_name, by_folder = split_word(base), split_word(folder)
    if by_name and by_folder and (named := type_of(base)).format == "text":
        by_name = None if named.code or not _says_split(stem_of(base)) else by_name
    if {by_name, by_folder} == {"validation", "test"} and not _TEST.search(name):
        return "validation", "validation"  # the other word is `eval`, which may mean either
    return by_name, by_folder


def _labels(names: Sequence[str]) -> dict[str, str]:
    """Each file's split."""
    pairs = {name: _name_and_folder(name) for name in names}
    folders_decide = len({by_folder for _, by_folder in pairs.values()} - {None}) > 1
    labels = {n: (b or a) if folders_decide else (a or b) for n, (a, b) in pairs.items()}
    return {name: label for name, label in labels.items() if label}


def _against_its_folder(names: Sequence[str]) -> str | None:
    """A file that is training data by its name and held out by its folder, or the other way."""
    pairs = {name: _name_and_folder(name) for name in names}
    # In `training_data/{train,test}.jsonl` the folder is only the corpus's name.
    several = len({by_folder for _, by_folder in pairs.values()} - {None}) > 1
    if not several and not any(by_folder and not by_name for by_name, by_folder in pairs.values()):
        return None
    both = ((name, {*pair}) for name, pair in pairs.items() if None not in pair)
    return next((name for name, splits in both if has_train_and_more(splits)), None)


def unclear_split(names: Sequence[str], *, near_misses: bool = True) -> str | None:
    """Why some file's split is doubtful, or None: its path names two, or almost names one."""
    for part in (posixpath.basename, posixpath.dirname):
        steps = {name: part(name).split("/") for name in names}
        words = {name: [_split_words(step) for step in each] for name, each in steps.items()}
        # A word that all names have before their last, as in `dev_to.train`, is the corpus's name.
        leading = {tuple(itertools.chain(*each))[:-1] for each in words.values()}
        mixed = (
            name
            for name, each in words.items()
            if any(len(set(step)) > 1 for step in each)
            or has_train_and_more(set(itertools.chain(*each)))
        )
        if len(leading) > 1 and (name := next(mixed, None)):
            return f"{name} is named like two splits"
    if name := _against_its_folder(names):
        return f"{name} has one split in its name and another in its folder's"
    labels = _labels(names)
    shapes = {name: re.sub(r"\d+", "0", name.lower()) for name in names}
    training = {
        name: shape for name, shape in shapes.items() if labels.get(name, "train") == "train"
    }
    known = set(shapes.values())
    near = [
        name
        for name, shape in training.items()
        if _NEAR_MISS.search(shape) or _has_training_twin(shape, known)
    ]
    # If all are near misses of one kind, nothing is mixed.
    kinds = {match and match[0] for match in map(_NEAR_MISS.search, training.values())}
    if near_misses and near and (len(near) < len(training) or len(kinds) > 1):
        return f"{near[0]} is named almost like a held-out split"
    return _beside_training(names, labels) if near_misses and "train" in labels.values() else None


def _beside_training(names: Sequence[str], labels: dict[str, str]) -> str | None:
    """A file that names no split where others say train, and that may hold held-out data."""
    unlabelled = [name for name in names if name not in labels and not type_of(name).code]
    if not unlabelled:
        return None
    splits_of = defaultdict(set)
    for name, label in labels.items():
        splits_of[_corpus_name(stem_of(name), _WHOLE)].add(label)
    for name in unlabelled:
        stem = stem_of(name)
        words = _LETTERS.findall(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", stem).lower())
        if any(word in _BESIDE_TRAINING or _WORDS.get(word, "train") != "train" for word in words):
            return f"{name} is named almost like a held-out split"
        is_named = _LETTERS.search(posixpath.basename(stem))
        if is_named and has_train_and_more(splits_of[_corpus_name(stem, _WHOLE)]):
            return f"{name} is named like the whole from which the splits beside it were cut"
    return None


def _has_training_twin(shape: str, known: Set[str]) -> bool:
    """Whether a name is a known one with "train" swapped out, as `owttest` is of `owttrain`."""
    twins = (
        shape[: match.start()] + word + shape[match.end() :]
        for match in _HELD_OUT_PART.finditer(shape)
        for word in ("train", "training")
    )
    return not known.isdisjoint(twins)


def one_split(files: list[SourceFile]) -> list[SourceFile]:
    """The files of `train`, or of the only split."""
    splits = sorted({file.split for file in files})
    if len(splits) > 1 and "train" not in splits:
        raise TokenmillError(
            f"One split is read, and the source has several: {', '.join(splits)}. Choose one with "
            f"{option('split')}."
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
            f"The source has no split {split!r}. Its splits are: {', '.join(splits)}. Pass one of "
            f"those as {option('split')}, or leave it out to read each."
        )
    return [file for file in files if file.split == name]

"""What a command looks at: a recipe or a cache, as flags and a saved state amend it."""

import ast
import json
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenmill.cache.reader import Cache, reader_of
from tokenmill.errors import TokenmillError
from tokenmill.load.loader import Loader
from tokenmill.load.recipe import KINDS, caches_of, keywords_of, loader_of, read_recipe
from tokenmill.load.state import State
from tokenmill.load.timeline import Timeline

_LARGEST_STATE = 2**24
_AFTER_EVERY_CHANGE = 2**36


class Subject:
    """Its loader gives global batches, whatever RANK and WORLD_SIZE say."""

    def __init__(
        self, target: str, flags: Mapping[str, Any] | None = None, state: Path | None = None
    ) -> None:
        """`flags` are keys of a recipe, and replace the target's."""
        is_recipe = "://" not in target and (
            os.path.isfile(target)
            or (target.lower().endswith(".toml") and not os.path.isdir(target))
        )
        given = keywords_of(flags or {}, Path.cwd())
        keywords = read_recipe(target) if is_recipe else {"data": target}
        if given.keys() & {"epochs", "steps"}:
            keywords = {k: v for k, v in keywords.items() if k not in ("epochs", "steps")}
        self.keywords: dict[str, Any] = keywords | given
        self.state = None if state is None else _read_state(state)
        self.caches: dict[str | None, Cache] = dict(sorted(caches_of(self.keywords).items()))
        # Only the last part of a path or URL, since a report is made to be passed on.
        place = target if is_recipe else reader_of(self.caches[None]).folder.location
        self.name = os.path.basename(place.rstrip("/"))

    @property
    def has_run(self) -> bool:
        return self.state is not None or "seq_len" in self.keywords

    @cached_property
    def loader(self) -> Loader:
        if self.state:
            return _replayed(self.keywords, self.state)
        needed = ("seq_len", "global_batch_size")
        if missing := [f"--{k.replace('_', '-')} N" for k in needed if k not in self.keywords]:
            raise TokenmillError(
                f"To know the run's batches, this needs {' and '.join(missing)}, "
                "or a recipe that has the same settings."
            )
        return loader_of(self.keywords, 0, 1)

    def label(self, source: str | None) -> str:
        return self.name if source is None else source


def _read_state(path: Path) -> State:
    with path.open("rb") as file:
        data = file.read(_LARGEST_STATE)
    try:
        return State.from_dict(json.loads(data))
    except (ValueError, RecursionError):
        raise TokenmillError(
            f"{path} is not a state in JSON. A checkpoint is never unpickled: write the loader's "
            "state to a file of its own, with json.dump(loader.state_dict(), file)."
        ) from None
    except TokenmillError as error:
        raise TokenmillError(f"{path}: {error}") from None


def _replayed(keywords: Mapping[str, Any], state: State) -> Loader:
    """The run that saved a state: its past, and the future that it had ahead of it."""
    saved = {key: _unspelled(value) for key, value in state.course.settings.items()}
    ignored = ("weights", "schedule", "max_epochs", "steps")
    replay = keywords_of(saved, Path.cwd()) | {
        k: v for k, v in keywords.items() if k not in ignored
    }
    replay |= {"global_batch_size": state.course.batch_sizes, "epochs": None}
    if "sources" in replay:
        # Weights that differ from a state's take over at its step, so that is put out of reach.
        replay["allow_changes"] = True
        end = Timeline(state.course.phases).position(_AFTER_EVERY_CHANGE)
        state = State(_AFTER_EVERY_CHANGE, end, state.course)
    loader = loader_of(replay, 0, 1)
    # A state does not hold the run's length, which shapes a batch only by padding the last one.
    epochs = keywords.get("epochs", None if "steps" in keywords else 1)
    is_padded = epochs and "data" in replay and not replay.get("drop_last", True)
    if is_padded and state.position <= epochs * loader.counts().rows:
        loader = loader_of(replay | {"epochs": epochs}, 0, 1)
    loader.load_state_dict(state.to_dict())
    return loader


def _unspelled(setting: Any) -> Any:
    """A state's "BestFit(max_pieces=4)", as a recipe would say it. Nothing is evaluated."""
    if not isinstance(setting, str):
        return setting
    names = {kind.__name__: {"name": name} for name, kind in KINDS["packing"].items()}
    try:
        call: Any = ast.parse(setting, mode="eval").body
        options = {option.arg: ast.literal_eval(option.value) for option in call.keywords}
        return (names | {"BlockShuffle": {}})[call.func.id] | options
    except (SyntaxError, ValueError, AttributeError, KeyError):
        raise TokenmillError(
            f"The state was saved with {setting}, which this tokenmill does not know. "
            "Upgrade tokenmill."
        ) from None

"""What a command looks at: a recipe or a cache, as flags and a saved state amend it."""

import json
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenmill.cache.reader import CacheReader, open_reader
from tokenmill.errors import TokenmillError
from tokenmill.load.choices import deserialize
from tokenmill.load.frozen import CUSTOM
from tokenmill.load.loader import cursor_of
from tokenmill.load.recipe import caches_of, keywords_of, loader_of, read_recipe
from tokenmill.load.run import Run
from tokenmill.load.schedule import BatchSchedule
from tokenmill.load.state import LoaderState

_LARGEST_STATE = 2**24
_AFTER_EVERY_CHANGE = 2**36


class InspectedRun:
    """The caches that a command looks at, and their run if it has the settings for one."""

    def __init__(
        self, target: str, flags: Mapping[str, Any] | None = None, state: Path | None = None
    ) -> None:
        """`flags` are keys of a recipe, and replace the target's; or `allow_code`."""
        flags = dict(flags or {})
        allow_code = flags.pop("allow_code", False)
        is_recipe = "://" not in target and (
            os.path.isfile(target)
            or (target.lower().endswith(".toml") and not os.path.isdir(target))
        )
        given = keywords_of(flags, Path.cwd(), allow_code)
        keywords = read_recipe(target, allow_code) if is_recipe else {"data": target}
        if given.keys() & {"epochs", "steps"}:
            keywords = {k: v for k, v in keywords.items() if k not in ("epochs", "steps")}
        self.keywords: dict[str, Any] = keywords | given
        self.state = None if state is None else _read_state(state)
        caches = caches_of(self.keywords)
        self.caches: dict[str | None, CacheReader] = {
            name: open_reader(caches[name]) for name in sorted(caches)
        }
        # Only the last part of a path or URL, since a report is made to be passed on.
        place = target if is_recipe else self.caches[None].location
        self.name = os.path.basename(place.rstrip("/"))

    @property
    def has_run(self) -> bool:
        return self.state is not None or "seq_len" in self.keywords

    @cached_property
    def run(self) -> Run:
        if self.state:
            return _replayed(self.keywords, self.state)
        needed = ("seq_len", "global_batch_size")
        if missing := [f"--{k.replace('_', '-')} N" for k in needed if k not in self.keywords]:
            raise TokenmillError(
                f"To know the run's batches, this needs {' and '.join(missing)}, "
                "or a recipe that has the same settings."
            )
        return cursor_of(loader_of(self.keywords, 0, 1)).run

    def label(self, source: str | None) -> str:
        return self.name if source is None else source


def _read_state(path: Path) -> LoaderState:
    with path.open("rb") as file:
        data = file.read(_LARGEST_STATE)
    try:
        return LoaderState.from_dict(json.loads(data))
    except (ValueError, RecursionError):
        raise TokenmillError(
            f"{path} is not a state in JSON. A checkpoint is never unpickled: write the loader's "
            "state to a file of its own, with json.dump(loader.state_dict(), file)."
        ) from None
    except TokenmillError as error:
        raise TokenmillError(f"{path}: {error}") from None


def _replayed(keywords: Mapping[str, Any], state: LoaderState) -> Run:
    """The run that saved a state: its past, and the future that it had ahead of it."""
    ignored = ("weights", "schedule", "max_epochs", "steps")
    replay = keywords_of(_saved_keys(state, keywords), Path.cwd()) | {
        k: v for k, v in keywords.items() if k not in ignored
    }
    replay |= {"global_batch_size": state.run.batch_sizes, "epochs": None}
    if "sources" in replay:
        # Weights that differ from a state's take over at its step, so that is put out of reach.
        replay["allow_changes"] = True
        end = BatchSchedule(state.run.phases).position(_AFTER_EVERY_CHANGE)
        state = LoaderState(_AFTER_EVERY_CHANGE, end, state.run)
    loader = loader_of(replay, 0, 1)
    # A state does not hold the run's length, which shapes a batch only by padding the last one.
    epochs = keywords.get("epochs", None if "steps" in keywords else 1)
    is_padded = epochs and "data" in replay and not replay.get("drop_last", True)
    if is_padded and state.position <= epochs * loader.counts().rows:
        loader = loader_of(replay | {"epochs": epochs}, 0, 1)
    loader.load_state_dict(state.to_dict())
    return cursor_of(loader).run


def _saved_keys(state: LoaderState, given: Mapping[str, Any]) -> dict[str, Any]:
    """A state's settings as a recipe's keys, but for those that are given."""
    keys = {}
    for key, value in state.run.settings.items():
        if key not in given:
            keys[key] = deserialize(value) if isinstance(value, str) else value
            if keys[key] is None and value.startswith(CUSTOM):
                raise TokenmillError(
                    f"The state was saved with the {value}, a packing of your own, and holds none "
                    'of its code. Name that in the recipe, as in packing = "FILE.py:CLASS", or '
                    "with --packing, and pass --allow-code."
                )
            if keys[key] is None:
                raise TokenmillError(
                    f"The state was saved with {value}, which this tokenmill does not know. "
                    "Upgrade tokenmill."
                )
    return keys

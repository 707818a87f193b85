"""What a command looks at: a recipe or a cache, as flags and a saved state amend it."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenmill.cache.cache import open_dataset
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.parts.union import Parts
from tokenmill.errors import TokenmillError, naming
from tokenmill.load.batching.exclude import Exclude
from tokenmill.load.choices import deserialize
from tokenmill.load.config import RunConfig, stage_configs
from tokenmill.load.frozen import CUSTOM, LONGER_ROWS
from tokenmill.load.run.run import Run
from tokenmill.load.state import LoaderState, decode_state
from tokenmill.load.tables import suggestion
from tokenmill.recipe.opening import loader_settings, open_sources, with_takes
from tokenmill.recipe.parsing import parse_keys, parse_recipe, read_recipe, resolve
from tokenmill.recipe.schema import Recipe, StageTable
from tokenmill.recipe.variants import Overrides, keys_in, overridden, parse_settings

_LARGEST_STATE = 2**24


class InspectedRun:
    """The caches that a command looks at, and their run if it has the settings for one."""

    def __init__(
        self,
        targets: Sequence[str],
        flags: Mapping[str, Any] | None = None,
        state: Path | None = None,
        *,
        resumes: bool = False,
    ) -> None:
        """`flags` are keys of a recipe, `set` or `allow_code`. They replace the target's keys,
        but its filters and exclusions still hold.

        The run is the one that saved the state or, with `resumes`, the target's after loading it.
        """
        self._resumes = resumes
        flags = dict(flags or {})
        allow_code = flags.pop("allow_code", False)
        overrides = parse_settings(flags.pop("set", ()))
        self.is_recipe = any(_is_recipe(each) or _state_in(each) for each in targets)
        if self.is_recipe and len(targets) > 1:
            raise TokenmillError("Name one checkpoint, one recipe, or any number of caches.")
        if not self.is_recipe:
            flags, recipe = overridden(flags, overrides, Path.cwd()), Recipe(data=tuple(targets))
        elif checkpoint := _state_in(targets[0]):
            state, recipe = state or checkpoint, _saved_recipe(checkpoint, overrides, allow_code)
        else:
            recipe = read_recipe(targets[0], overrides, allow_code=allow_code)
        changes = parse_keys(flags, Path.cwd(), allow_code=allow_code)
        self.recipe = with_takes(_with_flags(recipe, changes))
        self.states = [] if state is None else _read_state(state)
        self.saved_step = sum(each.step for each in self.states) if self.states else None
        self.every_source: list[tuple[str | None, Dataset]] = [
            (name, open_dataset(cache))
            for stage in self.recipe.by_stage()
            for name, cache in open_sources(stage).items()
        ]
        firsts = dict(reversed(self.every_source))  # as the first stage with that name has it
        self.caches = {name: firsts[name] for name in sorted(firsts, key=str)}
        # Only the last part of a path or URL, since a report is made to be passed on.
        self.name = Path(targets[0]).name if self.is_recipe else self.every_source[0][1].parts.name

    @property
    def has_run(self) -> bool:
        return bool(self.states) or self.recipe.by_stage()[0].seq_len is not None

    @property
    def has_sources(self) -> bool:
        """Whether it reads a mixture or several lone caches, so that a report must name them."""
        return None not in self.caches or len(self.by_label) > 1

    @cached_property
    def run(self) -> Run:
        if self.states and self._resumes:
            return _resumed(self.recipe, self.states)
        if self.states:
            return _replayed(self.recipe, self.states)
        needed, first = ("seq_len", "global_batch_size"), self.recipe.by_stage()[0].given()
        if missing := [f"--{k.replace('_', '-')} N" for k in needed if k not in first]:
            raise TokenmillError(
                f"To know the run's batches, this needs {' and '.join(missing)}, "
                "or a recipe that has the same settings."
            )
        run = Run(_configs(self.recipe))
        run.check()
        return run

    def whole(self, source: str | None, parts: Parts | None = None) -> Dataset:
        """All the documents that a source's numbers can mean. A later stage may add members.

        If its stages read several caches, `parts` says which; by default the first.
        """
        read = [each.parts for name, each in self.every_source if name == source]
        covering = [each for each in read if each.begins_with(read[0] if parts is None else parts)]
        return Dataset(max(covering, key=lambda each: each.num_documents))

    def wholes(self, source: str | None) -> list[Dataset]:
        """Each cache that the stages read under one name. Each numbers its own documents."""
        own = (self.whole(name, each.parts) for name, each in self.every_source if name == source)
        return list({each.fingerprint: each for each in own}.values())

    def sources_of(self, name: str | None) -> list[str | None]:
        """The sources that a name stands for: itself, or those of a mixture inside another."""
        if name in self.caches:
            return [name]
        return [each for each in self.caches if each and each.startswith(f"{name}/")]

    def known_source(self, source: str) -> str:
        names = [name for name in self.caches if name is not None]
        if not names:
            raise TokenmillError("--source names a part of a mixture, and this is one cache.")
        if source not in names:
            if inner := self.sources_of(source):
                raise TokenmillError(
                    f"{source!r} is a mixture. Name one of its sources, such as {inner[0]!r}."
                )
            raise TokenmillError(f"There is no source {source!r}. {suggestion(source, names)}")
        return source

    def label(self, source: str | None, reader: Dataset | None = None) -> str:
        """A source's name. Lone caches have none, so `reader` says which; by default the first."""
        if source is not None:
            return source
        reader = self.caches[None] if reader is None else reader
        return self._lone_labels.get(reader.parts.fingerprint, self.name)

    @cached_property
    def by_label(self) -> dict[str, Dataset]:
        """Each source, and each cache that a stage reads on its own, as it is first read."""
        found: dict[str, Dataset] = {}
        for name, reader in [*self.caches.items(), *self.every_source]:
            found.setdefault(self.label(name, reader), reader)
        return found

    @cached_property
    def _lone_labels(self) -> dict[str, str]:
        """Each cache's name by fingerprint, if the stages read several outside of mixtures."""
        labels: dict[str, str] = {}
        for name, reader in self.every_source:
            if name is None and reader.parts.fingerprint not in labels:
                label = reader.parts.name
                while label in self.caches or label in labels.values():
                    label += "'"
                labels[reader.parts.fingerprint] = label
        return labels if len(labels) > 1 else {}


def _is_recipe(target: str) -> bool:
    if "://" in target or os.path.isdir(target):
        return False
    return os.path.isfile(target) or target.lower().endswith(".toml")


def _state_in(target: str) -> Path | None:
    """The file of a loader's state, if a target is that or a checkpoint's folder."""
    file = (
        Path(target) if target.lower().endswith(".json") else Path(target, "tokenmill_state.json")
    )
    return file if "://" not in target and os.path.isfile(file) else None


def _saved_recipe(state: Path, overrides: Overrides, allow_code: bool) -> Recipe:
    """The recipe that an adapter saved with a state."""
    text = _read_state(state)[-1].run.recipe
    with naming(str(state)):
        if text is None:
            raise TokenmillError(
                "It holds no recipe: only an adapter saves one, for a loader from load_recipe. "
                "Name the recipe or the cache, and pass this file with --state."
            )
        keys = overridden(keys_in(text, state.parent), overrides, Path.cwd())
        return parse_recipe(resolve(keys, ""), allow_code=allow_code)


def _with_flags(recipe: Recipe, flags: Recipe) -> Recipe:
    """A length among the flags replaces any kind of length. The recipe's exclusions still hold."""
    if flags.has_length:
        recipe = recipe.with_length()
    if flags.transforms is not None:
        exclusions = [each for each in recipe.transforms or () if isinstance(each, Exclude)]
        flags = replace(flags, transforms=[*flags.transforms, *exclusions])
    return recipe.amended(flags)


def _read_state(path: Path) -> list[LoaderState]:
    with path.open("rb") as file:
        data = file.read(_LARGEST_STATE)
    try:
        with naming(str(path)):
            return decode_state(json.loads(data))
    except (ValueError, RecursionError):
        raise TokenmillError(
            f"{path} is not a state in JSON. A checkpoint is never unpickled: write the loader's "
            "state to a file of its own, with json.dump(loader.state_dict(), file)."
        ) from None


def _configs(recipe: Recipe) -> list[RunConfig]:
    return stage_configs(loader_settings(recipe))


def _with_saved(recipe: Recipe, states: list[LoaderState]) -> Recipe:
    """The recipe, with stages that take any setting that it lacks from the state."""
    stages = list(recipe.stages or [StageTable()])
    if len(states) > len(stages):
        raise TokenmillError(
            f"The state is in stage {len(states)}, so this needs a recipe with its [[stages]]."
        )
    if recipe.seed is None:
        recipe = replace(recipe, seed=states[0].run.settings["seed"])
    for number, state in enumerate(states):
        given = recipe.amended(stages[number]).given()
        saved = parse_keys(_saved_keys(state, given), Path.cwd()).given()
        if "global_batch_size" not in given:
            saved["global_batch_size"] = state.run.batch_sizes
        stages[number] = replace(stages[number], **saved)
    return replace(recipe, stages=tuple(stages))


def _resumed(recipe: Recipe, states: list[LoaderState]) -> Run:
    configs = _configs(_with_saved(recipe, states))
    return Run(configs).resumed(states, processes=1)


def _replayed(recipe: Recipe, states: list[LoaderState]) -> Run:
    """The run that saved a state: its past, and the future that it had ahead of it."""
    recipe = _with_saved(recipe, states)
    stages = []
    for number, stage in enumerate(recipe.stages):
        if not stage.has_length:
            stage = stage.with_length(
                epochs=recipe.epochs, steps=recipe.steps, tokens=recipe.tokens
            )
        if number < len(recipe.stages) - 1:
            stage = replace(stage, epochs=None)
        if number < len(states):
            stage = replace(stage, global_batch_size=states[number].run.batch_sizes)
        if number < len(states) - 1:  # it is finished
            stage = stage.with_length(steps=states[number].step)
        stages.append(stage)

    # A state does not hold the run's length, which shapes a batch only by padding the last one.
    endless = stages[-1].with_length(epochs=math.inf)
    last_stages = [stages[-1], endless] if recipe.drop_last is False else [endless]
    if len(states) < len(stages) and (stages[-1].steps or stages[-1].tokens):
        last_stages = [stages[-1]]  # it has not begun, and its weights may depend on its length
    for last in last_stages:
        configs = _configs(replace(recipe.with_length(), stages=(*stages[:-1], last)))
        run = Run([replace(config, replays=True) for config in configs], states)
        rows = run.stages[-1].sampler.total_rows
        if rows is not None and (len(states) < len(stages) or rows >= states[-1].position):
            break
    return run


def _saved_keys(state: LoaderState, given: Mapping[str, Any]) -> dict[str, Any]:
    """A state's settings as a recipe's keys, but for those that are given."""
    keys: dict[str, Any] = {}
    for key, value in state.run.settings.items():
        if key == LONGER_ROWS:  # which follows from the objective
            keys |= {} if "objective" in given else {"objective": "span_corruption"}
        elif key == "packing" and value == "Concat()":  # the default, which a source may not have
            continue
        elif key not in given:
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

"""Writing a loader's state, and checking one that is loaded. `frozen.py` has its format."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from tokenmill.errors import TokenmillError
from tokenmill.load.frozen import (
    CUSTOM,
    STATE_VERSION,
    LaterExclusion,
    SavedCache,
    SavedMixture,
    SavedRun,
    SavedState,
)
from tokenmill.load.schedule import BatchSchedule

T = TypeVar("T")


class LoaderState(NamedTuple):
    """A place in one stage, and what decides that stage's rows."""

    step: int
    position: int
    run: SavedRun

    def check_settings(self, settings: Mapping[str, Any]) -> None:
        saved = self.run.settings
        differences = [
            f"{name} was {saved.get(name)} and is now {value}"
            for name, value in (dict.fromkeys(saved) | dict(settings)).items()
            if saved.get(name) != value
            and not all(str(each).startswith(CUSTOM) for each in (saved.get(name), value))
        ]
        if differences:
            raise TokenmillError(
                f"The state was saved with another order of rows: {'; '.join(differences)}. "
                "Use the settings that the run began with, or start without this state."
            )

    def data(self, kind: type[T]) -> T:
        """The sampler's part, whose type is a struct tagged with its `kind`."""
        data, expected = self.run.data, kind.__struct_config__.tag  # type: ignore[attr-defined]
        if isinstance(data, dict) and data.get("kind", expected) != expected:
            remedy = "start without this state"
            if "stream" not in (data["kind"], expected):
                remedy = "end that data's stage at the saved step and add a stage for the new data"
            raise TokenmillError(
                f"The state was saved from a {data['kind']}, and this loader reads a {expected}. "
                f"Use the data that the run began with, or {remedy}."
            )
        try:
            return msgspec.convert(data, kind, str_keys=True)
        except msgspec.DecodeError as error:
            raise _not_a_state(error) from None


def encode_state(
    stages: Sequence[LoaderState],
    later_exclusions: Sequence[LaterExclusion] = (),
    recipe: str | None = None,
) -> dict[str, Any]:
    """The state of a run: the ends of its finished stages, and its place in the next."""
    *earlier, last = stages
    run = msgspec.structs.replace(
        last.run, earlier=earlier, later_exclusions=[*later_exclusions], recipe=recipe
    )
    course = msgspec.json.encode(run).decode()
    version = 2 if earlier or run.exclusions or later_exclusions or _is_new(run.data) else 1
    step, position = sum(each.step for each in stages), sum(each.position for each in stages)
    return msgspec.structs.asdict(SavedState(version, step, position, course))


def decode_state(state: object) -> list[LoaderState]:
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > STATE_VERSION:
        raise TokenmillError(
            f"The state has version {version}, and this tokenmill reads up to {STATE_VERSION}. "
            "Upgrade tokenmill."
        )
    try:
        saved = msgspec.convert(state, SavedState)
        run = msgspec.json.decode(saved.course, type=SavedRun)
    except msgspec.DecodeError as error:
        raise _not_a_state(error) from None
    stages = [LoaderState(*each) for each in run.earlier]
    step = saved.step - sum(each.step for each in stages)
    position = saved.position - sum(each.position for each in stages)
    # After a last step that was padded, the position lies inside that step.
    schedule = BatchSchedule(run.phases)
    earliest = schedule.position(step - 1) + 1 if step > 0 else 0
    if step < 0 or not earliest <= position <= schedule.position(step):
        raise TokenmillError(
            f"The state's step, {saved.step:,}, does not match its position: was it edited? "
            "To go on from another step, load the state as it was saved and call seek(step)."
        )
    return [*stages, LoaderState(step, position, msgspec.structs.replace(run, earlier=[]))]


def _is_new(data: Any) -> bool:
    """Whether a sampler's part has fields that a reader of version 1 would pass over."""
    if isinstance(data, SavedMixture):
        return bool(data.digest or data.remainders or data.planned) or any(
            each.packing for each in data.sources.values()
        )
    return isinstance(data, SavedCache) and bool(data.cache.packing)


def _not_a_state(error: Exception) -> TokenmillError:
    return TokenmillError(
        f"This is not a loader's state: {error}. Pass what `state_dict()` returned, unchanged."
    )

"""A saved state: a flat dict of numbers and strings, always with the same keys.

`torch.distributed.checkpoint` loads only the keys that a fresh object has, at every depth, so
whatever varies in shape is kept as one JSON string.
"""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from tokenmill.errors import TokenmillError
from tokenmill.load.timeline import Phase, Timeline

T = TypeVar("T")

VERSION = 1
_Count = Annotated[int, msgspec.Meta(ge=0)]


class Course(msgspec.Struct, kw_only=True):
    """All that decides which rows each step holds."""

    settings: dict[str, Any]  # must be the same on resuming
    lanes: int  # BlockShuffle's default
    batch_sizes: dict[int, int]  # as the caller gave them
    phases: Annotated[list[Phase], msgspec.Meta(min_length=1)]
    data: Any


class _Flat(msgspec.Struct):
    version: int
    step: _Count
    position: _Count
    course: str


class State(msgspec.Struct):
    step: int
    position: int
    course: Course

    def to_dict(self) -> dict[str, Any]:
        course = msgspec.json.encode(self.course).decode()
        return msgspec.structs.asdict(_Flat(VERSION, self.step, self.position, course))

    @classmethod
    def from_dict(cls, state: object) -> "State":
        version = state.get("version") if isinstance(state, Mapping) else None
        if isinstance(version, int) and version > VERSION:
            raise TokenmillError(
                f"The state has version {version}, and this tokenmill reads up to {VERSION}. "
                "Upgrade tokenmill."
            )
        try:
            flat = msgspec.convert(state, _Flat)
            course = msgspec.json.decode(flat.course, type=Course)
        except msgspec.DecodeError as error:
            raise _not_a_state(error) from None
        timeline = Timeline(course.phases)
        # After a last step that was padded, the position lies inside that step.
        earliest = timeline.position(flat.step - 1) + 1 if flat.step else 0
        if not earliest <= flat.position <= timeline.position(flat.step):
            raise TokenmillError(
                f"The state's step, {flat.step:,}, does not match its position: was it edited? "
                "To go on from another step, load the state as it was saved and call seek(step)."
            )
        return cls(flat.step, flat.position, course)

    def check_settings(self, settings: Mapping[str, Any]) -> None:
        saved = self.course.settings
        differences = [
            f"{name} was {saved.get(name)} and is now {value}"
            for name, value in settings.items()
            if saved.get(name) != value
        ]
        if differences:
            raise TokenmillError(
                f"The state was saved with another order of rows: {'; '.join(differences)}. "
                "Use the settings that the run began with, or start without this state."
            )


def decode_part(data: Any, kind: type[T]) -> T:
    """A supply's part of a state, whose type is a struct tagged with its `kind`."""
    expected = kind.__struct_config__.tag  # type: ignore[attr-defined]
    if isinstance(data, dict) and data.get("kind", expected) != expected:
        raise TokenmillError(
            f"The state was saved from a {data['kind']}, and this loader reads a {expected}. "
            "Use the data that the run began with, or start without this state."
        )
    try:
        return msgspec.convert(data, kind, str_keys=True)
    except msgspec.DecodeError as error:
        raise _not_a_state(error) from None


def _not_a_state(error: Exception) -> TokenmillError:
    return TokenmillError(
        f"This is not a loader's state: {error}. Pass what `state_dict()` returned, unchanged."
    )

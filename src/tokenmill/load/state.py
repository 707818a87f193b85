"""Writing a loader's state, and checking one that is loaded. `frozen.py` has its format."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import msgspec

from tokenmill.cache.reader import CacheReader
from tokenmill.errors import TokenmillError
from tokenmill.load.frozen import CUSTOM, STATE_VERSION, SavedRun, SavedSource, SavedState
from tokenmill.load.packing.packer import Packer
from tokenmill.load.schedule import BatchSchedule

T = TypeVar("T")


class LoaderState(NamedTuple):
    """A place in a run, and what decides that run's rows."""

    step: int
    position: int
    run: SavedRun

    def to_dict(self) -> dict[str, Any]:
        run = msgspec.json.encode(self.run).decode()
        return msgspec.structs.asdict(SavedState(STATE_VERSION, self.step, self.position, run))

    @classmethod
    def from_dict(cls, state: object) -> "LoaderState":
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
        schedule = BatchSchedule(run.phases)
        # After a last step that was padded, the position lies inside that step.
        earliest = schedule.position(saved.step - 1) + 1 if saved.step else 0
        if not earliest <= saved.position <= schedule.position(saved.step):
            raise TokenmillError(
                f"The state's step, {saved.step:,}, does not match its position: was it edited? "
                "To go on from another step, load the state as it was saved and call seek(step)."
            )
        return cls(saved.step, saved.position, run)

    def check_settings(self, settings: Mapping[str, Any]) -> None:
        saved = self.run.settings
        differences = [
            f"{name} was {saved.get(name)} and is now {value}"
            for name, value in settings.items()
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
            raise TokenmillError(
                f"The state was saved from a {data['kind']}, and this loader reads a {expected}. "
                "Use the data that the run began with, or start without this state."
            )
        try:
            return msgspec.convert(data, kind, str_keys=True)
        except msgspec.DecodeError as error:
            raise _not_a_state(error) from None


def saved_source(cache: CacheReader, packer: Packer) -> SavedSource:
    return SavedSource(cache.fingerprint, cache.num_documents, cache.num_tokens, packer.rows_digest)


def check_source(saved: SavedSource, cache: CacheReader, packer: Packer, what: str) -> None:
    if cache.fingerprint != saved.fingerprint:
        raise TokenmillError(
            f"The state was saved with other data: {what} had {saved.documents:,} documents, "
            f"{saved.tokens:,} tokens and the fingerprint {saved.fingerprint}, and is now "
            f"{cache.as_cache()!r} with the fingerprint {cache.fingerprint}. Use the cache that "
            "the run began with, or a copy, or start without this state."
        )
    if packer.rows_digest != saved.rows_digest:
        raise TokenmillError(
            f"The state was saved with other rows: your packing now cuts {what} in another way. "
            "Use the code and the options that the run began with, or start without this state."
        )


def _not_a_state(error: Exception) -> TokenmillError:
    return TokenmillError(
        f"This is not a loader's state: {error}. Pass what `state_dict()` returned, unchanged."
    )

"""Reading what made a cache and each of its attributes."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from tokenmill.cache.parts.part import Part
from tokenmill.cache.stored.attribute_index import read_index
from tokenmill.cache.stored.commits import key_of
from tokenmill.cache.stored.lineage import Lineage, Step, read_lineage, step_of
from tokenmill.cache.stored.manifest import DamagedCache, Manifest

_UNKNOWN = Step(name="unknown", describes_text=True)


def lineage_of(part: Part) -> Lineage:
    """The steps behind a part's cache, with all its splits and the attributes that it has now.

    Of a cache that an earlier release made, this gives what the manifest's settings tell.
    """
    stored = None
    with suppress(DamagedCache):  # the cache still loads, and `verify` reports this
        stored = read_lineage(part.folder, part.manifest)
    stored = stored or Lineage(_steps_in(part.manifest))
    made: list[tuple[Step, str]] = []
    for _, attribute in read_index(part.folder, part.manifest, part.attributes_folder).values():
        if attribute.made_by:
            steps = [attribute.step or _UNKNOWN]
        else:  # the cache was made with it
            steps = [step for step in stored.attributes if attribute.name in step.attributes]
            steps = steps or _kept_field(stored.steps, attribute.name) or [_UNKNOWN]
        made += [(step, attribute.name) for step in steps]
    return Lineage(stored.steps, _with_names(made))


def inherited_lineage(members: Iterable[Part], renamed: Mapping[str, str]) -> Lineage:
    """The lineages of the caches that a step reads, as one. It may rename some attributes."""
    lineages = [lineage_of(member) for member in members]
    steps = {key_of(step): step for each in lineages for step in each.steps}
    made = [
        (step, renamed.get(name, name))
        for each in lineages
        for step in each.attributes
        for name in step.attributes
    ]
    return Lineage(list(steps.values()), _with_names(made))


def _with_names(made: Iterable[tuple[Step, str]]) -> list[Step]:
    """Each distinct step once, with the names of all the attributes that it made."""
    steps: dict[str, Step] = {}
    for step, name in made:
        bare = replace(step, attributes=[])
        if name not in (names := steps.setdefault(key_of(bare), bare).attributes):
            names.append(name)
    return list(steps.values())


def _kept_field(steps: list[Step], name: str) -> list[Step]:
    """The step of an attribute that a build took from its records."""
    return [
        Step(
            name="field",
            settings={"fields": step.settings["fields"]},
            inputs={label: value for label, value in step.inputs.items() if label == "files"},
            version=step.version,
        )
        for step in steps
        if name in step.settings.get("fields", ())
    ]


def _steps_in(manifest: Manifest) -> list[Step]:
    *earlier, last = map(step_of, reversed(manifest.history()))
    own: dict[str, Any] = {
        "outputs": {name: split.fingerprint for name, split in manifest.splits.items()},
        "documents": sum(split.documents for split in manifest.splits.values()),
        "tokens": sum(split.tokens for split in manifest.splits.values()),
        "dropped": manifest.dropped,  # the earlier steps' too, which cannot be told apart
    }
    return [*earlier, replace(last, **own)]

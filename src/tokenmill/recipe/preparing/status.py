"""Whether a step of a recipe has been done, and if not, why it has to be."""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple

from tokenmill.cache.stored.commits import key_of
from tokenmill.errors import TokenmillError
from tokenmill.prepare.sources import hub
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.prepare.sources.listing import find
from tokenmill.prepare.sources.records import ReadOptions
from tokenmill.recipe.caches import Step
from tokenmill.recipe.preparing.calls import Call, mentions
from tokenmill.recipe.stamps import Stamp, StampedCache, caches_at, changed_settings
from tokenmill.storage.home import home
from tokenmill.storage.local import atomic_write
from tokenmill.storage.remote import display

Status = Literal["done", "missing", "stale", "unchecked"]
# These judge a document by the others, so a change to one member of a union reaches them all.
_COMPARING = ("near_duplicates", "repeated_lines", "percentile")


class StepStatus(NamedTuple):
    """What `prepare_recipe` found of one step, before it did any."""

    step: str
    """Its place in the recipe, such as `caches.web` or `caches.web.annotate.1 (quality)`."""
    status: Status
    """An unchecked step may well be done, but only its job can tell, by reading the input."""
    reason: str


class StepState:
    """A step's caches and input files, as they are at one moment."""

    def __init__(self, call: Call) -> None:
        self._call, self._step = call, call.step
        self._options = call.step.table.storage_options
        self.caches = [StampedCache(out, self._options) for out in call.step.outs]
        self._absent: dict[str, TokenmillError] = {}  # its inputs that cannot be listed, and why
        self._files: dict[str, Sequence[SourceFile]] = {}  # by the path that names them
        self._read = [StampedCache(each, self._options) for each in call.step.inputs]
        self._list_input()

    @cached_property
    def status(self) -> StepStatus:
        found = [self._status_in(cache) for cache in self.caches]
        for status in ("stale", "missing", "unchecked"):
            for cache, (own, reason) in zip(self.caches, found, strict=True):
                if own == status:
                    if len(set(found)) > 1:
                        name = os.path.basename(cache.folder.location)
                        reason = f"in {name}, {reason}" if reason else f"{name} lacks it"
                    return StepStatus(self._step.label, own, reason)
        return StepStatus(self._step.label, "done", "")

    @property
    def is_partly_missing(self) -> bool:
        return any(self._status_in(cache)[0] == "missing" for cache in self.caches)

    @property
    def attributes_made(self) -> set[str]:
        """The names that it is known to add. A side file's or a function's are the last time's."""
        stamps = (cache.stamp_of(self._step) or self._replaced(cache) for cache in self.caches)
        return {*(self._call.names or ())}.union(*(each.attributes for each in stamps if each))

    def require_input(self) -> None:
        for error in self._absent.values():
            raise error

    def record(self) -> None:
        """After the job has run, stamp its caches with the input as it was beforehand."""
        for out, before in zip(self._step.outs, self.caches, strict=True):
            after = StampedCache(out, self._options)
            made = {name.lower() for name in self._call.names or ()}
            made |= {name for name, _ in after.attributes.items() - before.attributes.items()}
            if earlier := before.stamp_of(self._step):
                made |= earlier.attributes.keys()
            if self._step.command != "annotate":
                made = set()  # the manifest covers a cache's own attributes
            after.add_stamp(self._step, made, self._inputs(before), self._side_files)
            self._remember_files(after)

    def _status_in(self, cache: StampedCache) -> tuple[Status, str]:
        if cache.manifest is None:
            return "missing", ""
        if (stamp := cache.stamp_of(self._step)) is None:
            if earlier := self._replaced(cache):
                return "stale", changed_settings(self._step, earlier)
            names = [name.lower() for name in self._call.names or ()]
            if self._step.command == "annotate" and cache.attributes.keys().isdisjoint(names):
                return "missing", ""
            return "unchecked", "what is there was not made by this recipe"
        # What has been added to its input since, such as another attribute, changes nothing.
        now = self._inputs(cache)
        for name, was in stamp.inputs.items():
            if now.get(name) != was and (name in now or not self._absent):
                return "stale", f"{name} has changed"
        return self._status_of_files(cache, stamp) if self._files else ("done", "")

    def _status_of_files(self, cache: StampedCache, stamp: Stamp) -> tuple[Status, str]:
        """Input that was deleted makes no step stale, but the rest is still compared."""
        try:
            known = json.loads(self._memo(cache).read_bytes())
        except (OSError, ValueError):
            known = None
        if known is None and self._absent:
            return "done", ""
        found: tuple[Status, str] = "unchecked", "its input has not been compared here"
        if known is not None:
            now = self._versions()
            changes = (_first_change(known.get(key, {}), now[key]) for key in now)
            found = next((("stale", each) for each in changes if each), ("done", ""))
        if found[0] == "done" or stamp.side_files is None:
            return found
        # `annotate` cannot tell that it has joined the same files before.
        if stamp.side_files != self._side_files:
            return "stale", "its files have changed"
        self._remember_files(cache)
        return "done", ""

    def _replaced(self, cache: StampedCache) -> Stamp | None:
        """The stamp of an earlier step that made what this one makes."""
        step, names = self._step, {name.lower() for name in self._call.names or ()}
        for stamp in cache.stamps():
            if step.command != "annotate":
                if stamp.command != "annotate":
                    return stamp
            elif names & stamp.attributes.keys() or (not names and _same_maker(step, stamp)):
                return stamp
        return None

    def _inputs(self, cache: StampedCache) -> dict[str, str]:
        """A hash of each cache and attribute that the step reads, by its name in a message."""
        step, inputs = self._step, {}
        if self._read:
            name = " or ".join(dict.fromkeys(table.where for table in step.reads)) or "its source"
            inputs[name] = key_of([each.documents for each in self._read])
            for attribute in {name for each in self._read for name in each.attributes}:
                values = [each.attributes.get(attribute) for each in self._read]
                inputs[f"the attribute {attribute} of {name}"] = key_of(values)
        if step.command != "annotate":
            return inputs
        own = {name.lower() for name in self._call.names or ()}
        for name, digest in cache.attributes.items():
            if name not in own and mentions(step, name):
                inputs[f"the attribute {name}"] = digest
        if str(step.settings.get("name")).replace("-", "_") in _COMPARING:
            for each in self.caches:
                name = f"{step.table.where}/{os.path.basename(each.folder.location)}"
                if step.table.has_members and each.manifest:
                    inputs[name] = each.manifest.checksum
        return inputs

    def _list_input(self) -> None:
        """Find the files that it reads, and the caches that the recipe does not make."""
        if self._step.command != "annotate" and self._call.argument is None:
            self._absent[""] = TokenmillError("Its folder is no longer there. Put it back.")
        for location in self._step.files:
            is_tokenizer = location == self._call.keywords.get("tokenizer")
            if not is_tokenizer and (caches := caches_at(location, self._options)):
                self._read += caches
                continue
            try:
                self._files[display(location)] = self._find(location)
            except TokenmillError as error:
                self._absent[location] = error

    def _versions(self) -> dict[str, dict[str, str | None]]:
        found = self._files.items()
        return {key: {file.location: file.version for file in files} for key, files in found}

    @cached_property
    def _side_files(self) -> str | None:
        """A hash of the bytes of its side files, if it has any."""
        if "file" not in self._step.settings:
            return None
        digests = []
        for file in sorted(chain(*self._files.values()), key=lambda file: file.location):
            with file.open() as stream:
                digests.append(hashlib.file_digest(stream, "sha256").hexdigest())
        return key_of(digests)

    def _find(self, location: str) -> Sequence[SourceFile]:
        if hub.is_dataset(location) and "file" not in self._step.settings:
            options = ReadOptions(
                revision=self._call.keywords.get("revision"), storage_options=self._options
            )
            return [SourceFile("", display(location), 0, hub.pin([location], options)[1])]
        if self._step.command == "import" and os.path.exists(f"{location}.idx"):
            location += ".*"  # Megatron's prefix
        if not (files := find(location, self._options, _hidden).files):
            raise TokenmillError(f"There is no file in {display(location)}. Check the path.")
        return files

    def _remember_files(self, cache: StampedCache) -> None:
        with suppress(OSError), atomic_write(self._memo(cache), durable=False) as file:
            file.write(json.dumps(self._versions()).encode())

    def _memo(self, cache: StampedCache) -> Path:
        """Where this machine notes the files' dates, which a cache must not hold."""
        made = cache.stamp_of(self._step)
        return home() / "prepared" / key_of([cache.folder.location, made])


def _hidden(path: str) -> str | None:
    """Any other file may matter: a model's folder or a dataset's card is no data, but is read."""
    return "hidden" if os.path.basename(path).startswith(".") else None


def _same_maker(step: Step, stamp: Stamp) -> bool:
    """Whether a stamp is of the same side file or function, whose attributes are not known yet."""
    if stamp.key in step.table.key:  # another step of the recipe left it
        return False
    own, old = (str(each.get("file", each.get("name"))) for each in (step.decisive, stamp.settings))
    return os.path.basename(own.partition("@")[0]) == os.path.basename(old.partition("@")[0])


def _first_change(known: dict[str, str | None], now: dict[str, str | None]) -> str | None:
    for name in sorted(known.keys() | now.keys()):
        if name not in known or name not in now:
            return f"{name} {'is new' if name in now else 'is gone'}"
        if now[name] is None or now[name] != known[name]:
            return f"{name} has another size or date"
    return None

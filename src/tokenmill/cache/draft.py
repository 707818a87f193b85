"""A cache in the making: the commit protocol that builds, imports and rewrites share.

A builder publishes its plan, commits shards and a receipt for each stretch of input, and writes
the manifest last. The work is deterministic and named by its content, so builders of one plan
need no lock, and doing a piece twice is harmless.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from tokenmill.cache.format import MANIFEST, RECEIPTS, SOURCES
from tokenmill.cache.manifest import DamagedCache, Manifest, find_manifest, read_listed, to_json
from tokenmill.cache.origins import SourceTable
from tokenmill.cache.plan import Plan
from tokenmill.cache.receipts import Receipt, add_up
from tokenmill.cache.verify import damaged_shards, find_damage, shard_files
from tokenmill.errors import TokenmillError
from tokenmill.storage.folder import UNFINISHED, Folder

T = TypeVar("T")
Made = TypeVar("Made", bound=Manifest | None)

_PLAN = f"{UNFINISHED}/plan.json"
_NOTICE = f"{UNFINISHED}/README"
_OURS = re.compile(
    rf"{re.escape(UNFINISHED)}/.*|[^/]+/(shards\.bin|[0-9a-f]{{32}}\.(ds|ds\.index|origins|lines|pages))"
)
_HARMLESS = {".DS_Store", ".gitkeep", "lost+found"}


@dataclass(frozen=True)
class Draft:
    folder: Folder
    plan: Plan
    inputs: str = ""  # identifies what is read, to refuse a builder that reads something else

    def make(
        self,
        work: Callable[[bool], Made],
        *,
        overwrite: bool,
        changes: Callable[[Manifest], list[str]] = lambda _: [],
    ) -> Manifest | Made:
        """Reuse the finished cache if it is the one wanted. Otherwise call `work`.

        `work` is told whether this is the plan's first builder, and ends by calling `finish`.
        `changes` names how the input differs from that of a finished cache with the same plan.
        """
        with _explaining_failures(self.folder):
            while (manifest := self._reusable(overwrite, changes)) is None:
                with self._unless_overtaken():
                    first = self._claim(overwrite)
                    self.stop_if_finished()
                    try:
                        return work(first)
                    except TokenmillError:
                        # Without the plan, the command that the error advises keeps the work.
                        with suppress(TokenmillError, OSError):
                            self.folder.delete([_PLAN])
                        raise
            return manifest

    def stop_if_finished(self) -> None:
        """For `work` to call now and then, in case another builder gets there first."""
        if find_manifest(self.folder):
            raise TokenmillError(f"Another builder has finished {self.folder.location}.")

    def note(self, key: str, value: Any) -> None:
        self.folder.write(f"{UNFINISHED}/{key}.json", to_json(value))

    def recall(self, key: str, kind: type[T]) -> T | None:
        try:
            return msgspec.json.decode(
                self.folder.read(f"{UNFINISHED}/{key}.json") or b"", type=kind
            )
        except msgspec.DecodeError:
            return None

    def commit(self, receipt: Receipt) -> None:
        self.note(receipt.key, receipt)

    def receipt(self, key: str) -> Receipt | None:
        return self.recall(key, Receipt)

    def finish(
        self,
        receipts: Sequence[Receipt],
        tokenizer_files: Mapping[str, bytes],
        *,
        sources: SourceTable | None = None,
        dropped: Mapping[str, int] | None = None,
    ) -> Manifest:
        """Write the tables and the manifest. A rewrite passes its input's sources and drops."""
        manifest, files = add_up(self.plan, receipts, tokenizer_files, sources, dropped or {})
        if find_manifest(self.folder) is None:
            self._check_shards(receipts)
            for name, data in files.items():
                self.folder.write(name, data)
            self.folder.write(MANIFEST, manifest.encode(), replace=False)
        if find_manifest(self.folder) != manifest:
            raise self._refusal("a cache", ["another builder finished it from other input"])
        self._sweep(manifest)
        return manifest

    def _reusable(
        self, overwrite: bool, changes: Callable[[Manifest], list[str]]
    ) -> Manifest | None:
        manifest = None
        try:
            if (manifest := find_manifest(self.folder)) is None:
                return None
            problems = self.plan.differences(Plan.behind(manifest))
            if not problems:
                damage = find_damage(self.folder, manifest, thorough=overwrite)
                problems = [f"{name} {what}" for name, what in damage.items()][:5]
            if not (problems := problems or changes(manifest)):
                self._sweep(manifest)
                return manifest
            if not overwrite:
                raise self._refusal("a cache", problems)
        except DamagedCache:
            if not overwrite:
                raise
        self._reopen(manifest)
        return None

    def _claim(self, overwrite: bool) -> bool:
        """Publish the plan. Return whether this builder is the first to do so."""
        entries = set(self.folder.entries()) - _HARMLESS
        if entries and UNFINISHED not in entries and not {RECEIPTS, SOURCES} <= entries:
            raise TokenmillError(
                f"{self.folder.location} holds files that are not a tokenmill cache, such as "
                f"{min(entries)!r}. Choose a new or empty folder for --out."
            )
        self._mark_unfinished()
        mine = to_json([self.plan, self.inputs])
        if self.folder.write(_PLAN, mine, replace=False):
            return True
        if (stored := self.folder.read(_PLAN) or mine) == mine:
            return False
        if not overwrite:
            plan, _ = msgspec.json.decode(stored, type=tuple[Plan, str])
            problems = self.plan.differences(plan) or ["the source files differ"]
            raise self._refusal("an unfinished cache", problems)
        return self.folder.write(_PLAN, mine)

    def _mark_unfinished(self) -> None:
        notice = b"This cache is unfinished. Run its command again to go on.\n"
        self.folder.write(_NOTICE, notice, replace=False)

    @contextmanager
    def _unless_overtaken(self) -> Iterator[None]:
        """The builder that finishes sweeps the others' scratch files away, which fails them."""
        try:
            yield
        except (TokenmillError, OSError):
            if find_manifest(self.folder) is None:
                raise

    def _check_shards(self, receipts: Sequence[Receipt]) -> None:
        if len(whole := self._whole(receipts, thorough=False)) < len(receipts):
            lost = {receipt.key for receipt in receipts} - {receipt.key for receipt in whole}
            self.folder.delete(f"{UNFINISHED}/{key}.json" for key in lost)
            raise TokenmillError(
                f"Some shards of {self.folder.location} were removed or cut short while it was "
                "unfinished. Run the same command again to redo them."
            )

    def _whole(self, receipts: Sequence[Receipt], *, thorough: bool) -> list[Receipt]:
        files = [list(receipt.files(self.plan.vocabulary.dtype)) for receipt in receipts]
        damage = damaged_shards(self.folder, (f for each in files for f in each), thorough=thorough)
        return [
            receipt
            for receipt, each in zip(receipts, files, strict=True)
            if not any(file.name in damage for file in each)
        ]

    def _reopen(self, manifest: Manifest | None) -> None:
        """Make a finished cache unfinished, with receipts for the shards that are sound."""
        self._mark_unfinished()
        if manifest is None:
            return self.folder.delete([MANIFEST])
        with suppress(DamagedCache, FileNotFoundError):
            if manifest.vocabulary == self.plan.vocabulary:
                for receipt in self._whole(read_receipts(self.folder, manifest), thorough=True):
                    if not receipt.capped:
                        self.commit(receipt)
        if find_manifest(self.folder) == manifest:  # else another builder has replaced it
            self.folder.delete([MANIFEST, *manifest.tokenizer_files()])
        return None

    def _sweep(self, manifest: Manifest) -> None:
        """Delete tokenmill's files that the finished cache does not use, and no others."""
        files = shard_files(self.folder, manifest, manifest.splits)
        used = {*manifest.files, *(file.name for file in files)}
        with suppress(OSError, TokenmillError):  # a read-only cache is still finished
            names = self.folder.sizes().keys() - used
            self.folder.delete(name for name in names if _OURS.fullmatch(name))

    def _refusal(self, what: str, problems: list[str]) -> TokenmillError:
        return TokenmillError(
            f"{self.folder.location} already holds {what} that does not match this command: "
            f"{'; '.join(problems)}. Pass --overwrite to replace it, or choose another --out."
        )


def read_receipts(folder: Folder, manifest: Manifest) -> list[Receipt]:
    return msgspec.json.decode(read_listed(folder, manifest, RECEIPTS), type=list[Receipt])


@contextmanager
def _explaining_failures(folder: Folder) -> Iterator[None]:
    """Turn a full disk, a missing permission and the like into advice."""
    try:
        yield
    except OSError as error:
        raise TokenmillError(
            f"Cannot write the cache at {folder.location}: {error}. Put that right and run the "
            "same command again: finished work is kept."
        ) from error

"""Where new attributes go, and whether they may."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import msgspec
import pyarrow as pa

from tokenmill.cache.attributes import index
from tokenmill.cache.attributes.names import check_names
from tokenmill.cache.attributes.writer import add_attributes, write_attributes
from tokenmill.cache.manifest import find_manifest
from tokenmill.cache.reader import CacheReader
from tokenmill.errors import TokenmillError
from tokenmill.prepare.annotate.annotator import Annotations
from tokenmill.storage.folder import Folder


@dataclass(frozen=True)
class AttributeDestination:
    splits: Sequence[CacheReader]
    made_by: str  # identifies the annotator and its input, or is empty if nothing can
    overwrite: bool

    @staticmethod
    def folder_of(reader: CacheReader) -> Folder:
        return reader.attributes_folder or reader.folder.child(index.FOLDER)

    def is_done(self) -> bool:
        """Whether the same annotator has finished, and all that it made is still there."""

        def done(reader: CacheReader) -> bool:
            now = index.read_index(reader.folder, reader.manifest, reader.attributes_folder)
            additions = index.read_additions(self.folder_of(reader), reader.manifest)
            made = (
                each
                for addition in additions
                for each in addition
                if (each.split, each.made_by) == (reader.split, self.made_by)
            )
            kept = [now[each.split, each.name.lower()].stored.made_by for each in made]
            return set(kept) == {self.made_by}

        return bool(self.made_by) and all(map(done, self.splits))

    def check(self, names: Sequence[str], splits: Iterable[CacheReader] | None = None) -> None:
        """Refuse names that cannot be added, and a cache that is no longer the one opened."""
        check_names(names, "Give it another name.")
        for reader in self.splits if splits is None else splits:
            if find_manifest(reader.folder) != reader.manifest:
                raise TokenmillError(
                    f"The cache at {reader.location} was rebuilt while open. Open it again."
                )
            taken = {name.lower() for name in reader.attributes.stored_names}
            for name in names:
                if name.lower() in taken and not self.overwrite:
                    raise TokenmillError(
                        f"The {reader.split} split of {reader.location} already has an attribute "
                        f"{name!r}. Pass --overwrite to replace it, or choose another name. If it "
                        "is a key to join on, name it with --on."
                    )

    def check_folder(self) -> None:
        if not self.overwrite and self._foreign(reader := self.splits[0]):
            raise TokenmillError(
                f"{self.folder_of(reader).location} holds the attributes of another cache, or of "
                "an earlier build. Pass --overwrite to delete them, or name another folder."
            )

    def store(self, annotations: Annotations) -> None:
        """Write the tables, and list each cache's in one step."""
        for _, group in groupby(annotations, lambda reader: reader.location):
            readers, stored = list(group), []
            folder = self.folder_of(readers[0])
            foreign = self._foreign(readers[0]) if self.overwrite else []
            for reader in readers:
                tables = self._checked(reader, annotations[reader])
                stored += write_attributes(folder, reader.split, tables)
            stored = [msgspec.structs.replace(each, made_by=self.made_by) for each in stored]
            names = list(dict.fromkeys(each.name for each in stored))
            add_attributes(folder, readers[0].manifest, stored, partial(self.check, names, readers))
            folder.delete({*foreign} - {name for each in stored for name, _ in each.paths()})

    def _checked(self, reader: CacheReader, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        rows = 0
        for table in tables:
            if not rows:
                self.check(table.column_names, [reader])
            rows += len(table)
            yield table
        if rows != reader.num_documents:
            raise TokenmillError(
                f"The new attributes have {rows:,} rows for {reader.num_documents:,} documents of "
                f"the {reader.split} split. Give one for each document, in order, or name keys to "
                "join on with --on. A build leaves out empty, filtered and held-out records."
            )

    def _foreign(self, reader: CacheReader) -> list[str]:
        """The files in a folder outside the cache, if they were made for another."""
        if (folder := reader.attributes_folder) is None:
            return []
        names = [name for name in folder.sizes() if index.OURS.fullmatch(name)]
        listed = any(name.endswith(".json") for name in names)
        return names if listed and index.addition_name(reader.manifest, 0) not in names else []

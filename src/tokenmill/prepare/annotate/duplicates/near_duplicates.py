"""`NearDuplicates`: MinHash clusters, as attributes."""

import copy
import shlex
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenmill.cache.attributes.reader import BLOCK_DOCUMENTS, AttributeReader
from tokenmill.cache.reader import Cache, CacheReader, open_splits
from tokenmill.errors import TokenmillError, check_types, share, whole_number
from tokenmill.prepare.annotate.annotator import AnnotationJob, Annotations, Annotator
from tokenmill.prepare.annotate.duplicates.clusters import Clusters
from tokenmill.prepare.annotate.duplicates.matching import find_links
from tokenmill.prepare.annotate.duplicates.minhash import MinHash, bands_for
from tokenmill.prepare.annotate.summary import findings, how_to_drop
from tokenmill.storage.folder import Location, StorageOptions

if TYPE_CHECKING:
    from tokenmill.cache.views.conditions import Expression

_BANDS, _ROWS = 14, 8  # FineWeb's
_MOST_HASHES = 10_000
_MOST_NGRAM = 1000


class NearDuplicates(Annotator):
    """Clusters documents that share most of their word n-grams, by MinHash.

    It adds `cluster`, `cluster_size` and `duplicate`, which is false for one document of each
    cluster. All the splits and caches that are annotated together are compared with each other.

    Args:
        threshold: The Jaccard similarity at which about half of all pairs match. It chooses the
            bands and rows, in place of those two options.
        bands: Documents match if all the hashes of any band are equal. By default 14.
        rows: The hashes in a band. By default 8.
        ngram: The words in an n-gram.
        best: An attribute, or an SQL expression. Keep the document for which it is highest, and
            not the first.
        against: Other caches, which are only read. A document that is near one of theirs is a
            duplicate.
        against_splits: The same, for the splits that are not being annotated.
        seed: Chooses the hash functions.
    """

    _names = ("duplicate", "cluster", "cluster_size")
    _one_pass = True  # the last task sorts the keys, which are small beside the text

    def __init__(
        self,
        *,
        threshold: float | None = None,
        bands: int | None = None,
        rows: int | None = None,
        ngram: int = 5,
        best: str | None = None,
        against: Cache | Location | Sequence[Cache | Location] | None = None,
        against_splits: bool = False,
        seed: int = 0,
    ) -> None:
        check_types(NearDuplicates.__init__, locals())
        if threshold is not None:
            if (bands, rows) != (None, None):
                raise TokenmillError("--threshold chooses --bands and --rows. Pass it, or those.")
            if not 0.3 <= share("threshold", threshold) < 1:
                raise TokenmillError(
                    f"threshold must be at least 0.3 and below 1, not {threshold}. Below that, "
                    "common phrases link unrelated documents. For exact copies, use dedup."
                )
            bands, rows = bands_for(threshold)
        self.bands = whole_number("bands", _BANDS if bands is None else bands, least=1)
        self.rows = whole_number("rows", _ROWS if rows is None else rows, least=1)
        if self.bands * self.rows > _MOST_HASHES:
            raise TokenmillError(f"--bands times --rows can be at most {_MOST_HASHES:,}.")
        if (ngram := whole_number("ngram", ngram, least=1)) > _MOST_NGRAM:
            raise TokenmillError(f"ngram can be at most {_MOST_NGRAM:,} words, not {ngram:,}.")
        seed = whole_number("seed", seed, least=0)
        self._minhash = MinHash(ngram=ngram, bands=self.bands, rows=self.rows, seed=seed)
        self._best, self._against, self._against_splits = best, against, against_splits
        self._references: list[CacheReader] = []  # read, and not annotated
        self._scores: dict[CacheReader, Expression] = {}

    def _opened(self, splits: Sequence[CacheReader], storage_options: StorageOptions) -> Self:
        opened = copy.copy(self)
        opened._references = self._open_references(splits, storage_options)
        for reader in [*splits, *opened._references]:
            _ = reader.tokenizer  # refuses a cache that has none
        if self._best is not None:
            opened._scores = {reader: _score(self._best, reader.attributes) for reader in splits}
        return opened

    def _open_references(
        self, splits: Sequence[CacheReader], storage_options: StorageOptions
    ) -> list[CacheReader]:
        annotated = {(reader.location, reader.split) for reader in splits}

        def others(readers: list[CacheReader]) -> list[CacheReader]:
            return [each for each in readers if (each.location, each.split) not in annotated]

        named = open_splits(self._against, storage_options)
        if named and not others(named):
            raise TokenmillError("--against names only what is being annotated. Leave it out.")
        if self._against_splits:
            if not (beside := [each for reader in splits for each in reader.other_splits()]):
                raise TokenmillError(
                    f"The cache at {splits[0].location} has no split but {splits[0].split!r}. "
                    "Leave out --against-splits, or name another cache with --against."
                )
            named += beside
        return list({(r.location, r.split, r.fingerprint): r for r in others(named)}.values())

    def _identity(self, splits: Sequence[CacheReader]) -> Any:
        read = [[r.attributes.digest(n) for n in score.names] for r, score in self._scores.items()]
        references = [(each.manifest.checksum, each.fingerprint) for each in self._references]
        return [list(map(str, astuple(self._minhash))), self._best, read, references]

    def _annotate(self, run: AnnotationJob) -> Annotations:
        readers = [*run.splits, *self._references]
        *starts, total = accumulate((reader.num_documents for reader in readers), initial=0)
        firsts = dict(zip(readers, starts, strict=True))
        links = find_links(run, readers, self._minhash)
        file = run.cleanup.enter_context(tempfile.TemporaryFile(dir=run.spill.path))  # noqa: SIM115
        clusters = Clusters(total, file)
        for later, earlier in links:
            clusters.join(later, earlier)
        clusters.count()
        # Held-out text stays, whatever its score, so that its copies leave the training data.
        training = [reader for reader in run.splits if reader.split == "train"]
        for rank in self._references, [r for r in run.splits if r not in training], training:
            for reader in rank:
                for start, stop in _blocks(reader):
                    clusters.offer(firsts[reader] + start, self._scored(reader, start, stop))
            clusters.settle()

        def tables(reader: CacheReader) -> Iterator[pa.Table]:
            for start, stop in _blocks(reader):
                columns = clusters.rows(firsts[reader] + start, firsts[reader] + stop)
                yield pa.table(list(columns), names=self._names)

        return {reader: tables(reader) for reader in run.splits}

    def _scored(self, reader: CacheReader, start: int, stop: int) -> NDArray[np.float64]:
        if reader not in self._scores:
            return np.zeros(stop - start)
        scores = self._scores[reader].evaluate(start, np.ones(stop - start, bool)).to_numpy()
        return np.where(np.isnan(scores), -np.inf, scores)  # a null too

    def _summary(self, results: Mapping[CacheReader, AttributeReader]) -> str:
        lines = findings(results, "duplicate", "near-duplicates")
        largest, command = 1, ""
        for reader, attributes in results.items():
            for block in attributes.blocks(["cluster", "cluster_size"]):
                row = int(np.argmax(block["cluster_size"].to_numpy()))
                if (size := block["cluster_size"][row].as_py()) > largest:
                    largest, command = size, _show_command(reader, block["cluster"][row].as_py())
        if command:
            lines.append(f"The largest cluster has {largest:,} documents: {command}")
        return "\n".join([*lines, how_to_drop("NOT duplicate")])


def _score(best: str, attributes: AttributeReader) -> "Expression":
    from tokenmill.cache.views.conditions import Expression

    if best.lower() in map(str.lower, attributes.names):  # it may hold spaces, or be a keyword
        best = '"{}"'.format(best.replace('"', '""'))
    return Expression(best, attributes, "DOUBLE")


def _blocks(reader: CacheReader) -> Iterator[tuple[int, int]]:
    for start in range(0, reader.num_documents, BLOCK_DOCUMENTS):
        yield start, min(start + BLOCK_DOCUMENTS, reader.num_documents)


def _show_command(reader: CacheReader, cluster: int) -> str:
    flags = ["--split", reader.split] * (reader.split != "train")
    if reader.attributes_folder is not None:
        flags += ["--attributes-dir", reader.attributes_folder.location]
    return f"`tokenmill show {shlex.join([reader.location, *flags])} --cluster {cluster}`"

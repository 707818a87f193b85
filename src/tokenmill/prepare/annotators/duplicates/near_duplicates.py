"""`NearDuplicates`: clusters of similar documents, as attributes.

MinHash links the documents that may be alike, links make groups, and each group is divided into
clusters by the documents' exact similarity.
"""

import copy
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenmill.cache.attributes.reader import BLOCK_DOCUMENTS, AttributeReader
from tokenmill.cache.cache import Cache, open_dataset, open_splits
from tokenmill.cache.dataset import Dataset
from tokenmill.errors import TokenmillError, share, whole_number
from tokenmill.option_names import option, option_name
from tokenmill.prepare.annotate.annotator import (
    AnnotationInputs,
    AnnotationJob,
    Annotations,
    BuiltInAnnotator,
    DocumentBatch,
    split_identity,
    without_copies,
)
from tokenmill.prepare.annotate.summary import Results, how_to_drop
from tokenmill.prepare.annotators.duplicates import clusters
from tokenmill.prepare.annotators.duplicates.clusters import Clusterer, Members
from tokenmill.prepare.annotators.duplicates.groups import Groups, mapped_zeros
from tokenmill.prepare.annotators.duplicates.matching import find_links
from tokenmill.prepare.annotators.duplicates.minhash import (
    BANDS,
    MinHash,
    rows_for,
    unchecked_shape,
)
from tokenmill.prepare.annotators.duplicates.similarity import has_prompts, keys_of
from tokenmill.prepare.jobs.spill import SpillFolder
from tokenmill.prepare.keywords import checks_keywords
from tokenmill.storage.folder import Location, StorageOptions

if TYPE_CHECKING:
    from tokenmill.cache.views.conditions import Expression

_THRESHOLD = 0.75  # FineWeb's aim
_MOST_HASHES = 10_000
_MOST_NGRAM = 1000
_LEAST_UNIT, _MOST_UNITS = 2**11, 2**12  # documents that are judged together, and such units


class NearDuplicates(BuiltInAnnotator):
    """Marks the documents that share most of their word n-grams with one that stays.

    It adds `duplicate`, `cluster`, `cluster_size` and `duplicate_similarity`. All the splits and
    caches that are annotated together are compared with each other.

    Args:
        threshold: The least Jaccard similarity of a duplicate to the document that stays. By
            default 0.75.
        bands: Documents are compared if all the MinHash hashes of any band are equal. By default
            14. More bands miss fewer pairs.
        rows: The hashes in a band. By default they follow from the threshold: 8 for 0.75.
        check_matches: Measure each match against the document that stays. Without that, all the
            documents that are linked through any band are one cluster, as in FineWeb.
        ngram: The words in an n-gram.
        best: An attribute, or an SQL expression. Keep the document for which it is highest, and
            not the first.
        against: Other caches, which are only read. A document that is near one of theirs is a
            duplicate.
        against_splits: The same, for the splits that are not being annotated. By default, this is
            done when `train` is annotated.
        seed: Chooses the hash functions.
    """

    names = ("duplicate", "cluster", "cluster_size", "duplicate_similarity")
    kind = "NearDuplicates"

    @checks_keywords
    def __init__(
        self,
        *,
        threshold: float | None = None,
        bands: int | None = None,
        rows: int | None = None,
        check_matches: bool = True,
        ngram: int = 5,
        best: str | None = None,
        against: Cache | Location | Sequence[Cache | Location] | None = None,
        against_splits: bool | None = None,
        seed: int = 0,
    ) -> None:
        if threshold is not None and not 0.3 <= share("threshold", threshold) < 1:
            raise TokenmillError(
                f"{option_name('threshold')} must be at least 0.3 and below 1, not {threshold}. "
                "Below that, common phrases link unrelated documents. For exact copies, use dedup."
            )
        if threshold is not None and not check_matches:
            if (bands, rows) != (None, None):
                raise TokenmillError(
                    f"Without checks, {option('threshold')} chooses {option('bands')} and "
                    f"{option('rows')}. Pass it, or those."
                )
            bands, rows = unchecked_shape(threshold)
        threshold = _THRESHOLD if threshold is None else float(threshold)
        self._threshold = threshold if check_matches else None
        self.bands = whole_number("bands", BANDS if bands is None else bands, least=1)
        if rows is None:
            rows = rows_for(threshold, self.bands if check_matches else BANDS)
        self.rows = whole_number("rows", rows, least=1)
        if self.bands * self.rows > _MOST_HASHES:
            raise TokenmillError(
                f"{option('bands')} times {option('rows')} can be at most {_MOST_HASHES:,}."
            )
        if (ngram := whole_number("ngram", ngram, least=1)) > _MOST_NGRAM:
            raise TokenmillError(
                f"{option_name('ngram')} can be at most {_MOST_NGRAM:,} words, not {ngram:,}."
            )
        seed = whole_number("seed", seed, least=0)
        self._minhash = MinHash(ngram=ngram, bands=self.bands, rows=self.rows, seed=seed)
        self._best, self._against, self._against_splits = best, against, against_splits
        self._references: list[Dataset] = []  # read, and not annotated
        self._scores: dict[Dataset, Expression] = {}

    def opened(self, inputs: AnnotationInputs) -> Self:
        opened, splits = copy.copy(self), inputs.splits
        opened._references = self._open_references(splits, inputs.storage_options)
        for reader in [*splits, *opened._references]:
            _ = reader.tokenizer  # refuses a cache that has none
            if self._threshold is None and has_prompts(reader):
                raise TokenmillError(
                    f"{reader.location} holds conversations or prompts, and only the check of "
                    "each match tells those with one system prompt or one answer apart. Leave out "
                    f"{option('check_matches', False)}."
                )
        if self._best is not None:
            opened._scores = {reader: _score(self._best, reader.attributes) for reader in splits}
        return opened

    def _open_references(
        self, splits: Sequence[Dataset], storage_options: StorageOptions
    ) -> list[Dataset]:
        named = _not_annotated(open_splits(self._against, storage_options), splits)
        if self._against and not named:
            raise TokenmillError(
                f"{option('against')} names only what is being annotated. Leave it out."
            )
        beside = [
            other
            for reader in splits
            if self._against_splits or (self._against_splits is None and reader.split == "train")
            for other in reader.whole.other_splits()
        ]
        if self._against_splits and not beside:
            raise TokenmillError(
                f"The cache at {splits[0].location} has no split but {splits[0].split!r}. Leave "
                f"out {option('against_splits', True)}, or name another cache with "
                f"{option('against')}."
            )
        references = named + _not_annotated(beside, splits)
        return list({(split_identity(r), r.fingerprint): r for r in references}.values())

    def identity(self, splits: Sequence[Dataset]) -> Any:
        read = [[r.attributes.digest(n) for n in score.names] for r, score in self._scores.items()]
        references = [(each.manifest.checksum, each.fingerprint) for each in self._references]
        minhash = list(map(str, astuple(self._minhash)))
        return [minhash, self._threshold, self._best, read, references]

    def reads(self, splits: Sequence[Dataset]) -> Sequence[Dataset]:
        return [*splits, *self._references]

    def compile(self, sample: DocumentBatch) -> None:
        self.table(sample)

    def table(self, batch: DocumentBatch) -> pa.Table:
        return pa.table({"keys": keys_of(self._minhash, batch.split, batch.documents).ravel()})

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_scores": {}}  # workers do not need them

    def finish(self, run: AnnotationJob) -> Annotations:
        ranks = [clusters.TRAINING if r.split == "train" else clusters.HELD_OUT for r in run.splits]
        ranks += [clusters.REFERENCE] * len(self._references)
        readers = [*run.splits, *self._references]
        clusterer = Clusterer(readers, ranks, self._minhash, self._threshold)
        names = self._spill_groups(run, clusterer)
        done = run.spill.names()
        judged = run.job.map(
            "Checking",
            partial(_judge, run.spill, clusterer),
            list(names),
            size=lambda name: names[name],
            is_done=lambda name: f"{name}-verdicts" in done,
        )
        for _ in judged:
            pass

        # A size of 0 is left for the documents that are in no group.
        total, types = int(clusterer.firsts[-1]), clusters.VERDICT_TYPES
        columns = [mapped_zeros(run.spill.path, total, dtype) for dtype in types[1:]]
        for name in names:
            documents, *values = run.spill.read(f"{name}-verdicts", 0, types)
            for column, own in zip(columns, values, strict=True):
                column[documents] = own

        def tables(number: int) -> Iterator[pa.Table]:
            for start, stop in _blocks(readers[number]):
                rows = slice(clusterer.firsts[number] + start, clusterer.firsts[number] + stop)
                duplicate, cluster, size, similarity = (column[rows] for column in columns)
                own_numbers = clusterer.numbers_in_splits(number, np.arange(start, stop))
                found = [
                    duplicate,
                    np.where(size == 0, own_numbers, cluster),
                    np.maximum(size, 1),
                    np.where(duplicate, similarity, np.nan),  # stored as null
                ]
                yield pa.table(found, names=self.names)

        return {reader: tables(number) for number, reader in enumerate(run.splits)}

    def _spill_groups(self, run: AnnotationJob, clusterer: Clusterer) -> dict[str, int]:
        """Write the linked documents in files of whole groups. Return each one's bytes of ids."""
        links = find_links(run, clusterer.readers, self._minhash)
        total = int(clusterer.firsts[-1])
        groups, shared_keys = (
            Groups(total, run.spill.path),
            mapped_zeros(run.spill.path, total, "u8"),
        )
        for pair in links:
            documents, keys = np.divmod(np.stack(pair), self.bands + 1)
            groups.join(*documents)
            bits = np.uint64(1) << (keys % 64).astype(np.uint64)
            np.bitwise_or.at(shared_keys, documents.ravel(), bits.ravel())
        scores = mapped_zeros(run.spill.path, total, np.float64)
        for first, reader in zip(clusterer.firsts, run.splits, strict=False):
            for start, stop in _blocks(reader):
                scores[first + start : first + stop] = self._scored(reader, start, stop)
        usual_bytes = sum(r.num_tokens * r.store.dtype.itemsize for r in clusterer.readers) // total
        sizes = {}
        for number, batch in enumerate(groups.batches(max(_LEAST_UNIT, total // _MOST_UNITS))):
            members = Members(batch, groups.roots(batch), scores[batch], shared_keys[batch])
            run.spill.write(name := f"groups-{number}", members)
            sizes[name] = len(batch) * usual_bytes
        return sizes

    def _scored(self, reader: Dataset, start: int, stop: int) -> NDArray[np.float64]:
        if reader not in self._scores:
            return np.zeros(stop - start)
        scores = self._scores[reader].evaluate(start, np.ones(stop - start, bool)).to_numpy()
        return np.where(np.isnan(scores), -np.inf, scores)  # a null too

    def summary(self, results: Results) -> str:
        lines = results.findings("duplicate", "near-duplicates")
        largest, command = 1, ""
        for reader in results.splits:
            for block in results.blocks(reader, ["cluster", "cluster_size"]):
                row = int(np.argmax(block["cluster_size"].to_numpy()))
                if (size := block["cluster_size"][row].as_py()) > largest:
                    cluster = block["cluster"][row].as_py()
                    largest, command = size, _show_command(reader, cluster, results.name)
        if command:
            lines.append(f"The largest cluster has {largest:,} documents: {command}")
        return "\n".join([*lines, how_to_drop(f"NOT {results.in_sql('duplicate')}")])


def _not_annotated(readers: list[Dataset], splits: Sequence[Dataset]) -> list[Dataset]:
    """What is left of some splits or views without the documents that are being annotated."""
    annotated, left = {split_identity(each): each for each in splits}, []
    for reader in readers:
        if (own := annotated.get(split_identity(reader))) is not None:
            if not own.steps:
                continue
            reader = open_dataset(reader.as_cache().without(own.as_cache()))
        if reader.num_documents:
            left.append(without_copies(reader))
    return left


def _judge(spill: SpillFolder, clusterer: Clusterer, name: str) -> None:
    verdicts = clusterer.judge(Members(*spill.read(name, 0, clusters.MEMBER_TYPES)))
    spill.write(f"{name}-verdicts", verdicts)


def _score(best: str, attributes: AttributeReader) -> "Expression":
    from tokenmill.cache.views.conditions import Expression

    if best.lower() in map(str.lower, attributes.names):  # it may hold spaces, or be a keyword
        best = '"{}"'.format(best.replace('"', '""'))
    return Expression(best, attributes, "DOUBLE")


def _blocks(reader: Dataset) -> Iterator[tuple[int, int]]:
    for start in range(0, reader.num_documents, BLOCK_DOCUMENTS):
        yield start, min(start + BLOCK_DOCUMENTS, reader.num_documents)


def _show_command(reader: Dataset, cluster: int, name: str | None) -> str:
    flags = ["--split", reader.split] * (reader.split != "train")
    if reader.attributes_folder is not None:
        flags += ["--attributes-dir", reader.attributes_folder.location]
    cache = shlex.join([reader.location, *flags])
    if name is None:
        return f"`tokenmill show {cache} --cluster {cluster}`"
    return f"`tokenmill show {cache} --name {shlex.quote(name)} --cluster {cluster}`"

"""`NearDuplicates`: clusters of similar documents, as attributes.

MinHash links the documents that may be alike, links make groups, and each group is divided into
clusters by the documents' exact similarity.
"""

import copy
import shlex
from collections.abc import Sequence
from dataclasses import astuple
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from tokenmill.cache.attributes.reader import AttributeReader
from tokenmill.cache.cache import Cache, open_splits
from tokenmill.cache.dataset import Dataset
from tokenmill.errors import TokenmillError, checks_keywords, share, whole_number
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
from tokenmill.prepare.annotate.members import members_of
from tokenmill.prepare.annotate.summary import Results, how_to_drop
from tokenmill.prepare.annotate.texts import Texts
from tokenmill.prepare.annotators.duplicates.comparison import NAMES, Comparison
from tokenmill.prepare.annotators.duplicates.groups import compile_groups
from tokenmill.prepare.annotators.duplicates.key_files import (
    KEYS_COLUMN,
    StoredKeys,
    find_keys,
    store_keys,
)
from tokenmill.prepare.annotators.duplicates.minhash import (
    BANDS,
    MinHash,
    rows_for,
    unchecked_shape,
)
from tokenmill.prepare.annotators.duplicates.similarity import (
    compared_texts,
    has_prompts,
    scored_texts,
)
from tokenmill.storage.folder import Location, StorageOptions

if TYPE_CHECKING:
    from tokenmill.cache.views.conditions import Expression

_THRESHOLD = 0.75  # FineWeb's aim
_MOST_HASHES = 10_000
_MOST_NGRAM = 1000


class NearDuplicates(BuiltInAnnotator):
    """Marks the documents that share most of their word n-grams with one that stays.

    It adds `duplicate`, `cluster`, `cluster_size` and `duplicate_similarity`. All the splits and
    caches that are annotated together are compared with each other. In a union, members that have
    these attributes keep them, and the others are compared with their documents that stay.

    A word is a run of letters and digits. In Chinese and Japanese each character is a word, and
    Thai, Lao, Khmer and Myanmar are cut before one letter in four of their alphabets. A document
    with fewer words than the n-gram matches only documents with the same words. In conversations
    that have no loss mask, the last turn stands in for the scored text.

    Cluster numbers from different calls cannot be compared, unless the later call added a member to
    the earlier one's union. If a copy of the cache leaves out the document that stays, the most
    similar member that is left in its split takes its place.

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

    names = NAMES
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
        self._old: Sequence[Dataset] = []  # members of a union that have their verdicts
        self._references: list[Dataset] = []  # other splits and caches that are only read
        self._stored_names: Sequence[str] = NAMES
        self._stored_keys: dict[Dataset, list[StoredKeys]] = {}
        self._scores: dict[Dataset, Expression] = {}

    def opened(self, inputs: AnnotationInputs) -> Self:
        opened, splits = copy.copy(self), inputs.splits
        members = [*splits, *inputs.annotated]
        opened._old = inputs.annotated
        opened._references = self._open_references(members, inputs.storage_options)
        opened._stored_names = [inputs.stored_name(name) for name in NAMES]
        opened._stored_keys = {}
        for reader in [*opened._old, *opened._references]:
            if files := find_keys(reader, opened._stored_names[0], self._minhash):
                opened._stored_keys[reader] = files
        for reader in [*members, *opened._references]:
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
        given = open_splits(self._against, storage_options)
        named = _not_annotated([member for each in given for member in members_of(each)], splits)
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
        distinct = {(split_identity(r), r.fingerprint): r for r in references}
        return self.documents_of(distinct.values())

    def identity(self, splits: Sequence[Dataset]) -> Any:
        read = [[r.attributes.digest(n) for n in score.names] for r, score in self._scores.items()]
        references = [
            (r.part.manifest.checksum, r.with_erased.fingerprint) for r in self._references
        ]
        minhash = list(map(str, astuple(self._minhash)))
        identity: list[Any] = [minhash, self._threshold, self._best, read, references]
        for reader in self._old:
            verdicts = list(map(reader.attributes.digest, self._stored_names[:2]))
            identity.append([reader.part.manifest.checksum, reader.fingerprint, verdicts])
        return identity

    def reads(self, splits: Sequence[Dataset]) -> Sequence[Dataset]:
        readers = [*splits, *self._old, *self._references]
        return [reader for reader in readers if reader not in self._stored_keys]

    def compile(self, sample: DocumentBatch) -> None:
        self.table(sample)
        self._minhash.shingles(Texts.of(["é"]))
        compile_groups()
        (text,) = compared_texts(self._minhash, sample.split, sample.documents)
        text.similarity(text)

    def table(self, batch: DocumentBatch) -> pa.Table:
        scored = scored_texts(batch.split, batch.documents, batch.utf8)
        return pa.table({KEYS_COLUMN: self._minhash.keys(batch.utf8, scored).ravel()})

    def __getstate__(self) -> dict[str, Any]:
        """Workers only hash, and need none of the other caches."""
        return vars(self) | {"_old": [], "_references": [], "_stored_keys": {}, "_scores": {}}

    def finish(self, run: AnnotationJob) -> Annotations:
        comparison = Comparison(
            run=run,
            minhash=self._minhash,
            threshold=self._threshold,
            old=self._old,
            old_names=self._stored_names[:2],
            references=self._references,
            scores=self._scores,
        )
        annotations = comparison.annotations({**run.staged, **self._stored_keys})
        # Other caches are only read. The other splits of an annotated cache keep their keys too.
        written = {_attributes_location(split) for split in run.splits}
        for reader, files in run.staged.items():
            is_beside = _attributes_location(reader) in written and not reader.steps
            if reader in run.splits or is_beside:
                store_keys(reader, self._stored_names[0], self._minhash, files)
        return annotations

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
            reader = reader.without(own)
        if reader.num_documents:
            left.append(without_copies(reader))
    return left


def _attributes_location(reader: Dataset) -> str:
    return (reader.part.attributes_folder or reader.part.folder).location


def _score(best: str, attributes: AttributeReader) -> "Expression":
    from tokenmill.cache.views.conditions import Expression

    if best.lower() in map(str.lower, attributes.names):  # it may hold spaces, or be a keyword
        best = '"{}"'.format(best.replace('"', '""'))
    return Expression(best, attributes, "DOUBLE")


def _show_command(reader: Dataset, cluster: int, name: str | None) -> str:
    flags = [] if reader.split == "train" else ["--split", reader.split]
    if (folder := reader.part.attributes_folder) is not None:
        flags += ["--attributes-dir", folder.location]
    cache = shlex.join([reader.location, *flags])
    if name is None:
        return f"`tokenmill show {cache} --cluster {cluster}`"
    return f"`tokenmill show {cache} --name {shlex.quote(name)} --cluster {cluster}`"

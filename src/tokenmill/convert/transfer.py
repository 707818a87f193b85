"""An import's second pass, which writes a shard for each part that has none yet."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from tokenmill.cache.documents import ORIGINS, Documents
from tokenmill.cache.draft import Draft, read_receipts
from tokenmill.cache.format import KEY_VERSION
from tokenmill.cache.manifest import Manifest, checksum, to_json
from tokenmill.cache.receipts import Receipt
from tokenmill.cache.writer import ShardWriter
from tokenmill.convert.end_tokens import with_end_token
from tokenmill.convert.inputs import Input, Run
from tokenmill.convert.survey import Part, Survey
from tokenmill.errors import TokenmillError
from tokenmill.prepare.jobs.progress import Advance, Progress


@dataclass(frozen=True)
class Transfer:
    draft: Draft
    survey: Survey
    surveyed: list[tuple[Input, list[Part]]]
    add_eos: bool

    def changes(self, manifest: Manifest) -> list[str]:
        receipts = read_receipts(self.draft.folder, manifest)
        stored = [(receipt.records[0][0], receipt.key) for receipt in receipts]
        wanted = [(p.file, self._key(source, p)) for source, each in self.surveyed for p in each]
        old, new = ({file for file, _ in each} for each in (stored, wanted))
        if old != new:
            return [f"the source {min(old ^ new)} is {'new' if min(old ^ new) in new else 'gone'}"]
        differing = ((a or b)[0] for a, b in zip_longest(stored, wanted) if a != b)
        return [f"the source {file} has changed" for file in differing][:1]

    def write(self, *, show: bool) -> list[Receipt]:
        width = self.draft.plan.vocabulary.dtype.itemsize
        total = sum(part.tokens for _, parts in self.surveyed for part in parts)
        receipts: list[Receipt] = []
        with Progress("Importing", total * width, show=show) as progress:
            for source, parts in self.surveyed:
                reading = None
                for part in parts:
                    size = part.tokens * width
                    if receipt := self.draft.receipt(self._key(source, part)):
                        reading = None
                        progress.update(Advance(len(receipts), size, 0, size))
                    else:
                        reading = reading or self.survey.cut(source, part.start)
                        receipt = self._write_part(source, part, next(reading, iter(())))
                        progress.update(Advance(len(receipts), size, part.tokens))
                        self.draft.stop_if_finished()
                    receipts.append(receipt)
        return receipts

    def _write_part(self, source: Input, part: Part, runs: Iterator[Run]) -> Receipt:
        split, records = source.files[0].split, 0
        with ShardWriter(self.draft.folder, split, self.draft.plan.vocabulary.dtype) as writer:

            def add(run: Run) -> None:
                nonlocal records
                writer.add(self._documents(run, records))
                records += len(run.lengths)

            if self.survey.describe(runs, part.start, add) != part:
                self.survey.forget(source)
                raise TokenmillError(
                    f"{part.file} changed while it was being read. Run again once it is complete."
                )
            shard = writer.commit()
        empty = records - (shard.documents if shard else 0)
        receipt = Receipt(
            key=self._key(source, part),
            shards={split: shard} if shard else {},
            records=[(part.file, records)],
            digests=[part.digest],
            dropped={"empty": empty} if empty else {},
        )
        self.draft.commit(receipt)
        return receipt

    def _documents(self, run: Run, first_record: int) -> Documents:
        vocabulary = self.draft.plan.vocabulary
        columns = {**run.columns, ORIGINS: np.arange(len(run)) + first_record}
        tokens = run.tokens.astype(vocabulary.dtype, copy=False)
        documents = Documents(tokens, run.lengths, columns).where(run.lengths > 0)
        # A document's last line ends where its end token begins.
        closed = documents.tokens[np.cumsum(documents.lengths) - 1] == vocabulary.eos_id
        documents = documents.clip_marks(tails=closed)
        if self.add_eos and vocabulary.eos_id is not None:
            return with_end_token(documents, vocabulary.eos_id)
        return documents

    def _key(self, source: Input, part: Part) -> str:
        split = source.files[0].split
        return checksum(to_json([KEY_VERSION, self.draft.plan, split, part.file, part.digest]))

"""The user's own function over batches of text, as an annotator."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenmill.cache.attributes.names import check_names
from tokenmill.cache.dataset import Dataset
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.prepare.annotate.annotator import AnnotationJob, Annotations, Annotator
from tokenmill.prepare.annotate.given import columns_of
from tokenmill.prepare.annotate.texts import decode
from tokenmill.prepare.cleaning.function import digest_of
from tokenmill.prepare.jobs.reading import NumberedDocuments


@dataclass
class TextFunctions(Annotator):
    """Functions from a list of texts to one attribute, by its name, or to a dict of several."""

    functions: Mapping[str, Callable[[list[str]], Any]]
    version: str | int | None
    _one_pass = True

    def _identity(self, splits: Sequence[Dataset]) -> Any:
        if self.version is None:
            return None
        return [list(self.functions), str(self.version), *map(digest_of, self.functions.values())]

    def _annotate(self, run: AnnotationJob) -> Annotations:
        if self.version is None and run.job.options.in_array:
            raise TokenmillError(
                f"The tasks of a job array find each other by {option('version')}. Pass one."
            )
        for reader in run.splits:
            _ = reader.tokenizer  # refuses a cache that has none
        return run.map_batches("Annotating", self._columns)

    def _columns(self, reader: Dataset, batch: NumberedDocuments) -> dict[str, Any]:
        texts, columns = decode(reader, batch.documents).strings(), dict[str, Any]()
        for name, function in self.functions.items():
            try:
                result = function(list(texts))
            except (MemoryError, TokenmillError):
                raise
            except Exception as error:
                frame = traceback.extract_tb(error.__traceback__)[-1]
                raise TokenmillError(
                    f"The function {name!r} raised {error!r:.300} at {Path(frame.filename).name}:"
                    f"{frame.lineno}, for the list of the texts of documents {batch.first:,} to "
                    f"{batch.first + len(texts) - 1:,} of the {reader.split} split."
                ) from error
            several = columns_of(result)
            if several is None and name == "<lambda>":
                raise TokenmillError('Name the attribute: annotate(cache, {"name": function}).')
            own = {name: result} if several is None else several
            check_names([*columns, *own], "Have each function return names of its own.")
            columns |= own
        return columns

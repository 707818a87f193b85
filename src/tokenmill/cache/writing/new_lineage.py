"""The lineage of a cache that is being finished: its inputs' steps, and then its own."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

import tokenmill
from tokenmill.cache.stored.attribute_index import (
    JOINED_FILES,
    JOINED_RECORDS,
    JOINED_STARTS,
    StoredAttribute,
)
from tokenmill.cache.stored.commits import CommitRecord, edit_counts, key_of
from tokenmill.cache.stored.lineage import Lineage, Step, step_of
from tokenmill.cache.stored.manifest import Manifest


class Ancestry(NamedTuple):
    """What a step that reads caches knows of them, beyond what its settings say."""

    lineage: Lineage
    dropped: Mapping[str, int]  # by the earlier steps
    view: str  # the steps of the view that was read, if one was


def name_of_tokenizer(given: Any) -> str | None:
    """The name of a tokenizer that others can load by it. A file or an object has none."""
    is_name = isinstance(given, str) and not os.path.exists(os.path.expanduser(given))
    return given if is_name or given == "bytes" else None


def new_lineage(
    manifest: Manifest,
    commits: Sequence[CommitRecord],
    attributes: Sequence[StoredAttribute],
    tokenizer_name: str | None,
    ancestry: Ancestry | None,
) -> Lineage:
    earlier, dropped_earlier, view = ancestry or Ancestry(Lineage(), {}, "")
    step = step_of(manifest.settings)
    more = {"tokenizer": tokenizer_name, "view": view, "line_ends": manifest.line_ends}
    inputs = dict(step.inputs)
    if ancestry is None:
        inputs["files"] = key_of([digest for commit in commits for digest in commit.digests])
    if step.name in ("build", "import") and manifest.vocabulary.digest:
        inputs["vocabulary"] = manifest.vocabulary.digest
    own = replace(
        step,
        settings=step.settings | {name: value for name, value in more.items() if value},
        inputs=inputs,
        version=tokenmill.__version__,
        outputs={name: split.fingerprint for name, split in manifest.splits.items()},
        documents=sum(split.documents for split in manifest.splits.values()),
        tokens=sum(split.tokens for split in manifest.splits.values()),
        dropped=dict(Counter(manifest.dropped) - Counter(dropped_earlier)),
        edits={name: dict(counts) for name, counts in edit_counts(commits).items()},
    )
    held = {each.name for each in attributes}
    carried = [
        replace(each, attributes=names)
        for each in earlier.attributes
        if (names := [name for name in each.attributes if name in held])
    ]
    if "join" in step.settings:
        listing = [JOINED_FILES, JOINED_RECORDS, JOINED_STARTS]
        carried.append(Step(name="join", version=own.version, attributes=listing))
    return Lineage([*earlier.steps, own], carried)

"""Which of a cache's attributes still describe its text, and the text of a build from it."""

from collections.abc import Sequence

from tokenmill.cache.attributes.reader import stored_attributes
from tokenmill.cache.attributes.types import is_spans
from tokenmill.cache.dataset import Dataset
from tokenmill.cache.lineage import lineage_of
from tokenmill.cache.parts.part import Part
from tokenmill.errors import TokenmillError
from tokenmill.option_names import option
from tokenmill.prepare.cleaning.domains import BLOCK_DOMAINS
from tokenmill.prepare.cleaning.steps import CUTOFF
from tokenmill.tokenization.lossless import lost_text
from tokenmill.tokenization.tokenizer import Tokenizer

OLD = "old_"
# The cleaning steps that only keep or drop a record, as a manifest names them.
_FILTERS = ("keep", "min-length", "max-length", BLOCK_DOMAINS, CUTOFF)
_CUTS = {  # by the setting that a manifest records
    "min_span": "dedup has cut repeated spans out of its documents",
    "seq_len": "reorder has cut its documents into rows",
    "join": "reorder has joined its documents",
}


def changed_names(
    splits: Sequence[Dataset], tokenizer: Tokenizer, *, edits_text: bool
) -> dict[str, str | None]:
    """The attributes that describe only the old text: each one's new name, or None to leave it out.

    Spans are wrong once a character has moved, by an edit or by a lossy new `tokenizer`. What an
    annotator found in text that is then edited is still worth having, under a name that says so.
    """
    types = {field.name: field.type for split in splits for field in split.attributes.schema}
    stored = {name for split in splits for name in split.attributes.stored_names}
    spans = {name for name in stored if is_spans(types[name])}
    changed: dict[str, str | None] = {}
    if spans and (edits_text or lost_text(tokenizer)):
        changed |= dict.fromkeys(spans)
    if edits_text:
        found = _found_in_text(splits) - spans
        taken, prefix = {name.lower() for name in stored - found - spans}, OLD
        while any((prefix + name).lower() in taken for name in found):
            prefix += OLD
        changed |= {name: prefix + name for name in found}
    return dict(sorted(changed.items()))


def check_spans_fit(source: Dataset, names: Sequence[str]) -> None:
    """Refuse spans that count the characters of another text than the cache now holds."""
    for name in names:
        for part in source.parts:
            if why := _why_moved(part, name):
                raise TokenmillError(
                    f"The spans of {name!r} would cut the wrong text out of {part.location}: "
                    f"{why}. Apply them to a cache of the text that they were made for, or find "
                    f"them again with `tokenmill annotate` and {option('overwrite', True)}."
                )


def _why_moved(part: Part, name: str) -> str | None:
    if not (attribute := stored_attributes(part).get(name.lower())):
        return None
    name, used = attribute.stored.name, {key for each in part.manifest.history() for key in each}
    makers = {step.name for step in lineage_of(part).attributes if name in step.attributes}
    # A kept field and a side file describe the source's records. Any other describes some cache.
    # An earlier release did not record which it was.
    of_records = not makers.isdisjoint({"field", "files", "unknown"})
    is_inherited = not attribute.stored.made_by
    cuts = [why for setting, why in _CUTS.items() if setting in used]
    if cuts and (of_records or is_inherited):
        return cuts[0]
    if not of_records:
        return None
    for step in (step for steps in part.manifest.cleanings() for step in steps):
        if step.partition(":")[0] not in _FILTERS:
            return f"they count in the source's text, which the step {step} has changed"
    if "allow_lossy" in used or (part.tokenizer_files and lost_text(part.tokenizer)):
        return "they count in the source's text, which a tokenizer has changed"
    return None


def _found_in_text(splits: Sequence[Dataset]) -> set[str]:
    """The attributes that annotators made from the text, or that may have been made so."""
    steps = (step for each in splits[0].parts.members for step in lineage_of(each).attributes)
    return {name for step in steps if step.describes_text for name in step.attributes}

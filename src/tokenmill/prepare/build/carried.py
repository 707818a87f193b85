"""Which of a cache's attributes go along into a build from it, and under what names."""

from collections.abc import Sequence

from tokenmill.cache.attributes.types import is_spans
from tokenmill.cache.dataset import Dataset
from tokenmill.tokenization.lossless import lost_text
from tokenmill.tokenization.tokenizer import Tokenizer

OLD = "old_"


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


def _found_in_text(splits: Sequence[Dataset]) -> set[str]:
    parts = [part for split in splits for part in split.parts]
    fields = {n for p in parts for built in p.manifest.builds() for n in built.get("fields", ())}
    return {name for split in splits for name in split.attributes.stored_names} - fields

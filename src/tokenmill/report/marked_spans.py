"""A document's text with the spans that its attributes mark, for `tokenmill show`."""

from dataclasses import replace

import numpy as np

from tokenmill.cache.dataset import Dataset
from tokenmill.errors import TokenmillError, printable
from tokenmill.prepare.cleaning.spans import REMOVE_SPANS, SpanEdit, UnfitSpans, merged
from tokenmill.report.passages import Passage, TextSpan, TokenRole, one_line
from tokenmill.tokenization.decoder import decoder_for

_MOST_CHARACTERS = 2**16


def with_marked_spans(
    passage: Passage, whole: Dataset, chosen: str | None, *, full: bool
) -> tuple[Passage, list[str]]:
    """A whole document's passage with spans marked, and the attributes that they are from.

    `chosen` is an argument of `remove-spans`. Without it, every attribute of spans is marked.
    """
    part, document = whole.parts.locate(passage.document)
    cache = Dataset.of(part)
    edits = _span_attributes(cache, chosen)
    if not edits or not (cache.tokenizer_files or chosen):
        return passage, []
    from tokenmill.prepare.build.carried import check_spans_fit  # it imports pyarrow

    decoder, stored = (
        decoder_for(cache.tokenizer),
        cache.store.documents(document, document + 1, ()),
    )
    (start,), (end,) = decoder.text_spans(
        stored.tokens, stored.lengths, exact=cache.parts.has_known_ends
    )
    before, text, after = (
        decoder.decode(ids.tolist()) for ids in np.split(stored.tokens, [start, end])
    )

    (row,) = cache.attributes.read(
        [edit.field for edit in edits], document, document + 1
    ).to_pylist()
    found = {}
    for edit in edits:
        try:
            check_spans_fit(cache, [edit.field])
            found[edit.field] = edit.ranges(row, text) or []
        except TokenmillError:
            if chosen is not None:
                raise
        except UnfitSpans as problem:  # other lists of numbers have the same type
            if chosen is not None:
                raise TokenmillError(f"The document's {edit.field!r} {problem}.") from None
    found = {name: ranges for name, ranges in found.items() if ranges}
    # Dolma's taggers give a document's score as a span of all of it, which would hide the others.
    found = {name: own for name, own in found.items() if own != [(0, len(text))]} or found
    if not found:
        return passage, []
    ranges = [each for own in found.values() for each in own]
    pieces = _pieces(text, ranges, len(text) if full else _MOST_CHARACTERS)
    spans = [TextSpan(before, TokenRole.SPECIAL), *pieces, TextSpan(after, TokenRole.SPECIAL)]
    shown = [TextSpan(printable(span.text), span.role) for span in spans if span.text]
    return replace(passage, spans=shown), list(map(one_line, found))


def _span_attributes(cache: Dataset, chosen: str | None) -> list[SpanEdit]:
    """The attributes to mark, each as the step that would remove what is marked."""
    attributes = cache.attributes
    if chosen is not None:
        try:
            edit = SpanEdit.of(REMOVE_SPANS, chosen)
        except TokenmillError:
            raise TokenmillError(f"--spans takes NAME or NAME>=SCORE, not {chosen!r}.") from None
        return [replace(edit, field=attributes.resolve(edit.field))]
    if not attributes.stored_names:
        return []
    from tokenmill.cache.attributes.types import is_spans  # it imports pyarrow

    names = [field.name for field in attributes.schema if is_spans(field.type)]
    return [SpanEdit(name, name, None, "") for name in names]


def _pieces(text: str, ranges: list[tuple[int, int]], most: int) -> list[TextSpan]:
    """The first `most` characters, cut where the ranges start and end."""
    pieces, shown, place = list[TextSpan](), text[:most], 0
    for start, end, _ in merged([(start, end, 0) for start, end in ranges]):
        pieces += (
            TextSpan(shown[place:start], TokenRole.TEXT),
            TextSpan(shown[start:end], TokenRole.FOUND),
        )
        place = end
    pieces.append(TextSpan(shown[place:], TokenRole.TEXT))
    if len(text) > most:
        pieces.append(TextSpan(f" … {len(text) - most:,} characters … ", TokenRole.GAP))
    return pieces

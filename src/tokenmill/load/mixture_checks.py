"""Whether sources can be mixed: one vocabulary, one end token, and no document twice."""

from collections.abc import Collection, Mapping

import msgspec
import numpy as np

from tokenmill.errors import TokenmillError, warn
from tokenmill.load.frozen import BLOCK_DOCUMENTS, VocabularySignature
from tokenmill.load.source_order import SourceOrder
from tokenmill.tokenization.vocabulary import Vocabulary

_COMPARED_BLOCKS = 4  # spread over the cache, so that a large one starts as fast as a small one


def signature(vocabulary: Vocabulary) -> VocabularySignature:
    return vocabulary.size, vocabulary.digest, vocabulary.eos_id


def agree(a: VocabularySignature, b: VocabularySignature) -> bool:
    """Imported ids have no digest, so for them the size and any end token must do."""
    if a[1] and b[1]:
        return a[:2] == b[:2]
    return a[0] == b[0] and (a[2] == b[2] or None in (a[2], b[2]))


def shared_vocabulary(vocabularies: Mapping[str, Vocabulary]) -> Vocabulary:
    best_known = max(vocabularies, key=lambda name: vocabularies[name].digest is not None)
    chosen = vocabularies[best_known]
    for name, other in vocabularies.items():
        if not agree(signature(chosen), signature(other)):
            raise TokenmillError(
                f"The sources {best_known!r} and {name!r} have different vocabularies (of "
                f"{chosen.size:,} and {other.size:,} ids). Build both with the same tokenizer."
            )
    special = {i for v in vocabularies.values() for i in (*v.special_ids, *v.before, *v.after)}
    return msgspec.structs.replace(chosen, special_ids=tuple(sorted(special)))


def warn_of_mismatches(sources: Mapping[str | None, SourceOrder], used: Collection[str]) -> None:
    ends: dict[int, str] = {}
    by_cache: dict[str, dict[str, SourceOrder]] = {}
    for name in sorted(sources.keys() & used):  # type: ignore[type-var]
        assert name is not None
        reader = sources[name].reader
        by_cache.setdefault(reader.whole.fingerprint, {})[name] = sources[name]
        if "loss_mask" not in [column.name for column in reader.columns]:  # a template ends those
            for end in reader.vocabulary.after[-1:] or [reader.vocabulary.eos_id]:
                if end is not None:
                    ends.setdefault(end, name)
    if len(ends) > 1:
        listed = ", ".join(f"{name!r} with {end}" for end, name in ends.items())
        warn(
            f"The sources end their documents with different tokens: {listed}. The model will "
            "learn each as an end. If that is not meant, build them with the same --eos."
        )
    for group in by_cache.values():
        if any(each.reader is not each.reader.whole for each in group.values()):
            _warn_of_overlap(group)


def _warn_of_overlap(views: Mapping[str, SourceOrder]) -> None:
    names, stores = list(views), [each.reader.store for each in views.values()]
    count = stores[0].whole.num_documents
    starts = range(0, count if len(views) > 1 else 0, BLOCK_DOCUMENTS)
    for first in starts[:: -(-len(starts) // _COMPARED_BLOCKS) or 1]:
        stop = min(first + BLOCK_DOCUMENTS, count)
        owners = np.full(stop - first, -1)
        for number, store in enumerate(stores):
            held = store.covering(first, stop)
            documents = store.numbers(np.arange(held.start, held.stop)) - first
            if len(shared := documents[owners[documents] >= 0]):
                return warn(
                    f"The sources {names[owners[shared[0]]]!r} and {names[number]!r} overlap: both "
                    f"hold document {first + shared[0]} of one cache, so it is repeated sooner "
                    "than their epochs say. If that is not meant, use without()."
                )
            owners[documents] = number
    return None

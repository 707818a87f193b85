"""Whether sources can be mixed: one vocabulary, and one end token."""

from collections.abc import Mapping, Sequence

import msgspec

from tokenmill.errors import TokenmillError, warn
from tokenmill.load.frozen import VocabularySignature
from tokenmill.load.sampling.source_order import SourceOrder
from tokenmill.option_names import option
from tokenmill.tokenization.vocabulary import Vocabulary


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


def warn_of_source_ends(sources: Mapping[str | None, SourceOrder]) -> None:
    _warn_of_ends("sources", _end_tokens({repr(name): each for name, each in sources.items()}))


def warn_of_stage_ends(stages: Sequence[Mapping[str | None, SourceOrder]]) -> None:
    """A stage whose own sources differ has been warned of already."""
    own = [_end_tokens({repr(name): each for name, each in stage.items()}) for stage in stages]
    ends = {end: f"stage {n}" for n, each in enumerate(own, 1) for end in each}
    if all(len(each) < len(ends) for each in own):
        _warn_of_ends("stages", ends)


def _end_tokens(sources: Mapping[str, SourceOrder]) -> dict[int, str]:
    """Each end token, and the first source that has it."""
    ends: dict[int, str] = {}
    for name, source in sources.items():
        reader = source.reader
        if "loss_mask" not in [column.name for column in reader.columns]:  # a template ends those
            for end in reader.vocabulary.after[-1:] or [reader.vocabulary.eos_id]:
                if end is not None:
                    ends.setdefault(end, name)
    return ends


def _warn_of_ends(what: str, ends: Mapping[int, str]) -> None:
    if len(ends) > 1:
        listed = ", ".join(f"{name} with {end}" for end, name in ends.items())
        warn(
            f"The {what} end their documents with different tokens: {listed}. The model will "
            "learn each as an end. If that is not meant, build them with the same "
            f"{option('eos')}."
        )

"""Whether sources can be mixed: one vocabulary, and one end token."""

from collections.abc import Mapping, Sequence

import msgspec

from tokenmill.errors import warn
from tokenmill.load.sampling.source_order import SourceOrder
from tokenmill.option_names import option
from tokenmill.tokenization.agreement import NamedVocabulary, widest
from tokenmill.tokenization.vocabulary import Vocabulary


def shared_vocabulary(sources: Sequence[NamedVocabulary]) -> Vocabulary:
    """The largest of the sources' vocabularies, in which all their special ids are special."""
    chosen = widest("sources", sources).vocabulary
    special = {i for _, v, _ in sources for i in (*v.special_ids, *v.before, *v.after)}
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

"""`Quality`: the verdicts of published rules, and the signals behind them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenmill.cache.dataset import Dataset
from tokenmill.errors import TokenmillError, one_of
from tokenmill.prepare.annotate.annotator import (
    AnnotationInputs,
    BuiltInAnnotator,
    DocumentBatch,
)
from tokenmill.prepare.annotate.summary import Results, how_to_drop, part_of
from tokenmill.prepare.annotate.texts import Texts
from tokenmill.prepare.annotators.quality import language
from tokenmill.prepare.annotators.quality.c4 import C4
from tokenmill.prepare.annotators.quality.fineweb import FINEWEB
from tokenmill.prepare.annotators.quality.gopher import GOPHER_QUALITY
from tokenmill.prepare.annotators.quality.repetition import GOPHER_REPETITION
from tokenmill.prepare.annotators.quality.rules import RuleSet, Signals
from tokenmill.prepare.annotators.quality.texts import in_windows, part_end
from tokenmill.tokenization.tokenizer import Tokenizer

RULE_SETS = {each.name: each for each in (GOPHER_QUALITY, GOPHER_REPETITION, C4, FINEWEB)}
GOPHER_HALVES = (GOPHER_QUALITY.name, GOPHER_REPETITION.name)
_CHOICES = ("gopher", *RULE_SETS, "language")
_VERSION = 1  # raise it with any change to a signal, so that no older work is reused
_LISTED_LANGUAGES = 5
# What the rules go by, and some tokenizers lose.
_PROBES = {
    "line breaks": "one line\nand another\n\nand a third",
    "capitals": "The Mill",
    "punctuation or accents": '• a café\'s #1 {mill}, or (e.g.) "so"...',
}


class Quality(BuiltInAnnotator):
    """Judges each document by published rules. A verdict is true if the document passes.

    Each verdict is named like its rules, and the signals behind it are stored beside it.

    Args:
        rules: One or more of `"gopher"`, `"c4"`, `"fineweb"` and `"language"`; by default the
            first three. `"gopher_quality"` and `"gopher_repetition"` are the halves of Gopher's.
    """

    kind = "Quality"

    def __init__(self, rules: str | Sequence[str] = ("gopher", "c4", "fineweb")) -> None:
        given = rules if isinstance(rules, list | tuple) else [rules]
        names = {
            one_of("rules", name, _CHOICES)
            for each in given
            for name in (_parted(each) if isinstance(each, str) else [each])
        }
        if not names:
            raise TokenmillError(f"rules must name at least one of {', '.join(_CHOICES)}.")
        names = names - {*GOPHER_HALVES} if "gopher" in names else names
        self._rules = [name for name in _CHOICES if name in names]
        halves = GOPHER_HALVES if "gopher" in names else ()
        self._sets = [each for name, each in RULE_SETS.items() if name in {*names, *halves}]
        self.names = list(self._judge(Texts.of([])))
        if "language" in names:
            self.names += ["language", "language_score"]

    def __repr__(self) -> str:
        return f"Quality({self._rules})"

    def identity(self, splits: Sequence[Dataset]) -> Any:
        return [_VERSION, self._rules, "language" in self._rules and language.library_version()]

    def opened(self, inputs: AnnotationInputs) -> BuiltInAnnotator:
        for reader in {each.location: each for each in inputs.splits}.values():
            tokenizer = reader.tokenizer  # refuses a cache that has none
            if self._sets and (lost := lost_by(tokenizer)):
                raise TokenmillError(
                    f"The tokenizer of {reader.location} does not keep {', '.join(lost)}, so the "
                    "rules would judge another text than the document's. Build the same files "
                    "with the tokenizer `bytes`, judge that cache, and give its attributes to "
                    "this one along with `file` and `record`."
                )
        return self

    def compile(self, sample: DocumentBatch) -> None:
        self.annotate(sample)
        part_end(sample.utf8.data, 0, 0, 0)  # only a long text needs it

    def annotate(self, batch: DocumentBatch) -> dict[str, Any]:
        found = self._judge(batch.known_utf8)
        if "language" in self._rules:
            found |= language.identify(batch.known_utf8.strings())
        return found

    def _judge(self, texts: Texts) -> Signals:
        counts = [np.zeros(len(texts), rules.counters) for rules in self._sets]
        if self._sets:
            for numbers, array in in_windows(texts):
                for rules, own in zip(self._sets, counts, strict=True):
                    rules.count(array, own[numbers])
        verdicts, signals = Signals(), Signals()
        for rules, own in zip(self._sets, counts, strict=True):
            signals |= rules.signals(own)
            verdicts[rules.name] = ~np.any(list(rules.failures(signals).values()), axis=0)
        if "gopher" in self._rules:
            verdicts = {
                "gopher": verdicts[GOPHER_HALVES[0]] & verdicts[GOPHER_HALVES[1]]
            } | verdicts
        return verdicts | signals

    def summary(self, results: Results) -> str:
        verdicts = [name for name in self._rules if name != "language"]
        lines = []
        for reader in results.splits:
            if reader.location not in lines:
                lines.append(reader.location)
            for name in verdicts:
                lines.append(results.finding(reader, name, f"fail {name}", bad=False))
                sets = GOPHER_HALVES if name == "gopher" else [name]
                lines += _commonest_failures([RULE_SETS[each] for each in sets], results, reader)
            if "language" in self._rules:
                lines += _languages(results, reader)
        if verdicts:
            lines.append(how_to_drop(" AND ".join(map(results.in_sql, verdicts))))
        if "language" in self._rules:
            condition = f"{results.in_sql('language')} = 'en'"
            lines.append(f"To keep one language: .where({condition!r})")
        return "\n".join(lines)


def lost_by(tokenizer: Tokenizer) -> list[str]:
    """What of the probes does not come back from the tokenizer as it went in."""
    encode = tokenizer.backend.reference_engine(frozenset(), parallel=False)
    kept = map(tokenizer.decode, encode(list(_PROBES.values())))
    pairs = zip(_PROBES.items(), kept, strict=True)
    return [name for (name, probe), text in pairs if text.strip() != probe]


def _parted(names: str) -> list[str]:
    return [name.strip().lower().replace("-", "_") for name in names.split(",")]


def _commonest_failures(sets: Sequence[RuleSet], results: Results, reader: Dataset) -> list[str]:
    limits = {name: each for rules in sets for name, each in rules.limits.items()}
    failed = dict.fromkeys(limits, 0)
    for block in results.blocks(reader, list(limits)):
        signals = {name: np.asarray(block[name]) for name in limits}
        for name, outside in (each for rules in sets for each in rules.failures(signals).items()):
            failed[name] += int(outside.sum())
    commonest = sorted(filter(failed.get, failed), key=lambda name: -failed[name])[:3]
    return [
        f"    {failed[name]:,} miss the limit {limits[name].condition(results.in_sql(name))}"
        for name in commonest
    ]


def _languages(results: Results, reader: Dataset) -> list[str]:
    counts: dict[str | None, tuple[int, int]] = {}
    for block in results.blocks(reader, ["language", "tokens"]):
        sums = block.group_by("language").aggregate([([], "count_all"), ("tokens", "sum")])
        for row in sums.to_pylist():
            documents, tokens = counts.get(row["language"], (0, 0))
            counts[row["language"]] = documents + row["count_all"], tokens + row["tokens_sum"]
    ranked = sorted(counts.items(), key=lambda each: (-each[1][0], str(each[0])))
    return [
        f"  {reader.split}: language {name or 'unknown'}: "
        f"{part_of(documents, reader.num_documents, 'documents')}, "
        f"{part_of(tokens, reader.num_tokens, 'tokens')}"
        for name, (documents, tokens) in ranked[:_LISTED_LANGUAGES]
    ]

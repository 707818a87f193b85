"""The exact figures of a run, before it starts. Working them out builds its indexes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import TypeVar

from tokenmill.cache.stored.format import MASK
from tokenmill.errors import TokenmillError
from tokenmill.load.choices import CHOICES, PLAIN_PACKINGS, describe
from tokenmill.load.frozen import StepRange
from tokenmill.load.inspection import (
    dropped_rows,
    long_piece_shares,
    repacked,
    row_totals,
    rows_by_source,
    scored_tokens,
)
from tokenmill.load.packing.packer import Counts, Packer
from tokenmill.load.run.run import Run
from tokenmill.load.run.stage_run import StageRun
from tokenmill.load.sampling.source_order import SourceOrder
from tokenmill.report.passages import one_line
from tokenmill.report.target import InspectedRun


@dataclass(frozen=True, kw_only=True)
class RunTotals:
    """The rows and tokens of a stage, or of the whole run."""

    rows: int
    tokens: int
    padding: int
    cut_documents: int
    discarded_tokens: int


Totals = TypeVar("Totals", RunTotals, Counts)


@dataclass(frozen=True, kw_only=True)
class SourcePlan:
    view: str | None  # every step that chooses its documents; None for a whole cache
    cache_documents: int
    documents: int
    distinct_documents: int  # without the copies that its view makes
    stored_tokens: int
    epoch: Counts
    epochs: float | None  # this and `run` are None if the run is endless
    run: RunTotals | None
    scored_tokens: int | None  # in the run, or an endless one's epoch; None with no loss mask

    @property
    def targets(self) -> int:
        """The scored tokens, which without a loss mask are all."""
        tokens = (self.run or self.epoch).tokens
        return tokens if self.scored_tokens is None else self.scored_tokens


@dataclass(frozen=True, kw_only=True)
class StagePlan:
    first_step: int
    steps: int | None
    seq_len: int  # of the packed rows
    input_len: int  # of the model's inputs, which span corruption makes shorter
    global_batch_size: dict[int, int]  # from each of the stage's steps on
    packing: str
    run: RunTotals | None  # includes the empty rows of a padded last batch
    sources: dict[str, SourcePlan]
    groups: dict[str, SourcePlan]  # the sums of each mixture that is inside another
    long_pieces: dict[int, float]  # the share of the tokens in pieces of over each length


@dataclass(frozen=True, kw_only=True)
class ErasedPlan:
    """The erased documents that a source holds. The run serves padding in their places."""

    source: str
    documents: int
    stored_tokens: int


@dataclass(frozen=True, kw_only=True)
class ExclusionPlan:
    sources: list[str]
    documents: int
    stored_tokens: int
    steps: list[StepRange]


@dataclass(frozen=True, kw_only=True)
class SourceProgress:
    """What a source gave before a saved step."""

    epochs: float
    tokens: int


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    """The figures of a whole run.

    The settings and the packings are the first stage's. A source's sizes are those of the first
    stage that has it.
    """

    seq_len: int
    global_batch_size: dict[int, int]
    packing: str
    steps: int | None
    run: RunTotals | None
    left_out_rows: int  # by drop_last
    left_out_tokens: int
    sources: dict[str, SourcePlan]
    groups: dict[str, SourcePlan]
    packings: dict[str, Counts]  # one epoch of every source
    stages: list[StagePlan]
    exclusions: list[ExclusionPlan]
    erased: list[ErasedPlan]
    saved_step: int | None
    before_saved_step: dict[str, SourceProgress]


def make_plan(inspected: InspectedRun, *, compare: bool = True) -> RunPlan:
    run = inspected.run
    stages = [_plan_stage(inspected, stage) for stage in run.stages]
    labels = inspected.by_label
    left_out_rows, left_out_tokens = _left_out(run.stages[-1], stages[-1])
    return RunPlan(
        seq_len=stages[0].seq_len,
        global_batch_size=stages[0].global_batch_size,
        packing=stages[0].packing,
        steps=run.steps,
        run=None if run.steps is None else _sum([each.run for each in stages if each.run]),
        left_out_rows=left_out_rows,
        left_out_tokens=left_out_tokens,
        sources={
            label: _over_stages([s.sources.get(label) for s in stages], run) for label in labels
        },
        groups={
            name: _over_stages([s.groups.get(name) or s.sources.get(name) for s in stages], run)
            for groups in run.groups
            for name in groups
        },
        packings={
            name: _sum([packer.counts() for packer in packers.values()])
            for name, packers in (rival_packers(inspected) if compare else ())
        },
        stages=stages,
        exclusions=exclusion_plans(inspected),
        erased=_erased(inspected),
        saved_step=inspected.saved_step,
        before_saved_step=_progress(inspected),
    )


def rival_packers(inspected: InspectedRun) -> Iterator[tuple[str, dict[str | None, Packer]]]:
    """The packings to compare, the first stage's own among them, with each source's packer."""
    stage = inspected.run.stages[0]
    own = _packing(stage)
    for name in dict.fromkeys([*PLAIN_PACKINGS, own]):
        if name == own:
            yield name, {key: source.packer for key, source in stage.sources.items()}
            continue
        with suppress(TokenmillError):  # a row may be too short for one that the run does not use
            yield name, repacked(stage, CHOICES["packing"][name]())


def _plan_stage(inspected: InspectedRun, stage: StageRun) -> StagePlan:
    config, totals = stage.config, None
    used = {} if stage.steps is None else rows_by_source(stage, stage.position(stage.steps))
    sources = {
        inspected.label(name, source.reader): _plan_source(source, used.get(name))
        for name, source in stage.sources.items()
    }
    if stage.steps is not None:
        rows = stage.schedule.position(stage.steps)
        totals = _sum([source.run for source in sources.values() if source.run])
        totals = replace(totals, rows=rows, padding=rows * config.seq_len - totals.tokens)
    earlier = (s.config.seq_len for s in inspected.run.stages if s.first_step < stage.first_step)
    lengths = {config.seq_len // 2, *(length for length in earlier if length < config.seq_len)}
    return StagePlan(
        first_step=stage.first_step,
        steps=stage.steps,
        seq_len=config.seq_len,
        input_len=config.input_len,
        global_batch_size=config.batch_sizes,
        packing=_packing(stage),
        run=totals,
        sources=sources,
        groups={
            group: _plan_group([sources[name] for name in names])
            for group, names in inspected.run.groups[inspected.run.stages.index(stage)].items()
        },
        long_pieces=long_piece_shares(stage, sorted(lengths)),
    )


def _packing(stage: StageRun) -> str:
    first, *others = (source.packing for source in stage.sources.values())
    if all(each == first for each in others):
        return describe(first)
    own = [
        f"{one_line(str(name))}: {describe(source.packing).partition('(')[0]}"
        for name, source in stage.sources.items()
        if source.packing != stage.config.packing
    ]
    return describe(stage.config.packing) + (f" ({', '.join(own)})" if own else "")


def _plan_source(source: SourceOrder, rows: int | None) -> SourcePlan:
    packer, totals = source.packer, None
    if rows is not None:
        held = row_totals(source, rows)
        totals = RunTotals(rows=rows, padding=rows * packer.seq_len - held.tokens, **held._asdict())
    turns = packer.num_rows if rows is None else rows
    return SourcePlan(
        view=str(source.reader) if source.reader.steps else None,
        cache_documents=source.reader.parts.num_documents,
        distinct_documents=source.reader.distinct_documents,
        documents=packer.store.num_documents,
        stored_tokens=packer.store.num_tokens,
        epoch=packer.counts(),
        epochs=None if rows is None else source.epochs(rows),
        run=totals,
        scored_tokens=scored_tokens(source, turns) if packer.store.has(MASK) else None,
    )


def _plan_group(own: Sequence[SourcePlan]) -> SourcePlan:
    epoch, runs = _sum([each.epoch for each in own]), [each.run for each in own if each.run]
    passes = sum((each.epochs or 0) * each.epoch.tokens for each in own) / epoch.tokens
    masked = any(each.scored_tokens is not None for each in own)
    return SourcePlan(
        view=None,
        cache_documents=max(each.cache_documents for each in own),
        distinct_documents=sum(each.distinct_documents for each in own),
        documents=sum(each.documents for each in own),
        stored_tokens=sum(each.stored_tokens for each in own),
        epoch=epoch,
        epochs=passes if runs else None,
        run=_sum(runs) if runs else None,
        scored_tokens=sum(each.targets for each in own) if masked else None,
    )


def _over_stages(by_stage: Sequence[SourcePlan | None], run: Run) -> SourcePlan:
    own = [each for each in by_stage if each]
    if len(by_stage) == 1:
        return own[0]
    if run.steps is None:
        return replace(own[0], epochs=None, run=None, scored_tokens=None)
    masked = any(each.scored_tokens is not None for each in own)
    return replace(
        own[0],
        epochs=sum(each.epochs or 0 for each in own),
        run=_sum([each.run for each in own if each.run]),
        scored_tokens=sum(each.targets for each in own) if masked else None,
    )


def _left_out(stage: StageRun, plan: StagePlan) -> tuple[int, int]:
    """The rows and tokens that drop_last leaves out."""
    rows, epochs = dropped_rows(stage), stage.config.epochs
    if not rows or epochs is None or plan.run is None:
        return 0, 0
    sources = stage.sources.values()
    tokens = sum(row_totals(source, source.turns_in(epochs)).tokens for source in sources)
    return rows, tokens - plan.run.tokens


def _erased(inspected: InspectedRun) -> list[ErasedPlan]:
    found = []
    for stage in inspected.run.stages:
        for name, source in stage.sources.items():
            held, left = source.reader, source.reader.without_erased
            if documents := held.num_documents - left.num_documents:
                label, tokens = inspected.label(name, held.whole), held.num_tokens - left.num_tokens
                found.append(ErasedPlan(source=label, documents=documents, stored_tokens=tokens))
    return list(dict.fromkeys(found))


def exclusion_plans(inspected: InspectedRun) -> list[ExclusionPlan]:
    found: dict[tuple[str, str], ExclusionPlan] = {}
    for stage in inspected.run.stages:
        for exclusion in stage.exclusions:
            source, digest, documents, _, _ = exclusion.saved
            whole = stage.sources[source].reader.whole
            plan = found.get((whole.fingerprint, digest)) or ExclusionPlan(
                sources=[], documents=documents, stored_tokens=exclusion.tokens(whole), steps=[]
            )
            found[whole.fingerprint, digest] = replace(
                plan,
                sources=sorted({*plan.sources, inspected.label(source, whole)}),
                steps=exclusion.steps_with(plan.steps, stage.first_step, stage.next_first_step),
            )
    return list(found.values())


def _progress(inspected: InspectedRun) -> dict[str, SourceProgress]:
    if (step := inspected.saved_step) is None:
        return {}
    run = inspected.run
    done = dict.fromkeys(inspected.by_label, SourceProgress(epochs=0.0, tokens=0))
    for stage in run.stages:
        used = rows_by_source(stage, run.rows_before(stage, step))
        for name, source in stage.sources.items():
            label = inspected.label(name, source.reader)
            done[label] = SourceProgress(
                epochs=done[label].epochs + source.epochs(used[name]),
                tokens=done[label].tokens + row_totals(source, used[name]).tokens,
            )
    return done


def _sum(parts: list[Totals]) -> Totals:
    names = (field.name for field in fields(parts[0]))
    return type(parts[0])(**{name: sum(getattr(part, name) for part in parts) for name in names})

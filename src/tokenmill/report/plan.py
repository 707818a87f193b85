"""The exact figures of a run, before it starts. Working them out builds its indexes."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import astuple, dataclass, fields

from tokenmill.cache.reader import reader_of
from tokenmill.errors import TokenmillError
from tokenmill.load.loader import Loader
from tokenmill.load.packing.names import PACKINGS
from tokenmill.load.packing.packer import Counts, Packer, Packing, spelled
from tokenmill.load.recipe import KINDS
from tokenmill.report.subject import Subject
from tokenmill.report.tally import Tally, tally


@dataclass(frozen=True, kw_only=True)
class Totals:
    """Over the whole run."""

    rows: int
    tokens: int
    padding: int
    cut_documents: int
    discarded_tokens: int


@dataclass(frozen=True, kw_only=True)
class SourcePlan:
    documents: int
    stored_tokens: int
    epoch: Counts
    epochs: float | None  # this and `run` are None if the run is endless
    run: Totals | None


@dataclass(frozen=True, kw_only=True)
class Plan:
    seq_len: int
    global_batch_size: dict[int, int]  # from each step on
    packing: str
    steps: int | None
    run: Totals | None  # includes the empty rows of a padded last batch
    left_out_rows: int  # by drop_last
    left_out_tokens: int
    sources: dict[str, SourcePlan]
    packings: dict[str, Counts]  # one epoch of every source


def make_plan(subject: Subject, *, compare: bool = True) -> Plan:
    loader = subject.loader
    run, steps = loader._run, loader._run.steps
    sources = {subject.label(source): _plan_source(subject, source) for source in subject.caches}
    totals, left_out_rows, left_out_tokens = None, 0, 0
    if steps is not None:
        parts = [astuple(source.run) for source in sources.values() if source.run]
        _, tokens, _, cut, discarded = map(sum, zip(*parts, strict=True))
        totals = _totals(run.timeline.position(steps), Tally(tokens, cut, discarded), loader)
        if run.supply.total_rows is not None and run.settings.epochs is not None:
            left_out_rows = run.supply.total_rows - run.position(steps)
            left_out_tokens = run.settings.epochs * loader.counts().tokens - tokens
    packings = {
        name: _sum([packer.counts() for packer in packers.values()])
        for name, packers in (rival_packers(subject) if compare else ())
    }
    return Plan(
        seq_len=loader.seq_len,
        global_batch_size=run.settings.batch_sizes,
        packing=name_of(run.settings.packing),
        steps=steps,
        run=totals,
        left_out_rows=left_out_rows,
        left_out_tokens=left_out_tokens,
        sources=sources,
        packings=packings,
    )


def rival_packers(subject: Subject) -> Iterator[tuple[str, dict[str | None, Packer]]]:
    """The named packings and the run's own, at the run's length, each with a packer by source."""
    run = subject.loader._run
    for name, packing in PACKINGS.items():
        if packing == run.settings.packing:
            yield name, dict(run.supply.packers)
            continue
        with suppress(TokenmillError):  # a row may be too short for one that the run does not use
            yield name, {source: _packer(subject, source, packing) for source in subject.caches}
    if run.settings.packing not in PACKINGS.values():
        yield name_of(run.settings.packing), dict(run.supply.packers)


def name_of(choice: object) -> str:
    """A packing or an objective by its name in a recipe, with any options that were changed."""
    names = {kind: name for kinds in KINDS.values() for name, kind in kinds.items()}
    call = spelled(choice).replace(type(choice).__name__, names[type(choice)], 1)
    return call.removesuffix("()")


def _packer(subject: Subject, source: str | None, packing: Packing) -> Packer:
    settings = subject.loader._run.settings
    loader = Loader(
        subject.caches[source],
        seq_len=settings.seq_len,
        global_batch_size=1,
        packing=packing,
        index_dir=settings.index_dir,
        world_size=1,
    )
    return loader._run.supply.packers[None]


def _plan_source(subject: Subject, source: str | None) -> SourcePlan:
    loader, cache = subject.loader, subject.caches[source]
    epoch, epochs, totals = loader.counts(source), None, None
    if loader._run.steps is not None:
        rows, epochs = loader.usage()[source]
        counted = tally(loader._run, source, reader_of(cache).vocabulary, rows)
        totals = _totals(rows, counted, loader)
    return SourcePlan(
        documents=len(cache), stored_tokens=cache.num_tokens, epoch=epoch, epochs=epochs, run=totals
    )


def _totals(rows: int, counted: Tally, loader: Loader) -> Totals:
    return Totals(rows=rows, padding=rows * loader.seq_len - counted.tokens, **counted._asdict())


def _sum(counts: list[Counts]) -> Counts:
    return Counts(**{f.name: sum(getattr(c, f.name) for c in counts) for f in fields(Counts)})

"""`prepare_recipe`: do the steps of a recipe that have not been done, in order."""

import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from tokenmill.cache.writing.added_attributes import AttributesAtRisk
from tokenmill.errors import TokenmillError, checks_keywords, message_of, naming, printable
from tokenmill.load.loader import Loader
from tokenmill.load.tables import check_keys
from tokenmill.option_names import as_recipe_keys, option
from tokenmill.prepare.jobs.options import JobOptions
from tokenmill.recipe.caches import Caches, CacheTable, Step
from tokenmill.recipe.opening import loader_settings
from tokenmill.recipe.parsing import parse_recipe
from tokenmill.recipe.preparing.calls import JOBS, Call, keywords_of, mentions
from tokenmill.recipe.preparing.checks import Attributes, check_run
from tokenmill.recipe.preparing.status import StepState, StepStatus
from tokenmill.recipe.resolving import Resolver
from tokenmill.recipe.stamps import StampedCache
from tokenmill.recipe.variants import read_keys
from tokenmill.storage.folder import Location
from tokenmill.tokenization.loading import load_tokenizer


@checks_keywords
def prepare_recipe(
    path: Location,
    *,
    overrides: Mapping[str, Any] | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    allow_code: bool = False,
    workers: int | None = None,
    executor: Literal["local", "ray"] | None = None,
    ray_address: str | None = None,
    progress: bool = True,
) -> list[StepStatus]:
    """Make a recipe's caches and attributes, and then its run's indexes.

    It does only the steps that are missing, and goes on from where an interrupted one stopped.
    It returns what it found of each step before it began.

    Args:
        path: The recipe's file.
        overrides: New values by dotted key, such as `weights.web`, as for `load_recipe`.
        dry_run: Check the recipe, say which steps are missing or stale, and do none of them.
        overwrite: Make stale caches and attributes anew. A run that reads them cannot go on.
        allow_code: Run the Python code that the recipe names.
        workers: How many processes each step uses. By default one a core.
        executor: Run on this machine, or on Ray.
        ray_address: The Ray cluster. By default `RAY_ADDRESS`, or else a new local one.
        progress: Show the steps, and their progress, on standard error.
    """
    given = {"workers": workers, "executor": executor, "ray_address": ray_address}
    options: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    JobOptions(**options)
    with naming(str(path)), _options_as_keys():
        resolver = Resolver(read_keys(path, overrides), str(path), preparing=True)
        tables = resolver.caches.in_order
        has_run = not tables or not resolver.keys.keys() <= {"views"}
        recipe = parse_recipe(resolver.keys, allow_code=allow_code, needs_data=has_run)
        calls = _calls(resolver.caches, allow_code)
        attributes = Attributes(tables, calls)
        if has_run:
            check_run(recipe, made=resolver.used)
            attributes.check_views(recipe, resolver.used)
        dropped = _dropped_members(tables)
        found = dropped + _plan(tables, calls)
        if progress:
            print(printable("\n".join(plan_lines(found))), file=sys.stderr)
        if dry_run:
            return found
        if dropped and not overwrite:
            raise TokenmillError(
                f"each no longer matches {dropped[0].step}, which a run may read. Put it back, or "
                f"pass {option('overwrite', True)} to go on without it."
            )
        for table in tables:
            for step in table.steps:
                with naming(step.label):
                    _do(calls[step], options | {"progress": progress}, overwrite)
            table.list_members()
        if has_run:
            Loader(**vars(loader_settings(recipe)), rank=0, world_size=1)
        return found


def plan_lines(found: Sequence[StepStatus]) -> list[str]:
    """A line for each step that is to be done, and a count of the others."""
    waiting = [each for each in found if each.status != "done"]
    lines = [f"{each.step} is {each.status}: {each.reason}".strip(": ") + "." for each in waiting]
    return [*lines, f"{len(found) - len(waiting):,} of {len(found):,} steps are done."]


@contextmanager
def _options_as_keys() -> Iterator[None]:
    """Name a job's options as keys in its errors, since `prepare` has no such flags."""
    try:
        yield
    except TokenmillError as error:
        own = inspect.signature(prepare_recipe).parameters
        raise TokenmillError(as_recipe_keys(error.message, own)) from None


def _calls(caches: Caches, allow_code: bool) -> dict[Step, Call]:
    known = {"command", "annotate"}.union(*map(keywords_of, JOBS.values()))
    check_keys(caches.shared, sorted(known), "caches")
    calls = {}
    for table in caches.in_order:
        for step in table.steps:
            with naming(step.label):
                calls[step] = Call(step, allow_code=allow_code)
    for key in caches.shared.keys() - {"command", "annotate"}:
        taking = (call for step, call in calls.items() if key in step.table.keys)
        tables = (call.step.table for call in taking if key in keywords_of(call.job))
        if all(key in table.own_keys for table in tables):
            raise TokenmillError(
                f"No table takes caches.{key}: it is a default only for those that read files, "
                "and do not give their own. Move it into the table that it is meant for."
            )
    return calls


def _plan(tables: Sequence[CacheTable], calls: Mapping[Step, Call]) -> list[StepStatus]:
    """Each step's status. This also refuses a step whose input or tokenizer cannot be found."""
    found: dict[Step, StepStatus] = {}
    waiting: dict[Step, set[str]] = {}  # the steps to do, with the attributes that each makes
    tokenizers = set()
    for table in tables:
        exists_already = all(step.command == "annotate" for step in table.steps)
        if exists_already and StampedCache(table.out, table.storage_options).manifest is None:
            raise TokenmillError(f"{table.where} has no source, and no cache is at its out.")
        for step in table.steps:
            with naming(step.label):
                state = StepState(calls[step])
                status = state.status
                if status.status != "done":
                    state.require_input()
                    if (name := calls[step].keywords.get("tokenizer")) and name not in tokenizers:
                        tokenizers.add(name)
                        load_tokenizer(name, eos=calls[step].keywords.get("eos"))
            if status.status == "done":
                earlier = (each for each in waiting if _follows(step, each, waiting[each]))
                if first := next(earlier, None):
                    status = StepStatus(step.label, "stale", f"it follows {first.label}")
            if status.status in ("missing", "stale"):
                waiting[step] = state.attributes_made
            found[step] = status
    return list(found.values())


def _follows(step: Step, earlier: Step, attributes: set[str]) -> bool:
    """Whether a step reads what an earlier one makes."""
    if earlier.table is not step.table:
        return not set(earlier.outs).isdisjoint(step.inputs)
    if step.command != "annotate":
        return False
    return earlier.command != "annotate" or any(mentions(step, name) for name in attributes)


def _dropped_members(tables: Sequence[CacheTable]) -> list[StepStatus]:
    """The caches that a table with `each` had, and is to lose."""
    return [
        StepStatus(f"{table.where}/{name}", "stale", "each no longer matches it, so it is dropped")
        for table in tables
        for name in table.listed_members()
        if name not in table.members
    ]


def _do(call: Call, options: dict[str, Any], overwrite: bool) -> None:
    """Run a step's job unless it is done. The job refuses to replace anything that differs."""
    state = StepState(call)
    status = state.status
    if status.status == "done":
        return
    state.require_input()
    if status.status == "stale" and state.is_partly_missing and not overwrite:
        # The job would give the new settings to the new members alone.
        raise TokenmillError(f"{status.reason}. Pass {option('overwrite', True)} to make it anew.")
    if options["progress"]:
        print(printable(call.step.label), file=sys.stderr)
    options = options | {"overwrite": overwrite and status.status != "missing"}
    try:
        call.run(options)
    except AttributesAtRisk:  # no job deletes added attributes, but the recipe can make them again
        if not (overwrite and state.caches[0].delete_stamped_attributes()):
            raise
        call.run(options)
    except TokenmillError as error:
        manifest = state.caches[0].manifest
        if call.step.command == "annotate" or not (manifest and manifest.erased):
            raise
        raise TokenmillError(
            f"{message_of(error)} To keep the cache as it is, and the runs that read it, put back "
            "its settings and delete all of its raw files. It then counts as done."
        ) from None
    state.record()

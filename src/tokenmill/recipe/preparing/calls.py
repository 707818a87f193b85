"""A step of a recipe as a call of its job, with its keys checked against the job's keywords."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Literal, get_args, get_origin

from tokenmill.cache.attributes.names import named_fields
from tokenmill.convert.importing import import_tokens
from tokenmill.errors import TokenmillError, one_of
from tokenmill.load.tables import check_keys, suggestion, typed
from tokenmill.option_names import option
from tokenmill.prepare.annotate.annotate import annotate
from tokenmill.prepare.annotate.named import named_annotators
from tokenmill.prepare.annotators.names import ANNOTATORS
from tokenmill.prepare.build.build import build
from tokenmill.prepare.copying import copy_cache
from tokenmill.prepare.dedup.dedup import dedup
from tokenmill.prepare.reorder.reorder import reorder
from tokenmill.recipe.caches import Step
from tokenmill.recipe.variants import as_list

JOBS: dict[str, Callable[..., Any]] = {
    "build": build,
    "import": import_tokens,
    "copy": copy_cache,
    "dedup": dedup,
    "reorder": reorder,
    "annotate": annotate,
}
# `prepare` decides these, for all steps.
_NOT_KEYS = {"overwrite", "share", "shares", "progress"}
_PLAIN_TYPES = (bool, int, float, str, type(None))


class Call:
    """One step's job and arguments. Making it checks all that needs no data."""

    def __init__(self, step: Step, *, allow_code: bool) -> None:
        self.step, self.job = step, JOBS[step.command]
        self.keywords = dict(step.keywords)
        known = keywords_of(self.job)
        # A key that is shared goes only to the jobs that take it.
        shared = step.table.keys.keys() - step.table.own_keys.keys()
        for key in {*shared, "memory", "spill_dir"} - known.keys():
            if key not in step.table.own_keys or step.command == "annotate":
                self.keywords.pop(key, None)
        names = [self.keywords.get("name"), *as_list(self.keywords.get("clean"))]
        for name in names:
            if isinstance(name, str) and name.startswith("function:") and allow_code is not True:
                raise TokenmillError(
                    f"{name!r} is Python code, which preparing would run. If you trust it, pass "
                    f"{option('allow_code', True)}."
                )
        if step.command == "annotate":
            known.pop("attributes_dir")  # stamps and attributes stay together, in the cache
            self.argument = self._attributes(known)
        else:
            self.argument = self.keywords.pop("source", None)
            _check_command(self.keywords, known)
            _check(self.keywords, known)
            if self.job is reorder and self.keywords.keys().isdisjoint(["by", "join"]):
                raise TokenmillError("It needs the key by or join.")

    @cached_property
    def names(self) -> list[str] | None:
        """The attributes that it adds, or None if only doing it will tell."""
        if self.step.command != "annotate":
            carries_some = self.keywords.get("format") == "parquet" and self.job is import_tokens
            return None if carries_some else list(named_fields(self.keywords.get("fields")))
        if "file" in self.step.keywords:
            return list(named_fields(self.keywords.get("fields"))) or None
        given = named_annotators(self.argument, None, None, None)
        return [each.stored_name(name) for each in given for name in each.annotator.names] or None

    def run(self, options: Mapping[str, Any]) -> None:
        """Call the job. The table's own `workers` and `executor` give way to these options."""
        outs, keywords = self.step.outs, self.keywords | dict(options)
        if self.step.command == "annotate":
            annotate(outs if self.step.table.has_members else outs[0], self.argument, **keywords)
        else:
            self.job(self.argument, outs[0], **keywords)

    def _attributes(self, known: dict[str, inspect.Parameter]) -> Any:
        """What `annotate` is given. This takes the annotator's own keys out of the keywords."""
        keywords = self.keywords
        if "file" in keywords:
            files = keywords.pop("file")
            _check(keywords, known)
            return files
        name = typed("name", keywords.pop("name"), str)
        if name.startswith("function:"):
            _check(keywords, known)
            return name
        if (kind := ANNOTATORS.get(name.replace("_", "-"))) is None:
            choices = [each.replace("-", "_") for each in ANNOTATORS]
            raise TokenmillError(
                f"There is no annotator {name!r}. {suggestion(name, choices)} For a file of "
                'attributes, write {file = "PATH"}.'
            )
        label = typed("as", keywords.pop("as", None), str | None)
        parameters = dict(inspect.signature(kind).parameters)
        check_keys(keywords, [*parameters, *known, "as"])
        own = {key: keywords.pop(key) for key in parameters if key in keywords}
        _check(own, parameters)
        _check(
            keywords, {key: known[key] for key in known if key not in ("on", "fields", "version")}
        )
        annotator = kind(**own)
        return annotator if label is None else {label: annotator}


def keywords_of(job: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """A job's keywords that a recipe may give."""
    parameters = inspect.signature(job).parameters.values()
    return {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY and p.name not in _NOT_KEYS}


def _check_command(keywords: Mapping[str, Any], known: Mapping[str, inspect.Parameter]) -> None:
    for key in keywords.keys() - known.keys():
        owners = [name for name, job in JOBS.items() if key in keywords_of(job)]
        if owners and owners != ["annotate"]:
            raise TokenmillError(f'The key {key!r} goes with command = "{owners[0]}".')


def _check(keywords: Mapping[str, Any], known: Mapping[str, inspect.Parameter]) -> None:
    """Refuse a key that is unknown or missing, and a value of the wrong type."""
    check_keys(keywords, known)
    for key, parameter in known.items():
        kind = parameter.annotation
        if key not in keywords:
            if parameter.default is parameter.empty:
                raise TokenmillError(f"It needs the key {key}.")
        elif get_origin(kind) is Literal:
            one_of(key, keywords[key], get_args(kind))
        elif all(each in _PLAIN_TYPES for each in get_args(kind) or [kind]):
            typed(key, keywords[key], kind)


def mentions(step: Step, name: str) -> bool:
    """Whether a step's settings have an attribute's name among their words."""
    settings = {key: value for key, value in step.decisive.items() if key not in ("name", "as")}
    return bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", str([*settings.values()]), re.I))

"""The reference of a recipe's keys, from the schema and from the docstrings of what they set."""

import dataclasses
import inspect
import re
from collections.abc import Iterator

import tokenmill
from tokenmill.load.choices import CHOICES, ExcludeTable
from tokenmill.prepare.annotators.names import ANNOTATORS
from tokenmill.recipe import schema
from tokenmill.recipe.preparing.calls import JOBS, keywords_of

# The keys that Python has no keyword for, or writes in another way.
MEANINGS = {
    "data": "A cache's path or URL, or the name of a `[caches]` table. A glob or a list is a "
    "union. A run has either this or `sources`.",
    "path": "What `data` takes. A source that has no other key can be written as its path alone.",
    "sources": "A table of sources by name, or the name of a `[caches]` table that has `each`.",
    "stages": "Tables under `[[stages]]`. The recipe's own keys are their defaults.",
    "extends": "Another recipe's file, which gives the keys that this one leaves out.",
    "caches": "The tables that say how the caches are made.",
    "views": "Views by name. Each is a table of a view's keys.",
    "view": "The name of a table under `[views]`, or a list of names.",
    "select": "A list of documents' numbers, or the path of a file that lists them.",
    "where": "An SQL condition on the attributes.",
    "sample": "A fraction of the documents, or a table with `fraction`, `seed` and `key`.",
    "without": "A condition, or a table of a view's keys. Its documents are left out.",
    "repeat": "How often each document is held: a number, or an SQL expression.",
    "groups": "An attribute. The data becomes a mixture, with a source for each of its values.",
    "upsample": "The attribute that holds percentiles, or a table with `percentile`, `tokens`, "
    "`drop`, `max_repeats` and `seed`.",
    "global_batch_size": "Rows in a step, over all ranks. A ramp is a table by step, such as "
    "`{0 = 64, 1000 = 512}`, or a table of `Ramp`'s options.",
    "packing": "A name from the table below, or a table with a `name` and options.",
    "objective": "A name from the table below, or a table with a `name` and options.",
    "transforms": "A list of such names and tables.",
    "shuffle": "`true`, `false`, or a table of the options of `blocks` below.",
    "epochs": "Passes over the data. `inf` is endless.",
    "drop_last": "Leave out a last batch that is not full. `false` pads it.",
    "verify_checksums": "Check tokens as they are read. With `false`, damaged ones are served.",
    "weights": "Each source's share of the tokens, or a rule: "
    '`{name = "unimax", max_epochs = 4}` or `{name = "temperature", temperature = 3.3}`.',
}
OF_A_SOURCE = {"epochs": tokenmill.Source}
CACHE_KEYS = {
    "command": "The job that makes the cache. The default is `build`.",
    "source": "Files, a folder, a glob or a URL; another table's name; or a list of these. It may "
    "also be written `cache`. Without it, `out` is a cache that exists already.",
    "each": "In place of `source`, a glob of folders or the name of another table with `each`. A "
    "cache is made from each.",
    "out": "The cache's folder or URL. By default it is `caches/NAME`, beside the recipe.",
    "annotate": "A list of annotators and side files. Each is a name, a path, or a table.",
}


def page(table) -> Iterator[str]:
    view = keys(schema.ViewTable)
    yield "# Recipe keys"
    yield (
        "[Recipes](../guides/recipes.md) shows how these are used. Their defaults are those of the "
        "[Python API](api.md). Paths are relative to the file in which they are written."
    )
    yield "## The run"
    run = ["extends", "caches", *(key for key in keys(schema.Recipe) if key not in view)]
    yield table(["Key", "Value"], ([f"`{key}`", meaning(key)] for key in run))
    yield "`rank` and `world_size` are never keys, since a recipe is the same for every rank."
    yield "## A view"
    yield "The run, a stage and a source all take these. They apply in this order."
    yield table(["Key", "Value"], ([f"`{key}`", meaning(key)] for key in view))
    for title, kind in ("A source", schema.SourceTable), ("A stage", schema.StageTable):
        own = [key for key in keys(kind) if key not in view]
        special = OF_A_SOURCE if kind is schema.SourceTable else {}
        rows = [[f"`{k}`", meaning(k, special.get(k))] for k in own if k in special or k not in run]
        yield f"## {title}"
        yield table(["Key", "Value"], rows)
        yield f"It also takes {listed(k for k in own if k in run and k not in special)}."
    yield "## Packings, objectives, transforms and shuffles"
    yield table(["Kind", "Name", "In Python", "Options"], choices())
    yield "## A cache"
    yield table(["Key", "Value"], ([f"`{key}`", text] for key, text in CACHE_KEYS.items()))
    yield "It also takes its command's keywords, which mean what [its flags](commands.md) do."
    jobs = ((name, job) for name, job in JOBS.items() if name != "annotate")
    yield table(["Command", "Keys"], ([f"`{n}`", listed(keywords_of(job))] for n, job in jobs))
    yield "## An entry of annotate"
    shared = [key for key in keywords_of(tokenmill.annotate) if key != "attributes_dir"]
    yield (
        "A table has an annotator's `name` and its keys, with `as` to name its attributes; or the "
        f"`file` of some attributes. It also takes `annotate`'s own keywords: {listed(shared)}."
    )
    rows = [
        [f"`{name.replace('-', '_')}`", listed(inspect.signature(kind).parameters)]
        for name, kind in ANNOTATORS.items()
    ]
    yield table(["Name", "Keys"], rows)


def keys(kind) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.name != "takes"]


def listed(names) -> str:
    return ", ".join(f"`{name}`" for name in names)


def meaning(key: str, owner=None) -> str:
    """The text for a key. One that has none is an error, so that no key goes undocumented."""
    if owner is None and key in MEANINGS:
        return MEANINGS[key]
    owners = tokenmill.open_cache, tokenmill.Loader, tokenmill.Mixture, tokenmill.Stage
    for each in [owner] if owner else owners:
        if found := re.search(rf"^    {key}: (.*(?:\n {{8}}.*)*)", inspect.getdoc(each), re.M):
            return found[1]
    raise KeyError(key)


def choices() -> Iterator[list[str]]:
    for kind, named in CHOICES.items():
        for name, choice in named.items():
            options = keys(ExcludeTable if choice is tokenmill.Exclude else choice)
            in_python = choice.__name__ if choice.__name__ in tokenmill.__all__ else f'"{name}"'
            yield [kind, f"`{name}`", f"`{in_python}`", listed(options)]

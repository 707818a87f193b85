"""The `prepare` command."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument

from tokenmill.cli.flags import flag, switch
from tokenmill.cli.run_flags import Settings
from tokenmill.errors import printable
from tokenmill.recipe.preparing.prepare import plan_lines, prepare_recipe
from tokenmill.recipe.variants import parse_settings


def prepare(
    recipe: Annotated[Path, Argument(metavar="RECIPE", help="The recipe's file.")],
    settings: Settings = None,
    dry_run: Annotated[
        bool, switch("--dry-run", "Say which steps are missing or stale, and do none of them.")
    ] = False,
    overwrite: Annotated[
        bool, switch("--overwrite", "Make stale steps anew. A run that reads them cannot go on.")
    ] = False,
    allow_code: Annotated[
        bool, switch("--allow-code", "Run the Python code that the recipe names.")
    ] = False,
    workers: Annotated[int | None, flag("How many processes each step uses.", "N")] = None,
    executor: Annotated[
        Literal["local", "ray"] | None, flag("Run on this machine, or on Ray.")
    ] = None,
    ray_address: Annotated[str | None, flag("The Ray cluster.", "ADDRESS")] = None,
    progress: Annotated[bool, switch("--progress/--no-progress", "Show progress.")] = True,
) -> None:
    """Make a recipe's caches, attributes and indexes.

    It checks the whole recipe first, and then does only the steps that are missing. Run it again
    to go on after an interruption.

    \b
    Examples:
      tokenmill prepare run.toml
      tokenmill prepare run.toml --set caches.tokenizer=bytes --dry-run
    """
    found = prepare_recipe(
        recipe,
        overrides=parse_settings(settings or ()),
        dry_run=dry_run,
        overwrite=overwrite,
        allow_code=allow_code,
        workers=workers,
        executor=executor,
        ray_address=ray_address,
        progress=progress and not dry_run,
    )
    lines = plan_lines(found) if dry_run else [f"{recipe} is prepared."]
    print("\n".join(map(printable, lines)))

"""`tokenmill plan`."""

import dataclasses
import json
from typing import Annotated, Any

from tokenmill.cli import options
from tokenmill.cli.options import switch
from tokenmill.cli.run_flags import Colour, Target, with_run_flags


@with_run_flags
def command(
    target: Target,
    as_json: options.Json = False,
    compare: Annotated[
        bool,
        switch(
            "--compare/--no-compare", "Compare the packings, with an index for each. [default: on]"
        ),
    ] = True,
    colour: Colour = None,
    **flags: Any,
) -> None:
    """Count a run's steps, tokens, padding and epochs.

    The figures are exact. This also builds the indexes that the run needs. Flags replace a
    recipe's keys.

    \b
    Examples:
      tokenmill plan run.toml
      tokenmill plan caches/web --seq-len 2048 --global-batch-size 512 --json
    """
    from tokenmill.report.plan import make_plan
    from tokenmill.report.tables import plan_lines
    from tokenmill.report.target import InspectedRun
    from tokenmill.report.terminal import Terminal

    plan = make_plan(InspectedRun(target, flags), compare=compare)
    if as_json:
        print(json.dumps(dataclasses.asdict(plan), indent=2))
    else:
        print("\n".join(plan_lines(plan, Terminal(colour))))

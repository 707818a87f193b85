"""`tokenmill report`."""

from pathlib import Path
from typing import Annotated, Any

from tokenmill.cli.options import flag
from tokenmill.cli.run_flags import Target, with_run_flags
from tokenmill.errors import TokenmillError, printable


@with_run_flags
def command(
    target: Target,
    out: Annotated[Path, flag("The file to write.", "FILE")] = Path("report.html"),
    **flags: Any,
) -> None:
    """Picture a run in one HTML file that works offline.

    The page holds samples of the corpus. Flags replace a recipe's keys.

    \b
    Example:
      tokenmill report run.toml --out report.html
    """
    from tokenmill.report.page import write_report
    from tokenmill.report.target import InspectedRun

    if out.exists() and out.suffix.lower() not in (".html", ".htm"):
        raise TokenmillError(f"{out} exists, and is not a page. Name an .html file with --out.")
    write_report(InspectedRun(target, flags), out)
    print(printable(str(out)))

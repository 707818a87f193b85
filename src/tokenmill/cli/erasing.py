"""The command `erase`, which shows what it would remove and then asks."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal

from tokenmill.cli.flags import CachePaths, StorageOptions, flag, switch
from tokenmill.errors import TokenmillError, counted, printable

if TYPE_CHECKING:
    from tokenmill.prepare.erase.erase import Erasing

_LISTED = 10
_SHOWN_TOKENS = 40


def erase(
    caches: CachePaths,
    where: Annotated[
        str | None, flag("Erase the documents that meet this condition.", "SQL")
    ] = None,
    documents: Annotated[list[str] | None, flag("Erase these documents.", "NUMBER,...")] = None,
    phrase: Annotated[
        list[str] | None, flag("Erase the documents that have this text.", "TEXT")
    ] = None,
    split: Annotated[str | None, flag("The one split that those are for.", "NAME")] = None,
    keep_copies: Annotated[
        bool, switch("--keep-copies", "Leave other documents that have the same tokens.")
    ] = False,
    yes: Annotated[bool, switch("--yes", "Do not ask first.")] = False,
    attributes_dir: Annotated[
        str | None, flag("A folder with more attributes, which are erased too.", "DIR")
    ] = None,
    index_dir: Annotated[
        str | None,
        flag("Another machine's indexes, whose views are to keep their order.", "FOLDER"),
    ] = None,
    storage_options: StorageOptions = None,
    workers: Annotated[int | None, flag("How many processes to use.", "N")] = None,
    executor: Annotated[Literal["local", "ray"], flag("Run on this machine, or on Ray.")] = "local",
    ray_address: Annotated[str | None, flag("The Ray cluster.", "ADDRESS")] = None,
    progress: Annotated[
        bool, switch("--progress/--no-progress", "Show progress on standard error.")
    ] = True,
) -> None:
    """Remove documents from a cache for good.

    Runs go on, with padding in their places. This shows the documents and asks first. With none
    named, it only finishes an erasure that was stopped. Repeat --documents or --phrase to erase
    all that any of them names. A document must meet every --where.

    \b
    Examples:
      tokenmill erase caches/web --where "url LIKE '%.example/%'"
      tokenmill erase caches/web --phrase 'Jane Doe' --yes
    """
    import tokenmill
    from tokenmill.prepare.erase.erase import Erasing

    if sum([where is not None, bool(documents), bool(phrase)]) > 1:
        raise TokenmillError("Pass only one of --where, --documents and --phrase.")
    job: Any = {"workers": workers, "executor": executor, "ray_address": ray_address}
    numbers = [number for each in documents or () for number in _numbers(each)]
    named: Any = numbers if where is None else where
    for each in phrase or ():
        named += tokenmill.search(
            caches, each, split=split, storage_options=storage_options, progress=progress, **job
        )
    erasing = Erasing.of(
        caches, named, split, keep_copies, attributes_dir, storage_options, progress, job
    )
    # With nobody to ask, the output is a log, which should not keep the text.
    if lines := list(_preview(erasing, with_text=not yes)):
        print(printable("\n".join(lines)), flush=True)
        if not yes:
            _confirm()
    erasing.run(index_dir)
    print(printable(erasing.outcome()))


def _numbers(listed: str) -> list[int]:
    try:
        return [int(each) for each in listed.split(",")]
    except ValueError:
        raise TokenmillError(f"--documents takes numbers such as 3,17, not {listed!r}.") from None


def _preview(erasing: "Erasing", *, with_text: bool) -> Iterator[str]:
    from tokenmill.cache.cache import Cache

    for split, numbers in erasing.chosen.items():
        if not len(numbers):
            continue
        yield (
            f"This erases {len(numbers):,} of the {counted(split.num_documents, 'document')} in "
            f"the {split.split} split of {split.location}:"
        )
        cache = Cache(split)
        for number in numbers[:_LISTED].tolist():
            ids, (file, record) = cache[number], cache.origin(number)
            origin = ", ".join(
                filter(None, [split.parts.member_of(number), file, f"record {record}"])
            )
            copy = "" if number in erasing.named[split] else ", a copy"
            yield f"  document {number} ({origin}; {counted(len(ids), 'token')}{copy})"
            if with_text:
                start = ids[:_SHOWN_TOKENS]
                shown = cache.decode(start) if split.tokenizer_files else start.tolist()
                yield f"    {shown!r}{'…' if len(ids) > len(start) else ''}"
        if len(numbers) > _LISTED:
            yield f"  and {len(numbers) - _LISTED:,} more"


def _confirm() -> None:
    print("This cannot be undone. Erase them? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise TokenmillError("Nothing was erased. To erase without being asked, pass --yes.")

"""Refusing sources whose names and sizes show that documents would be lost, or read twice."""

import posixpath
from collections.abc import Iterable, Iterator, Mapping

from tokenmill.errors import TokenmillError, printable, warn
from tokenmill.prepare.sources import hub
from tokenmill.prepare.sources.files import SourceFile
from tokenmill.prepare.sources.local import Matches
from tokenmill.prepare.sources.membership.census import twins
from tokenmill.prepare.sources.membership.following import exists
from tokenmill.prepare.sources.membership.patterns import matcher
from tokenmill.prepare.sources.membership.shards import Gap, gaps, may_be_empty, mixed_sets
from tokenmill.prepare.sources.names import FORMATS, type_of

SAME_FILE = "the same file as"


def check_complete(
    files: list[SourceFile],
    passed_over: Mapping[str, str],
    found: list[Matches],
) -> None:
    """Check the files that are to be read, against the sources that they were `found` by."""
    by_target = {file.target: file for file in files}
    # Named files count as one source, since a shell may have made them of one glob.
    sources = [[each] for each in found if not each.named] + [[e for e in found if e.named]]
    for source in sources:
        own = {
            by_target[file.target].name: bool(each.pattern)
            for each in source
            for file in each.files
            if file.target in by_target
        }
        _check_copies(sorted(own), [name for name in sorted(own) if own[name]])
    links = [name for name, why in passed_over.items() if why.startswith(SAME_FILE)]
    if incomplete := list(gaps([file.name for file in files] + links)):
        for parent, with_patterns in _by_parent(by_target, found).items():
            _check_gaps(incomplete, with_patterns, parent)
        if len(found) > 1 or not found[0].named:
            warn(f"{printable(incomplete[0].describe())}. Only what was named is read.")


def _check_copies(names: list[str], matched: list[str]) -> None:
    """Refuse files that are named like copies. `matched` are those from a folder or a glob."""
    if problem := mixed_sets(matched):
        raise TokenmillError(
            f"{printable(problem)}. Remove the set that is outdated, or choose one with a glob. "
            "To read both, give a glob in quotes for each."
        )
    if pair := twins(names):
        raise TokenmillError(
            f"{printable(' and '.join(pair))} are named like copies of the same data, which would "
            "be read twice. Remove one, or choose one kind with a glob. If they differ, rename "
            "one, or give a glob in quotes for each kind."
        )


def _check_gaps(found: list[Gap], sources: list[Matches], parent: str) -> None:
    """Refuse a gap unless the sources leave those shards out on purpose."""
    wanted = matcher(sources, parent)
    spelled = any("[" in (each.pattern or "") for each in sources)
    on_hub = all(hub.is_dataset(each.files[0].address) for each in sources)
    for gap in found:
        # `part-0000*` may stand for however many of the first shards were fetched, and a dataset
        # on the Hub may be the start of a larger one.
        picks = not all(wanted(gap.path(number)) for number in _some(gap.numbers))
        if lost := gap.lost(wanted, open_ended=(picks or on_hub) and not spelled):
            raise TokenmillError(
                f"{printable(gap.describe(lost if picks else None))}. Fetch them. To read only "
                "some shards on purpose, choose them by number with a glob in quotes, such as "
                "'*0000[0-3]-of-*'."
            )


def _some(numbers: range) -> Iterator[int]:
    """A set's first and last shard numbers, which show whether a glob chooses among them."""
    yield from numbers[:10]
    yield from numbers[-10:]


def _by_parent(
    by_target: Mapping[str, SourceFile], found: Iterable[Matches]
) -> dict[str, list[Matches]]:
    """The sources that have a pattern, by the path that their files' names start from."""
    result: dict[str, list[Matches]] = {}
    for each in (each for each in found if each.pattern):
        for file in each.files:
            if (listed := by_target.get(file.target)) and file.name.endswith(listed.name):
                result.setdefault(file.name.removesuffix(listed.name), []).append(each)
                break
    return result


def check_not_empty(files: list[SourceFile], format: str | None) -> None:
    """Refuse a data file with no bytes, which is what a failed download or export leaves."""
    # Spark and Hadoop write a file for an empty partition, and `_SUCCESS` once all are there.
    finished: set[str] = set()
    for file in (file for file in files if not file.size and not may_be_empty(file.name, format)):
        folder = posixpath.dirname(file.address)
        if folder not in finished and not exists(f"{folder}/_SUCCESS", file.storage_options):
            raise TokenmillError(
                f"{file.location} is empty, as a failed download or export leaves it. Fetch or "
                "write it again. If it really has no records, remove it, or mark its folder as "
                "complete with a file named _SUCCESS."
            )
        finished.add(folder)


def report_unfinished_tables(files: list[SourceFile], format: str | None) -> None:
    """Warn of tables that end in the middle of a line, as one that was cut off does.

    The cut row still parses if the cut is in its last cell. It cannot be refused, since CSV does
    not require the last line break and some spreadsheets leave it out.
    """
    if cut := [file for file in files if _is_plain_table(file, format) and not _ends_a_line(file)]:
        others = f" and {len(cut) - 1:,} more" if len(cut) > 1 else ""
        warn(
            f"There is no line break after the last row of {cut[0].location}{others}, which may "
            "mean that a file was cut off. If so, fetch or write it again. If not, add the break."
        )


def _is_plain_table(file: SourceFile, format: str | None) -> bool:
    kind = type_of(file.name, format)
    return bool(kind.format and FORMATS[kind.format].reader == "csv" and not kind.compression)


def _ends_a_line(file: SourceFile) -> bool:
    if not file.size:
        return True
    with file.open() as stream:
        stream.seek(max(file.size - 4, 0))  # a line break has up to four bytes, in UTF-32
        return stream.read().rstrip(b"\0").endswith((b"\n", b"\r"))

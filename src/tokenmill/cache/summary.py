"""A cache's manifest, for people to read."""

from collections.abc import Collection

from tokenmill.cache.stored.commits import CommitRecord, edit_counts, listed_names
from tokenmill.cache.stored.format import PADDING
from tokenmill.cache.stored.manifest import Manifest
from tokenmill.errors import counted, printable


def headline(manifest: Manifest) -> str:
    documents = counted(sum(split.documents for split in manifest.splits.values()), "document")
    tokens = counted(sum(split.tokens for split in manifest.splits.values()), "token")
    dropped = sum(count for reason, count in manifest.dropped.items() if reason != PADDING)
    return f"The cache is ready: {documents}, {tokens}, {dropped:,} dropped"


def unread_fields(commits: Collection[CommitRecord]) -> list[str]:
    return listed_names(name for commit in commits for name in commit.unread)


def summarize(
    location: str,
    manifest: Manifest,
    *,
    details: bool = False,
    commits: Collection[CommitRecord] = (),
) -> str:
    lines = [location]
    width = max(map(len, manifest.splits))
    for name, split in manifest.splits.items():
        counts = (
            counted(split.documents, "document"),
            counted(split.tokens, "token"),
            counted(split.shards, "shard"),
        )
        lines.append(f"  {name + ':':{width + 1}} {', '.join(counts)}")
        if details:
            lines.append(f"    fingerprint {split.fingerprint}")
    for each in manifest.erasures:
        size = f"{counted(each.documents, 'document')} with {counted(each.tokens, 'token')}"
        lines.append(f"  erased at {each.time}: {size}, whose places are counted above")
    drops = ", ".join(f"{count:,} {reason}" for reason, count in manifest.dropped.items())
    lines.append(f"  dropped: {drops or 'nothing'}")
    for bad in manifest.skipped[: None if details else 3]:
        lines.append(f"    {bad.file}, record {bad.record}: {bad.problem}")
    edits = edit_counts(commits)
    for step in filter(edits.__contains__, dict.fromkeys(manifest.settings.get("clean", ()))):
        found = ", ".join(f"{what} {count:,}" for what, count in sorted(edits[step].items()))
        lines.append(f"  {step}: {found}")
    if details:
        ids = manifest.vocabulary
        named = {name: getattr(ids, f"{name}_id") for name in ("bos", "eos", "pad", "mask")}
        specials = "".join(f", {name} {i}" for name, i in named.items() if i is not None)
        engines = {commit.engine for commit in commits if commit.engine}
        if unread := unread_fields(commits):
            lines.append(f"  fields not read: {', '.join(unread)}")
        lines += [
            f"  tokenizer: {ids.kind or 'none'}, {ids.size:,} ids as {ids.dtype.name}{specials}",
            *(f"  engine: {engine}" for engine in sorted(engines)),
            f"  around each document: {list(ids.before)} before, {list(ids.after)} after",
            f"  line ends: {'stored' if manifest.line_ends else 'not stored'}",
            *(["  loss masks: stored"] if manifest.loss_mask else []),
            *(["  tokens: in place"] if manifest.in_place else []),
            f"  format version: {manifest.version}",
        ]
    return "\n".join(map(printable, lines))

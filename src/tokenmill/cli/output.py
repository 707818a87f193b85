"""What the commands that run a job print when they end."""

from tokenmill.cache.reader import Cache, open_reader
from tokenmill.cache.summary import summarize


def print_summary(cache: Cache | None, share: int | None = None, shares: int | None = None) -> None:
    if cache is None:
        print(share_done(share, shares, "cache"))
    else:
        reader = open_reader(cache)
        print(summarize(reader.location, reader.manifest))


def share_done(share: int | None, shares: int | None, output: str) -> str:
    return f"Share {share} is done. The last of the {shares} shares finishes the {output}."

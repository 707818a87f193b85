"""What the commands that make a cache print when they end."""

from tokenmill.cache.reader import Cache, reader_of
from tokenmill.cache.summary import summarize


def print_summary(cache: Cache) -> None:
    print(summarize(reader_of(cache).folder.location, reader_of(cache).manifest))

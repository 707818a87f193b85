"""Opening the caches that are copied from, and keeping them from harm."""

from pathlib import Path

from tokenmill.cache.manifest import DamagedCache
from tokenmill.cache.reader import Cache, open_cache, reader_of
from tokenmill.cache.verify import find_damage
from tokenmill.errors import TokenmillError
from tokenmill.storage.folder import Location, StorageOptions
from tokenmill.storage.local import LocalFolder


def open_input(cache: Cache | Location, split: str | None, options: StorageOptions) -> Cache:
    if not isinstance(cache, Cache):
        return open_cache(cache, split, storage_options=options)
    return cache if split is None else _split_of(cache, split)


def _split_of(cache: Cache, split: str) -> Cache:
    return Cache(reader_of(cache).folder, reader_of(cache).manifest, split)


def other_splits(cache: Cache) -> list[Cache]:
    return [_split_of(cache, split) for split in cache.splits if split != cache.split]


def refuse_inside(location: str, cache: Cache, flag: str) -> None:
    source = reader_of(cache).folder
    if isinstance(source, LocalFolder):
        path = Path(location).resolve()
        inside = any(p.exists() and p.samefile(source.location) for p in (path, *path.parents))
    else:
        inside = f"{location}/".startswith(f"{source.location.rstrip('/')}/")
    if inside:
        raise TokenmillError(
            f"{flag} is, or lies inside, the cache at {source.location}, which this command reads "
            "and never changes. Name a folder outside it."
        )


def refuse_damaged(cache: Cache) -> None:
    """Check every split against its checksums. A copy of damaged tokens would hide the damage."""
    folder = reader_of(cache).folder
    for name, problem in find_damage(folder, reader_of(cache).manifest, thorough=True).items():
        raise DamagedCache(folder, name, problem)

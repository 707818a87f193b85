"""Replacing an attribute of another library for a while, where that library offers no hook."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an existing attribute of a module, a class or an instance until the block ends."""
    getattr(owner, name)  # if the library has renamed it, a replacement would never be used
    inherited = name not in vars(owner)
    original = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)

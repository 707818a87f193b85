"""Panics of the libraries that are written in Rust."""

import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def panics_as_errors() -> Iterator[None]:
    """Turn a panic, which `except Exception` does not catch, into a RuntimeError."""
    try:
        yield
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # each library has a class of its own
            raise
        raise RuntimeError(str(error)) from None


@contextmanager
def silent_on_error() -> Iterator[None]:
    """Hold back standard error, where Rust prints a panic, and pass it on unless the block fails.

    Only the main thread does so, which is where builds tokenize. From another, the program might
    start a process meanwhile, whose errors would then never be shown.
    """
    if threading.current_thread() is not threading.main_thread() or sys.__stderr__ is None:
        yield
        return
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as stderr:
        try:
            os.dup2(held.fileno(), 2)
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
        held.seek(0)
        stderr.write(held.read())

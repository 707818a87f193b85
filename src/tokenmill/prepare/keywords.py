"""Checking the keywords of a public function as it is called."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from tokenmill.errors import check_types

P = ParamSpec("P")
R = TypeVar("R")


def checks_keywords(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a function to refuse a value of another type for any switch or string."""

    @functools.wraps(function)
    def checked(*arguments: P.args, **keywords: P.kwargs) -> R:
        check_types(function, inspect.signature(function).bind(*arguments, **keywords).arguments)
        return function(*arguments, **keywords)

    return checked

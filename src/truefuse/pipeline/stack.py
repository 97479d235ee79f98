"""Room on the interpreter's stack for work that makes deep calls."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_WORDS = 1 << 16


def with_room(function: Callable[P, T]) -> Callable[P, T]:
    """CPython maps its stack 16 KiB at a time, and unmaps a piece as its first frame returns.

    A hot call that lies across such an edge makes two system calls each time, and in a sandbox those are slow. A frame
    that is just larger than a power of two gets a piece twice its size, and the calls below it have the rest.
    """

    def roomy(*args: P.args, **kwargs: P.kwargs) -> T:
        return function(*args, **kwargs)

    roomy.__code__ = roomy.__code__.replace(co_stacksize=_WORDS)
    return functools.wraps(function)(roomy)

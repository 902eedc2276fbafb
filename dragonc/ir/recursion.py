"""Recursion as deep as an expression is, without raising the limit that the whole process shares."""

import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial, wraps
from threading import Thread
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# The rest of the limit is for calls through C, which count too, and for the work at the leaves.
_SHARE_OF_THE_LIMIT = 3


def any_depth(function: Callable[P, T]) -> Callable[P, T]:
    """Mark one function of a recursive cycle. Python counts depth by thread, so a deep call goes on in a new one.

    The caller waits meanwhile, so nothing runs in parallel. The function must not need a lock that its caller holds.
    """

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return _on_new_stack(partial(function, *args, **kwargs)) if _is_deep() else function(*args, **kwargs)

    return call


def _is_deep() -> bool:
    try:
        sys._getframe(sys.getrecursionlimit() // _SHARE_OF_THE_LIMIT)
    except ValueError:
        return False
    return True


def _on_new_stack(task: Callable[[], T]) -> T:
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(task())
        except BaseException as error:
            outcome.set_exception(error)

    # A daemon does not keep the process alive after Ctrl-C.
    Thread(target=copy_context().run, args=(run,), daemon=True).start()
    return outcome.result()

"""Recursion that does not use Python's stack, so that a sum of ten thousand terms is no special case.

A recursive function is written as a generator: it yields a sub-task and is sent that task's result.
"""

from collections.abc import Generator, Iterable
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
Task: TypeAlias = Generator[Any, Any, T]


def run(task: Task[T]) -> T:
    stack: list[Task[Any]] = [task]
    result: Any = None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as finished:
            stack.pop()
            result = finished.value
    return result


def gather(tasks: Iterable[Task[T]]) -> Task[list[T]]:
    results = []
    for task in tasks:
        results.append((yield task))
    return results

"""Looks for a program that fails a check, and shrinks it."""

import time
from dataclasses import dataclass, field

from hypothesis import HealthCheck, Verbosity, given, seed, settings

# Hypothesis starts each run with its simplest examples and repeats parts of earlier ones, so many short runs vary more.
_EXAMPLES_PER_RUN = 30


@dataclass
class Search:
    """`clean` counts distinct programs. `failures` holds (case, exception) for the smallest case of each failed run."""

    strategy: object
    check: object
    shrink_seconds: float = 20
    clean: int = 0
    failures: list = field(default_factory=list)
    _seen: set = field(default_factory=set)

    def run(self, run_seed):
        failed, deadline = {}, []

        @seed(run_seed)
        @settings(
            max_examples=_EXAMPLES_PER_RUN,
            deadline=None,
            database=None,
            verbosity=Verbosity.quiet,
            suppress_health_check=list(HealthCheck),
        )
        @given(self.strategy)
        def attempt(case):
            if str(case) in failed:
                raise _Failed
            if deadline and time.monotonic() > deadline[0]:
                raise _OutOfTime
            if str(case) not in self._seen:
                try:
                    self.check(case)
                except Exception as error:
                    failed[str(case)] = case, error
                    deadline.append(time.monotonic() + self.shrink_seconds)
                    raise _Failed from None
                self._seen.add(str(case))
                self.clean += not failed

        try:
            attempt()
        except (Exception, _OutOfTime):
            if not failed:
                raise
            self.failures.append(failed[min(failed, key=len)])


class _Failed(Exception):
    pass


class _OutOfTime(BaseException):
    """Not an Exception, so that it ends the shrinking."""

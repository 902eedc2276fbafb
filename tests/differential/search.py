"""Looks for a program that fails a check, and shrinks it."""

import math
import time
from dataclasses import dataclass, field

from hypothesis import HealthCheck, Verbosity, given, seed, settings

# A run ends at its first failure, so a long search is many runs.
_EXAMPLES_PER_RUN = 50


@dataclass
class Search:
    """`clean` counts distinct programs. `failures` holds (case, exception) for the smallest case of each failed run."""

    strategy: object
    check: object
    shrink_seconds: float = 20
    clean: int = 0
    failures: list = field(default_factory=list)
    _seen: set = field(default_factory=set)

    def run(self, run_seed, until=math.inf):
        """No program starts after the time `until`."""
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
            # Until one fails, a program that comes again with other sizes or settings is not new.
            text = str(case) if failed else case.source
            if text not in self._seen:
                if time.monotonic() > min([until, *deadline]):
                    raise _OutOfTime
                self._seen.add(text)
                try:
                    self.check(case)
                    self.clean += not failed
                except Exception as error:
                    failed[str(case)] = case, error
                    deadline.append(time.monotonic() + self.shrink_seconds)
            if str(case) in failed:
                raise _Failed

        try:
            attempt()
        except (_Failed, _OutOfTime):
            self.failures += [failed[min(failed, key=len)]] if failed else []


class _Failed(Exception):
    pass


class _OutOfTime(BaseException):
    """Not an Exception, so that it ends the shrinking."""

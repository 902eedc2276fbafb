"""Looks for a program that fails a check, and shrinks it."""

import time
from dataclasses import dataclass, field

from hypothesis import HealthCheck, Verbosity, given, seed, settings

# A run ends at its first failure, so a long search is many runs.
_EXAMPLES_PER_RUN = 50


@dataclass
class Search:
    """`clean` counts distinct programs. `failures` holds (case, exception) for the smallest case of each failed run.

    `watch` hears of each new program twice: with None when it starts, and then with whether it is clean.
    """

    strategy: object
    check: object
    shrink_seconds: float = 20
    watch: object = lambda case, is_clean: None
    clean: int = 0
    failures: list = field(default_factory=list)
    _seen: set = field(default_factory=set)

    def run(self, run_seed, is_over=lambda: False):
        """No new program starts once `is_over()`."""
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
                if time.monotonic() > deadline[0] if failed else is_over():
                    raise _OutOfTime
                self._seen.add(text)
                watch = (lambda *_: None) if failed else self.watch
                watch(case, None)
                try:
                    self.check(case)
                    self.clean += not failed
                except Exception as error:
                    failed[str(case)] = case, error
                    deadline.append(time.monotonic() + self.shrink_seconds)
                watch(case, not failed)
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

"""Keeps every test, and every process that one starts, away from the user's cache.

Many tests patch the compiler, which no key can see, so plans are cached only where a test asks for that.
"""

import os
import tempfile

_CACHE = tempfile.TemporaryDirectory(prefix="dragonc-tests-", ignore_cleanup_errors=True)
os.environ.update(DRAGONC_CACHE_DIR=_CACHE.name, DRAGONC_CACHE_MB="0")
os.environ.pop("DRAGONC_TUNING_DIR", None)

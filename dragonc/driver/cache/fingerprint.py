"""A digest of the compiler itself, since any change to it may change a plan."""

import hashlib
import os
import sys
from pathlib import Path

from dragonc.resources import GRAMMAR, PACKAGE, TEMPLATES


def digest_of_folders(*folders: Path) -> str:
    """Return a digest of the names and contents of all the files, wherever the folders lie."""
    digest = hashlib.sha256()
    for folder in folders:
        for parent, children, names in os.walk(folder):
            children[:] = sorted(set(children) - {"__pycache__"})
            for name in sorted(name for name in names if not name.startswith(".")):
                path = os.path.join(parent, name)
                with open(path, "rb") as file:
                    content = file.read()
                digest.update(b"%s\0%d\0%s" % (os.fsencode(path.removeprefix(str(folder))), len(content), content))
    return digest.hexdigest()


# It is taken on import, so that an upgrade under a running process does not lend the new name to the old code.
# Python's version counts because `sum` rounds differently from 3.12 on, and prices are sums.
COMPILER_DIGEST = "{}-{}.{}".format(digest_of_folders(PACKAGE, GRAMMAR, TEMPLATES), *sys.version_info[:2])

"""The `dragonc` command."""

import sys

from dragonc.errors import DragonError

__all__ = ["main"]


def main() -> None:
    """Exits with 0, with 1 for a fault in the input, or with 2 for wrong usage."""
    from dragonc.cli.commands import app

    try:
        app(prog_name="dragonc")
    except DragonError as error:
        sys.exit(str(error))
    except MemoryError as error:
        sys.exit(f"out of memory: {error}" if str(error) else "out of memory")

"""The `dragonc` command."""

import gc
import os
import sys

from dragonc.errors import DragonError

__all__ = ["main"]


def main() -> None:
    """Exits with 0, with 1 for a fault in the input, or with 2 for wrong usage."""
    # Compiling makes many objects and few cycles, so frequent collections only slow it.
    gc.set_threshold(1_000_000)
    from dragonc.cli.commands import run_command

    try:
        run_command()
        sys.stdout.flush()
    except (DragonError, MemoryError) as error:
        print(f"out of memory. {error}" if isinstance(error, MemoryError) else error, file=sys.stderr)
        sys.exit(1)
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        sys.exit(130)
    gc.freeze()  # Otherwise Python would walk all of them once more as it exits.
    sys.exit(0)

"""The `dragonc` command."""

import gc
import sys
from contextlib import redirect_stdout, suppress

from dragonc.errors import DragonError

__all__ = ["main"]


def main() -> None:
    """Exit with 0, with 1 for a fault in the input, or with 2 for wrong usage."""
    # Compiling makes many objects and few cycles, so frequent collections only slow it.
    gc.set_threshold(1_000_000)
    from dragonc.cli.commands import run_command
    from dragonc.cli.output import StandardOutput

    output = StandardOutput(sys.stdout)
    try:
        with redirect_stdout(output):
            try:
                run_command()
            except SystemExit:  # As after `--help`.
                output.flush()
                raise
        output.flush()
    except (DragonError, MemoryError) as error:
        with suppress(DragonError, BrokenPipeError):
            output.flush()
        print(f"out of memory. {error}" if isinstance(error, MemoryError) else error, file=sys.stderr)
        sys.exit(1)
    except BrokenPipeError:
        pass  # The reader, such as `head`, has had enough.
    except KeyboardInterrupt:
        sys.exit(130)
    gc.freeze()  # Otherwise Python would walk all of them once more as it exits.
    sys.exit(0)

"""What the example's commands share."""

import sys
from collections.abc import Callable

import typer
from checkpoint import CheckpointError

from dragonc import DragonError


def run(command: Callable[..., None]) -> None:
    """Runs a function as a command, and reports a fault in its input without a traceback."""
    try:
        typer.run(command)
    except (CheckpointError, DragonError, OSError) as error:
        sys.exit(f"error: {error}")

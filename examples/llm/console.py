"""What the example's commands share."""

import sys
from collections.abc import Callable

import typer

from dragonc import DragonError

from .checkpoint import CheckpointError


def run(command: Callable[..., None]) -> None:
    """Run a function as a command, and report a fault in its input without a traceback."""
    try:
        typer.run(command)
    except (CheckpointError, DragonError, OSError) as error:
        sys.exit(f"error: {error}")

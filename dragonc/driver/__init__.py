"""From an op's source and the user's options to a plan: this package runs the passes in order."""

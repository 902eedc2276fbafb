"""The tensor IR. Start with `nodes`."""

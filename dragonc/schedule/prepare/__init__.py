"""These passes offer the search tensors to store, and decide how each would lie in memory."""

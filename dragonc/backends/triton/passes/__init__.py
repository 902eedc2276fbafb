"""These passes make a tile program faster under Triton, and keep its meaning."""

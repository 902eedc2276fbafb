"""Grouped matrix products: rows that pick their weights by a key are sorted, so that each tile shares one pick."""

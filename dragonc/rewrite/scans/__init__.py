"""Rewrites of scans. Start with `forms`."""

"""Atomic files, checked settings and limits. Everything else may import these."""

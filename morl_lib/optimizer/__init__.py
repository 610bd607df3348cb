"""Prompt optimization for your own task. Reproducing the paper needs nothing from this package."""

"""Params files, and the corpora and stand-in classifiers that they name."""

"""Loads frozen models, and runs them in batches. It is here for speed alone."""

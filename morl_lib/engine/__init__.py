"""Loads frozen models and runs them in fast batches. None of the paper's method is here."""

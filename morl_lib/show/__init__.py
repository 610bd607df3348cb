"""Results as tables, figures and code to copy."""

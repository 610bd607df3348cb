"""A run's size limits. Each is far above real use, and is checked before a model loads."""

ROWS = 1_000_000
CHARACTERS = 100_000  # in one input or reference
OBJECTIVES = 8
PROMPT_TOKENS = 64

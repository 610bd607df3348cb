"""A run: a task, a budget, validation, saving and resuming, around any learner."""

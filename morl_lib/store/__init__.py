"""A run's record, and the folder from which it is read or goes on."""

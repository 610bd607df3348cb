"""The training loop, its result, and the folder from which a run is read or goes on."""

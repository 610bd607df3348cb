"""The frozen models: local, hosted or a function, and the engine that runs the local ones."""

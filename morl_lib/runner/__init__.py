"""Runs a study's notebooks through papermill, on this machine or a cluster."""

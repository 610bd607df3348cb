"""Runs frozen transformers models quickly. Nothing here knows of prompts or rewards."""

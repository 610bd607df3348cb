"""What makes two runs the same run: their settings, functions, code and model weights."""

"""Each study answers one question about a model, and returns records."""

"""Reduction passes. They only propose smaller cases; the reducer asks the checker and keeps those that fail."""

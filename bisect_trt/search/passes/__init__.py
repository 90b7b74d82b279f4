"""Reduction passes. They only propose smaller cases; the reducer asks the oracle and keeps those that fail."""

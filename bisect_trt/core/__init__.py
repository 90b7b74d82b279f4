"""Errors, the clock, text, number formats and the result records."""

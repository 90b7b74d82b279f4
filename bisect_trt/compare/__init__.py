"""Telling rounding from a fault, in numpy alone."""

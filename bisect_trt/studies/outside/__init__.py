"""Faults outside the model's nodes: in the user's program, engine or export."""

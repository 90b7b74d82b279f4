"""Ways around a fault. Each file has a rewrite, with the faults that it suits, and `catalogue.py` has their order."""

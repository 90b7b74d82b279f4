"""A fault as a folder and a zip that can be shared: anonymised on request, and verified by its own repro.py."""

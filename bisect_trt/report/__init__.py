"""Renders records: the report folder, the zip, the terminal, the page and the viewer."""

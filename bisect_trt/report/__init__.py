"""What a run leaves for people: the report folder, the terminal output and the viewer."""

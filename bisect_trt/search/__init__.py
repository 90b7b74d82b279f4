"""Finding and reducing faults. It sees cuts and verdicts, never a runtime's API or a terminal."""

"""The reference, and the backend under test in its worker processes."""

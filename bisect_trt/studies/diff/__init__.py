"""Where a model parts from a good one, or from a file of the good one's tensors. See docs/diff.md."""

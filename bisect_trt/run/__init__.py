"""One run, from its options to its folder: the process, the two sides, the studies in order, and the verdict."""

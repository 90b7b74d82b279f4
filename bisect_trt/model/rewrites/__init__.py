"""The catalogue of rewrites, one a file. Each keeps the model's results, and the names of its nodes' outputs."""

"""Inputs and outputs in the forms that users have them, read without unpickling anything. See docs/data.md."""

from .load import load_inputs, load_outputs
from .npz import read_npz, write_npz
from .records import Sample, Source

__all__ = ["Sample", "Source", "load_inputs", "load_outputs", "read_npz", "write_npz"]

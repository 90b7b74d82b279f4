"""Inputs and outputs in the forms that users have them, read without unpickling anything. See docs/data.md."""

from .load import load_inputs
from .npz import write_npz
from .records import Sample, Source

__all__ = ["Sample", "Source", "load_inputs", "write_npz"]

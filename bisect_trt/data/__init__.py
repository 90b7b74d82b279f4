"""Inputs and outputs in the forms that users have them, read without running any code. See docs/data.md."""

from .load import count_outputs, load_inputs, load_outputs
from .npz import read_npz, write_npz
from .records import Sample, Source

__all__ = ["Sample", "Source", "count_outputs", "load_inputs", "load_outputs", "read_npz", "write_npz"]

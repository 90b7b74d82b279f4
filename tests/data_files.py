"""Read stored outputs in one call."""

from bisect_trt.data.load import find_outputs, read_outputs


def load_outputs(source, specs, sample_index=0, lenient=False):
    return read_outputs(find_outputs(source, specs), specs, sample_index, lenient)

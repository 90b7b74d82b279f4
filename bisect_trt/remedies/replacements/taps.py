"""A sparse linear map, and the Gather and weighted sum that apply it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from ..builder import Builder


class Taps(NamedTuple):
    """Row i lists the inputs that output i reads. Short rows are padded with taps that are not `real`."""

    places: np.ndarray
    weights: np.ndarray
    real: np.ndarray

    @classmethod
    def of(cls, count: int, outputs: np.ndarray, places: np.ndarray, weights: np.ndarray) -> Taps:
        """For `count` outputs, from one entry of each array for each tap."""
        lengths = np.bincount(outputs, minlength=count)
        real = np.arange(max(lengths.max(), 1)) < lengths[:, None]
        taps = cls(np.zeros(real.shape, np.int32), np.ones(real.shape, np.float32), real)
        order = np.lexsort((places, outputs))
        taps.places[real], taps.weights[real] = places[order], weights[order]
        return taps

    @classmethod
    def of_matrix(cls, matrix: np.ndarray, read: np.ndarray) -> Taps:
        """Both have a row for each input. A weight of 0 that is `read` stays, since it turns inf into NaN."""
        places, outputs = np.nonzero(read | (matrix != 0))
        return cls.of(matrix.shape[1], outputs, places, matrix[places, outputs])

    @property
    def only_moves(self) -> bool:
        return self.places.shape[1] == 1 and bool((self.weights == 1).all())

    def apply(self, rows: np.ndarray) -> np.ndarray:
        return (rows[:, self.places] * (self.weights * self.real)).sum(-1)

    def write(self, b: Builder, x: gs.Variable, axis: int, rank: int) -> gs.Variable:
        """Apply them along one axis. Padding is masked, and not weighted by 0, so it spreads no inf or NaN."""
        summed = self.places.shape[1] > 1
        places, weights, real = (table if summed else table[:, 0] for table in self)
        along = places.shape + (1,) * (rank - axis - 1)
        result = b.Gather(x, places, axis=axis)
        if not real.all():
            result = b.Where(real.reshape(along), result, 0)
        if (weights != 1).any():
            result = b.Mul(result, weights.reshape(along))
        return b.ReduceSum(result, axes=[axis + 1], keepdims=0) if summed else result

"""An operator, written with other operators. Those that cost least come first."""

from .classical import classical_as_standard
from .grid_sample_by_gather import grid_sample_by_gather
from .indexing import (
    cache_update_by_scatter,
    compress_by_gather,
    gather_nd_by_gather,
    mask_by_gather,
    one_hot_by_gather,
    unpool_by_scatter,
)
from .integers import bitwise_by_arithmetic, mod_by_division
from .lift_conv_to_2d import lift_conv_to_2d
from .linear import linear_by_constants
from .loop_slices import mask_loop_slices
from .loops import guard_loop, trim_loop, unroll_loop
from .pad_non_zero import pad_non_zero
from .products import cumulative_product_as_loop, determinant_by_elimination
from .recurrence_as_loop import recurrence_as_loop
from .resize import resize_by_coordinates, resize_by_gather, resize_half_pixel
from .scatter_in_loop import scatter_in_loop
from .sequences import sequences_as_tensors
from .slice_by_gather import slice_by_gather
from .sort_nms_rows import sort_nms_rows
from .split_top_k import split_top_k
from .windows import deform_by_grid_sample, fold_by_gather, pool_by_convolution, stft_by_product

REWRITES = (
    sort_nms_rows,
    sequences_as_tensors,
    resize_by_gather,
    resize_half_pixel,
    resize_by_coordinates,
    grid_sample_by_gather,
    pool_by_convolution,
    stft_by_product,
    deform_by_grid_sample,
    one_hot_by_gather,
    mask_by_gather,
    gather_nd_by_gather,
    compress_by_gather,
    unpool_by_scatter,
    cache_update_by_scatter,
    classical_as_standard,
    split_top_k,
    mod_by_division,
    bitwise_by_arithmetic,
    determinant_by_elimination,
    cumulative_product_as_loop,
    scatter_in_loop,
    recurrence_as_loop,
    mask_loop_slices,
    trim_loop,
    guard_loop,
    unroll_loop,
    lift_conv_to_2d,
    slice_by_gather,
    linear_by_constants,
    fold_by_gather,
    pad_non_zero,
)

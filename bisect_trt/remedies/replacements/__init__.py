"""An operator, written with other operators. Those that cost least come first."""

from .grid_sample_by_gather import grid_sample_by_gather
from .guard_loop import guard_loop
from .lift_conv_to_2d import lift_conv_to_2d
from .mod_by_division import mod_by_division
from .pad_non_zero import pad_non_zero
from .recurrence_as_loop import recurrence_as_loop
from .resize_by_coordinates import resize_by_coordinates
from .resize_by_gather import resize_by_gather
from .resize_half_pixel import resize_half_pixel
from .scatter_in_loop import scatter_in_loop
from .slice_by_gather import slice_by_gather
from .sort_nms_rows import sort_nms_rows
from .split_top_k import split_top_k

REWRITES = (
    sort_nms_rows,
    resize_by_gather,
    resize_half_pixel,
    resize_by_coordinates,
    grid_sample_by_gather,
    split_top_k,
    mod_by_division,
    scatter_in_loop,
    recurrence_as_loop,
    guard_loop,
    lift_conv_to_2d,
    slice_by_gather,
    pad_non_zero,
)

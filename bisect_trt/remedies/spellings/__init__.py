"""The same computation, spelt so that a parser takes it. Each try costs a build, so the likeliest come first."""

from .convert_opset import newer_opset
from .declare_shapes import declare_shapes
from .empty_guard import drop_empty_guard
from .fold_constants import fold_constants, fold_into_bodies
from .freeze_inputs import freeze_inputs
from .inline_functions import inline_functions
from .mean_by_sum import mean_by_sum
from .omit_defaults import omit_defaults
from .pad_explicitly import pad_explicitly
from .respell import expand_bodies, older_forms, older_opset
from .spell_defaults import spell_defaults, spell_loop_condition
from .take_branch import flatten_branches, force_branch, take_constant_branch
from .widen_types import widen_operands, widen_types

REWRITES = (
    declare_shapes,
    take_constant_branch,
    force_branch,
    drop_empty_guard,
    widen_types,
    spell_loop_condition,
    fold_into_bodies,
    flatten_branches,
    older_forms,
    omit_defaults,
    expand_bodies,
    older_opset,
    mean_by_sum,
    pad_explicitly,
    fold_constants,
    widen_operands,
    spell_defaults,
    inline_functions,
    newer_opset,
    freeze_inputs,
)

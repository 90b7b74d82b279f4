"""The same computation, spelt so that a parser takes it. Each try costs a build, so the likeliest come first."""

from .convert_opset import newer_opset
from .declare_shapes import declare_shapes
from .fold_constants import fold_constants, fold_into_bodies
from .freeze_inputs import freeze_inputs
from .inline_functions import inline_functions
from .omit_defaults import omit_defaults
from .pad_explicitly import pad_explicitly
from .respell import expand_bodies, older_forms, older_opset
from .spell_defaults import spell_defaults
from .take_branch import force_branch, take_constant_branch

REWRITES = (
    declare_shapes,
    take_constant_branch,
    fold_into_bodies,
    older_forms,
    omit_defaults,
    expand_bodies,
    older_opset,
    force_branch(False),
    force_branch(True),
    pad_explicitly,
    fold_constants,
    spell_defaults,
    inline_functions,
    newer_opset,
    freeze_inputs,
)

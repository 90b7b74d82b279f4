"""The same computation, spelt so that a parser takes it. Those that change least come first."""

from .convert_opset import older_opset
from .declare_shapes import declare_shapes
from .fold_constants import fold_constants
from .freeze_inputs import freeze_inputs
from .inline_functions import expand_bodies, inline_functions
from .omit_defaults import omit_defaults
from .pad_explicitly import pad_explicitly
from .spell_defaults import spell_defaults
from .take_branch import force_branch, take_constant_branch

REWRITES = (
    declare_shapes,
    take_constant_branch,
    force_branch(False),
    force_branch(True),
    pad_explicitly,
    spell_defaults,
    omit_defaults,
    inline_functions,
    fold_constants,
    *map(older_opset, range(3)),
    expand_bodies,
    freeze_inputs,
)

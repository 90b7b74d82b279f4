"""Which of the compiler's settings are tried for a fault. The list has the form that NvInfer.h gives."""

import json

from bisect_trt.config.build import BuildConfig
from bisect_trt.remedies.build_routes import other_routes

SETTINGS = [
    ("-conv_use_long_w", "[on|off]", "on", "Change the layout of a Conv."),
    ("-kgen:codegen:cuda_tile", "[0|1|2|3]", "1", "Tile kernels."),
    ("-match_ragged_mha", "[on|off]", "on", ""),
    ("-peep:match_dual_gemm", "[on|off]", "on", "Join two MatMul nodes."),
    ("-gemm_experiment", "[on|off]", "off", ""),
    ("-gemm_threads", "int", "8", ""),
]
OPTIONS = [
    {"option": name, "allowed_values": f"{name}={values}", "default_value": default, "help": text}
    for name, values, default, text in SETTINGS
]
LISTED = json.dumps({"tuner_version": "2.19.15", "tuner_options": OPTIONS})


def routes(op_types, own=None, listed=LISTED):
    return [config.build_route for config, _ in other_routes(BuildConfig(build_route=own), listed, op_types)]


def test_the_settings_that_name_the_operators_come_first_and_alone():
    assert routes(["MatMul", "Softmax"]) == [
        "-peep:match_dual_gemm=off",
        "-match_ragged_mha=off",
        "-match_ragged_mha=off -peep:match_dual_gemm=off",
        "-kgen:codegen:cuda_tile=0 -match_ragged_mha=off -peep:match_dual_gemm=off",
    ]


def test_the_users_own_route_stays():
    assert routes(["Conv"], "-match_ragged_mha=off -peep:match_dual_gemm=on") == [
        "-match_ragged_mha=off -peep:match_dual_gemm=on -conv_use_long_w=off",
        "-match_ragged_mha=off -peep:match_dual_gemm=off -conv_use_long_w=off -kgen:codegen:cuda_tile=0",
    ]


def test_a_builder_without_routes_gets_none():
    assert routes(["Conv"], listed="") == []

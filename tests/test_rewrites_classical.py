"""The operators of `ai.onnx.ml` equal their standard forms."""

import numpy as np
import pytest
from onnx import numpy_helper
from rewriting import seeds, single, spoiled

from bisect_trt.remedies.replacements.classical import classical_as_standard

pytest_plugins = ["rewriting"]

ML = {"domain": "ai.onnx.ml", "opset": 3}
MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]


@seeds(3)
@pytest.mark.parametrize("op_type", ["ArrayFeatureExtractor", "Binarizer", "LinearRegressor", "Normalizer", "Scaler"])
def test_a_step_of_a_pipeline(equal, random, op_type):
    x = random.floats(*random.sizes(2, 2))
    x[0], width = 0, x.shape[1]
    attributes = {
        "Binarizer": {"threshold": 0.3},
        "LinearRegressor": {"coefficients": random.floats(2 * width), "intercepts": random.floats(2), "targets": 2},
        "Normalizer": {"norm": random.pick("MAX", "L1", "L2")},
        "Scaler": {"offset": random.floats(width), "scale": random.floats(width)},
    }.get(op_type, {})
    model, feeds = single(op_type, {"x": x}, {} if attributes else {"columns": [1, 0, 1]}, **ML, **attributes)
    del model.opset_import[0]
    equal(classical_as_standard, model, feeds, atol=1e-5)


def rows(random):
    """Whole numbers, so that many equal a split."""
    return {"x": spoiled(random, random.floats(40, 3).round())}


@seeds(6)
def test_a_regressor_of_full_trees(equal, random):
    trees, ids = np.repeat(range(3), 15), np.tile(range(15), 3)
    leaf = ids >= 7
    attributes = {
        "nodes_treeids": trees,
        "nodes_nodeids": ids,
        "nodes_modes": np.where(leaf, "LEAF", random.choice(MODES, 45)),
        "nodes_featureids": random.integers(0, 3, 45),
        "nodes_values": random.floats(45).round(),
        "nodes_truenodeids": np.where(leaf, 0, 2 * ids + 1),
        "nodes_falsenodeids": np.where(leaf, 0, 2 * ids + 2),
        "nodes_missing_value_tracks_true": random.integers(0, 2, 45),
        "target_treeids": trees[leaf],
        "target_nodeids": ids[leaf],
        "target_ids": trees[leaf] % 2,
        "target_weights": random.floats(24),
        "base_values": random.floats(2),
    }
    attributes = {name: array.tolist() for name, array in attributes.items()}
    attributes |= {"n_targets": 2, "aggregate_function": random.pick("SUM", "AVERAGE")}
    equal(classical_as_standard, *single("TreeEnsembleRegressor", rows(random), **ML, **attributes), atol=1e-5)


@seeds(6)
def test_an_ensemble_with_sets(equal, random):
    attributes = {
        "tree_roots": [0, 3],
        "nodes_modes": numpy_helper.from_array(np.uint8([random.integers(6), 6, random.integers(6), 6])),
        "nodes_featureids": random.integers(0, 3, 4).tolist(),
        "nodes_splits": numpy_helper.from_array(random.floats(4).round()),
        "membership_values": numpy_helper.from_array(np.float32([0, 1, np.nan, -1, np.nan])),
        "nodes_truenodeids": [1, 0, 2, 4],
        "nodes_trueleafs": [0, 1, 1, 1],
        "nodes_falsenodeids": [2, 1, 3, 5],
        "nodes_falseleafs": [0, 1, 1, 1],
        "leaf_targetids": random.integers(0, 2, 6).tolist(),
        "leaf_weights": numpy_helper.from_array(random.floats(6)),
        "aggregate_function": random.pick(0, 1),
    }
    case = single("TreeEnsemble", rows(random), domain="ai.onnx.ml", opset=5, n_targets=2, **attributes)
    equal(classical_as_standard, *case, atol=1e-5)

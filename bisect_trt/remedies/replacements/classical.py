"""Matches the numeric operators of `ai.onnx.ml`, which exports of scikit-learn, XGBoost and LightGBM use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from ...model.graph import Graph, Node
from ..builder import Builder
from ..rewrite import Tensors, rewrite
from ..spellings.opsets import with_opset

_MODES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")
# Whether each mode takes the true branch for a feature that is less than the split, equal, greater, or NaN.
_TAKEN = np.array([[1, 1, 0, 0], [1, 0, 0, 0], [0, 1, 1, 0], [0, 0, 1, 0], [0, 1, 0, 0], [1, 0, 1, 1]], bool)


@rewrite("Wrote {} with standard operators.")
def classical_as_standard(graph: Graph, nodes: list[Node], tensors: Tensors) -> Graph | None:
    matching = [node for node in nodes if node.domain == "ai.onnx.ml" and node.op_type in _FORMS]
    graph = graph if "" in graph.opsets else with_opset(graph, 17)
    return Builder(graph, tensors).replace(matching, lambda node, b: _FORMS[node.op](node, b))


def _features(node: gs.Node, b: Builder) -> gs.Variable:
    x, indices = node.inputs
    picked = b.Gather(x, b.Reshape(indices, [-1]), axis=len(x.shape) - 1)
    return b.Unsqueeze(picked, axes=[0]) if len(x.shape) == 1 else picked


def _binarizer(node: gs.Node, b: Builder) -> gs.Variable:
    return b.cast(b.Greater(node.inputs[0], node.attrs.get("threshold", 0.0)), node.inputs[0].dtype)


def _scaler(node: gs.Node, b: Builder) -> gs.Variable:
    return b.Mul(b.Sub(b.cast(node.inputs[0], np.float32), node.attrs["offset"]), node.attrs["scale"])


def _normalizer(node: gs.Node, b: Builder) -> gs.Variable:
    x, kind = b.cast(node.inputs[0], np.float32), node.attrs.get("norm", "MAX")
    norm = b.add("ReduceMax" if kind == "MAX" else f"Reduce{kind}", x, axes=[len(node.inputs[0].shape) - 1])
    return b.Div(x, b.Where(b.Greater(b.Abs(norm), 0), norm, 1))


def _linear(node: gs.Node, b: Builder) -> gs.Variable | None:
    matrix = np.reshape(node.attrs["coefficients"], (node.attrs.get("targets", 1), -1)).T
    if node.attrs.get("post_transform", "NONE") != "NONE":
        return None
    rows = b.Reshape(b.cast(node.inputs[0], np.float32), [-1, len(matrix)])
    return b.Add(b.MatMul(rows, matrix), node.attrs.get("intercepts", 0))


class _Forest(NamedTuple):
    """Arrays with an entry for each node. A leaf leads to itself, and its row of `scores` has one for each target."""

    roots: np.ndarray
    features: np.ndarray
    splits: np.ndarray
    following: np.ndarray
    scores: np.ndarray

    def write(self, b: Builder, x: gs.Variable) -> gs.Variable:
        """The sum of the trees' scores. All go down one level at a time, together."""
        at = b.Expand(b.constant(self.roots[None]), b.Concat(b.size(x, [0]), [1], axis=0))
        splits, level = b.constant(self.splits, x.dtype), self.roots
        tables = [b.constant(table, np.int64) for table in (self.features, self.following.ravel())]
        while len(level := level[(self.following[level] != level[:, None]).any(1)]):
            value, split = b.GatherElements(x, b.Gather(tables[0], at), axis=1), b.Gather(splits, at)
            outcome = b.Where(b.Equal(value, split), 1, b.Where(b.Greater(value, split), b.constant(2), 3))
            at = b.Gather(tables[1], b.Add(b.Mul(at, 4), b.Where(b.Less(value, split), 0, outcome)))
            level = np.unique(self.following[level])
        return b.ReduceSum(b.Gather(b.constant(self.scores), at), axes=[1], keepdims=0)


def _following(modes: np.ndarray, nan_is_true: Any, true: np.ndarray, false: np.ndarray) -> np.ndarray:
    taken = _TAKEN[modes]
    taken[:, 3] |= np.asarray(nan_is_true, bool)
    return np.where(taken, true[:, None], false[:, None])


def _regressor(node: gs.Node, b: Builder) -> gs.Variable | None:
    attrs, x = node.attrs, node.inputs[0]
    how, modes = attrs.get("aggregate_function", "SUM"), [mode.removeprefix("BRANCH_") for mode in attrs["nodes_modes"]]
    plain = attrs.get("post_transform", "NONE") == "NONE" and not any(name.endswith("_as_tensor") for name in attrs)
    if not plain or how not in ("SUM", "AVERAGE") or len(x.shape) != 2 or x.dtype.kind != "f" or "MEMBER" in modes:
        return None
    trees, leaf = attrs["nodes_treeids"], np.equal(modes, "LEAF")
    number = {key: index for index, key in enumerate(zip(trees, attrs["nodes_nodeids"], strict=True))}
    true, false = (
        np.array([at if leaf[at] else number[key] for at, key in enumerate(zip(trees, attrs[name], strict=True))])
        for name in ("nodes_truenodeids", "nodes_falsenodeids")
    )
    codes = np.array([0 if mode == "LEAF" else _MODES.index(mode) for mode in modes])
    scores = np.zeros((len(modes), attrs["n_targets"]), np.float32)
    rows = [number[key] for key in zip(attrs["target_treeids"], attrs["target_nodeids"], strict=True)]
    np.add.at(scores, (rows, attrs["target_ids"]), attrs["target_weights"])
    roots, features = np.unique(trees, return_index=True)[1], np.where(leaf, 0, attrs["nodes_featureids"])
    following = _following(codes, attrs.get("nodes_missing_value_tracks_true", 0), true, false)
    forest = _Forest(roots, features, attrs["nodes_values"], following, scores / (len(roots) if how != "SUM" else 1))
    return b.Add(forest.write(b, x), attrs.get("base_values", 0))


def _ensemble(node: gs.Node, b: Builder) -> gs.Variable | None:
    attrs = {name: np.array(getattr(value, "values", value)) for name, value in node.attrs.items()}
    if attrs.get("post_transform") or attrs.get("aggregate_function", 1) > 1:
        return None
    weights, count, roots = attrs["leaf_weights"], len(attrs["nodes_modes"]), attrs["tree_roots"]
    true, false = (attrs[f"nodes_{way}nodeids"] + count * attrs[f"nodes_{way}leafs"] for way in ("true", "false"))
    missing = attrs.get("nodes_missing_value_tracks_true", np.zeros(count))
    columns = attrs["nodes_featureids"], attrs["nodes_splits"], attrs["nodes_modes"], missing, true, false
    rows = [list(row) for row in zip(*columns, strict=True)]
    rows += [[0, 0, 0, 0, leaf, leaf] for leaf in range(count, count + len(weights))]
    # A test of membership is a chain of tests of equality. NaN ends each set.
    members = iter(attrs.get("membership_values", ()))
    for row in (row for row in rows[:count] if _MODES[row[2]] == "MEMBER"):
        row[1:3] = np.nan, _MODES.index("EQ")
        while not np.isnan(member := next(members, np.nan)):
            rows.append([row[0], member, *row[2:]])
            row[5] = len(rows) - 1
    features, splits, *branches = map(np.array, zip(*rows, strict=True))
    scores = np.zeros((len(rows), attrs["n_targets"]), weights.dtype)
    scores[count + np.arange(len(weights)), attrs["leaf_targetids"]] = weights
    scores /= 1 if attrs.get("aggregate_function", 1) else len(roots)
    return _Forest(roots, features, splits, _following(*branches), scores).write(b, node.inputs[0])


_FORMS: dict[str, Callable[[gs.Node, Builder], gs.Variable | None]] = {
    "ArrayFeatureExtractor": _features,
    "Binarizer": _binarizer,
    "LinearRegressor": _linear,
    "Normalizer": _normalizer,
    "Scaler": _scaler,
    "TreeEnsemble": _ensemble,
    "TreeEnsembleRegressor": _regressor,
}

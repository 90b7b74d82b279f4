"""Whatever --workaround verifies is the original at shapes that it never saw, or refuses those shapes."""

import numpy as np
import onnx
from graphs import normal, parse
from rewriting import Random, results

SEEDS = 8
SAMPLE = (2, 2, 6, 8)
LOW, HIGH = (1, 2, 3, 3), (4, 2, 12, 12)
PROFILE = {"min_shapes": "t0:1x2x3x3", "opt_shapes": "t0:2x2x6x8", "max_shapes": "t0:4x2x12x12"}
# Each takes X to Y, and most do something else at the sample's size than at others. A # makes a name its own.
BLOCKS = {
    "Resize": 'n# = Shape<end = 2>(X)  s# = Concat<axis = 0>(n#, plane)  Y = Resize<mode = "linear">(X, , , s#)',
    "MaxPool": 'Y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], auto_pad = "SAME_UPPER">(X)',
    "Conv": 'Y = Conv<strides = [2, 2], auto_pad = "SAME_UPPER">(X, kernel)',
    "Slice": "Y = Slice(X, origin, plane, spatial)",
    "ReduceMean": "m# = ReduceMean(X, spatial)  Y = Sub(X, m#)",
    "Shape": """w# = Shape<start = 3>(X)  c# = Squeeze(w#)  r# = Range(zero, c#, one)  f# = Cast<to = 1>(r#)
        Y = Add(X, f#)""",
    "Expand": "s# = Shape(X)  m# = ReduceMax(X, spatial)  e# = Expand(m#, s#)  Y = Mul(X, e#)",
    "Pad": """s# = Shape<start = 2>(X)  o# = Mod(s#, two)  p# = Concat<axis = 0>(origin, o#)
        Y = Pad(X, p#, , spatial)""",
    "If": """s# = Shape(X)  h# = Gather(s#, two)  o# = Mod(h#, three)  c# = Equal(o#, zero)
        Y = If(c#) <then_branch = t# () => (float[?, 2, ?, ?] a#) { a# = Neg(X) },
                    else_branch = e# () => (float[?, 2, ?, ?] b#) { b# = Abs(X) }>""",
    "Trilu": "Y = Trilu(X)",
}
# The faults that some rewrite may cure, at all sizes or at the sample's alone.
FAULTS = {
    **{op_type: {"effect": "refuse"} for op_type in ("Resize", "Slice", "Expand", "Pad", "If", "Trilu")},
    **{op_type: {"effect": "misread", "ignored": ["auto_pad"]} for op_type in ("MaxPool", "Conv")},
    "ReduceMean": {"effect": "misread", "ignored": [1]},
    "Shape": {"effect": "misread", "ignored": ["start", "end"]},
}
WEIGHTS = {
    "plane": np.array(SAMPLE[2:]),
    "origin": np.array([0, 0]),
    "spatial": np.array([2, 3]),
    "kernel": normal(2, 2, 3, 3, scale=0.3),
    **{name: np.int64(value) for value, name in enumerate(("zero", "one", "two", "three"))},
}


def planted_model(random):
    chosen = [str(name) for name in random.choice(list(BLOCKS), 3, replace=False)]
    blocks = (
        BLOCKS[name].replace("#", str(at)).replace("X", f"t{at}").replace("Y", f"t{at + 1}")
        for at, name in enumerate(chosen)
    )
    body = " ".join(blocks)
    weights = {name: array for name, array in WEIGHTS.items() if name in body}
    model = parse(f"g (float[N, 2, H, W] t0) => (float[?, 2, ?, ?] y) {{ {body}  y = Sin(t3) }}", 18, **weights)
    faults = [FAULTS[op_type] | {"ops": [op_type]} for op_type in chosen[:2]]
    faults.append({"effect": "shift", "ops": [model.graph.node[-2].op_type, "Sin"], "fused": True})
    return model, [faults[at] for at in random.choice(len(faults), random.pick(1, 1, 2), replace=False)]


def takes(model, shape):
    dims = model.graph.input[0].type.tensor_type.shape.dim
    return all(dim.dim_value in (0, size) for dim, size in zip(dims, shape, strict=True))


def test_a_verified_model_is_the_original_at_unseen_shapes(run):
    compared = 0
    for seed in range(SEEDS):
        random = Random(np.random.PCG64(seed))
        model, faults = planted_model(random)
        report = run(model, {"t0": normal(*SAMPLE)}, faults, workaround=True, **random.pick({}, PROFILE))
        assert report.verdict == "fault", (seed, report.summary)
        if not (report.workaround.verified and report.workaround.model):
            continue
        cure = onnx.load(report.directory / report.workaround.model)
        shapes = [SAMPLE, *(tuple(random.integers(LOW, HIGH, endpoint=True)) for _ in range(12))]
        for shape in (shape for shape in shapes if takes(cure, shape)):
            feeds = {"t0": random.floats(*shape)}
            (got, *_), (wanted,) = results(cure, feeds), results(model, feeds)
            assert got.shape == wanted.shape, (seed, shape, report.workaround.changes)
            np.testing.assert_allclose(got, wanted, atol=1e-4, err_msg=f"{seed} {shape} {report.workaround.changes}")
            compared += shape != SAMPLE
    assert compared >= 36

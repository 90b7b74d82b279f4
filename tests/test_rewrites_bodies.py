"""Sequences and Loops that TensorRT refuses equal their replacements."""

import numpy as np
import pytest
from graphs import normal, parse
from rewriting import operators, results, seeds, spoiled

from bisect_trt.remedies.replacements.loop_slices import mask_loop_slices
from bisect_trt.remedies.replacements.loops import trim_loop, unroll_loop
from bisect_trt.remedies.replacements.sequences import sequences_as_tensors
from bisect_trt.remedies.spellings.empty_guard import drop_empty_guard

pytest_plugins = ["rewriting"]

NUMBERS = {"zero": np.int64(0), "one": np.int64(1), "last": np.int64(-1), "yes": np.array(True), "first": [0]}


def has_sequences(model):
    return any("Sequence" in name for name in operators(model))


@seeds(24)
def test_a_split_that_is_read_by_position(equal, random):
    varies, split = random.pick(True, False), random.pick("", ", size", ", sizes")
    axis, keeps = random.pick(1, -2), random.pick(0, 1) if not split else 1
    rank = ", ".join("?" * (2 + keeps))
    model = parse(
        f"""g (float[2, {"T" if varies else 7}, 3] x) => (float[{rank}] a, float[{rank}] b, int64 count) {{
            length = Shape<start = 1, end = 2>(x)  rest = Sub(length, size)  head = Unsqueeze(size, first)
            sizes = Concat<axis = 0>(head, rest)
            parts = SplitToSequence<axis = {axis}, keepdims = {keeps}>(x{split})
            a = SequenceAt(parts, one)  b = SequenceAt(parts, last)  count = SequenceLength(parts)
        }}""",
        size=np.int64(random.pick(1, 2, 3)),
        **NUMBERS,
    )
    samples = [{"x": random.floats(2, length, 3)} for length in ((7, 4, 12) if varies else (7,))]
    assert not has_sequences(equal(sequences_as_tensors, model, *samples))


@seeds(8)
def test_a_list_that_is_edited_and_joined(equal, random):
    new_axis = random.pick(0, 1)
    model = parse(
        f"""g (float[2, 3] x, float[2, 3] z, int64 which) => (float[?, ?{", ?" * new_axis}] y, float[2, 3] picked) {{
            minus = Neg(x)  a = SequenceConstruct(x, z)  b = SequenceInsert(a, minus, at)  c = SequenceInsert(b, z)
            d = SequenceErase(c, gone)  picked = SequenceAt(d, which)
            y = ConcatFromSequence<axis = {random.pick(0, 1, -1)}, new_axis = {new_axis}>(d)
        }}""",
        at=random.integers(-2, 3),
        gone=random.integers(-4, 4),
    )
    feeds = {"x": random.floats(2, 3), "z": random.floats(2, 3), "which": np.array(random.integers(-3, 3))}
    assert not has_sequences(equal(sequences_as_tensors, model, feeds))


@seeds(8)
def test_a_loop_that_appends(equal, random):
    new_axis, start = random.pick(0, 1), random.pick("SequenceEmpty()", "SequenceConstruct(state)")
    model = parse(
        f"""g (float[T, 2, 3] x, float[2, 3] state) => (float[?, ?{", ?" * new_axis}] y, float[2, 3] end) {{
            rows = SplitToSequence<keepdims = 0>({random.pick("x", "x, one")})
            count = SequenceLength(rows)  start = {start}
            found, end = Loop(count, yes, start, state) <body = b (int64 i, bool c, seq(float) some, float[2, 3] old)
                => (bool go, seq(float) more, float[2, 3] new) {{
                row = SequenceAt(rows, i)  new = Add(old, row)  more = SequenceInsert(some, new)  go = Identity(c)
            }}>
            y = ConcatFromSequence<axis = {random.pick(0, 1, -1)}, new_axis = {new_axis}>(found)
        }}""",
        **NUMBERS,
    )
    samples = [{"x": random.floats(steps, 2, 3), "state": random.floats(2, 3)} for steps in (4, 1, 6)]
    assert not has_sequences(equal(sequences_as_tensors, model, *samples))


BRANCHES = """g (bool c, float[3] x) => (%s y) {
    s = If(c) <then_branch = t () => (seq(float) a) { n = Neg(x)  a = SequenceConstruct(x, n) },
               else_branch = e () => (seq(float) b) { m = Abs(x)  b = SequenceConstruct(%s) }>
    y = %s
}"""


@pytest.mark.parametrize("other", ["m, x", "m"])
def test_an_if_that_gives_a_sequence(equal, other):
    model = parse(BRANCHES % ("float[3]", other, "SequenceAt(s, last)"), **NUMBERS)
    samples = [{"c": np.array(c), "x": normal(3)} for c in (True, False)]
    assert not has_sequences(equal(sequences_as_tensors, model, *samples, builds=other != "m"))


def test_an_output_that_is_a_sequence_is_stacked_and_said_to_be(tensors_of, rewritten):
    model, feeds = parse(BRANCHES % ("seq(float)", "m, x", "Identity(s)")), {"c": np.array(False), "x": normal(3)}
    new = rewritten(sequences_as_tensors, model, feeds)
    np.testing.assert_array_equal(results(new, feeds), results(model, feeds))
    tensors = tensors_of(model, feeds)
    after = sequences_as_tensors.apply(tensors.graph, tensors.graph.nodes, tensors)
    assert sequences_as_tensors.description(tensors.graph, after).startswith("The output 'y' is now one tensor")
    ragged = parse("g (float[3] x) => (seq(float) y) { y = SplitToSequence(x, two) }", two=np.int64(2))
    assert rewritten(sequences_as_tensors, ragged, {"x": normal(3)}) is None


BAGS = """g (int64[N] ids, float[N] gains, int64[4] offsets) => (float[3, 4] y) {
    y = Loop(three, yes) <body = b (int64 i, bool c) => (bool go, float[4] bag) {
        at = Unsqueeze(i, first)  next = Add(at, one)  start = Gather(offsets, at)  end = Gather(offsets, next)
        some = Slice(ids, start, end, first)  rows = Gather(table, some)  %s  go = Identity(c)
    }>
}"""
WEIGHTED = "part = Slice(gains, start, end, first)  column = Unsqueeze(part, second)  scaled = Mul(rows, column)"


def bags(random, code):
    table = spoiled(random, random.floats(20, 4))
    return parse(BAGS % code, 18, table=table, three=np.int64(3), second=[1], **NUMBERS)


def bag_sample(random, count):
    """The last id is in no bag, and is out of range."""
    offsets = np.sort(random.choice(count, 4, replace=False))
    return {"ids": np.append(random.integers(0, 20, count), 99), "gains": random.floats(count + 1), "offsets": offsets}


@seeds(10)
def test_a_slice_of_varying_length_becomes_a_mask(equal, random):
    kind, source = random.pick("Sum", "Mean", "Max", "Min", "Prod", "L2"), random.pick("rows", "scaled")
    model = bags(random, f"{WEIGHTED if source == 'scaled' else ''} bag = Reduce{kind}<keepdims = 0>({source}, first)")
    if kind in ("Max", "Min"):
        # ONNX Runtime keeps or drops a NaN there, depending on its place.
        model.graph.initializer[0].raw_data = random.floats(20, 4).tobytes()
    samples = [bag_sample(random, count) for count in (7, 12)]
    if kind == "Sum":
        samples.append({**samples[0], "offsets": np.int64([2, 2, -3, 7])})
    assert "Slice" not in operators(equal(mask_loop_slices, model, *samples, atol=1e-5))


@pytest.mark.parametrize("code", ["mixed = Softmax<axis = 0>(rows)", "mixed = CumSum(rows, zero)"])
def test_rows_that_are_mixed_are_not_masked(rewritten, random, code):
    model = bags(random, f"{code}  bag = ReduceSum<keepdims = 0>(mixed, first)")
    assert rewritten(mask_loop_slices, model, bag_sample(random, 7)) is None


RUNNING = """g (float[5] x, float[1] start) => (float[1] y, float[?, 1] all) {
    y, all = Loop(count, yes, start) <body = b (int64 i, bool c, float[1] old) => (bool go, float[1] new, float[1] o) {
        next = Add(i, one)  from = Unsqueeze(i, first)  to = Unsqueeze(next, first)  %s
        new = Add(old, part)  o = Identity(new)  go = %s
    }>
}"""


def test_one_row_for_each_trip_is_gathered(equal):
    model = parse(RUNNING % ("part = Slice(x, from, to)", "Identity(c)"), count=np.int64(5), **NUMBERS)
    assert "Slice" not in operators(equal(mask_loop_slices, model, {"x": normal(5), "start": normal(1)}))


def test_a_stacked_output_that_nothing_reads_is_removed(equal, rewritten):
    model = parse(RUNNING % ("part = Gather(x, from)", "Identity(c)"), count=np.int64(5), **NUMBERS)
    feeds = {"x": normal(5), "start": normal(1)}
    assert rewritten(trim_loop, model, feeds) is None
    del model.graph.output[1]
    assert equal(trim_loop, model, feeds).graph.node[0].output == ["y"]


@seeds(4)
def test_a_fixed_number_of_trips_is_unrolled(equal, rewritten, random):
    code = "some = Slice(x, first, to)  total = ReduceSum(some)  part = Tanh(total)"
    weights, feeds = {"count": random.integers(1, 6), **NUMBERS}, {"x": random.floats(5), "start": random.floats(1)}
    model = parse(RUNNING % (code, random.pick("Identity(c)", "Identity(yes)")), **weights)
    assert "Loop" not in operators(equal(unroll_loop, model, feeds))
    assert rewritten(unroll_loop, parse(RUNNING % (code, "Less(i, one)"), **weights), feeds) is None


def guarded(count, otherwise):
    return parse(
        f"""g (float[N, 4] x) => (float[?] y) {{
            {count}  none = Equal(count, zero)
            y = If(none) <then_branch = t () => (float[0] a) {{ a = Constant<value = float[0] {{}}>() }},
                          else_branch = e () => (float[?] b) {{ {otherwise} }}> }}""",
        zero=np.int64(0),
        one=np.int64(1),
    )


@seeds(3)
@pytest.mark.parametrize("count", ["count = Size(x)", "s = Shape(x)  count = ReduceProd<keepdims = 0>(s)"])
def test_a_needless_check_for_an_empty_tensor_goes(equal, random, count):
    model = guarded(count, "top = ReduceMax<keepdims = 0>(x)  c = Gather<axis = 1>(x, one)  b = Add(c, top)")
    samples = [{"x": random.floats(rows, 4)} for rows in (*random.sizes(2), 0)]
    assert "If" not in operators(equal(drop_empty_guard, model, *samples, builds=False))


@pytest.mark.parametrize(
    ("count", "otherwise"),
    [
        ("count = Size(x)", "b = ReduceSumSquare<axes = [0], keepdims = 0>(x)"),
        ("s = Size(x)  count = Sub(s, one)", "b = Gather<axis = 1>(x, one)"),
    ],
)
def test_a_check_that_matters_stays(rewritten, random, count, otherwise):
    assert rewritten(drop_empty_guard, guarded(count, otherwise), {"x": random.floats(3, 4)}) is None

"""Loops, branches and sizes from data compile once, and give what ONNX Runtime does."""

import os
import signal
import threading

import numpy as np
import onnxruntime
import pytest

import graphc

rng = np.random.default_rng(0)
YES = np.array(True)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def i64(value):
    return np.array(value, np.int64)


def f32(value):
    return np.array(value, np.float32)


def compilations(model, feeds):
    """Checks each result against ONNX Runtime's, and counts."""
    session, peer = graphc.InferenceSession(model), onnxruntime.InferenceSession(model)
    for feed in feeds:
        for got, want in zip(session.run(None, feed), peer.run(None, feed), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4, strict=True)
    return session.compilations()


@pytest.mark.parametrize(("cell", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
@pytest.mark.parametrize("has_lengths", [False, True])
def test_recurrent_layers_take_any_length(model_of, cell, gates, has_lengths):
    model = model_of(
        f"""g (float[t, 2, 5] x, int32[2] n) => (float[t, 2, 2, 8] y, float[2, 2, 8] h) {{
        y, h = {cell}<hidden_size=8, direction="bidirectional">
            (x, w, r, b {", n" * has_lengths}) }}""",
        w=normal(2, 8 * gates, 5),
        r=normal(2, 8 * gates, 8) / 8,
        b=normal(2, 16 * gates),
    )
    lengths = (7, 30, 2, 11, 20_000)
    feeds = [{"x": normal(t, 2, 5), "n": np.array([t, t // 2], np.int32)} for t in lengths]
    assert compilations(model, feeds) == 2


def test_a_count_from_an_input_may_be_zero_or_negative(model_of):
    model = model_of(
        """g (int64 n, float[3] x) => (float[3] y, float[k, 3] all) {
        y, all = Loop(n, yes, x) <body = b (int64 i, bool c, float[3] v)
            => (bool go, float[3] w, float[3] row) {
            go = Identity(c) f = Cast<to=1>(i) w = Add(v, f) row = Neg(w) }> }""",
        yes=YES,
    )
    assert compilations(model, [{"n": i64(n), "x": normal(3)} for n in (4, 0, 1, -2, 100)]) == 1


def test_a_decoding_loop_grows_its_values_until_data_stops_it(model_of):
    model = model_of(
        """g (float[1, 4] x, float limit) => (float[k, 4] y, float[m] sums) {
        y, sums = Loop(most, yes, x) <body = b (int64 i, bool c, float[j, 4] v)
            => (bool go, float[l, 4] w, float s) {
            mean = ReduceMean(v, first) new = Abs(mean) more = Add(new, one)
            w = Concat<axis=0>(v, more) s = ReduceSum<keepdims=0>(w) go = Less(s, limit) }> }""",
        most=i64(2**63 - 1),
        yes=YES,
        first=i64([0]),
        one=f32(1),
    )
    feeds = [{"x": normal(1, 4), "limit": f32(limit)} for limit in (50, -100, 900, 20)]
    assert compilations(model, feeds) == 1


def test_a_body_slices_by_data_and_branches(model_of):
    model = model_of(
        """g (float[n, 4] x, int64[k] offsets) => (float[m, 4] y) {
        size = Size(offsets) bags = Sub(size, one)
        y = Loop(bags, yes) <body = b (int64 i, bool c) => (bool go, float[4] o) {
            go = Identity(c) j = Unsqueeze(i, first) l = Add(j, one)
            from = Gather(offsets, j) to = Gather(offsets, l) bag = Slice(x, from, to)
            has_rows = Less(from, to)
            o = If(has_rows) <
                then_branch = t () => (float[4] p) { p = ReduceMax<keepdims=0>(bag, first) },
                else_branch = e () => (float[4] q) { q = Identity(blank) }> }> }""",
        one=i64(1),
        yes=YES,
        first=i64([0]),
        blank=normal(4),
    )
    sizes = [(30, 6), (9, 12), (50, 3), (4, 20), (25, 9)]
    feeds = [{"x": normal(n, 4), "offsets": np.sort(rng.integers(0, n, k))} for n, k in sizes]
    assert compilations(model, feeds) == 2


@pytest.mark.parametrize("index", ["at", "far"])
def test_nothing_fails_in_a_body_that_does_not_run(model_of, index):
    inputs = "(bool c, int64 n, int64 at)"
    branch = f"""g {inputs} => (float y) {{ y = If(c) <
        then_branch = t () => (float p) {{ p = Gather(table, {index}) }},
        else_branch = e () => (float q) {{ q = Identity(one) }}> }}"""
    loop = f"""g {inputs} => (float y) {{ y = Loop(n, yes, one) <body = b (int64 i, bool d, float v)
        => (bool go, float w) {{ go = Identity(d) e = Gather(table, {index}) w = Add(v, e) }}> }}"""
    for text in (branch, loop):
        model = model_of(text, table=normal(3), far=i64(9), one=f32(1), yes=YES)
        session = graphc.InferenceSession(model)
        idle = {"c": ~YES, "n": i64(0), "at": i64(9)}
        assert session.run(None, idle) == [1]
        with pytest.raises(graphc.Error, match="9"):
            session.run(None, {"c": YES, "n": i64(2), "at": i64(9)})
        assert session.run(None, idle) == [1]


def test_branches_may_differ_in_shape_and_even_in_rank(model_of):
    for other, most in [("Concat<axis=0>(x, x)", 1), ("Unsqueeze(x, first)", 5)]:
        model = model_of(
            f"""g (float[3] x) => (y) {{ s = ReduceSum<keepdims=0>(x) c = Less(s, zero)
            y = If(c) <then_branch = t () => (p) {{ p = Neg(x) }},
                       else_branch = e () => (q) {{ q = {other} }}> }}""",
            zero=f32(0),
            first=i64([0]),
        )
        assert compilations(model, [{"x": normal(3)} for _ in range(20)]) <= most


@pytest.mark.parametrize(("seen", "count"), [("Add(total, one)", 1), ("Shape(total)", 3)])
def test_a_body_may_take_a_scalar_for_a_vector_of_one_unless_it_can_tell(model_of, seen, count):
    model = model_of(
        f"""g (int64 start) => (y, z) {{ y, z = Loop(most, yes, start, blank)
        <body = b (int64 i, bool c, total, unread) => (go, next, last) {{
            next = Add(total, one) odd = Mod(next, two) is_odd = Cast<to=9>(odd)
            stop = If(is_odd) <then_branch = t () => (p) {{ p = Not(yes) }},
                               else_branch = e () => (q) {{ q = Greater(next, two) }}>
            go = Not(stop) last = {seen} }}> }}""",
        most=i64(9),
        yes=YES,
        one=i64([1]),
        two=i64([2]),
        blank=i64(7),
    )
    session = graphc.InferenceSession(model)
    y, z = session.run(None, {"start": i64(3)})
    assert y.tolist() == [4] and z.tolist() == ([4] if "Add" in seen else [])
    assert session.compilations() == count


def test_each_trip_draws_anew(model_of):
    model = model_of(
        """g (int64 n) => (float[k, 4] y) { y = Loop(n, yes) <body = b (int64 i, bool c)
        => (bool go, float[4] r) { go = Identity(c) r = RandomUniform<shape=[4]>() }> }""",
        yes=YES,
    )
    [draws] = graphc.InferenceSession(model).run(None, {"n": i64(50)})
    assert len(np.unique(draws)) == 200


@pytest.mark.parametrize("step", [1, 3, -1, -2])
def test_slice_bounds_from_data(model_of, step):
    model = model_of(
        "g (float[9, 2] x, int64[1] s, int64[1] e) => (float[k, 2] y) { y = Slice(x, s, e, a, d) }",
        a=i64([0]),
        d=i64([step]),
    )
    bounds = [-(2**63), -20, -9, -4, -1, 0, 1, 5, 8, 9, 20, 2**62]
    feeds = [{"x": normal(9, 2), "s": i64([s]), "e": i64([e])} for s in bounds for e in bounds]
    assert compilations(model, feeds) == 1


def test_an_offset_into_a_table(model_of):
    model = model_of(
        """g (float[t, 4] x, int64[1] at) => (float[t, 4] y) {
        n = Shape<end=1>(x) to = Add(at, n) rows = Slice(table, at, to) y = Add(x, rows) }""",
        table=normal(100, 4),
    )
    feeds = [{"x": normal(t, 4), "at": i64([at])} for t in (5, 9, 30) for at in (0, 7, 70)]
    assert compilations(model, feeds) == 2


def test_a_shape_from_data(model_of):
    model = model_of("g (float[24] x, int64[2] s) => (float[a, b] y) { y = Reshape(x, s) }")
    shapes = [[2, 12], [3, 8], [4, 6], [6, 4], [8, 3], [12, 2]]
    assert compilations(model, [{"x": normal(24), "s": i64(s)} for s in shapes]) == 3


def test_a_size_that_is_rounded_through_floats(model_of):
    model = model_of(
        """g (float[n] x) => (float[k] y) { s = Shape(x) f = Cast<to=1>(s) r = Sqrt(f)
        e = Cast<to=7>(r) y = Slice(x, zero, e) }""",
        zero=i64([0]),
    )
    assert compilations(model, [{"x": normal(n)} for n in range(2, 60)]) == 2


def test_padding_to_a_square_compiles_once_for_both_orientations(model_of):
    model = model_of(
        """g (float[h, w] x) => (float[s, s] y) { sides = Shape(x) side = ReduceMax(sides)
        missing = Sub(side, sides) pads = Concat<axis=0>(none, missing) y = Pad(x, pads) }""",
        none=i64([0, 0]),
    )
    sizes = [(3, 4), (5, 7), (9, 2), (6, 6), (2, 8)]
    assert compilations(model, [{"x": normal(*size)} for size in sizes]) == 2


def test_many_counts_take_no_graph_break(model_of):
    layer = """m{0} = Greater(x{0}, edge) i{0} = NonZero(m{0}) at{0} = Transpose(i{0})
        p{0} = GatherND(x{0}, at{0}) q{0} = Cos(p{0}) x{1} = ScatterND(x{0}, at{0}, q{0})"""
    body = " ".join(layer.format(at, at + 1) for at in range(40))
    model = model_of(f"g (float[6] x0) => (float[6] x40) {{ {body} }}", edge=f32(0.8))
    assert compilations(model, [{"x0": normal(6)} for _ in range(50)]) == 1


def test_a_guess_that_data_breaks_is_given_up_once(model_of):
    # A count of 1 broadcasts, and no other does.
    model = model_of(
        """g (float[4] x, bool[4] keep) => (float[4] y) { z = Compress(x, keep) y = Add(x, z) }"""
    )
    masks = [[1, 1, 1, 1], [0, 1, 0, 0], [1, 1, 1, 1], [0, 0, 0, 1]] * 5
    assert compilations(model, [{"x": normal(4), "keep": np.array(m, bool)} for m in masks]) == 4
    with pytest.raises(graphc.Error, match="broadcast"):
        graphc.InferenceSession(model).run(None, {"x": normal(4), "keep": np.arange(4) < 2})


@pytest.fixture
def endless(model_of):
    model = model_of(
        """g (float x) => (float y) { y = Loop(most, yes, x) <body = b (int64 i, bool c, float v)
        => (bool go, float w) { w = Abs(v) go = Greater(w, zero) }> }""",
        most=i64(2**63 - 1),
        yes=YES,
        zero=f32(0),
    )
    session = graphc.InferenceSession(model)
    assert session.run(None, {"x": f32(0)}) == [0]
    yield session
    assert session.run(None, {"x": f32(0)}) == [0]


def test_terminate_stops_a_loop_that_never_ends(endless):
    options = graphc.RunOptions()
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(graphc.CancelledError):
        endless.run(None, {"x": f32(1)}, options)
    with pytest.raises(graphc.CancelledError):
        endless.run(None, {"x": f32(0)}, options)
    options.terminate = False
    assert endless.run(None, {"x": f32(0)}, options) == [0]


def test_ctrl_c_stops_it_too_if_its_handler_raises(endless):
    handled = []

    def second_time(*_):
        handled.append(True)
        if len(handled) == 2:
            raise KeyboardInterrupt
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()

    usual = signal.signal(signal.SIGINT, second_time)
    try:
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            endless.run(None, {"x": f32(1)})
    finally:
        signal.signal(signal.SIGINT, usual)
    assert len(handled) == 2

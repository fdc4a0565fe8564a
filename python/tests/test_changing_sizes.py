"""Images and audio whose size changes at every call compile a few times, and then no more."""

import numpy as np
import onnxruntime
import pytest

import graphc

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def images(channels=3, least=9, most=40, count=25):
    sides = np.random.default_rng(1).integers(least, most, (count, 2))
    # Both sides change at the second call, so that is the last to compile.
    sides[:2] = [[least + 1, least + 2], [most - 2, most - 5]]
    return [{"x": normal(1, channels, *pair)} for pair in sides]


def compilations(model, feeds, tolerance=1e-5):
    """Checks each result against ONNX Runtime's, and counts."""
    session, peer = graphc.InferenceSession(model), onnxruntime.InferenceSession(model)
    for feed in feeds:
        for got, want in zip(session.run(None, feed), peer.run(None, feed), strict=True):
            margin = tolerance * np.abs(want).max()
            np.testing.assert_allclose(got, want, rtol=0, atol=margin, strict=True)
    return session.compilations()


def of_image(body):
    return f"layer (float[1, 3, height, width] x) => (float[n, c, h, w] y) {{ {body} }}"


@pytest.mark.parametrize("side", ["UPPER", "LOWER"])
@pytest.mark.parametrize(("taps", "stride"), [(3, 2), (1, 2), (2, 2), (7, 2), (2, 3), (3, 5)])
def test_same_padding_with_a_stride(model_of, side, taps, stride):
    same = f'auto_pad="SAME_{side}", strides=[{stride}, {stride}]'
    body = f"t = Conv<{same}>(x, w) y = Conv<{same}, group=8>(t, v)"
    model = model_of(of_image(body), w=normal(8, 3, taps, taps), v=normal(8, 1, taps, taps))
    feeds = images(least=30, most=70)
    if taps >= stride - 1:
        assert compilations(model, feeds) == 2
    # Where windows leave gaps, ONNX Runtime pads by less than nothing.
    session = graphc.InferenceSession(model)
    for feed in feeds[:8]:
        want = graphc.InferenceSession(model).run(None, feed)[0]
        np.testing.assert_allclose(session.run(None, feed)[0], want, atol=1e-4)
    assert session.compilations() == 2


@pytest.mark.parametrize("pool", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1,"])
@pytest.mark.parametrize(
    "window",
    [
        'kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_UPPER"',
        'kernel_shape=[2, 4], strides=[2, 3], auto_pad="SAME_LOWER"',
        "kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1",
        "kernel_shape=[3, 2], strides=[3, 4], pads=[1, 1, 1, 1], ceil_mode=1",
    ],
)
def test_pools_that_round_up(model_of, pool, window):
    assert compilations(model_of(of_image(f"y = {pool} {window}>(x)")), images()) == 2


@pytest.mark.parametrize("padding", ['auto_pad="SAME_UPPER"', "pads=[1, 0, 1, 2]"])
def test_transposed_convs(model_of, padding):
    body = f"y = ConvTranspose<{padding}, strides=[2, 3]>(x, w)"
    assert compilations(model_of(of_image(body), w=normal(3, 5, 3, 4)), images()) == 2


@pytest.mark.parametrize(
    "conv",
    [
        "i = ConvInteger<SAME>(q, w, zero) y = Cast<to=1>(i)",
        """c = QLinearConv<SAME>(q, step, zero, w, step, zero, coarse, zero)
        p = MaxPool<SAME, kernel_shape=[3, 3]>(c) y = Cast<to=1>(p)""",
    ],
)
def test_quantised_convs_pad_with_their_zero_point(model_of, conv):
    body = "q = QuantizeLinear(x, step, zero) " + conv
    model = model_of(
        of_image(body.replace("SAME", 'auto_pad="SAME_UPPER", strides=[2, 2]')),
        w=rng.integers(80, 120, (8, 3, 3, 3), np.uint8),
        step=np.array(1 / 16, np.float32),
        coarse=np.array(1 / 4, np.float32),
        zero=np.array(100, np.uint8),
    )
    assert compilations(model, images(), tolerance=0) == 2


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("placement", ["half_pixel", "align_corners", "asymmetric"])
@pytest.mark.parametrize("scales", [(2, 3), (0.5, 1.25)])
def test_resizing_by_scales(model_of, mode, placement, scales):
    body = f'y = Resize<mode="{mode}", coordinate_transformation_mode="{placement}">(x, , scales)'
    model = model_of(of_image(body), scales=np.array([1, 1, *scales], np.float32))
    assert compilations(model, images(), 0 if mode == "nearest" else 2e-5) == 2


def test_a_size_that_an_aspect_ratio_leaves_at_a_half_rounds_up(model_of):
    body = 'y = Resize<axes=[2, 3], keep_aspect_ratio_policy="not_smaller">(x, , , sizes)'
    session = graphc.InferenceSession(model_of(of_image(body), sizes=np.array([15, 8])))
    assert session.run(None, {"x": np.ones((1, 3, 26, 39), np.float32)})[0].shape[2:] == (15, 23)


@pytest.mark.parametrize("method", ['nearest_mode="floor"', 'mode="nearest"', 'mode="linear"'])
def test_resizing_to_the_size_of_another_input(model_of, method):
    model = model_of(
        f"""layer (float[1, 3, a, b] x, float[1, 3, c, d] like) => (float[1, 3, c, d] y) {{
            size = Shape(like)
            y = Resize<{method}>(x, , , size)
        }}"""
    )
    pairs = zip(images(), images(least=41, most=99), strict=True)
    feeds = [small | {"like": large["x"]} for small, large in pairs]
    assert compilations(model, feeds, 2e-5 if "linear" in method else 0) == 2


@pytest.mark.parametrize(
    "steps",
    [
        "u = Mul(t, two) v = Floor(u)",
        "v = Mul(t, half)",
        "u = Div(t, three) r = Ceil(u) v = Mul(r, two)",
        "u = Mul(t, half) r = Round(u) v = Add(r, half)",
        "u = Sub(t, three) r = Div(u, two) s = Add(r, half) v = Max(s, two)",
    ],
)
def test_sizes_that_are_computed_in_floats(model_of, steps):
    body = f"""sides = Shape<start=2>(x) t = Cast<to=1>(sides) {steps} size = Cast<to=7>(v)
        y = Resize<axes=[2, 3]>(x, , , size)"""
    numbers = {"half": 0.5, "two": 2, "three": 3}
    used = {name: np.array(x, np.float32) for name, x in numbers.items() if name in steps}
    assert compilations(model_of(of_image(body), **used), images(), tolerance=0) == 2


def test_open_height_and_width_keep_winograd(model_of):
    text = """layer (float[1, 64, height, width] x) => (float[1, 64, height, width] y) {
        y = Conv<pads=[1, 1, 1, 1]>(x, w)
    }"""
    model, feeds = model_of(text, w=normal(64, 64, 3, 3)), images(64, least=1, most=50, count=12)
    feeds[3]["x"][0, 5, -1, -1] = 1e6
    assert compilations(model, feeds, tolerance=1e-4) == 2
    session = graphc.InferenceSession(model, open_dims=["height", "width"])
    assert "gemm [36," in session.explain(feeds[1])


@pytest.mark.parametrize(
    ("kernel", "window"),
    [
        ((1, 41), "strides=[1, 3], pads=[0, 19, 0, 22]"),
        ((3, 3), "strides=[2, 1], dilations=[2, 3]"),
        ((2, 5), 'strides=[1, 2], auto_pad="SAME_LOWER"'),
    ],
)
def test_filters_of_one_channel_need_no_gemm(model_of, kernel, window):
    text = f"layer (float[1, 1, a, b] x) => (float[1, 1, c, d] y) {{ y = Conv<{window}>(x, w) }}"
    model, feeds = model_of(text, w=normal(1, 1, *kernel)), images(1, least=50, most=99)
    assert compilations(model, feeds) == 2
    assert "gemm" not in graphc.InferenceSession(model).explain(feeds[0])


@pytest.mark.parametrize("channels", [1, 8, 24, 64, 72, 200])
def test_activations_after_layers_of_any_width(model_of, channels):
    body = f"""a = Conv(x, w) b = HardSwish(a) c = Conv<group={channels}, pads=[1, 1, 1, 1]>(b, v)
        d = Tanh(c) e = Mul(c, d) y = Conv(e, u)"""
    shapes = {"w": (channels, 3, 1, 1), "v": (channels, 1, 3, 3), "u": (5, channels, 1, 1)}
    model = model_of(of_image(body), **{name: normal(*shape) for name, shape in shapes.items()})
    assert compilations(model, images(count=5)) == 2

"""Fourier transforms and the operators of detectors, at the sizes that models use."""

import numpy as np
import onnxruntime
import pytest

import graphc

rng = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def assert_spectrum(actual, expected, tolerance=2e-6):
    actual = actual[..., 0] + 1j * actual[..., 1] if actual.shape[-1] == 2 else actual[..., 0]
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


@pytest.mark.parametrize(("dtype", "name"), [(np.float32, "float"), (np.float64, "double")])
def test_a_dft_of_any_length(model_of, dtype, name):
    text = f"g ({name}[3, n, 1] x) => (y) {{ y = DFT<axis=1, onesided=1>(x) }}"
    session = graphc.InferenceSession(model_of(text))
    for n in (16384, 2048, 4096, 7, 10007, 44100):
        x = normal(3, n, 1, dtype=dtype)
        expected = np.fft.rfft(x[..., 0].astype(np.float64))
        assert_spectrum(session.run(None, {"x": x})[0], expected, 20 * np.finfo(dtype).eps)


def phases(model_of, size, signal):
    """Of each frame's frequencies, by the `atan2` that torch exports."""
    text = """g (float[1, t, 1] x) => (y) {
        z = STFT(x, size, , size)
        re = Gather<axis=3>(z, first)    im = Gather<axis=3>(z, second)
        slope = Div(im, re)              angle = Atan(slope)
        more = Add(angle, pi)            less = Sub(angle, pi)
        is_above = Greater(im, zero)     is_left = Less(re, zero)
        left = Where(is_above, more, less)
        y = Where(is_left, left, angle)
    }"""
    numbers = dict(size=size, first=0, second=1, zero=np.float32(0), pi=np.float32(np.pi))
    model = model_of(text, **{name: np.array(number) for name, number in numbers.items()})
    return graphc.InferenceSession(model).run(None, {"x": signal.reshape(1, -1, 1)})[0][0]


@pytest.mark.parametrize("size", [15, 16, 20, 400, 512, 514])
def test_a_negative_real_frequency_has_the_phase_pi(model_of, size):
    frames = normal(50, size)
    spectra = np.fft.rfft(frames.astype(np.float64))
    for k in [0] if size % 2 else [0, size // 2]:
        is_clear = np.abs(spectra[:, k]) > 0.01
        expected = np.pi * (spectra[is_clear, k].real < 0)
        assert np.abs(phases(model_of, size, frames)[is_clear, k] - expected).max() < 1e-6


@pytest.mark.parametrize("size", [16, 20, 400, 512])
def test_the_phase_of_a_frequency_that_cancels_is_a_number(model_of, size):
    # Pairs of equal samples have nothing at the highest frequency, and opposite ones no mean.
    samples = rng.integers(1, 99, (50 * size, 1)).astype(np.float32)
    assert np.isfinite(phases(model_of, size, samples * np.float32([1, 1]))[:, -1]).all()
    assert np.isfinite(phases(model_of, size, samples * np.float32([1, -1]))[:, 0]).all()


@pytest.mark.parametrize("length", [6, 15, 300, 514, 1001])
def test_inverse_transforms_are_cut_or_padded(model_of, length):
    text = """g (float[2, 200, 2] x) => (y, z) {
        y = DFT<axis=1, inverse=1>(x, length)
        z = DFT<axis=1, inverse=1, onesided=1>(x, length)
    }"""
    x = normal(2, 200, 2)
    y, z = graphc.InferenceSession(model_of(text, length=np.array(length))).run(None, {"x": x})
    signal = x[..., 0].astype(np.float64) + 1j * x[..., 1]
    assert_spectrum(y, np.fft.ifft(signal, length))
    assert_spectrum(z, np.fft.irfft(signal, length))


@pytest.mark.parametrize(("frame", "step"), [(400, 160), (512, 512), (20, 5), (211, 300), (16, 1)])
def test_an_stft(model_of, frame, step):
    text = "g (float[2, n, 1] x) => (y) { y = STFT(x, step, window) }"
    window = normal(frame)
    session = graphc.InferenceSession(model_of(text, step=np.array(step), window=window))
    for n in (16000, 3001, frame, frame + step - 1):
        x = normal(2, n, 1)
        frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], frame, 1)[:, ::step]
        expected = np.fft.rfft(frames.astype(np.float64) * window)
        assert_spectrum(session.run(None, {"x": x})[0], expected)


@pytest.mark.parametrize("centered", [0, 1])
def test_suppression_keeps_what_onnx_runtime_keeps(model_of, centered):
    model = model_of(
        f"""g (float[2, n, 4] b, float[2, 5, n] s, int64[1] most, float[1] iou, float[1] least)
        => (int64[k, 3] y)
        {{ y = NonMaxSuppression<center_point_box={centered}>(b, s, most, iou, least) }}"""
    )
    ours, theirs = graphc.InferenceSession(model), onnxruntime.InferenceSession(model)
    for n, most, iou, least in [
        (8400, 100, 0.5, 0.001),
        (3000, 2**63 - 1, 0.25, 0.5),
        (500, 7, 0, -np.inf),
        (500, -1, 0.5, 0),
        (500, 600, 1, 0.9),
        (500, 9, 0.5, np.nan),
        (0, 5, 0.5, 0),
    ]:
        # Whole numbers make for ties, both of scores and with the thresholds.
        feed = {
            "b": rng.integers(-2, 40, (2, n, 4)).astype(np.float32),
            "s": rng.integers(0, 65, (2, 5, n)).astype(np.float32) / 64,
            "most": np.array([most]),
            "iou": np.float32([iou]),
            "least": np.float32([least]),
        }
        np.testing.assert_array_equal(ours.run(None, feed)[0], theirs.run(None, feed)[0])


@pytest.mark.parametrize("share", [0, 0.002, 0.5, 1])
def test_non_zero_of_a_large_mask(model_of, share):
    session = graphc.InferenceSession(model_of("g (bool[1, 8401, 9] x) => (y) { y = NonZero(x) }"))
    x = rng.random((1, 8401, 9)) < share
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], np.nonzero(x))


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("ratio", [0, 2])
def test_each_box_has_its_own_grid(model_of, mode, ratio):
    model = model_of(
        f"""g (float[2, 37, 50, 68] x, float[n, 4] boxes, int64[n] images) => (float[n, 37, 7, 5] y)
        {{ y = RoiAlign<output_height=7, output_width=5, spatial_scale=0.25, mode="{mode}",
            sampling_ratio={ratio}>(x, boxes, images) }}"""
    )
    corners = rng.uniform(-30, 260, (200, 2))
    boxes = np.concatenate([corners, corners + rng.uniform(0, 60, (200, 2))], 1)
    boxes[:2] = [0, 0, 272, 200], [-900, -900, 3000, 3000]
    feed = {
        "x": normal(2, 37, 50, 68),
        "boxes": boxes.astype(np.float32),
        "images": rng.integers(0, 2, 200),
    }
    actual, expected = (e.InferenceSession(model).run(None, feed)[0] for e in (graphc, onnxruntime))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)


def test_the_nearest_sample_is_rounded_before_it_is_reflected(model_of):
    text = """g (float[1, 1, 4, 1] x, float[1, 1, 1, 2] grid) => (y) {
        y = GridSample<mode="nearest", padding_mode="reflection">(x, grid)
    }"""
    # Row -1.5 rounds to -2, whose mirror image is row 1.
    x, grid = np.arange(4, dtype=np.float32).reshape(1, 1, 4, 1), np.float32([[[[0, -1.5]]]])
    assert graphc.InferenceSession(model_of(text)).run(None, {"x": x, "grid": grid})[0].item() == 1

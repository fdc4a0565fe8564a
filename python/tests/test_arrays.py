"""How arrays go in and come out."""

import gc
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import graphc

TYPES = {
    "bool": np.bool_,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "float": np.float32,
    "double": np.float64,
    **{f"{u}int{bits}": np.dtype(f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)},
}


@pytest.fixture
def transpose(model_of):
    text = "g ({0}[m, n] x) => ({0}[n, m] y) {{ y = Transpose(x) }}"
    return lambda name: graphc.InferenceSession(model_of(text.format(name)))


@pytest.mark.parametrize("name", TYPES)
def test_every_type_in_every_layout(transpose, name):
    session, plain = transpose(name), (np.arange(24).reshape(4, 6) % 5).astype(TYPES[name])
    assert session.get_inputs()[0].type == f"tensor({name})"
    read_only = np.frombuffer(plain.tobytes(), plain.dtype).reshape(4, 6)
    unaligned = np.frombuffer(b"." + plain.tobytes(), plain.dtype, offset=1).reshape(4, 6)
    layouts = [plain, read_only, unaligned, plain.T, plain[::-1, ::2], plain[:0]]
    layouts.append(np.broadcast_to(plain[0], (3, 6)))
    if name != "bfloat16":
        layouts.append(plain.astype(plain.dtype.newbyteorder()))
    for x in layouts:
        wanted = x.T.astype(plain.dtype)
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], wanted, strict=True)


def test_any_byte_is_a_truth(transpose):
    x = np.array([[0, 1, 2, 255]], np.uint8).view(bool)
    assert transpose("bool").run(None, {"x": x})[0].tobytes() == bytes([0, 1, 1, 1])


def test_lists_take_the_inputs_type_unless_that_loses_something(transpose):
    assert transpose("int8").run(None, {"x": [[1, -2]]})[0].tolist() == [[1], [-2]]
    assert transpose("float").run(None, {"x": [[1, 2.5]]})[0].tolist() == [[1], [2.5]]
    for lossy in ([[1.5]], [[300]], [np.array([300])]):
        with pytest.raises(graphc.InputError):
            transpose("int8").run(None, {"x": lossy})
    assert transpose("bool").run(None, {"x": [[1, 0]]})[0].tolist() == [[True], [False]]
    with pytest.raises(graphc.InputError):
        transpose("bool").run(None, {"x": [[2]]})


def test_scalars(model_of):
    session = graphc.InferenceSession(model_of("g (float x) => (float y) { y = Neg(x) }"))
    for x in (2, 2.0, np.float32(2), np.array(2, np.float32)):
        wanted = np.array(-2, np.float32)
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], wanted, strict=True)


def test_only_strided_inputs_are_copied(transpose):
    session, x = transpose("float"), np.ones((500, 500), np.float32)
    x.flags.writeable = False

    def most_allocated(x):
        tracemalloc.start()
        session.run(None, {"x": x})
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert most_allocated(x) < x.nbytes / 10 and most_allocated(x.T) >= x.nbytes


def test_results_are_the_callers_own(transpose):
    session, x = transpose("int32"), np.array([[1, 2]], np.int32)
    first, second = (session.run(None, {"x": x})[0] for _ in range(2))
    first += 10
    del session
    gc.collect()
    assert (first.tolist(), second.tolist(), x.tolist()) == ([[11], [12]], [[1], [2]], [[1, 2]])

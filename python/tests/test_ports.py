"""Inputs and outputs that ONNX Runtime accepts, and sizes that a model can't take."""

import numpy as np
import pytest

import graphc


@pytest.fixture
def session_of(model_of):
    return lambda text, **constants: graphc.InferenceSession(model_of(text, **constants))


def run(session, **feed):
    return [output.tolist() for output in session.run(None, feed)]


def test_one_name_may_stand_for_two_sizes(session_of):
    session = session_of(
        "g (float[n, 1] a, float[n, 1] b) => (float[n, n] y) { y = Gemm<transB = 1>(a, b) }"
    )
    for rows, columns in [(2, 2), (3, 3), (3, 1), (3, 2), (2, 4), (4, 4), (2, 3), (1, 1)]:
        a, b = ([[i + 1] for i in range(count)] for count in (rows, columns))
        assert run(session, a=a, b=b) == [[[i * j for (j,) in b] for (i,) in a]]


def test_two_sizes_that_the_model_needs_equal_are_an_input_error(session_of):
    session = session_of("g (float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }")
    with pytest.raises(graphc.InputError, match='"b" has the size 3 along axis 0, where n is 2'):
        run(session, a=[1, 2], b=[1, 2, 3])


def test_a_scalar_may_be_a_vector_of_one_element(session_of):
    session = session_of("g (float x) => (float y) { y = Neg(x) }")
    assert [run(session, x=x) for x in (2, [3], 4)] == [[-2], [[-3]], [-4]]
    for x in [1, 2], [[1]]:
        with pytest.raises(graphc.InputError, match='input "x"'):
            run(session, x=x)


def test_an_initialiser_that_is_an_input_may_be_overridden(session_of):
    one, ten = np.float32([1]), np.float32([10])
    session = session_of(
        "g (float[1] v, float[1] x, float[k] w) => (float[k] y) { s = Mul(x, v)  y = Add(s, w) }",
        v=one,
        w=ten,
    )
    assert [port.name for port in session.get_inputs()] == ["x"]
    feeds = [{}, {"w": [20, 30]}, {"v": [3]}, {}, {"v": [3], "w": [5]}]
    assert [run(session, x=[2], **feed)[0] for feed in feeds] == [[12], [22, 32], [16], [12], [11]]


def test_an_optional_input_may_be_left_out(session_of):
    session = session_of(
        """g (optional(float[1]) o, float[1] x) => (float[1] y) {
            has = OptionalHasElement(o)
            y = If(has) <
                then_branch = a () => (float[1] z) { e = OptionalGetElement(o)  z = Add(x, e) },
                else_branch = b () => (float[1] z) { z = Neg(x) }
            >
        }"""
    )
    feeds = [{}, {"o": [5]}, {"o": None}]
    assert [run(session, x=[2], **feed)[0] for feed in feeds] == [[-2], [7], [-2]]


def test_an_output_may_be_listed_twice(session_of):
    session = session_of(
        "g (float[1] x) => (float[1] y, float[1] y, float[1] z) { y = Neg(x)  z = Abs(x) }"
    )
    assert [port.name for port in session.get_outputs()] == ["y", "y", "z"]
    assert run(session, x=[2]) == [[-2], [-2], [2]]
    assert session.run(["z"], {"x": [2]}) == [2]


@pytest.mark.parametrize("length", [513, 700, 5000])
@pytest.mark.parametrize("axis", ["len", "?"])
def test_too_long_an_input_is_named_with_its_size_and_the_bound(session_of, length, axis):
    session = session_of(
        f"""g (float[batch, {axis}] x, float[batch, {axis}] mask) => (float y) {{
            end = Shape<start = 1>(x)
            positions = Slice(table, zero, end)
            masked = Mul(x, mask)
            y = Add(masked, positions)
        }}""",
        table=np.ones(512, np.float32),
        zero=np.int64([0]),
    )
    x = np.ones((2, length), np.float32)
    message = f'input "x" has the size {length} along axis 1, and the model takes at most 512'
    with pytest.raises(graphc.InputError, match=message):
        run(session, x=x, mask=x)
    assert run(session, x=x[:, :512], mask=x[:, :512]) == [[[2] * 512] * 2]


def test_positions_beyond_their_table_are_blamed_on_the_length_and_bad_tokens_are_not(session_of):
    session = session_of(
        """g (int64[length] tokens) => (float y) {
            length = Size(tokens)
            positions = Range(zero, length, one)
            placed = Gather(table, positions)
            embedded = Gather(table, tokens)
            y = Add(embedded, placed)
        }""",
        table=np.ones(512, np.float32),
        zero=np.array(0),
        one=np.array(1),
    )
    # The length is fixed in the first compilation, and open in the second.
    for length in 513, 600:
        with pytest.raises(graphc.InputError, match=f'"tokens" has the size {length} .* most 512'):
            run(session, tokens=[0] * length)
        assert run(session, tokens=[0, 1]) == [[2, 2]]
    with pytest.raises(graphc.InputError, match=r"^Gather \w+: index 700 is out of range"):
        run(session, tokens=[0, 700])


def test_too_small_an_input_is_named_too(session_of):
    session = session_of(
        "g (float[1, 1, n] x) => (float y) { y = Conv(x, w) }", w=np.ones((1, 1, 5), np.float32)
    )
    with pytest.raises(graphc.InputError, match="size 2 along axis 2, .* takes at least 5"):
        run(session, x=[[[1, 2]]])


def test_a_model_that_takes_no_size_is_at_fault_itself(session_of):
    session = session_of(
        "g (float[n, 3] x) => (float y) { y = Add(x, w) }", w=np.ones(2, np.float32)
    )
    with pytest.raises(graphc.ModelError):
        run(session, x=[[1, 2, 3]] * 4)

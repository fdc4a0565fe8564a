"""Values, and inputs and outputs that are bound to the caller's memory."""

import queue

import ml_dtypes
import numpy as np
import onnxruntime
import pytest

import graphc


def observe(ort, path, x):
    session, value = ort.InferenceSession(str(path)), ort.OrtValue.ortvalue_from_numpy(x)
    facts = [value.shape(), value.data_type(), value.element_type(), value.device_name()]
    facts += [value.data_ptr() == x.ctypes.data, value.tensor_size_in_bytes(), value.is_tensor()]
    arrays = session.run(["y"], {"x": value})
    arrays += [y.numpy() for y in session.run_with_ort_values(["product"], {"x": value})]

    binding, buffer = ort.IOBinding(session), np.zeros((300, 48), np.float32)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("product", "cpu", 0, 1, buffer.shape, buffer.ctypes.data)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    facts.append(binding.get_outputs()[0].data_ptr() == buffer.ctypes.data)
    arrays += [buffer, *binding.copy_outputs_to_cpu()]

    target = ort.OrtValue.ortvalue_from_shape_and_type([2, 48], np.float32)
    source = ort.OrtValue.ortvalue_from_numpy(x[:2].copy())
    binding.clear_binding_outputs()
    binding.bind_ortvalue_input("x", source)
    binding.bind_ortvalue_output("y", target)
    source.update_inplace(x[2:4])
    session.run_with_iobinding(binding)
    return facts, [*arrays, target.numpy().copy()]


def test_they_answer_as_onnx_runtimes_do(linear, x):
    (facts, arrays), (wanted_facts, wanted_arrays) = (
        observe(ort, linear, x) for ort in (graphc, onnxruntime)
    )
    assert facts == wanted_facts
    for array, wanted in zip(arrays, wanted_arrays, strict=True):
        np.testing.assert_allclose(array, wanted, atol=1e-4, strict=True)


def test_inputs_and_outputs_may_share_buffers(model_of):
    text = """g (float[2, 2] a, float[2, 2] b) => (float[2, 2] product, float[2, 2] turned) {
        product = MatMul(a, b)
        turned = Transpose(a)
    }"""
    session = graphc.InferenceSession(model_of(text))
    a, b, binding = np.float32([[1, 2], [3, 4]]), np.float32([[0, 1], [1, 0]]), session.io_binding()
    for source, target, array in ("a", "product", a), ("b", "turned", b):
        binding.bind_cpu_input(source, array)
        binding.bind_output(target, "cpu", 0, np.float32, (2, 2), array.ctypes.data)
    session.run_with_iobinding(binding)
    assert (a.tolist(), b.tolist()) == ([[2, 1], [4, 3]], [[1, 3], [2, 4]])
    session.run_with_iobinding(binding)
    assert (a.tolist(), b.tolist()) == ([[4, 10], [10, 24]], [[2, 4], [1, 3]])


def test_an_allocated_output_follows_the_shapes_and_outlives_the_next_run(linear, x):
    session = graphc.InferenceSession(linear)
    binding, results = session.io_binding(), []
    binding.bind_output("y")
    for rows in 3, 0, 5:
        binding.bind_input("x", "cpu", 0, np.float32, (rows, 64), x.ctypes.data if rows else 0)
        session.run_with_iobinding(binding)
        results += binding.get_outputs()
    assert [value.shape() for value in results] == [[3, 48], [0, 48], [5, 48]]
    np.testing.assert_allclose(results[0], results[2].numpy()[:3], atol=1e-4)


@pytest.mark.parametrize(
    ("bind", "message"),
    [
        (lambda b, _: None, "no output is bound"),
        (lambda b, _: b.bind_output("z"), 'no output "z"'),
        (lambda b, _: b.bind_output("y", "cuda"), 'device "cuda"'),
        (lambda b, at: b.bind_output("y", buffer_ptr=at), "needs an element type and a shape"),
        (lambda b, at: b.bind_output("y", "cpu", 0, 1, (2, 48), at), r"\[1, 48\].*\[2, 48\]"),
        (lambda b, at: b.bind_output("y", "cpu", 0, np.int32, (1, 48), at), "buffer is int32"),
        (lambda b, at: b.bind_output("y", "cpu", 0, 8, (1, 48), at), "no element type 8"),
        (lambda b, at: b.bind_output("y", "cpu", 0, 1, (-1, 48), at), "is no shape"),
        (lambda b, _: b.bind_input("x", "cpu", 0, 1, (1, 64), 0), "null"),
    ],
)
def test_a_bad_binding_is_an_error_and_writes_nothing(linear, x, bind, message):
    session, buffer = graphc.InferenceSession(linear), np.zeros(96, np.float32)
    binding = session.io_binding()
    binding.bind_cpu_input("x", x[:1])
    with pytest.raises(graphc.Error, match=message):
        bind(binding, buffer.ctypes.data)
        session.run_with_iobinding(binding)
    assert not buffer.any()


def test_bits_can_be_given_another_type():
    value = graphc.OrtValue.ortvalue_from_numpy_with_onnx_type(np.uint16([0x3FC0]), 16)
    assert (value.data_type(), value.numpy().dtype) == ("tensor(bfloat16)", ml_dtypes.bfloat16)
    assert value.numpy().tolist() == [1.5]


def test_an_asynchronous_run_reports_its_result_or_its_error(linear, x):
    session, reports = graphc.InferenceSession(linear), queue.Queue()
    session.run_async(["y"], {"x": x}, lambda *report: reports.put(report), "first")
    (y,), *rest = reports.get()
    assert (y.shape, rest) == ((300, 48), ["first", ""])
    session.run_async(["y"], {}, lambda *report: reports.put(report), None)
    assert reports.get() == ([], None, 'input "x" is missing')

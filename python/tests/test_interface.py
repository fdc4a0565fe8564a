"""What a script for ONNX Runtime relies on."""

import platform

import numpy as np
import onnxruntime
import pytest

import graphc


def observe(ort, path, x):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 2
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    meta = session.get_modelmeta()
    facts = [
        [(port.name, port.type, port.shape) for port in session.get_inputs()],
        [(port.name, port.type, port.shape) for port in session.get_outputs()],
        (meta.producer_name, meta.graph_name, meta.version, meta.custom_metadata_map),
        session.get_providers(),
        ort.get_device(),
    ]
    names = [None, [], ["product"], ["product", "y"]]
    results = [session.run(some, {"x": x[:rows]}) for some in names for rows in (1, 7, 300)]
    results.append(session.run(None, {"x": x[:2].tolist()}, ort.RunOptions()))
    return facts, [array for arrays in results for array in arrays]


def test_it_answers_as_onnx_runtime_does(linear, x):
    (facts, arrays), (wanted_facts, wanted_arrays) = (
        observe(ort, linear, x) for ort in (graphc, onnxruntime)
    )
    assert facts == wanted_facts
    for array, wanted in zip(arrays, wanted_arrays, strict=True):
        np.testing.assert_allclose(array, wanted, atol=1e-4, strict=True)


def test_a_model_comes_from_a_path_or_from_bytes(linear, x):
    sources = [linear, str(linear), linear.read_bytes(), bytearray(linear.read_bytes())]
    first, *others = (graphc.InferenceSession(it).run(["y"], {"x": x})[0] for it in sources)
    assert all(np.array_equal(first, other) for other in others)


def test_another_provider_is_a_warning(linear):
    providers = [("CUDAExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"]
    with pytest.warns(UserWarning, match="not on CUDAExecutionProvider"):
        graphc.InferenceSession(linear, providers=providers)


def test_options_reach_the_compiler(linear, x):
    def explain(options=None, **keywords):
        return graphc.InferenceSession(linear, options, **keywords).explain({"x": x})

    options = graphc.SessionOptions(intra_op_num_threads=3)
    assert explain(options, isa="reference").startswith("compiled for reference and 3 threads")
    assert "quantize_rows" in explain(quantize="w8a8")
    assert "bf16" in explain(precision="bf16").split("\n", 1)[1]
    assert "symbolic: batch" in explain(open_dims=["batch"])
    assert "batch = 1" in graphc.InferenceSession(linear).explain()


def test_a_heuristic_for_another_machine_is_a_warning(linear, pytestconfig):
    sample = pytestconfig.rootpath / "heuristics/tests/samples/heuristic-1.json"
    with pytest.warns(UserWarning, match="heuristic-1.json"):
        graphc.InferenceSession(linear, heuristic=sample, isa="reference")


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({}, 'input "x" is missing'),
        ({"z": [1]}, 'the model has no input "z"; it has: x'),
        ({"x": np.zeros((1, 64))}, 'input "x" must be f32, not f64'),
        ({"x": np.zeros((1, 3), np.float32)}, r"has the shape \[1, 3\], but must have"),
        ({"x": np.array([["a"]])}, "has the unsupported type <U1"),
        ({"x": None}, 'input "x" is missing'),
        ({"x": object()}, "has the unsupported type object"),
        ({"x": [[1.0], []]}, "is not an array of numbers"),
    ],
)
def test_a_bad_input_is_named_and_the_session_goes_on(linear, x, feed, message):
    session = graphc.InferenceSession(linear)
    with pytest.raises(graphc.InputError, match=message):
        session.run(None, feed)
    assert session.run(["y"], {"x": x})[0].shape == (300, 48)


def test_an_instruction_set_of_another_architecture_is_an_error(linear):
    foreign = "avx2" if platform.machine() in ("arm64", "aarch64") else "neon"
    with pytest.raises(graphc.InputError, match=f"{foreign} is no instruction set of"):
        graphc.InferenceSession(linear, isa=foreign)


def test_each_kind_of_error_has_its_class(linear, x, model_of):
    with pytest.raises(graphc.InputError, match='no output "z"; there are: y, product'):
        graphc.InferenceSession(linear).run(["z"], {"x": x})
    for keywords in [{"isa": "sse"}, {"precision": "f8"}, {"quantize": "w1"}, {"open_dims": "n"}]:
        with pytest.raises(graphc.InputError, match=next(iter(keywords.values()))):
            graphc.InferenceSession(linear, **keywords)
    with pytest.raises(graphc.FileError, match="absent.onnx"):
        graphc.InferenceSession("absent.onnx")
    with pytest.raises(graphc.ModelError, match="Git LFS pointer"):
        graphc.InferenceSession(b"version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(graphc.UnsupportedError, match="Frobnicate"):
        graphc.InferenceSession(model_of("g (float x) => (float y) { y = Frobnicate(x) }"))
    huge = model_of("g (int64[2] n) => (float y) { y = ConstantOfShape(n) }")
    with pytest.raises(graphc.LimitError):
        graphc.InferenceSession(huge).run(None, {"n": [1 << 20, 1 << 20]})

"""The options and the members of sessions that libraries rely on."""

import copy
import pickle

import numpy as np
import onnx
import onnxruntime
import pytest

import graphc

DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def options_with(entries):
    options = graphc.SessionOptions()
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    return options


def observe(ort, model):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.enable_profiling = -1, False
    options.add_free_dimension_override_by_name("batch", 5)
    options.add_session_config_entry("session.set_denormal_as_zero", "0")
    session = ort.InferenceSession(model, options, disabled_optimizers=[])
    session.set_providers(["CPUExecutionProvider"])
    session.get_inputs()[0].shape[0] = 9
    return [
        [session._model_path, session._model_bytes, session._providers, session._provider_options],
        [session.get_provider_options(), session.end_profiling(), session.get_inputs()[0].shape],
        session.get_session_options().get_session_config_entry("session.set_denormal_as_zero"),
    ]


def test_the_members_are_onnx_runtimes(linear):
    for model in linear, linear.read_bytes():
        assert observe(graphc, model) == observe(onnxruntime, model)


def test_copies_and_pickles_have_the_members_too(linear):
    session = graphc.InferenceSession(linear)
    for other in copy.copy(session), pickle.loads(pickle.dumps(session)):
        assert (other._model_path, other.get_inputs()) == (str(linear), session.get_inputs())


def test_initialisers_that_are_inputs_are_listed(model_of):
    model = model_of("g (float x, float[1] w) => (float[1] y) { y = Add(x, w) }", w=np.float32([1]))
    ports = graphc.InferenceSession(model).get_overridable_initializers()
    assert ports == [graphc.NodeArg("w", "tensor(float)", [1])]


class Subclass(graphc.InferenceSession):
    def __init__(self, path):
        super().__init__(path)
        self._model = self._session = self._settings = self._run = path

    def __getstate__(self):
        return self._model

    def __setstate__(self, path):
        self.__init__(path)

    def run(self, x):
        binding = self.io_binding()
        binding.bind_cpu_input("x", x)
        binding.bind_output("product")
        self.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()[0]


def test_a_subclass_has_its_own_names_pickles_and_run(linear, x, weights):
    session = pickle.loads(pickle.dumps(Subclass(linear)))
    np.testing.assert_allclose(session.run(x), x @ weights, atol=1e-4)


def test_an_entry_names_the_folder_of_external_data(model_of, tmp_path):
    text = "g (float x) => (float[500] y) { y = Add(x, w) }"

    def save(folder, value):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "w").unlink(missing_ok=True)
        model = onnx.load_from_string(model_of(text, w=np.full(500, value, np.float32)))
        onnx.save(model, tmp_path / folder / "m.onnx", save_as_external_data=True, location="w")
        return tmp_path / folder / "m.onnx"

    path, options = save("a", 1), options_with({DATA_FOLDER: str(save("b", 2).parent)})
    for model in path, path.read_bytes():
        session = graphc.InferenceSession(model, options)
        pickled = pickle.dumps(session)
        assert [it.run(None, {"x": 0})[0][0] for it in (session, pickle.loads(pickled))] == [2, 2]
    save("b", 3)
    with pytest.raises(graphc.FileError, match="other weights"):
        pickle.loads(pickled)


def test_graphcs_options_can_be_entries(linear, x):
    options = options_with({"graphc.quantize": "w8a8", "graphc.open_dims": "batch"})
    text = pickle.loads(pickle.dumps(graphc.InferenceSession(linear, options))).explain({"x": x})
    assert "quantize_rows" in text and "symbolic: batch" in text


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("graphc.quantise", "w8a8", "there is no option .*graphc.quantize"),
        ("graphc.precision", "f8", 'graphc.precision: "f8" is not full or bf16'),
        ("session.set_denormal_as_zero", "1", "would change results"),
        ("optimization.enable_gelu_approximation", "1", "would change results"),
    ],
)
def test_an_entry_that_cannot_be_followed_is_an_error(linear, key, value, message):
    with pytest.raises(graphc.Error, match=message):
        graphc.InferenceSession(linear, options_with({key: value}))


def test_weights_from_elsewhere_are_refused(weights):
    with pytest.raises(graphc.UnsupportedError, match="add_initializer"):
        graphc.SessionOptions().add_initializer("w", graphc.OrtValue.ortvalue_from_numpy(weights))


def test_what_is_ignored_but_would_be_missed_is_a_warning(linear):
    with pytest.warns(UserWarning, match="ignores the keyword quantise"):
        graphc.InferenceSession(linear, quantise="w8a8")
    with pytest.warns(UserWarning, match="writes no profile"):
        graphc.InferenceSession(linear, graphc.SessionOptions(enable_profiling=True))


def test_the_optimised_model_is_a_copy(linear):
    for model in linear, linear.read_bytes():
        target = linear.with_name(type(model).__name__)
        graphc.InferenceSession(model, graphc.SessionOptions(optimized_model_filepath=str(target)))
        assert target.read_bytes() == linear.read_bytes()


def test_a_default_seed_serves_later_sessions(model_of, monkeypatch):
    monkeypatch.setattr("graphc._options._seed", None)
    model = model_of("g (float[4] x) => (float[4] y) { y = RandomNormalLike(x) }")
    graphc.set_seed(5)
    sessions = graphc.InferenceSession(model), graphc.InferenceSession(model, seed=5)
    assert np.array_equal(*(session.run(None, {"x": [0] * 4})[0] for session in sessions))

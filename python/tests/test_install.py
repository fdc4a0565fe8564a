"""Standing in for the package ``onnxruntime``. Each test runs in a new interpreter."""

import subprocess
import sys
import textwrap

import onnx
import pytest


@pytest.fixture
def launch(tmp_path):
    def launch(*arguments, script=""):
        (tmp_path / "script.py").write_text(textwrap.dedent(script))
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)

    return launch


def test_libraries_find_the_modules_and_the_metadata_that_they_look_for(launch, linear):
    script = """
        import importlib.metadata, importlib.util, sys
        import graphc
        graphc.install()
        graphc.install()
        import onnxruntime
        from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
        from onnxruntime.transformers.io_binding_helper import TypeHelper

        assert InferenceSession is onnxruntime.InferenceSession is graphc.InferenceSession
        assert importlib.util.find_spec("onnxruntime") and not hasattr(onnxruntime, "SparseTensor")
        print(onnxruntime.__version__, importlib.metadata.version("onnxruntime"))
        print(TypeHelper.ort_type_to_numpy_type("tensor(double)").__name__)
        try:
            InferenceSession("model.onnx").run(None, {})
        except InvalidArgument as error:
            print(error)
    """
    done = launch("script.py", script=script)
    assert done.stdout == '1.31.0 1.31.0\nfloat64\ninput "x" is missing\n', done.stderr


def test_the_real_packages_tools_run_without_its_engine(launch, linear):
    script = """
        import sys
        import graphc
        graphc.install()
        from onnxruntime.quantization import quantize_dynamic

        quantize_dynamic("model.onnx", "int8.onnx")
        print("i8" in graphc.InferenceSession("int8.onnx").explain())
        inner = [module for name, module in sys.modules.items() if "onnxruntime.capi" in name]
        print(all("graphc" in module.__file__ for module in inner))
    """
    done = launch("script.py", script=script)
    assert done.stdout.split() == ["True", "True"], done.stderr


def test_a_dimension_without_a_name_is_shown_as_the_file_has_it(launch, model_of, tmp_path):
    model = onnx.load_from_string(model_of("g (float[?, a, b, 2] x) => (float y) { y = Neg(x) }"))
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "?"
    onnx.save(model, tmp_path / "model.onnx")
    script = """
        import graphc
        shape = lambda: graphc.InferenceSession("model.onnx").get_inputs()[0].shape
        print(shape())
        graphc.install()
        print(shape())
    """
    done = launch("script.py", script=script)
    assert done.stdout == "['x.0', 'x.1', 'b', 2]\n[None, '?', 'b', 2]\n", done.stderr


def test_it_is_too_late_once_the_real_package_is_loaded(launch):
    done = launch("-c", "import onnxruntime, graphc; graphc.install()")
    assert "ImportError: onnxruntime has been imported already" in done.stderr


WORKERS = """
    import multiprocessing

    def engine():
        import onnxruntime
        return onnxruntime.InferenceSession.__module__

    if __name__ == "__main__":
        {}
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(engine(), pool.apply(engine))
"""


def test_spawned_workers_get_graphc_too(launch):
    done = launch("script.py", script=WORKERS.format("import graphc; graphc.install()"))
    assert done.stdout == "graphc graphc\n", done.stderr


@pytest.mark.parametrize("program", [["script.py"], ["-m", "script"]])
def test_an_unchanged_program_runs_with_its_arguments_and_its_status(launch, program):
    script = WORKERS.format("import sys") + "        print(sys.argv[1:], sys.flags.optimize)\n"
    done = launch("-O", "-m", "graphc", *program, "-h", "a b", script=script + "        exit(3)")
    assert (done.stdout, done.returncode) == ("graphc graphc\n['-h', 'a b'] 1\n", 3), done.stderr


def test_without_a_program_the_usage_is_shown(launch):
    done = launch("-m", "graphc")
    assert done.returncode == 2 and done.stderr.startswith("usage: python -m graphc")

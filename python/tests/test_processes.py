"""Forks, limits on the process, and files that change under it. Each runs in a new interpreter."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import graphc

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs fork and /proc")


@pytest.fixture
def save_chain(model_of, tmp_path):
    """Saves a model that adds 0, 1, 2 and so on to `x`, each from a weight of its own."""

    def save_chain(count, width, **keywords):
        nodes = " ".join(f"t{i + 1} = Add(t{i}, w{i})" for i in range(count))
        text = (
            f"g (float[n, 1] t0) => (float y) {{ {nodes} y = ReduceMax<keepdims = 0>(t{count}) }}"
        )
        weights = {f"w{i}": np.full(width, i, np.float32) for i in range(count)}
        model = onnx.load_from_string(model_of(text, **weights))
        onnx.save(model, tmp_path / "model.onnx", **keywords)
        return tmp_path / "model.onnx"

    return save_chain


def test_children_read_the_right_weights_at_the_same_time(save_chain, python):
    save_chain(260, 16384)
    program = """
        session = open_model()
        in_children(6, lambda: session.run(None, {"t0": [[0]]})[0])
        # Whatever the timing, no read may have moved the offset that they share.
        for number in os.listdir("/proc/self/fd"):
            if os.path.realpath(f"/proc/self/fd/{number}").endswith("model.onnx"):
                print(os.lseek(int(number), 0, os.SEEK_CUR))
    """
    assert python(program) == ["33670.0"] * 6 + ["0"]


def test_threads_fork_and_run_under_the_hooks_of_other_modules(model_of, tmp_path):
    (tmp_path / "model.onnx").write_bytes(model_of("g (float x) => (float y) { y = Neg(x) }"))
    program = """if True:
        import os, threading, time
        # These hooks let go of the GIL, and run a session themselves.
        run = lambda: session.run(None, {"x": 1})
        os.register_at_fork(before=lambda: (time.sleep(0.05), run()), after_in_child=run)
        import graphc
        session = graphc.InferenceSession("model.onnx")
        for _ in range(2):
            threading.Thread(target=lambda: os.waitpid(os.fork() or os._exit(0), 0)).start()
    """
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, timeout=300, check=True)


@pytest.mark.parametrize(
    ("attribute", "option", "different"), [("", "", 6), ("", "seed=5", 1), ("<seed = 5.0>", "", 1)]
)
def test_processes_draw_alike_only_with_a_seed(
    model_of, tmp_path, python, attribute, option, different
):
    text = f"g (float[4] x) => (float[4] y) {{ y = RandomNormalLike{attribute}(x) }}"
    (tmp_path / "model.onnx").write_bytes(model_of(text))
    program = f"""
        session = open_model({option})
        draw = lambda: session.run(None, {{"x": [0] * 4}})[0].tolist()
        draw()
        in_children(2, draw)
        print(draw())
    """
    lines = python(program) + python(program)
    assert (len(lines), len(set(lines))) == (6, different)


def test_a_file_for_each_weight_takes_few_descriptors(save_chain, python):
    save_chain(100, 512, save_as_external_data=True, all_tensors_to_one_file=False)
    program = """
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        print(open_model().run(None, {"t0": [[0]]})[0])
    """
    assert python(program) == ["4950.0"]


def test_large_files_beyond_the_open_ones_are_opened_again(save_chain, python):
    path = save_chain(40, 8192, save_as_external_data=True, all_tensors_to_one_file=False)
    for file in path.parent.glob("w*"):
        os.truncate(file, 17 << 20)
    program = """
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        print(open_model().run(None, {"t0": [[0]]})[0])
    """
    assert python(program) == ["780.0"]

    session = graphc.InferenceSession(path)
    os.replace(path.with_name("w38"), path.with_name("w39"))
    with pytest.raises(graphc.FileError, match="w3[89]"):
        session.run(None, {"t0": [[0]]})


@pytest.mark.parametrize("width", [4096, 16384])
def test_a_file_that_is_rewritten_while_it_loads_gives_an_error_or_a_model(
    save_chain, python, width
):
    save_chain(300, width)
    program = """
        content, stop = open("model.onnx", "rb").read(), threading.Event()
        def deploy():
            while not stop.wait(0.005):
                with open("model.onnx", "wb") as file:
                    file.write(content)
        thread = threading.Thread(target=deploy)
        thread.start()
        for _ in range(100):
            try:
                open_model()
            except (graphc.FileError, graphc.ModelError):
                pass
        stop.set()
        thread.join()
        print(open_model().run(None, {"t0": [[0]]})[0])
    """
    assert python(program) == ["44850.0"]


# The arena takes 200 MB. The first cap has no room for twice that, and the second then none for the
# output.
@pytest.mark.parametrize(("megabytes", "columns"), [(300, 4), (430, 2048)])
def test_a_run_that_fits_under_a_cap_is_not_refused(model_of, tmp_path, python, megabytes, columns):
    text = """g (float[n, 1] x) => (float y) {
        wide = MatMul(x, v)
        deep = Softmax(wide)
        first = Slice(deep, zero, count, one)
        sums = ReduceSum(deep, one)
        y = Add(first, sums)
    }"""
    constants = {"zero": np.int64([0]), "one": np.int64([1]), "count": np.int64([columns])}
    model = model_of(text, v=np.ones((1, 4096), np.float32), **constants)
    (tmp_path / "model.onnx").write_bytes(model)
    program = f"""
        session = open_model(open_dims=["n"])
        run = lambda rows: session.run(None, {{"x": np.ones((rows, 1), np.float32)}})[0][-1, 0]
        run(2)
        allow_only({megabytes} << 20)
        print(*(float(run(rows)) for rows in (6400, 6410)))
    """
    assert python(program) == [f"{1 + 1 / 4096} {1 + 1 / 4096}"]


def test_a_moment_without_memory_does_not_leave_a_shape_on_the_interpreter(save_chain, python):
    save_chain(2, 8)
    program = """
        import ctypes, warnings
        warnings.simplefilter("error")
        # The heap keeps what is freed, so that only the mapping for the code fails.
        for parameter, size in (-1, 1 << 30), (-3, 32 << 20):
            ctypes.CDLL(None).mallopt(parameter, size)
        open_model().run(None, {"t0": [[0]]})
        session = open_model()
        bytearray(16 << 20)
        allow_only(0)
        try:
            session.run(None, {"t0": [[0]]})
        except graphc.LimitError as error:
            print(error)
        allow_only(1 << 40)
        print("(0 interpreted)" in session.explain({"t0": [[0]]}))
    """
    assert python(program) == ["out of memory for code", "True"]

"""What processes and sessions share: weights, through forks or a disk cache, and threads."""

import os
import re
import shutil
import stat
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphc

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs fork and /proc")

WIDTH, LAYERS = 1024, 5
LAYER_BYTES = 4 * WIDTH * WIDTH
X = np.arange(2 * WIDTH, dtype=np.float32).reshape(2, WIDTH)


@pytest.fixture
def save(model_of, tmp_path):
    """Saves a model of 20 MiB. Its layers multiply by `factor` and turn the columns round."""

    def save(factor=1):
        nodes = " ".join(f"t{i + 1} = MatMul(t{i}, w{i})" for i in range(LAYERS))
        text = f"g (float[n, {WIDTH}] t0) => (float[n, {WIDTH}] t{LAYERS}) {{ {nodes} }}"
        turns = [np.roll(np.eye(WIDTH, dtype=np.float32), i, axis=1) for i in range(LAYERS)]
        # Too small to show in a sum, but no narrower type holds it.
        weights = {f"w{i}": turn + np.float32(1e-30) for i, turn in enumerate(turns)}
        weights["w2"] *= factor
        with open(tmp_path / "model.onnx", "r+b" if factor != 1 else "wb") as file:
            file.write(model_of(text, **weights))
        return tmp_path / "model.onnx"

    return save


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "made" / "cache"


def check(model, cache, factor=1, **keywords):
    session = graphc.InferenceSession(model, cache_dir=cache, **keywords)
    (y,) = session.run(None, {"t0": X})
    np.testing.assert_allclose(y, factor * np.roll(X, sum(range(LAYERS)), axis=1), atol=1e-10)
    return session


def weights_in(cache):
    files = {path: path.stat() for path in sorted(cache.iterdir())}
    return {path: (it.st_ino, it.st_mtime_ns) for path, it in files.items() if it.st_size > 1000}


def mapped(cache):
    return set(map(Path, re.findall(f"{cache}/.*", Path("/proc/self/maps").read_text())))


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def test_the_same_weights_are_written_once_for_the_user_alone_and_then_mapped(save, cache):
    path = save()
    check(path, cache)
    written = weights_in(cache)
    assert len(written) == LAYERS and not mapped(cache)
    assert {stat.S_IMODE(it.stat().st_mode) for it in [cache, *cache.iterdir()]} == {0o700, 0o600}
    for model in path, shutil.copy(path, path.with_name("copy.onnx")), path.read_bytes():
        session = check(model, cache)
        assert weights_in(cache) == written and mapped(cache) == set(written)
        del session


def test_a_file_that_is_known_is_not_read_again_until_it_is_written_to(save, cache):
    if os.popen(f"stat -f -c %T {save()}").read().strip() not in ("ext2/ext3", "xfs", "btrfs"):
        pytest.skip("the file system's times may not be trusted")
    path = save()
    # A file is trusted only once any write to it must have ended.
    time.sleep(0.5)
    check(path, cache)
    before = bytes_read()
    check(path, cache)
    assert bytes_read() - before < LAYER_BYTES

    times = path.stat()
    os.utime(save(factor=3), ns=(times.st_atime_ns, times.st_mtime_ns))
    time.sleep(0.5)
    check(path, cache, factor=3)
    assert len(weights_in(cache)) == LAYERS + 1


def test_writes_through_an_open_mapping_are_noticed(save, cache):
    path = save()
    layer = onnx.load(path).graph.initializer[2].raw_data
    weights = np.memmap(path, np.float32, "r+", path.read_bytes().index(layer), WIDTH * WIDTH)
    for factor in 2, 4:
        weights *= 2
        time.sleep(0.5)
        check(path, cache, factor)


def test_each_packing_has_its_own_entries(save, cache):
    check(save(), cache)
    check(save(), cache, isa="reference")
    assert len(weights_in(cache)) == 2 * LAYERS


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0x40
    path.write_bytes(content)


def test_entries_that_are_damaged_or_not_the_users_alone_are_rebuilt(save, cache):
    path = save()
    check(path, cache)
    cut, flipped, swapped, open_to_all, linked = files = list(weights_in(cache))
    good = [file.read_bytes() for file in files]
    os.truncate(cut, 4096)
    flip(flipped)
    swapped.write_bytes(good[0])
    open_to_all.chmod(0o666)
    linked.symlink_to(linked.rename(path.with_name("elsewhere")))
    for small in set(cache.iterdir()) - set(files):
        flip(small)
    check(path, cache)
    assert [file.read_bytes() for file in files] == good
    assert {file.lstat().st_mode for file in files} == {stat.S_IFREG | 0o600}


def test_the_limit_evicts_old_entries_and_dead_writers_files_and_nothing_else(save, cache):
    import fcntl

    limit = LAYERS * LAYER_BYTES + (1 << 20)
    check(save(), cache, cache_limit=limit)
    first = weights_in(cache)
    dead, live, notes = cache / "a.graphc-partial", cache / "b.graphc-partial", cache / "notes"
    for file in dead, live, notes:
        file.touch(0o600)
        file.write_text("text")
    with live.open() as writer:
        fcntl.flock(writer, fcntl.LOCK_EX)
        check(save(factor=2), cache, 2, cache_limit=limit)
    assert [file.exists() for file in (dead, live, notes)] == [False, True, True]
    assert (len(weights_in(cache)), len(first.items() & weights_in(cache).items())) == (5, 4)

    check(save(), cache / "small", cache_limit=limit // 2)
    assert len(weights_in(cache / "small")) == 2


def test_a_folder_that_cannot_be_made_costs_only_a_warning(save):
    with pytest.warns() as caught:
        check(save(), save() / "cache")
    assert ["can't cache weights in" in str(warning.message) for warning in caught] == [True]


def test_a_disk_that_is_full_keeps_no_part_of_an_entry(save, cache, python):
    save()
    program = f"""
        import signal
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        session = open_model(cache_dir="{cache}")
        in_children(1, lambda: session.run(None, {{"t0": [[2] * {WIDTH}]}})[0].sum())
    """
    assert python(program) == ["2048.0"] and not weights_in(cache)


def test_nothing_that_an_input_has_shaped_is_kept(model_of, cache):
    text = """g (float[1, 256] x, int64[n] axes) => (float y) {
        lifted = Unsqueeze(x, axes)
        factor = Cast<to = 1>(axes)
        scaled = Mul(w, factor)
        y = MatMul(lifted, scaled)
    }"""
    session = graphc.InferenceSession(
        model_of(text, w=np.ones((256, 256), np.float32)), cache_dir=cache
    )
    for axis, shape in (1, (1, 1, 256)), (-3, (1, 1, 256)):
        (y,) = session.run(None, {"x": [[1] * 256], "axes": [axis]})
        assert np.array_equal(y, np.full(shape, 256 * axis))
    assert session.compilations() > 2 and not cache.exists()


WORKERS = f"""
    def weights_megabytes():
        regions = open("/proc/self/smaps").read().split("graphc-weight")[1:]
        return sum(int(region.split("Pss:")[1].split()[0]) for region in regions) / 1024

    barrier = multiprocessing.Barrier(4)
    def work(session):
        barrier.wait()
        total = session.run(None, {{"t0": [[2] * {WIDTH}] * 2}})[0].sum()
        barrier.wait()
        share = weights_megabytes()
        barrier.wait()
        return f"{{total}} {{share:.0f}}"
"""


def test_workers_that_are_forked_before_the_first_run_hold_one_copy(save, python):
    save()
    program = "    session = open_model()\n    in_children(4, lambda: work(session))"
    assert python(WORKERS + program) == ["4096.0 5"] * 4


def test_workers_that_race_to_fill_a_cache_hold_one_copy(save, cache, python):
    save()
    program = f"    os.environ['GRAPHC_CACHE_DIR'] = '{cache}'\n"
    program += "    in_children(4, lambda: work(open_model()))"
    assert python(WORKERS + program) == ["4096.0 5"] * 4
    assert len(weights_in(cache)) == LAYERS


def test_sessions_share_their_threads_and_a_child_gets_its_own(save, python):
    save()
    program = f"""
        options = lambda count: graphc.SessionOptions(intra_op_num_threads=count)
        sessions = [graphc.InferenceSession("model.onnx", options(n)) for n in (2, 3, 2, 3)]
        def workers():
            for session in sessions:
                assert session.run(None, {{"t0": [[2] * {WIDTH}] * 64}})[0].min() == 2
            return len(os.listdir("/proc/self/task")) - others
        others = len(os.listdir("/proc/self/task"))
        print(workers(), flush=True)
        others = 1
        in_children(1, workers)
    """
    assert python(program) == ["2", "2"]

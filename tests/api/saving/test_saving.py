"""Checkpoints: resuming to the same bits, saves that fail, and files that are refused."""

import errno
import json
import os
import signal
import stat
import subprocess
import sys
from contextlib import contextmanager

import ml_dtypes
import numpy as np
import pytest
import safetensors

import oarlock
from oarlock import nn, static
from oarlock.graph import dtypes
from oarlock.graph.files.container import read_file, write_file
from oarlock.optimizer import lr
from support.checkpoints import Training, X, held, hold
from support.concurrency import PATIENCE, in_thread

posix_only = pytest.mark.skipif(os.name != "posix", reason="it uses signals, limits and permissions")


@contextmanager
def fresh():
    """As in a new process, apart from the seed."""
    with (
        static.program_guard(static.Program(), static.Program()),
        static.scope_guard(static.Scope()),
        oarlock.utils.unique_name.guard(),
    ):
        yield


PRELUDE = """
import json, os, signal, sys
from pathlib import Path
import ml_dtypes
import numpy as np
from oarlock import static
from support.checkpoints import Training, held, hold
"""


def child(script, *arguments):
    command = [sys.executable, "-c", PRELUDE + script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    ("before", "startup", "seed"), [(3, False, False), (3, True, True), (0, False, True)]
)
def test_a_resumed_run_gives_the_same_bits(executor, tmp_path, before, startup, seed):
    with fresh():
        oarlock.seed(5)
        unbroken = Training(executor).steps(before + 3)[before:], held()
    with fresh():
        oarlock.seed(5)
        training = Training(executor)
        training.steps(before)
        static.save(training.program, tmp_path / "new" / "folder" / "run")
        assert (training.steps(3), held()) == unbroken
    with fresh():
        training = Training(executor, startup=startup)
        if seed:
            oarlock.seed(99)
        static.load(training.program, str(tmp_path / "new" / "folder" / "run"), executor)
        assert (training.steps(3), held()) == unbroken


def test_a_run_resumes_in_a_new_process(tmp_path):
    training = Training(static.Executor())
    training.steps(2)
    static.save(training.program, tmp_path / "run")
    script = """
training = Training(static.Executor(), startup=False)
static.load(training.program, sys.argv[1])
print(json.dumps([training.steps(3), held()]))"""
    assert json.loads(child(script, tmp_path / "run").stdout) == [training.steps(3), held()]


def test_a_save_right_after_seeding_holds_the_key_that_the_next_run_takes(executor, tmp_path):
    noise, program = oarlock.rand([3]), static.default_main_program()
    executor.run(fetch_list=[noise])
    oarlock.seed(3)
    static.save(program, tmp_path / "run")
    (first,) = executor.run(fetch_list=[noise])
    with static.scope_guard(static.Scope().new_scope()):
        static.load(program, tmp_path / "run")
        np.testing.assert_array_equal(executor.run(fetch_list=[noise])[0], first)
        oarlock.seed(4)
        assert (executor.run(fetch_list=[noise])[0] != first).all()
        oarlock.seed(3)
        np.testing.assert_array_equal(executor.run(fetch_list=[noise])[0], first)


@pytest.mark.parametrize("from_another_thread", [False, True])
def test_a_save_does_not_lose_a_seed_given_during_a_py_func(executor, tmp_path, from_another_thread):
    noise, program, calls = oarlock.rand([3]), static.default_main_program(), []
    static.py_func(lambda _: calls and calls.pop()(), noise, None)
    scope = static.global_scope()
    oarlock.seed(3)
    (expected,) = executor.run(fetch_list=[noise])

    def seed_and_save():
        with static.scope_guard(scope):
            oarlock.seed(3)
            static.save(program, tmp_path / "run")

    calls.append(
        (lambda: in_thread(seed_and_save).result(PATIENCE)) if from_another_thread else seed_and_save
    )
    executor.run(fetch_list=[noise])
    np.testing.assert_array_equal(executor.run(fetch_list=[noise])[0], expected)
    static.load(program, tmp_path / "run")
    np.testing.assert_array_equal(executor.run(fetch_list=[noise])[0], expected)


def test_a_users_scheduler_keeps_its_state(tmp_path):
    class Remembering(lr.ExponentialDecay):
        def state_keys(self):
            self.keys = ["last_epoch", "last_lr", "best", "history"]

    scheduler = Remembering(0.1, 0.5)
    scheduler.best, scheduler.history = float("inf"), [0.1, 2**60 + 1]
    training = Training(static.Executor(mode="reference"), scheduler=scheduler)
    static.save(training.program, tmp_path / "run")
    scheduler.step()
    scheduler.best, scheduler.history = 1.0, []
    static.load(training.program, tmp_path / "run")
    assert (scheduler(), scheduler.best, scheduler.history) == (0.1, float("inf"), [0.1, 2**60 + 1])


def test_a_training_checkpoint_fits_a_test_clone_and_the_reverse_needs_var_list(tmp_path):
    executor = static.Executor(mode="reference")
    training = Training(executor)
    training.steps(2)
    clone = training.program.clone(for_test=True)
    expected = executor.run(clone, {"x": X}, [training.loss])
    static.save(training.program, tmp_path / "run")
    static.save_inference_model(tmp_path / "model", [clone.global_block().var("x")], training.loss, executor)
    for name in ("run", "model"):
        with static.scope_guard(static.Scope()):
            static.load(clone, tmp_path / name)
            assert executor.run(clone, {"x": X}, [training.loss]) == expected
    with static.scope_guard(static.Scope()):
        with pytest.raises(ValueError, match=r"has no value for '.*moment1.*var_list"):
            static.load(training.program, tmp_path / "model")
        static.load(training.program, tmp_path / "model", var_list=training.program.all_parameters())
        assert set(held()) == {each.name for each in training.program.all_parameters()}


def test_every_dtype_and_shape_survives_from_any_place(place, tmp_path):
    arrays = {
        f"{dtype}{list(shape)}": (np.arange(np.prod(shape, dtype=int)) * 1.5 + 1).reshape(shape).astype(dtype)
        for dtype in dtypes.ALL
        for shape in [(), (0, 2), (2, 3)]
    }
    arrays['größe/"0"'] = np.array([-0.0, np.nan, np.inf, 5e-324])
    for name, array in arrays.items():
        hold(name, array)
        static.global_scope().var(name).get_tensor().move_to(place)
    static.save(static.default_main_program(), tmp_path / "all")
    loaded = static.load_program_state(tmp_path / "all.oarlock-state")
    assert {name: (each.dtype, each.shape, each.tobytes()) for name, each in loaded.items()} == {
        name: (each.dtype, each.shape, each.tobytes()) for name, each in arrays.items()
    }
    with safetensors.safe_open(tmp_path / "all.oarlock-state", "np") as file:
        np.testing.assert_array_equal(file.get_tensor("float32[2, 3]"), arrays["float32[2, 3]"])
        assert json.loads(file.metadata()["oarlock"])["version"] == 1


def test_set_program_state_copies_warns_and_checks_first():
    nn.Linear(3, 4)
    program, weight = static.default_main_program(), np.arange(12, dtype="float32").reshape(4, 3).T
    with pytest.raises(ValueError, match=r"'linear_0.b_0' as float64\[4\].*dtypes differ"):
        static.set_program_state(program, {"linear_0.w_0": weight, "linear_0.b_0": np.zeros(4)})
    assert held() == {}
    with pytest.warns(UserWarning) as caught:
        static.set_program_state(program, {"linear_0.w_0": weight, "other": weight})
    missing, unused = (str(each.message) for each in caught)
    assert missing.startswith("missing") and missing.endswith("'linear_0.b_0'")
    assert unused.startswith("unused") and unused.endswith("'other'")
    expected = {"linear_0.w_0": weight.tobytes().hex()}
    weight += 1
    assert held() == expected


def test_a_mismatched_checkpoint_changes_nothing(tmp_path):
    executor, path = static.Executor(mode="reference"), tmp_path / "run.oarlock-state"
    training = Training(executor)
    static.save(training.program, path)
    training.steps(2)
    before = held(), training.scheduler.state_dict()
    document, tensors = read_file(path)
    del document["sha256"]
    name = "batch_norm1d_0.w_2"
    other_kind = {"learning_rate_0": {"dict": {"last_epoch": 50, "last_lr": "fast"}}}
    for changes, arrays, message in [
        ({}, {name: np.zeros(4, "float32")}, rf"'{name}' as float32\[4\].*float32\[3\]: the shapes differ"),
        ({}, {name: np.zeros(3, "float16")}, "the dtypes differ"),
        ({"state": [each for each in document["state"] if each != name]}, {}, f"no value for '{name}'"),
        ({"schedules": {}}, {}, "no scheduler's state for 'learning_rate_0'"),
        ({"schedules": other_kind}, {}, "LinearWarmup"),
        ({"version": 2}, {}, "format version 2.*upgrade"),
        ({}, {name: np.zeros(3, ml_dtypes.float8_e5m2)}, "dtype F8_E5M2"),
    ]:
        write_file(path, document | changes, tensors | arrays)
        with pytest.raises(ValueError, match=f"cannot load .*run.oarlock-state: .*{message}"):
            static.load(training.program, path)
        assert (held(), training.scheduler.state_dict()) == before


def test_every_truncation_and_every_flipped_bit_is_refused(tmp_path):
    hold("a", np.arange(3.0))
    program, path = static.default_main_program(), tmp_path / "run.oarlock-state"
    static.save(program, path)
    whole = path.read_bytes()
    static.global_scope().erase(["a"])
    number = int.from_bytes(whole, "little")
    flipped = ((number ^ (1 << bit)).to_bytes(len(whole), "little") for bit in range(8 * len(whole)))
    cases = [
        *((whole[:length], "truncated") for length in range(len(whole))),
        *((each, "damaged") for each in (whole + b"\0", *flipped)),
    ]
    with path.open("r+b", buffering=0) as file:
        for damaged, message in cases:
            file.seek(0)
            file.truncate(file.write(damaged))
            with pytest.raises(ValueError, match=f"state: .*{message}"):
                static.load(program, path)
    assert held() == {}


@posix_only
def test_a_full_disk_or_a_kill_leaves_the_earlier_save_whole(tmp_path):
    hold("a", np.arange(3.0))
    program, path = static.default_main_program(), tmp_path / "run.oarlock-state"
    static.save(program, path)
    earlier = path.read_bytes()
    # Writing past the limit fails, as on a full disk. Once its signal is not ignored, it kills instead.
    script = """
import resource
hold("a", np.ones(100_000))
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
try:
    static.save(static.default_main_program(), sys.argv[1])
except OSError as error:
    print(error.errno, os.listdir(Path(sys.argv[1]).parent), error, sep="\\n", flush=True)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
static.save(static.default_main_program(), sys.argv[1])"""
    ended = child(script, path)
    number, names, message = ended.stdout.splitlines()
    assert (int(number), names, ended.returncode) == (errno.EFBIG, str([path.name]), -signal.SIGXFSZ)
    assert "any earlier save is unchanged" in message
    assert path.read_bytes() == earlier
    assert sorted(each.stat().st_size for each in tmp_path.iterdir()) == [len(earlier), 50_000]
    static.save(program, path)
    assert list(tmp_path.iterdir()) == [path]


@posix_only
def test_a_save_spares_another_that_is_under_way(tmp_path, monkeypatch):
    hold("a", np.arange(3.0))
    program, fsync = static.default_main_program(), os.fsync

    def save_meanwhile(descriptor):
        monkeypatch.setattr(os, "fsync", fsync)
        static.save(program, tmp_path / "inner")

    monkeypatch.setattr(os, "fsync", save_meanwhile)
    static.save(program, tmp_path / "outer")
    assert sorted(os.listdir(tmp_path)) == ["inner.oarlock-state", "outer.oarlock-state"]


@posix_only
def test_permissions_follow_the_umask_and_then_the_file_and_links_are_kept(tmp_path):
    program, path = static.default_main_program(), tmp_path / "run.oarlock-state"
    umask = os.umask(0o027)
    try:
        static.save(program, path)
    finally:
        os.umask(umask)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    path.chmod(0o600)
    (link := tmp_path / "latest.oarlock-state").symlink_to(path)
    hold("a", np.arange(3.0))
    static.save(program, link)
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(static.load_program_state(path)) == ["a"]


def test_mistakes_are_explained(tmp_path):
    x = static.data("x", [None, 3])
    static.nn.fc(x, 2)
    program = static.default_main_program()
    with pytest.raises(RuntimeError, match=r"no value for 'fc_0.w_0', 'fc_0.b_0'. Run the startup"):
        static.save(program, tmp_path / "run")
    with pytest.raises(TypeError, match=r"program must be a static\.Program"):
        static.save(tmp_path / "run", program)
    with pytest.raises(ValueError, match="must end in a file's name"):
        static.save(program, f"{tmp_path}/")
    with pytest.raises(ValueError, match="persistable"):
        static.load(program, tmp_path / "run", var_list=[x])
    with pytest.raises(FileNotFoundError, match=r"run\.oarlock-state"):
        static.load(program, tmp_path / "run")
    with pytest.raises(FileNotFoundError, match="the path is a folder"):
        static.load(program, tmp_path)
    assert not list(tmp_path.iterdir())
    (tmp_path / "run.pdparams").touch()
    with pytest.raises(ValueError, match="not a pickle"):
        static.load(program, tmp_path / "run")

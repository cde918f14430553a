"""Fixtures that isolate each test, and that cross it with places, modes and CPU targets.

Besides real places, `--places` takes two that exist only in tests and that check generated code:

- `emulated_gpu` is the real GPU back end over an emulated CuPy, cuBLAS and cuDNN.
- `guarded` is the CPU with every buffer against a guard page, at each vector width. `guarded:avx2` is one.

Any test can run on them. Since they are slow, `make test-cuda-offline` and `make soak` choose tests by the
markers `cuda_offline` and `soak`, which every test in the folder of that name has too.

`--rotate` leaves out some crossings of the large tables, by the rule in `support/rotation.py`. `--short`
keeps the small sample of all tests that `support/short_suite.py` picks.
"""

import contextlib
import gc
import os
import signal
import tempfile
import threading

import pytest

import oarlock
from oarlock.graph.places import as_place
from oarlock.kernels import sweeper
from oarlock.kernels.cpu.runtime.threads import GENERATION, THREADS

pytest.register_assert_rewrite("support")


def pytest_addoption(parser):
    parser.addoption("--places", default="cpu", help="comma-separated places, such as cpu,simulated,gpu:0")
    parser.addoption("--rotate", action="store_true", help="run only a part of each test marked `rotated`")
    parser.addoption("--short", action="store_true", help="run the sample that `make test-versions` does")
    parser.addoption("--random-graphs", type=int, default=120, help="how many random graphs to check")
    parser.addoption("--first-seed", type=int, default=0, help="the seed of the first random graph")


def pytest_configure(config):
    """Every plan is verified. The run has a disk cache of its own, shared by workers and child processes."""
    os.environ["OARLOCK_VERIFY"] = "1"
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="oarlock-kernels-")
        os.environ["OARLOCK_CACHE_DIR"] = folder.name
        config.add_cleanup(folder.cleanup)
        # Child processes import `support` too.
        paths = [os.path.dirname(__file__), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def pytest_generate_tests(metafunc):
    if "place" in metafunc.fixturenames and not _is_parametrized(metafunc, "place"):
        is_emulated = metafunc.definition.path.parent.name == "cuda_offline"
        names = ["emulated_gpu"] if is_emulated else _place_names(metafunc.config)
        if "device" in metafunc.fixturenames and not _is_parametrized(metafunc, "device"):
            names = list(dict.fromkeys("simulated" if name == "cpu" else name for name in names))
        metafunc.parametrize("place", names, indirect=True)
    if "cpu_target" in metafunc.fixturenames and not _is_parametrized(metafunc, "cpu_target"):
        from oarlock.kernels.cpu.codegen.target import runnable_targets

        metafunc.parametrize("cpu_target", runnable_targets(), indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    def argument(item, name):
        return str(item.callspec.params.get(name)) if hasattr(item, "callspec") else ""

    def is_pointless(item):
        """Reference mode generates no code for these places to check."""
        is_for_code = argument(item, "place").startswith(("emulated_gpu", "guarded"))
        return is_for_code and argument(item, "mode") == "reference"

    for item in items:
        if (folder := item.path.parent.name) in ("cuda_offline", "soak"):
            item.add_marker(folder)
    dropped = set(filter(is_pointless, items))
    if config.getoption("rotate"):
        from support.rotation import left_out

        dropped.update(left_out(items))
    if config.getoption("short"):
        from support import short_suite

        dropped.update(short_suite.left_out(items, config.rootpath / "tests"))
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]
    # A fork's cost grows with the process, so the files that fork hundreds of times come first.
    items.sort(key=lambda item: item.path.name not in ("test_killed_saves.py", "test_process_seeds.py"))
    # The emulation stands in for GPU 0 until the session ends, so tests of a real GPU must come first.
    items.sort(key=lambda item: argument(item, "place") == "emulated_gpu")


def pytest_collection_finish():
    """Every full collection of garbage would otherwise walk through all the tests' objects."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def frozen_survivors():
    """What outlives a module, such as imports and reports, is likewise kept out of later collections."""
    yield
    gc.collect()
    gc.freeze()


def _place_names(config):
    names = [name.strip() for name in config.getoption("places").split(",")]
    if "guarded" in names:
        from support.guarded_memory import GUARDED_PLACES

        names = [name for name in names if name != "guarded"] + GUARDED_PLACES
    return names


def _is_parametrized(metafunc, name):
    """Whether the test chooses the values of that argument itself."""
    listed = (marker.args[0] for marker in metafunc.definition.iter_markers("parametrize"))
    return any(
        name in (names.replace(",", " ").split() if isinstance(names, str) else names) for names in listed
    )


@pytest.fixture(autouse=True, scope="session")
def interruptible():
    """A background job inherits an ignored SIGINT."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def no_sweeper(monkeypatch):
    """Leaves the thread that sweeps by the clock nothing to do."""
    monkeypatch.setattr(sweeper, "_sweeps", set())
    monkeypatch.setattr(sweeper, "keep_calling", lambda sweep: None)


@pytest.fixture(autouse=True)
def fresh_state():
    """Gives each test its own default programs, scope and generated names."""
    static = oarlock.static
    with (
        static.program_guard(static.Program(), static.Program()),
        static.scope_guard(static.Scope()),
        oarlock.utils.unique_name.guard(),
    ):
        yield


@pytest.fixture
def place(request):
    """Each place that `--places` names."""
    kind, _, vectors = str(request.param).partition(":")
    if kind == "emulated_gpu":
        yield request.getfixturevalue("emulated_gpu")
    elif kind == "guarded":
        from support.guarded_memory import guard_pages, vectors_like

        request.getfixturevalue("thread_setting")
        oarlock.set_num_threads(3)
        with vectors_like(vectors), guard_pages():
            yield oarlock.CPUPlace()
    else:
        chosen = as_place(request.param)
        if chosen.backend == "gpu":
            from oarlock.kernels.gpu.devices import device_count

            if (count := device_count()) <= chosen.device_id:
                pytest.skip(f"{chosen} needs an NVIDIA GPU and CuPy, and {count} usable devices were found")
        yield chosen


@pytest.fixture
def device(place):
    """The simulated device stands in for the CPU, so its tests run everywhere, and on a GPU if asked."""
    return oarlock.SimulatedPlace(0) if place.is_host else place


@pytest.fixture(scope="session")
def emulated_gpu():
    """It lasts for the session, since a finalizer of an earlier test may call the emulated libraries."""
    from support.emulated_gpu import emulating_gpu_0

    with emulating_gpu_0() as gpu:
        yield gpu


@pytest.fixture(params=["compiled", "reference"])
def mode(request):
    return request.param


@pytest.fixture
def executor(place, mode):
    """An executor for each place in each mode."""
    return oarlock.static.Executor(place, mode=mode)


@pytest.fixture
def cpu_target(request):
    """Runs the test while code is generated for each instruction set that this machine can run."""
    from oarlock.kernels.cpu.codegen.target import using_target

    with using_target(request.param), contextlib.ExitStack() as stack:
        if "guarded" in request.config.getoption("places"):
            from support.guarded_memory import guard_pages

            stack.enter_context(guard_pages())
        yield request.param


@pytest.fixture
def thread_setting():
    """Starts from the default thread count, and undoes what the test sets."""
    before = vars(THREADS).copy()
    THREADS.__init__()
    GENERATION.value += 1
    yield
    vars(THREADS).update(before)
    GENERATION.value += 1

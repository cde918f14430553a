"""CUDA's rules on current devices, captures and subnormal numbers."""

import collections
import gc
import re

import cupy
import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.fluid import profiler
from oarlock.kernels.gpu import compiler, context
from oarlock.kernels.gpu.cublas import CublasMatmul
from oarlock.kernels.gpu.loop_nest import NestKernel
from support.concurrency import PATIENCE, in_thread
from support.emulated_gpu.emulated_cupy import (
    DEVICES,
    Devices,
    EmulatedCuPy,
    Function,
    Module,
    Stream,
    synchronize_device,
)
from support.small_programs import start, tensor


@pytest.fixture
def second_gpu(place, monkeypatch):
    gpu, pool = oarlock.CUDAPlace(1), oarlock.DeviceContextPool.instance()
    monkeypatch.setattr(context, "load_cupy", lambda device_id: EmulatedCuPy(gpu))
    # As in a new process. Finalizers of earlier tests would use GPU 0, and this thread may run later ones.
    gc.collect()
    monkeypatch.setattr(DEVICES, "current", 0)
    monkeypatch.setattr(DEVICES, "has_context", False)
    monkeypatch.setattr(Devices, "opened", set())
    real = pool.pop(gpu, None)
    yield gpu
    del pool[gpu]
    pool.update({gpu: real} if real else {})


def on_a_new_thread(function, *arguments):
    return in_thread(function, *arguments).result(PATIENCE)


def test_a_run_on_another_gpu_never_opens_gpu_0(second_gpu):
    picked = oarlock.gather(static.data("x", [3]), static.data("index", [1], "int64"))
    program, feed = static.default_main_program(), {"x": np.float32([5, 6, 7]), "index": [1]}

    def run():
        return static.Executor(second_gpu).run(program, feed, [picked], return_numpy=False)[0]

    def profiled():
        with profiler.profiler("All", None, None):
            return run()

    for work in (run, run, run, profiled):
        assert on_a_new_thread(np.array, on_a_new_thread(work)).tolist() == [6]
    on_a_new_thread(oarlock.DeviceContextPool.instance().get(second_gpu).wait)
    assert Devices.opened == {1}


def test_a_thread_that_uses_another_device_gets_it_back(second_gpu):
    y, program = static.data("x", [1]) * 2, static.default_main_program()

    def run_from(device):
        DEVICES.set(device)
        return static.Executor(second_gpu).run(program, {"x": [3]}, [y])[0].item(), DEVICES.current

    assert [on_a_new_thread(run_from, device) for device in (0, 2)] == [(6, 0), (6, 2)]


@pytest.fixture
def step(executor):
    """Adds 1 to a matrix with a generated kernel, and returns the sum of its square from cuBLAS."""
    total = static.create_global_var([2, 2], 0.0, "float32", persistable=True)
    following = oarlock.assign(total + 1, total)
    result = (following @ following).sum()
    executor.run(static.default_startup_program())
    return lambda: executor.run(fetch_list=[result])[0].item()


@pytest.mark.parametrize("moment", ["begin_capture", "wait_event", "issue", "record"])
def test_an_invalidated_capture_is_ended_and_costs_no_step(step, monkeypatch, moment):
    values, real, ended = [step()], getattr(Stream, moment), []

    def then_wait_for_the_device(*arguments):
        result = real(*arguments)
        synchronize_device()
        return result

    with monkeypatch.context() as patch:
        patch.setattr(Stream, moment, then_wait_for_the_device)
        values += [step(), step()]
    end = Stream.end_capture
    monkeypatch.setattr(Stream, "end_capture", lambda stream: ended.append(end(stream)) or ended[-1])
    values += [step(), step()]
    assert values == [8 * count**2 for count in range(1, 6)]
    assert len(ended) == 1


@pytest.mark.parametrize("error", [RuntimeError, MemoryError, KeyboardInterrupt])
def test_any_other_error_in_a_capture_is_raised_and_ends_it(step, monkeypatch, error):
    issue = Stream.issue

    def fail_in_a_capture(stream, work):
        if stream.graph is not None:
            raise error("in the capture")
        issue(stream, work)

    assert step() == 8
    with monkeypatch.context() as patch:
        patch.setattr(Stream, "issue", fail_in_a_capture)
        with pytest.raises(error, match="in the capture"):
            step()
    assert [step(), step()] == [32, 72]


def test_cupy_compiles_our_kernels_without_flushing_subnormals(place, monkeypatch):
    """The real CuPy and NVRTC, asked for PTX, in which each instruction says whether it flushes."""
    binaries, cuda = [], oarlock.DeviceContextPool.instance().get(place).xp.cuda
    monkeypatch.setenv("OARLOCK_CACHE_DIR", "")
    monkeypatch.setattr(
        cupy.cuda.compiler, "_get_arch_for_options_for_nvrtc", lambda arch: ("-arch=compute_90", "ptx")
    )
    monkeypatch.setattr(cuda, "compiler", cupy.cuda.compiler)
    monkeypatch.setattr(Module, "load", lambda module, binary: binaries.append(binary))
    monkeypatch.setattr(Module, "get_function", lambda module, name: name)
    source = 'extern "C" __global__ void KERNEL(float* x) { x[0] = x[1] < x[2] ? x[3] * x[4] : x[5] / x[6]; }'
    compiler.GPUCompiler(oarlock.DeviceContextPool.instance().get(place)).load([source])
    instructions = re.findall(r"\b(setp|mul|div)\.(\S*)f32", binaries[0].decode())
    assert {name for name, _ in instructions} == {"setp", "mul", "div"}
    assert not any("ftz" in modifiers for _, modifiers in instructions)


def test_compiled_kernels_are_kept_on_disk(place, monkeypatch, tmp_path):
    gpu, compiled = oarlock.DeviceContextPool.instance().get(place), []
    real = gpu.xp.cuda.compiler.compile_using_nvrtc
    monkeypatch.setenv("OARLOCK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(
        gpu.xp.cuda.compiler, "compile_using_nvrtc", lambda *given: compiled.append(given) or real(*given)
    )
    for _ in range(2):
        compiler.GPUCompiler(gpu).load(['extern "C" __global__ void KERNEL(i64 unused) {\n}'])
    assert len(compiled) == 1


def test_atomic_sums_keep_subnormals(executor):
    tiny, smallest = np.finfo("float32").tiny, np.finfo("float32").smallest_subnormal
    x, updates = static.data("x", [3]), static.data("updates", [4])
    total = oarlock.index_add(x, oarlock.to_tensor([0, 0, 1, 2]), 0, updates)
    feed = {"x": np.float32([0, 1.5 * tiny, 1]), "updates": np.float32([smallest, smallest, -tiny, 2])}
    np.testing.assert_array_equal(executor.run(feed=feed, fetch_list=[total])[0], [2 * smallest, tiny / 2, 3])


def test_a_new_shape_captures_nothing_and_plans_repeated_layers_once(executor, monkeypatch):
    x = y = static.data("x", [None, 6])
    weights = np.random.default_rng(0).standard_normal((8, 6, 6)).astype("float32") / 2
    for each in weights:
        y = oarlock.tanh(y @ oarlock.to_tensor(each))
    counts = collections.Counter()

    def count(owner, name):
        real = getattr(owner, name)

        def counted(*arguments, **options):
            counts[name] += 1
            return real(*arguments, **options)

        monkeypatch.setattr(owner, name, counted)

    for owner, name in [(CublasMatmul, "__init__"), (NestKernel, "geometry"), (Stream, "begin_capture")]:
        count(owner, name)
    # The last sizes outgrow the first order of the arena's buffers.
    rows = [3, 7, 2, 40, 5, 9000, 4]
    for each in rows:
        fed = expected = np.random.default_rng(each).standard_normal((each, 6)).astype("float32")
        for weight in weights:
            expected = np.tanh(expected @ weight.astype("float64"))
        np.testing.assert_allclose(executor.run(feed={x.name: fed}, fetch_list=[y])[0], expected, atol=1e-4)
    assert counts == {"__init__": len(rows), "geometry": len(rows)}


def test_an_interrupt_while_addresses_are_sent_does_not_misdirect_the_next_run(executor, monkeypatch):
    total = static.create_global_var([3], 0.0, "float32", persistable=True, name="total")
    oarlock.assign(total + static.data("x", [3]), output=total)
    start(executor)
    device, send = oarlock.DeviceContextPool.instance().get(executor.place), context.GPUContext.send_words
    ones, fives = (device.to_device(np.float32([each] * 3)) for each in (1, 5))

    def send_and_interrupt(*arguments):
        send(*arguments)
        raise KeyboardInterrupt

    executor.run(feed={"x": ones})
    with monkeypatch.context() as patch:
        patch.setattr(context.GPUContext, "send_words", send_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            executor.run(feed={"x": fives})
    executor.run(feed={"x": ones})
    np.testing.assert_array_equal(tensor("total"), [2, 2, 2])


def test_a_softmax_of_one_long_row_takes_many_blocks(executor, monkeypatch):
    grids, launch = [], Function.__call__
    monkeypatch.setattr(Function, "__call__", lambda *x, **more: grids.append(x[1]) or launch(*x, **more))
    result = oarlock.nn.functional.softmax(static.data("x", [1, 2**16]))
    (value,) = executor.run(feed={"x": np.ones((1, 2**16), "float32")}, fetch_list=[result])
    assert (value == 2**-16).all() and min(grid[0] * grid[1] for grid in grids) == 8


def test_a_graph_keeps_its_kernels_loaded_when_the_cache_drops_them(executor, monkeypatch):
    """Only the graph has the kernels that copy a small feed to where cuBLAS reads it."""
    compiler = oarlock.DeviceContextPool.instance().get(executor.place).compiler
    monkeypatch.setattr(compiler, "_functions", {})
    x, values = static.data("x", [2, 2]), np.float32([[1, 2], [3, 4]])
    squared = x @ x
    for _ in range(3):
        (found,) = executor.run(feed={"x": values}, fetch_list=[squared])
        np.testing.assert_array_equal(found, values @ values)
        compiler._functions.clear()

"""Oarlock: one `Executor.run` a step."""

import contextlib
import io
import sys
from pathlib import Path

import numpy as np

import oarlock
from engines.static_graph import make_step, prepare_step


def emulate_gpu(stack):
    sys.path.append(str(Path(__file__).parents[2] / "tests"))
    from support.emulated_gpu import emulating_gpu_0

    stack.enter_context(emulating_gpu_0())


class Engine:
    def __init__(self, place, mode="compiled"):
        oarlock.enable_static()
        self.version = f"Oarlock, {mode} mode"
        self.on_gpu = place != "cpu"
        if place == "emulated_gpu":
            self.emulation = contextlib.ExitStack()
            emulate_gpu(self.emulation)
        self.place = oarlock.CUDAPlace(0) if self.on_gpu else oarlock.CPUPlace()
        self.mode = mode
        self.context = oarlock.DeviceContextPool.instance().get(self.place)

    def feed(self, array):
        if not self.on_gpu:
            return array
        return self.context.to_device(array)

    def load_model(self, path):
        executor = oarlock.static.Executor(self.place, mode=self.mode)
        program, names, fetches = oarlock.onnx.load(path, executor)
        return lambda *feeds: executor.run(program, dict(zip(names, feeds, strict=True)), fetches)

    def prepare(self, case):
        executor = oarlock.static.Executor(self.place, mode=self.mode, precision=case.precision)
        if case.kind == "model":
            program, names, fetches = oarlock.onnx.load(case.path, executor)
            run = make_step(executor, program, names, fetches[0], return_numpy=not self.on_gpu)
        else:
            run = prepare_step(oarlock, executor, self.place, case, return_numpy=not self.on_gpu)
        if not self.on_gpu:
            return run
        wait = self.context.wait

        def step(*feeds):
            result = run(*feeds)
            wait()
            return result

        return step

    def free_cached_memory(self):
        self.context.free_cached_memory()

    def peak_device_bytes(self):
        return self.context.memory_use().reserved

    def profile(self, step, feeds):
        with contextlib.redirect_stdout(io.StringIO()), oarlock.profiler.profiler() as profile:
            step(*feeds)
        return profile.breakdown()

    def to_numpy(self, result):
        return np.array(result)

"""Oarlock: one `Executor.run` a step."""

import numpy as np

import oarlock
from engines.static_graph import make_step, prepare_step


class Engine:
    def __init__(self, place, mode="compiled"):
        oarlock.enable_static()
        self.version = f"Oarlock, {mode} mode"
        self.on_gpu = place == "gpu"
        self.place = oarlock.CUDAPlace(0) if self.on_gpu else oarlock.CPUPlace()
        self.mode = mode
        self.context = oarlock.DeviceContextPool.instance().get(self.place)

    def feed(self, array):
        if not self.on_gpu:
            return array
        import cupy

        on_device = cupy.asarray(array)
        # The executor's stream is not ordered after the one that made this copy.
        cupy.cuda.Device().synchronize()
        return on_device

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

    def to_numpy(self, result):
        return np.array(result)

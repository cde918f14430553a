"""ONNX Runtime with all its graph optimizations, and a thread for each core."""

import os

import onnxruntime


class Engine:
    def __init__(self, place):
        if place != "cpu":
            raise ValueError("ONNX Runtime is benchmarked on the CPU only")
        self.version = f"ONNX Runtime {onnxruntime.__version__}"

    def feed(self, array):
        return array

    def load_model(self, path):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = len(os.sched_getaffinity(0))
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        names = [each.name for each in session.get_inputs()]
        return lambda *feeds: session.run(None, dict(zip(names, feeds, strict=True)))

    def prepare(self, case):
        run = self.load_model(case.path)
        return lambda *feeds: run(*feeds)[0]

    def to_numpy(self, result):
        return result

"""OpenVINO in float32 unless a row asks for bfloat16, tuned for latency, with a thread for each core."""

import os

import openvino

SETTINGS = {
    "PERFORMANCE_HINT": "LATENCY",
    "INFERENCE_NUM_THREADS": len(os.sched_getaffinity(0)),
    # It would otherwise take bfloat16, and quantize activations, where the processor can.
    "INFERENCE_PRECISION_HINT": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
}


class Engine:
    def __init__(self, place):
        if place != "cpu":
            raise ValueError("OpenVINO is benchmarked on the CPU only")
        self.version = f"OpenVINO {openvino.__version__.partition('-')[0]}"
        self.core = openvino.Core()
        self.settings = dict(SETTINGS)

    def allow_8_bit_activations(self):
        """The other engines read this from the file's `accuracy_level`."""
        del self.settings["DYNAMIC_QUANTIZATION_GROUP_SIZE"]

    def feed(self, array):
        return array

    def load_model(self, path):
        return self.compile(path)

    def prepare(self, case):
        # It is faster when it is told that the shapes never change.
        model = self.core.read_model(case.path)
        model.reshape({position: list(array.shape) for position, array in enumerate(case.feeds)})
        self.settings["INFERENCE_PRECISION_HINT"] = {"float32": "f32", "bfloat16": "bf16"}[case.precision]
        run = self.compile(model)
        return lambda *feeds: run(*feeds)[0]

    def compile(self, model):
        request = self.core.compile_model(model, "CPU", self.settings).create_infer_request()
        return lambda *feeds: request.infer(feeds, share_inputs=True).to_tuple()

    def to_numpy(self, result):
        return result

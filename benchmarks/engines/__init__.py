"""The frameworks under measurement, each imported only in the process that runs it.

An engine is a class built from the place ("cpu" or "gpu") and its options, with three methods:

- `feed(array)` returns what a step is given for a NumPy feed: a NumPy array on the CPU, a device array on
  a GPU.
- `prepare(case)` returns the step, a function of those feeds. It returns a NumPy array on the CPU; on a GPU
  it returns once the device has finished, and leaves its result there.
- `to_numpy(result)` brings that result to the host.

One that runs models has `load_model(path)` too. That returns a function from NumPy feeds of any shape, in the
order of the file's inputs, to all the outputs.

One that reports its memory on a GPU has `free_cached_memory()`, and `peak_device_bytes()` for the most that
its allocator has held since then.
"""

import ctypes
import importlib
import importlib.util
import os
import platform
from dataclasses import dataclass, field


def keep_freed_memory() -> None:
    """By glibc's defaults, a peer gets fresh pages for each large result in some runs and not in others."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, size in {trim_threshold: 1 << 30, top_pad: 64 << 20, mmap_threshold: 32 << 20}.items():
            ctypes.CDLL(None).mallopt(option, size)


@dataclass(frozen=True)
class Entry:
    package: str
    module: str
    options: dict[str, object] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    runs_steps: bool = True
    runs_models: bool = False

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None

    def load(self, place: str, default_allocator: bool = False):
        os.environ.update(self.environment)
        if self.package != "oarlock" and not default_allocator:
            keep_freed_memory()
        return importlib.import_module(f"engines.{self.module}").Engine(place, **self.options)


ENGINES = {
    "oarlock": Entry("oarlock", "with_oarlock", runs_models=True),
    "oarlock-reference": Entry("oarlock", "with_oarlock", {"mode": "reference"}, runs_models=True),
    "onnxruntime": Entry("onnxruntime", "with_onnxruntime", runs_steps=False, runs_models=True),
    "openvino": Entry("openvino", "with_openvino", runs_steps=False, runs_models=True),
    "jax": Entry("jax", "with_jax"),
    "torch": Entry("torch", "with_torch"),
    "torch-compile": Entry("torch", "with_torch", {"compiled": True}),
    "torch-graphs": Entry("torch", "with_torch", {"compiled": True, "mode": "reduce-overhead"}),
    # Which thread count suits Paddle depends on the workload, so it is offered with both.
    "paddle": Entry("paddle", "with_paddle", environment={"OMP_NUM_THREADS": "1"}),
    "paddle-threaded": Entry("paddle", "with_paddle", environment={"OMP_NUM_THREADS": str(os.cpu_count())}),
}

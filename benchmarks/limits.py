"""The roofline model: this machine's peak arithmetic rate and bandwidth, and a workload's operations."""

import ctypes
import math
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from oarlock import static
from oarlock.graph.dtypes import FLOAT32
from oarlock.kernels.cpu.codegen.builder import Function, Module, Variable
from oarlock.kernels.cpu.codegen.jit import compile_once
from oarlock.kernels.cpu.codegen.target import current_target
from oarlock.kernels.cpu.runtime.threads import get_num_threads

# Enough independent accumulators to keep two FMA units busy.
ACCUMULATORS = 12
# With fewer, the time to start the threads would lower the measured peak.
ITERATIONS = 4_000_000
COPIED_BYTES = 16 << 20


class Machine(NamedTuple):
    flops: float
    bandwidth: float  # Bytes read and written in a second.

    def roofline_time(self, flops: float, moved: float) -> float:
        return max(flops / self.flops, moved / self.bandwidth)


def on_every_thread(work, repeats, summary=statistics.median):
    """The time for all the threads to run `work(number)` at once."""
    times = []
    with ThreadPoolExecutor(get_num_threads()) as pool:
        for _ in range(repeats):
            start = time.perf_counter()
            list(pool.map(work, range(get_num_threads())))
            times.append(time.perf_counter() - start)
    return summary(times)


def peak_flops():
    """The rate of float32 fused multiply-adds on registers, in operations a second."""
    target = current_target()
    lanes = target.vector_bytes // 4

    def write():
        function = Function(module := Module(), "kernel", 2)
        count, address = function.parameters
        sums = [Variable(function.load(address + 4 * index, FLOAT32, lanes)) for index in range(ACCUMULATORS)]
        factor = function.load(address, FLOAT32, lanes)
        with function.loop(0, count):
            for total in sums:
                total.value = factor.fma(factor, total.value)
        for index, total in enumerate(sums):
            function.store(address + 4 * index, total.value)
        function.finish()
        return module

    code, zeros = compile_once("peak", target, write), np.zeros(64, np.float32)
    kernel = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)(code.address())
    seconds = on_every_thread(lambda _: kernel(ITERATIONS, zeros.ctypes.data), 7)
    return get_num_threads() * ITERATIONS * ACCUMULATORS * lanes * 2 / seconds


def copy_bandwidth(copies=8):
    source, target = (np.array_split(np.ones(COPIED_BYTES, np.uint8), get_num_threads()) for _ in range(2))

    def work(number):
        for _ in range(copies):
            np.bitwise_not(source[number], out=target[number])

    return 2 * copies * COPIED_BYTES / on_every_thread(work, 15, min)


def measure_machine():
    return Machine(peak_flops(), copy_bandwidth())


def matmul_flops(program, feeds, fetches):
    """The operations in the program's matmuls and convolutions, counted for the direct algorithms."""
    shapes = {name: array.shape for name, array in feeds.items()}
    total = 0
    for node in static.plan(program, "cpu", fetches, shapes, mode="reference").flow.nodes:
        first, second, *_ = [value.meta.shape for _, value in node.reads()] + [(), ()]
        result = node.outputs[0].meta.shape
        if node.type == "matmul":
            total += math.prod(result) * first[-2 if node.attributes["transpose_x"] else -1]
        elif node.type.startswith("conv2d"):
            convolved, filter = {"conv2d": (result, second), "conv2d_input_grad": (first, second)}.get(
                node.type, (second, result)
            )
            total += math.prod(convolved) * math.prod(filter[1:])
    return 2 * total

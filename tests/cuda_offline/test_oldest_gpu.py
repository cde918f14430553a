"""Compute capability 7.5, which lacks the asynchronous copies and the tensor cores' instructions in use."""

import numpy as np

from oarlock import static
from oarlock.graph.builder import apply
from support.attention_checks import operands
from support.emulated_gpu.emulated_cupy import Device
from support.emulated_gpu.emulated_kernels import Module
from support.op_table.attention import attention


def test_attention_in_16_bits_widens_its_tiles(place, monkeypatch):
    monkeypatch.setattr(Device, "compute_capability", "075")
    monkeypatch.setattr(Module, "architecture", "sm_75")
    arrays = [each.astype("float16") for each in operands(70, 50, size=72, width=9)]
    feed = dict(zip("qkv", arrays, strict=True))
    inputs = [static.data(name, each.shape, each.dtype) for name, each in feed.items()]
    (found,) = static.Executor(place).run(feed=feed, fetch_list=[apply("attention", *inputs, scale=0.1)])
    expected = attention(*(each.astype("float64") for each in arrays), scale=0.1)
    # The weights are not rounded, so even a small result is right to its own last place.
    np.testing.assert_allclose(found, expected, rtol=2**-10, atol=1e-6)

"""Masked loads and stores, with the processor's instructions and with the builder's stand-ins for them."""

import ctypes
import os

import numpy as np
import pytest

from oarlock.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT16, UINT8
from oarlock.kernels.cpu.codegen.builder import Function, Module
from oarlock.kernels.cpu.codegen.jit import compile_once
from oarlock.kernels.cpu.codegen.target import current_target
from support.guarded_memory import guarded_bytes

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs mprotect")

# Each takes a length, and gives the mask and which lanes it should hold.
MASKS = {
    "first": (
        lambda function, length, lanes: function.first_lanes(length, lanes),
        lambda lane, length: lane < length,
    ),
    "first_if_odd": (
        lambda function, length, lanes: function.first_lanes(length, lanes) & (length & 1).equals(1),
        lambda lane, length: (lane < length) & (length % 2 == 1),
    ),
    "even": (
        lambda function, length, lanes: (
            function.first_lanes(length, lanes) & (function.lane_numbers(lanes) & 1).equals(0)
        ),
        lambda lane, length: (lane < length) & (lane % 2 == 0),
    ),
    "all_or_none": (
        lambda function, length, lanes: length >= lanes,
        lambda lane, length: np.full(len(lane), length >= len(lane)),
    ),
}


@pytest.mark.parametrize("has_masks", [False, True])
@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize(
    ("dtype", "lanes", "stride"),
    [(FLOAT32, 8, 1), (FLOAT32, 4, 3), (FLOAT64, 2, 1), (INT16, 12, 1), (UINT8, 16, 1), (BOOL, 4, 1)],
    ids=str,
)
@pytest.mark.arm(cases=16)
def test_only_the_lanes_of_the_mask_are_read_and_written(dtype, lanes, stride, kind, has_masks):
    mask_of, holds = MASKS[kind]

    def write():
        function = Function(module := Module(), "kernel", 4)
        source, whole, target, length = function.parameters
        offsets = 0 if stride == 1 else function.lane_numbers(lanes) * (stride * dtype.itemsize)
        mask = mask_of(function, length, lanes)
        function.store(whole, vector := function.load(source + offsets, dtype, lanes, mask))
        function.store(target + offsets, vector, mask)
        function.finish()
        return module

    key = ("masked copy", dtype, lanes, stride, kind)
    code = compile_once(key, current_target()._replace(has_masks=has_masks), write)
    kernel = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 4)(code.address())
    for length in range(-2, lanes + 3):
        # Both arrays end with the last lane of the mask, where a forbidden page begins.
        (chosen,) = np.nonzero(holds(np.arange(lanes), length))
        size = int(chosen[-1]) * stride + 1 if len(chosen) else 0
        source, target = (guarded_bytes(size * dtype.itemsize, at_end=True).view(dtype) for _ in range(2))
        source[:], target[:], whole = np.arange(1, size + 1), 0, np.ones(lanes, dtype)
        kernel(source.ctypes.data, whole.ctypes.data, target.ctypes.data, length)
        expected_whole, expected_target = np.zeros_like(whole), np.zeros_like(target)
        expected_whole[chosen] = expected_target[chosen * stride] = source[chosen * stride]
        np.testing.assert_array_equal(whole, expected_whole)
        np.testing.assert_array_equal(target, expected_target)

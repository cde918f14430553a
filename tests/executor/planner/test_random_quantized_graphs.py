"""Seeded random programs of float ops between `quantize` and `dequantize`, against NumPy's literal result.

The scales are powers of two and the tensors small, so the literal float arithmetic is exact, in any order.
"""

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.graph.builder import apply, full, literal
from oarlock.nn import functional
from support.op_table.windows import conv2d, max_pool2d

SEEDS = 12


class RandomProgram:
    """Each tensor is a pair of a variable and its value. All are batches of images."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        shape = self.random.integers([1, 1, 3, 3], [3, 20, 9, 9])
        self.feed = {"x": self.random.integers(-400, 400, shape).astype("float32") / 64}
        declared = [
            None if self.random.random() < 0.5 and axis != 1 else int(size) for axis, size in enumerate(shape)
        ]
        self.tensors = [self.rounded(static.data("x", declared), self.feed["x"])]
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        for _ in range(9):
            variable, value = self.choose(steps)(*self.choose(self.tensors[-3:]))
            # What is only moved is exact without another rounding.
            is_kept = np.isin(value, np.concatenate([each.ravel() for _, each in self.tensors])).all()
            keeps = is_kept and self.random.random() < 0.5
            self.tensors.append((variable, value) if keeps else self.rounded(variable, value))

    def choose(self, options):
        return options[self.random.integers(len(options))]

    def rounded(self, variable, value):
        dtype = np.dtype(self.choose(["uint8", "int8"]))
        limits, scale = np.iinfo(dtype), self.choose([1 / 16, 1 / 8])
        zero = self.choose([0, limits.min + 100])
        settings = full((), scale, np.dtype("float32")), full((), zero, dtype)
        steps = np.clip(np.rint(value / scale) + zero, limits.min, limits.max)
        return apply("dequantize", apply("quantize", variable, *settings), *settings), (steps - zero) * scale

    def weight(self, shape, axis):
        dtype, along = (
            self.choose(["uint8", "int8"]),
            [size if at == axis else 1 for at, size in enumerate(shape)],
        )
        steps = self.random.integers(100, 120, shape).astype(dtype)
        scale = 2.0 ** self.random.integers(-6, -4, self.choose([(), along]))
        zero = self.random.integers(108, 112, self.choose([(), along])).astype(dtype)
        given = (literal(np.asarray(each)) for each in (steps, np.float32(scale), zero))
        return apply("dequantize", *given), (steps.astype(int) - zero) * scale

    def step_convolve(self, x, value):
        channels, size = value.shape[1], self.choose([1, 3])
        groups, outputs = self.choose([(1, int(self.random.integers(1, 20))), (channels, channels)])
        w, weights = self.weight((outputs, channels // groups, size, size), 0)
        options = {"padding": size // 2, "groups": groups}
        return functional.conv2d(x, w, **options), conv2d(value, weights, **options)

    def step_multiply_channels(self, x, value):
        w, weights = self.weight((int(self.random.integers(1, 20)), value.shape[1]), 0)
        product = oarlock.matmul(x.transpose([0, 2, 3, 1]), w, transpose_y=True)
        return product.transpose([0, 3, 1, 2]), np.einsum("nchw,oc->nohw", value, weights)

    def step_pool(self, x, value):
        options = {"kernel_size": 3, "stride": self.choose([1, 2]), "padding": 1}
        return functional.max_pool2d(x, **options), max_pool2d(value, **options)

    def step_transpose(self, x, value):
        return x.transpose([0, 1, 3, 2]), value.transpose(0, 1, 3, 2)

    def step_slice(self, x, value):
        return x[:, ::-2], value[:, ::-2]

    def step_gather(self, x, value):
        index = self.random.integers(value.shape[1], size=5)
        return oarlock.gather(x, literal(index), 1), value[:, index]

    def step_pad(self, x, value):
        return functional.pad(x, [1, 0, 0, 2], value=0.5), np.pad(
            value, [(0, 0), (0, 0), (0, 2), (1, 0)], constant_values=0.5
        )

    def step_add(self, x, value):
        y, other = self.choose([each for each in self.tensors if each[1].shape == value.shape])
        return functional.relu(x + y), np.maximum(value + other, 0)

    def step_concat(self, x, value):
        y, other = self.choose([each for each in self.tensors if each[1].shape == value.shape])
        return oarlock.concat([x, y], 1), np.concatenate([value, other], 1)

    def step_square(self, x, value):
        y, other = self.rounded(abs(x) - 1, abs(value) - 1)
        return x * y, value * other

    def step_subtract_sum(self, x, value):
        return x - x.sum([2, 3], keepdim=True) / 16, value - value.sum((2, 3), keepdims=True) / 16

    def step_overwrite(self, x, value):
        changed = value.copy()
        changed[:, 0] = value[:, -1]
        return static.setitem(x, (slice(None), 0), x[:, -1]), changed

    def step_branch(self, x, value):
        is_positive = value.sum() > 0
        return static.nn.cond(x.sum() > 0, lambda: x, lambda: -x), value if is_positive else -value


@pytest.mark.rotated
@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_quantized_program_gives_its_literal_result(executor, seed):
    program = RandomProgram(seed)
    variables, values = zip(*program.tensors[-3:], strict=True)
    for result, value in zip(
        executor.run(feed=program.feed, fetch_list=list(variables)), values, strict=True
    ):
        np.testing.assert_array_equal(result, value.astype("float32"), strict=True)

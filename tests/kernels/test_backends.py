"""The back-end interface: what each back end answers about calls, and adding a device from outside."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.graph.dtypes import BFLOAT16, FLOAT32, FLOAT64, INT8, INT32
from oarlock.graph.ir.calls import Attention, Conv, ConvDirection, Matmul
from oarlock.graph.ir.views import Buffer
from oarlock.graph.places import HOST, Place
from oarlock.graph.sizes import SizeValues, unknown_size
from oarlock.kernels import backend as backends, registry
from oarlock.kernels.backend import Backend, backend_of, register_backend
from oarlock.kernels.simulated.context import SimulatedContext
from oarlock.nn import functional
from support.op_table import windows

GPU = oarlock.CUDAPlace(0)


def dense(*shape, dtype=FLOAT32):
    return Buffer(shape, dtype).whole()


def matmul(operands=FLOAT32, accumulator=FLOAT32, result=FLOAT32, rows=4):
    left, right = dense(rows, 6, dtype=operands), dense(6, 5, dtype=operands)
    return Matmul(result=Buffer((rows, 5), result), accumulator=accumulator, left=left, right=right)


def conv(dtype=FLOAT32):
    return Conv(
        result=Buffer((2, 6, 6, 5), dtype),
        accumulator=dtype,
        direction=ConvDirection.FORWARD,
        first=dense(2, 8, 8, 4, dtype=dtype),
        second=dense(5, 3, 3, 4, dtype=dtype),
        strides=(1, 1),
        paddings=(0, 0),
        dilations=(1, 1),
        groups=1,
    )


def attention(head_size):
    return Attention(
        result=Buffer((2, 3, 4), FLOAT32),
        accumulator=FLOAT32,
        query=dense(2, 3, head_size),
        key=dense(2, 7, head_size),
        value=dense(2, 7, 4),
        mask=None,
        visible=None,
        scale=1,
        divisor=1,
        fill=0,
    )


@pytest.mark.parametrize(
    ("call", "on_cpu", "on_gpu"),
    [
        (matmul(), True, True),
        (matmul(rows=unknown_size() - 1), True, True),
        (matmul(INT32, INT32, INT32), True, False),
        (matmul(BFLOAT16, FLOAT32, BFLOAT16), False, True),
        (matmul(BFLOAT16, FLOAT32, FLOAT32), False, True),
        (matmul(INT8, INT32, INT32), False, False),
        (matmul(accumulator=FLOAT64), False, False),
        (replace(matmul(), left=dense(6, 4).take_axes([1, 0])), True, True),
        (replace(matmul(), left=dense(4, 12).sliced(1, 0, 6, 2)), True, False),
        (replace(matmul(), left=dense(2, 2, 6), row_axes=2), True, False),
        (conv(), False, True),
        (conv(FLOAT64), False, False),
        (attention(512), True, False),
        (attention(513), False, False),
        (attention(unknown_size()), False, False),
    ],
)
def test_support_depends_on_dtypes_strides_and_sizes(call, on_cpu, on_gpu):
    assert (backend_of(HOST).supports(call), backend_of(GPU).supports(call)) == (on_cpu, on_gpu)


def test_a_call_counts_its_multiply_adds():
    forward = conv()
    image, filter, output = forward.first, forward.second, forward.result.whole()
    gradients = [
        replace(forward, direction=ConvDirection.INPUT_GRAD, first=output, result=image.buffer),
        replace(forward, direction=ConvDirection.FILTER_GRAD, second=output, result=filter.buffer),
    ]
    counts = [call.multiply_adds() for call in (matmul(), attention(8), forward, *gradients)]
    assert counts == [4 * 6 * 5, 2 * 3 * 7 * (8 + 4), *[2 * 6 * 6 * 5 * 3 * 3 * 4] * 3]


@pytest.mark.parametrize("place", [HOST, GPU, oarlock.SimulatedPlace(0)], ids=str)
def test_cost_follows_the_sizes_of_a_run(place):
    rows = unknown_size()
    call = matmul(rows=rows)
    small, large = (
        SizeValues({rows.symbol: count})(backend_of(place).cost(call)) for count in (10**6, 10**8)
    )
    assert small > 0 and large == pytest.approx(100 * small, rel=1e-4)


def test_the_packed_size_holds_whole_panels_of_every_target(cpu_target):
    from oarlock.kernels.cpu.codegen.target import current_target
    from oarlock.kernels.cpu.library.matmul.tiles import tiles_for

    for columns in range(1, 200):
        call = replace(matmul(), right=dense(6, columns))
        panel = tiles_for(current_target(), FLOAT32, columns)[0].columns
        assert backend_of(HOST).packed_size(call) >= 6 * -(-columns // panel) * panel


PLANNING = """
import sys
import oarlock
from oarlock import nn, static

result = nn.Linear(8, 2)(nn.Conv2D(3, 4, 1)(static.data("x", [None, 3, 8, 8])))
for place in ("cpu", "gpu", "simulated"):
    assert "conv2d" in str(static.plan(static.default_main_program(), place, [result]))
assert not {"llvmlite", "cupy"} & set(sys.modules)
"""


def test_planning_loads_neither_llvm_nor_cupy():
    subprocess.run([sys.executable, "-c", PLANNING], check=True)


class ToyPlace(Place):
    backend = "toy"


class ToyBackend(Backend):
    """Has the simulated device's memory and compiler, and supports the calls that `accepts` lets through."""

    name = ToyPlace.backend

    def __init__(self, accepts):
        self._accepts = accepts

    def supports(self, call):
        return self._accepts(call)

    def cost(self, call):
        return call.multiply_adds()

    def create_context(self, place):
        return SimulatedContext(place)


@pytest.fixture
def scratch_registries(monkeypatch):
    """Forgets the back ends that a test registers."""
    monkeypatch.setattr(
        backends,
        "_backends",
        {each.backend: backend_of(each) for each in (HOST, GPU, oarlock.SimulatedPlace(0))},
    )
    monkeypatch.setattr(registry, "_backend_names", list(registry._backend_names))
    monkeypatch.setattr(registry, "_kernels", {op: dict(each) for op, each in registry._kernels.items()})
    yield
    oarlock.DeviceContextPool.instance().pop(ToyPlace(), None)


def plain_matmul(call):
    return (
        isinstance(call, Matmul)
        and call.left.rank == call.right.rank
        and all(each.is_contiguous for each in call.operands)
    )


@pytest.mark.parametrize(
    ("accepts", "calls"), [(lambda call: False, set()), (plain_matmul, {Matmul})], ids=["none", "plain"]
)
def test_a_new_device_runs_every_op_with_the_calls_that_it_supports(scratch_registries, mode, accepts, calls):
    register_backend(ToyBackend(accepts))
    generator = np.random.default_rng(0)
    image, filter, weight = (generator.normal(size=shape) for shape in [(2, 3, 5, 6), (4, 3, 3, 2), (7, 3)])
    x = static.data("x", [None, 3, 5, 6], "float64")
    x.stop_gradient = False
    result = oarlock.tanh(functional.conv2d(x, filter, stride=2, padding=[1, 0]) @ oarlock.assign(weight).T)
    fetches = [result, *static.gradients([result], [x])]

    def expected(image):
        return np.tanh(windows.conv2d(image, filter, stride=2, padding=[1, 0]) @ weight.T)

    value, slopes = static.Executor(ToyPlace(), mode=mode).run(feed={"x": image}, fetch_list=fetches)
    np.testing.assert_allclose(value, expected(image), atol=1e-12)
    direction = generator.normal(size=image.shape)
    change = (expected(image + 1e-6 * direction) - expected(image - 1e-6 * direction)).sum() / 2e-6
    np.testing.assert_allclose((slopes * direction).sum(), change, rtol=1e-6)

    (segment,) = static.plan(static.default_main_program(), ToyPlace(), fetches, strict=True).segments
    lowered = segment.general()
    kernels = [*lowered.main.kernels, *(lowered.prepacking.kernels if lowered.prepacking else ())]
    made = [kernel.call for kernel in kernels if kernel.call]
    assert set(map(type, made)) == calls and all(map(accepts, made))
    assert not any(kernel.call and kernel.nest for kernel in kernels)


def test_a_name_is_registered_once_and_before_its_place_is_used(scratch_registries):
    with pytest.raises(ValueError, match=r"ToyPlace\(0\) needs a back end named 'toy'"):
        oarlock.DeviceContextPool.instance().get(ToyPlace())
    register_backend(toy := ToyBackend(plain_matmul))
    assert backend_of(ToyPlace()) is toy
    with pytest.raises(ValueError, match="already a back end named 'toy'"):
        register_backend(ToyBackend(plain_matmul))

"""The kernels for 8-bit and bfloat16 operands, bit for bit against NumPy, with guard pages.

They run for each target that this machine has, and in their portable form for every other.
"""

import contextlib
import functools
import itertools
import os
import re

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.graph.dtypes import BFLOAT16, FLOAT32, INT32
from oarlock.graph.ir.calls import example_matmul
from oarlock.graph.places import HOST
from oarlock.kernels.backend import backend_of
from oarlock.kernels.cpu.codegen.target import WITH_DOT_PRODUCTS, DotProduct, runnable_targets, using_target
from oarlock.kernels.cpu.library.matmul.binding import MatmulKernel
from oarlock.kernels.cpu.library.matmul.steps import step_for
from oarlock.kernels.cpu.library.matmul.tiles import UNROLLED, tiles_for, write_tiles
from support.cross_compiling import assembly, basic_blocks
from support.guarded_memory import guard_pages
from support.op_table import matmul
from support.op_table.integer_matmuls import (
    call_integer_conv2d,
    call_integer_matmul,
    integer_conv2d,
    integer_matmul,
)

SIGNS = list(itertools.product(("uint8", "int8"), repeat=2))
PORTABLE = [f"portable_{name}" for name in ("avx512", "avx512_bf16", "avx_vnni", "neon_dot")]
TARGETS = [*runnable_targets(), *PORTABLE]


@pytest.fixture(params=TARGETS)
def target(request, thread_setting):
    oarlock.set_num_threads(3)
    with using_target(request.param), guard_pages() if os.name == "posix" else contextlib.nullcontext():
        yield request.param


def dealt_signs(target):
    """Endless pairs of dtypes, in another order for each target. To compile each case for all is too slow."""
    return itertools.islice(itertools.cycle(SIGNS), TARGETS.index(target) + 1, None)


def any_bytes(shape, dtype, seed=0):
    """Half of them are the lowest or the highest number, whose sums saturate 16 bits."""
    generator, limits = np.random.default_rng(seed), np.iinfo(dtype)
    extremes = generator.choice([limits.min, limits.max], shape)
    others = generator.integers(limits.min, limits.max, shape, endpoint=True)
    return np.where(generator.random(shape) < 0.5, extremes, others).astype(dtype)


def run(build, feeds, weights=(), known=True):
    """Yields `build` of each list of `feeds`. The arguments whose numbers are in `weights` are state."""
    scope, names, arguments = static.Scope(), {}, []
    with static.program_guard(program := static.Program(), static.Program()):
        for number, array in enumerate(feeds[0]):
            if array is None:
                arguments.append(None)
            elif number in weights:
                arguments.append(static.create_global_var(array.shape, 0, array.dtype.name, persistable=True))
                scope.var(arguments[-1].name).get_tensor().set(array, HOST)
            else:
                shape = array.shape if known else [None] * array.ndim
                arguments.append(static.data(names.setdefault(number, f"x{number}"), shape, array.dtype.name))
        result = build(*arguments)
    for arrays in feeds:
        feed = {name: arrays[number] for number, name in names.items()}
        yield static.Executor("cpu").run(program, feed, [result], scope=scope)[0]
    for number in weights:  # A weight that was packed is given back as it was.
        if (array := feeds[0][number]) is not None:
            assert np.array(scope.find_var(arguments[number].name).get_tensor()).tobytes() == array.tobytes()


def check(build, reference, feeds, weights=(), known=True):
    for arrays, result in zip(feeds, run(build, feeds, weights, known), strict=True):
        shapes = [each.shape for each in arrays if each is not None]
        np.testing.assert_array_equal(result, reference(*arrays), str(shapes), strict=True)


def operands(rows, depth, columns, signs):
    shapes = ((rows, depth), (depth, columns), (), (columns,))
    return [
        any_bytes(shape, dtype, seed)
        for seed, (shape, dtype) in enumerate(zip(shapes, signs * 2, strict=True))
    ]


@pytest.mark.parametrize("signs", SIGNS, ids="-".join)
@pytest.mark.arm(on_each=True)
def test_odd_sizes(target, signs):
    small = [(1, 1, 65), (1, 7, 1), (5, 2, 33), (6, 3, 15), (6, 4, 65), (13, 7, 33), (3, 0, 5), (0, 4, 4)]
    feeds = [operands(*each, signs) for each in [*small, (7, 2051, 19), (101, 132, 259)]]
    check(call_integer_matmul, integer_matmul, feeds, known=False)


@pytest.mark.arm(on_each=True)
def test_weights_with_few_rows_and_many(target):
    for depth, columns, signs in ((2060, 147, ("uint8", "int8")), (33, 24, next(dealt_signs(target)))):
        feeds = [operands(rows, depth, columns, signs) for rows in (1, 2, 3, 4, 37)]
        check(call_integer_matmul, integer_matmul, feeds, weights=(1, 3), known=False)


@pytest.mark.arm(on_each=True)
def test_the_largest_sums_do_not_saturate_and_wrap_as_int32_does(target):
    for left, right, depth in ((255, -128, 1024), (255, 127, 1024), (255, -128, 70_000)):
        x, y = np.full((7, depth), left, np.uint8), np.full((depth, 3), right, np.int8)
        check(call_integer_matmul, integer_matmul, [[x, y]], weights=(1,))
    zeros = [np.array(0, np.uint8), np.array(127, np.int8)]
    check(call_integer_matmul, integer_matmul, [[x, y, *zeros]], weights=(1,))


@pytest.mark.arm(on_each=True)
def test_transposed_strided_and_batched_operands(target):
    def views(multiply):
        return lambda x, y, z: multiply(x.T[::2], y.T) + multiply(x.T[1::2], z[::-1, ::2])

    arrays = [any_bytes((44, 14), "uint8"), any_bytes((21, 44), "int8"), any_bytes((44, 42), "int8")]
    for weights in ((), (1, 2)):
        check(views(call_integer_matmul), views(integer_matmul), [arrays], weights)
    shapes = ((2, 1, 7, 10), (3, 10, 19), (2, 1, 7, 1), (3, 1, 19))
    check(call_integer_matmul, integer_matmul, [[any_bytes(each, "int8") for each in shapes]])


@pytest.mark.arm(on_each=True)
def test_an_epilogue_requantizes(target):
    def ours(*arguments):
        return oarlock.clip(call_integer_matmul(*arguments) // 4096 + 100, 0, 255).astype("uint8")

    def theirs(*arguments):
        return np.clip(integer_matmul(*arguments) // 4096 + 100, 0, 255).astype("uint8")

    for depth, columns in ((64, 300), (2100, 70)):
        feeds = [operands(rows, depth, columns, ("uint8", "int8")) for rows in (1, 5, 211)]
        check(ours, theirs, feeds, weights=(1, 3), known=False)


CONVOLUTIONS = [
    ((2, 3, 11, 9), (10, 3, 5, 3), {"stride": (2, 1), "padding": (2, 1, 0, 3)}),
    ((1, 24, 9, 8), (35, 24, 3, 3), {"padding": (1, 1, 1, 1)}),
    ((2, 8, 5, 7), (17, 8, 1, 1), {"stride": (2, 2)}),
    ((1, 10, 7, 6), (6, 5, 2, 2), {"groups": 2, "dilation": (2, 3), "padding": "SAME"}),
    ((2, 19, 9, 23), (19, 1, 3, 3), {"groups": 19, "padding": (1, 1, 2, 0), "stride": (1, 2)}),
    # These two are too deep to be widened to int16 on any target.
    ((1, 3, 9, 10), (9, 3, 7, 7), {"stride": (2, 2), "padding": (3, 3, 3, 3)}),
    ((1, 70, 4, 5), (6, 35, 2, 2), {"groups": 2, "dilation": (2, 3), "padding": "SAME"}),
    # This window has too many terms for float32.
    ((1, 2, 17, 18), (2, 1, 17, 17), {"groups": 2}),
]


@pytest.mark.arm(on_each=True)
def test_convolutions(target):
    for (image, filter, attributes), signs in zip(CONVOLUTIONS, dealt_signs(target), strict=False):
        shapes = zip((image, filter, (), filter[:1]), signs * 2, strict=True)
        arrays = [any_bytes(shape, dtype, seed) for seed, (shape, dtype) in enumerate(shapes)]
        if signs == ("int8", "int8"):
            arrays[2:] = None, None
        check(
            lambda *arguments, attributes=attributes: call_integer_conv2d(*arguments, **attributes),
            lambda *arguments, attributes=attributes: integer_conv2d(*arguments, **attributes),
            [arrays],
            weights=(1, 3),
        )


@pytest.mark.arm(on_each=True)
def test_depthwise_sums_are_exact_up_to_the_largest_window(target):
    for height, width in ((3, 86), (7, 37)):
        image, filter = (
            np.full((1, 2, height, width), 255, np.uint8),
            np.full((2, 1, height, width), 255, np.uint8),
        )
        (result,) = run(lambda x, y: call_integer_conv2d(x, y, groups=2), [[image, filter]])
        assert result.ravel().tolist() == [255 * 255 * height * width] * 2


def test_weights_on_both_sides_of_what_pmaddubsw_can_take(target):
    """Each pair of weights meets the largest activations, among many weights that are small."""
    pairs = np.array(list(itertools.product([-128, -127, -65, -64, -1, 0, 1, 2, 64, 65, 127], repeat=2)))
    generator, weights = np.random.default_rng(0), np.ones((1100, 2, 41), np.int8)
    for pair in np.tile(pairs, (9, 1)):
        weights[generator.integers(1100), :, generator.integers(41)] = pair
    for rows in (2, 9):
        x = generator.integers(254, 256, (rows, 2200)).astype(np.uint8)
        check(call_integer_matmul, integer_matmul, [[x, weights.reshape(2200, 41)]], weights=(1,))


def test_small_weights_on_both_sides_of_what_two_steps_can_take(target):
    """No pair of these saturates, apart from those that are planted, but four together may overflow."""
    generator = np.random.default_rng(0)
    for depth in (8, 44, 2200):
        weights = generator.choice([-64, -63, -1, 0, 0, 1, 63, 64], (depth, 41)).astype(np.int8)
        weights[:8, 0], weights[-8:, 40] = 127, -128
        x = np.where(generator.random((9, depth)) < 0.9, 255, 254).astype(np.uint8)
        check(call_integer_matmul, integer_matmul, [[x, weights]], weights=(1,))


on_bfloat16 = pytest.mark.parametrize("target", ["portable_avx512_bf16", TARGETS[0]], indirect=True)


@pytest.fixture
def bfloat16_target(target):
    if not backend_of(HOST).supports(example_matmul(BFLOAT16)):
        pytest.skip("this processor has no bfloat16 instructions")


def small_halves(*shapes):
    """Their sums are exact in float32, so only the result is rounded."""
    return [
        np.random.default_rng(seed).integers(-9, 10, shape).astype(BFLOAT16)
        for seed, shape in enumerate(shapes)
    ]


@pytest.fixture
def multiplied(monkeypatch):
    """The dtypes of the left operands of the matmuls that are compiled."""
    seen, compile_matmul = set(), MatmulKernel.__init__

    def spy(kernel, call, *others):
        seen.add(call.left.dtype)
        compile_matmul(kernel, call, *others)

    monkeypatch.setattr(MatmulKernel, "__init__", spy)
    return seen


@on_bfloat16
@pytest.mark.parametrize("transposes", list(itertools.product([False, True], repeat=2)), ids=str)
def test_bfloat16_matmuls(bfloat16_target, multiplied, transposes):
    def operands(rows, depth, columns):
        shapes = zip([(rows, depth), (depth, columns)], transposes, strict=True)
        return small_halves(*(shape[::-1] if is_transposed else shape for shape, is_transposed in shapes))

    def ours(x, y):
        return oarlock.matmul(x, y, *transposes)

    def theirs(x, y):
        return matmul(x.astype(np.float64), y.astype(np.float64), *transposes).astype(BFLOAT16)

    sizes = [(1, 1, 65), (1, 9, 3), (7, 2, 3), (7, 9, 65), (16, 1, 3), (16, 2, 65), (5, 0, 3)]
    check(ours, theirs, [operands(*each) for each in sizes], known=False)
    for each, weights in itertools.product([(2, 1030, 70), (109, 2054, 333), (263, 200, 777)], [(), (1,)]):
        check(ours, theirs, [operands(*each)], weights)
    assert multiplied == {BFLOAT16}


@on_bfloat16
def test_bfloat16_convolutions_and_their_gradients(bfloat16_target, multiplied):
    for image, filter, attributes in [*CONVOLUTIONS[:5], ((2, 32, 4, 7), (5, 32, 3, 3), {"stride": 2})]:

        def with_gradients(x, weight, attributes=attributes):
            x.stop_gradient = weight.stop_gradient = False
            result = oarlock.nn.functional.conv2d(x, weight, **attributes)
            slopes = (oarlock.arange(result.numel()) % 7 - 3).reshape(result.shape).astype(x.dtype)
            found = static.gradients([result], [x, weight], [slopes])
            return oarlock.concat([each.flatten() for each in (result, *found)])

        arrays = small_halves(image, filter)
        with static.program_guard(program := static.Program(), static.Program()):
            exact = with_gradients(static.data("x", image, "float64"), static.data("y", filter, "float64"))
        feed = {name: each.astype(np.float64) for name, each in zip("xy", arrays, strict=True)}
        (expected,) = static.Executor("cpu", mode="reference").run(program, feed, [exact])
        check(with_gradients, lambda *_, expected=expected: expected.astype(BFLOAT16), [arrays])
    assert multiplied == {BFLOAT16}


INSTRUCTIONS = {
    DotProduct.PMADDWD: "vpmaddwd",
    DotProduct.PMADDUBSW: "vpmaddubsw",
    DotProduct.VPDPBUSD: "vpdpbusd",
    DotProduct.SDOT: "[su]dot",
    DotProduct.SMLAL: "smlal",
    DotProduct.VDPBF16PS: "vdpbf16ps",
}


@pytest.mark.parametrize("real", WITH_DOT_PRODUCTS, ids=lambda each: each.name)
def test_each_real_target_gets_its_instruction_for_every_sum_of_a_tile(real):
    for instruction in real.dot_products:
        for (left, right), columns in itertools.product(instruction.value, (24, 256)):
            step = step_for(real, left, right, FLOAT32 if left == BFLOAT16 else INT32)
            tile, _ = tiles_for(real, step, columns)
            register = {16: r"v\d+\.4s", 32: "%ymm", 64: "%zmm"}[4 * tile.lanes]
            text = assembly(functools.partial(write_tiles, tile), real)
            found = re.findall(rf"\s{INSTRUCTIONS[instruction]}\s.*{register}", text)
            assert len(found) >= tile.rows * tile.vectors * (UNROLLED + 1)


@pytest.mark.parametrize(("name", "columns"), [("avx2", 24), ("avx2", 256), ("avx512", 256)])
def test_the_loop_of_a_float32_tile_keeps_its_vectors_in_registers(name, columns):
    """Small changes to that loop have made LLVM spill, which no result shows."""
    (real,) = (each for each in WITH_DOT_PRODUCTS if each.name == name)
    tile, _ = tiles_for(real, FLOAT32, columns)
    blocks = map("\n".join, basic_blocks(assembly(lambda: write_tiles(tile), real)))
    loop = max(blocks, key=lambda block: block.count("vfmadd"))
    assert loop.count("vfmadd") == tile.rows * tile.vectors * UNROLLED
    assert not re.findall(r"%[yz]mm\d+, \w*\(%r[sb]p\)", loop)

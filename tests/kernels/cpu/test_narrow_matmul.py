"""Weights that stay narrow in memory and are widened inside the matmul, against NumPy in float64."""

import os
import tracemalloc
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.graph.builder import apply
from oarlock.graph.dtypes import FLOAT16, UINT8
from oarlock.kernels.cpu.codegen.target import WITH_DOT_PRODUCTS, using_target
from oarlock.kernels.cpu.library.narrow_matmul.binding import NarrowMatmulKernel
from oarlock.kernels.cpu.library.narrow_matmul.direct import write_direct
from oarlock.kernels.cpu.library.narrow_matmul.panels import Encoding
from oarlock.kernels.cpu.runtime.workers import ARENA_HEADER
from support.cross_compiling import assembly
from support.guarded_memory import SHAPES, guard_pages, vectors_like
from support.op_table.narrow_tensors import dequantize_blocks, fake_quantize_blocks
from support.small_programs import tensor


class Form(NamedTuple):
    """How a [depth, columns] weight is stored. Unless it `is_transposed`, its rows are adjacent in memory."""

    depth: int
    columns: int
    bits: int = 4
    block_size: int = 32
    is_signed: bool = False
    zeros: str | None = None
    is_transposed: bool = True
    scales: str = "float32"
    spare_bytes: int = 0

    def __str__(self):
        return "-".join(map(str, self))


FORMS = [
    Form(64, 48),
    Form(600, 37, block_size=128, zeros="integer", spare_bytes=20),
    Form(77, 19, block_size=16, zeros="float"),
    Form(45, 35, block_size=5, is_signed=True, zeros="integer", is_transposed=False),
    Form(96, 8, block_size=0, is_signed=True, is_transposed=False, scales="float16"),
    Form(100, 21, bits=2, block_size=16, zeros="integer"),
    Form(70, 33, bits=8, block_size=16, zeros="integer", spare_bytes=10),
    Form(31, 90, bits=8, block_size=3, is_signed=True, is_transposed=False, scales="bfloat16"),
    Form(4200, 17, bits=8, block_size=0),
]
ROUNDED_FORMS = [
    Form(64, 48),
    Form(576, 37, block_size=128, zeros="integer", spare_bytes=32),
    Form(48, 19, block_size=16, is_signed=True, zeros="float", is_transposed=False),
    Form(64, 21, bits=2, block_size=0),
]
# One row, a group with a repeated row, a group and lone rows, and what needs tiles and several row blocks.
ROWS = (1, 3, 6, 0, 17, 53)


def weight(name, array):
    variable = static.create_global_var(array.shape, 0, array.dtype.name, persistable=True, name=name)
    static.global_scope().var(name).get_tensor().set(array, "cpu")
    return variable


def as_bytes(numbers, bits, spare_bytes):
    digits = numbers[..., None] >> np.arange(bits) & 1
    packed = np.packbits(digits.reshape(len(numbers), -1).astype(bool), -1, bitorder="little")
    return np.pad(packed, [(0, 0), (0, spare_bytes)], constant_values=255)


def narrow_weight(form, numbers=None, scales=None):
    """The dequantized [depth, columns] variable, its values in float64, and the arrays that the scope got."""
    random, half = np.random.default_rng(form.depth), 2 ** (form.bits - 1)
    low, blocks = -half if form.is_signed else 0, -(-form.depth // (form.block_size or form.depth))
    if numbers is None:
        numbers = random.integers(low, low + 2 * half, (form.depth, form.columns))
    if scales is None:
        scales = random.choice([-2, 0.25, 0.5, 1], (blocks, form.columns))
    zeros = random.integers(low, low + 2 * half, scales.shape)
    arrays = {"values": numbers, "scales": scales.astype(form.scales)}
    if form.zeros == "float":
        arrays["zeros"] = (zeros / 2).astype(form.scales)
    elif form.zeros:
        arrays["zeros"] = zeros.astype("int8" if form.is_signed else "uint8")
    blocking = {"block_size": form.block_size, "offset": 0 if form.zeros or form.is_signed else half}
    expected = dequantize_blocks(*(each.astype("float64") for each in arrays.values()), **blocking)
    if form.is_transposed:
        arrays = {name: each.T.copy() for name, each in arrays.items()}
    count = arrays["values"].shape[1]
    arrays["values"] = as_bytes(arrays["values"], form.bits, form.spare_bytes)
    packed, *settings = (weight(*each) for each in arrays.items())
    values = apply("unpack_integers", packed, bits=form.bits, is_signed=form.is_signed, count=count)
    settings = [each.astype("float32") if each.dtype.kind not in "iu" else each for each in settings]
    wide = apply(
        "dequantize_blocks", values, *[*settings, None][:2], axis=int(form.is_transposed), **blocking
    )
    return wide.T if form.is_transposed else wide, expected, arrays


def whole_numbers(*shape):
    """With these and the weights above, every order of summing gives the same result."""
    return np.random.default_rng(shape).integers(-2, 3, shape).astype("float32")


@pytest.fixture
def calls(monkeypatch):
    """The narrow matmuls that are compiled."""
    found, original = [], NarrowMatmulKernel.__init__
    monkeypatch.setattr(
        NarrowMatmulKernel,
        "__init__",
        lambda *given: found.append(given[1]) or original(*given),
    )
    return found


@pytest.fixture(params=list(SHAPES))
def guarded(request, thread_setting):
    """Each target's vectors and tiles, with guard pages, and with work split for three threads."""
    if os.name != "posix":
        pytest.skip("needs mprotect")
    oarlock.set_num_threads(3)
    with vectors_like(request.param), guard_pages():
        yield


def run(result, x, executor=None):
    return (executor or static.Executor("cpu")).run(feed={"x": x}, fetch_list=[result])[0]


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.arm(cases=2)
def test_integer_weights_are_exact_and_are_read_back_as_they_were(guarded, calls, form):
    wide, expected, arrays = narrow_weight(form)
    result, executor = static.data("x", [None, form.depth]) @ wide + 1, static.Executor("cpu")
    for rows in ROWS:
        x = whole_numbers(rows, form.depth)
        np.testing.assert_array_equal(run(result, x, executor), x @ expected + 1)
    assert calls and all(each.values.dtype == UINT8 and each.scales.dtype == form.scales for each in calls)
    for name, array in arrays.items():
        np.testing.assert_array_equal(np.array(tensor(name)), array, strict=True)


def check_rounded_rows(calls, form):
    wide, expected, _ = narrow_weight(form)
    size = min(form.block_size or 32, 32)
    result = apply("fake_quantize_blocks", static.data("x", [2, None, form.depth]), block_size=size) @ wide
    executor = static.Executor("cpu")
    for rows in ROWS:
        x = np.random.default_rng(rows).integers(-4000, 4000, (2, rows, form.depth)).astype("float32") / 1021
        # A largest element of 127 / 32 makes each block's step, and so every sum, exact.
        x[..., ::size] = -127 / 32
        np.testing.assert_array_equal(
            run(result, x, executor), fake_quantize_blocks(x.astype("float64"), block_size=size) @ expected
        )
    assert calls and all(each.left.dtype == "int8" for each in calls)


@pytest.mark.parametrize("form", ROUNDED_FORMS, ids=str)
@pytest.mark.arm(cases=2)
def test_rounded_rows_are_multiplied_as_integers(guarded, calls, form):
    check_rounded_rows(calls, form)


@pytest.mark.parametrize("form", [FORMS[each] for each in (1, 2, 4, 6)], ids=str)
def test_a_transposed_weight_has_its_blocks_along_the_columns(guarded, calls, form):
    """The gradient of the activations multiplies by such a weight."""
    wide, expected, _ = narrow_weight(form)
    result, executor = static.data("x", [None, form.columns]) @ wide.T, static.Executor("cpu")
    for rows in ROWS:
        x = whole_numbers(rows, form.columns)
        np.testing.assert_array_equal(run(result, x, executor), x @ expected.T)
    assert calls and all(each.block_axis == 1 for each in calls)


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.arm(cases=2)
def test_the_largest_integer_products_do_not_overflow(cpu_target, calls, sign):
    wide, expected, _ = narrow_weight(Form(256, 16, block_size=256), np.full((256, 16), 15))
    result = apply("fake_quantize_blocks", static.data("x", [5, 256]), block_size=32) @ wide
    x = np.full((5, 256), sign * 127, "float32")
    np.testing.assert_array_equal(run(result, x), x @ expected)
    assert calls[0].left.dtype == "int8"


@pytest.mark.parametrize("rows", [1, 4, 20])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.arm(cases=2)
def test_every_16_bit_float_is_widened_exactly(cpu_target, calls, dtype, rows):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)[None]
    result = static.data("x", [rows, 1]) @ weight("w", every)
    with np.errstate(invalid="ignore"):
        expected = np.ones((rows, 1)) * every.astype("float64")
    np.testing.assert_array_equal(run(result, np.ones((rows, 1), "float32")), expected)
    assert [each.values.dtype for each in calls] == [dtype]
    np.testing.assert_array_equal(np.array(tensor("w")).view(np.uint16), every.view(np.uint16))


@pytest.mark.parametrize(
    ("dtype", "activations", "is_transposed"),
    [("float16", "float16", False), ("bfloat16", "float32", True), ("int8", "float32", False)],
)
def test_weights_that_are_only_cast(guarded, calls, dtype, activations, is_transposed):
    array = whole_numbers(531, 43)
    stored = weight("w", (array.T.copy() if is_transposed else array).astype(dtype))
    x = static.data("x", [None, 531], activations)
    result = oarlock.matmul(x, stored.astype(activations), transpose_y=is_transposed)
    executor = static.Executor("cpu")
    for rows in ROWS:
        x = whole_numbers(rows, 531)
        np.testing.assert_array_equal(run(result, x.astype(activations), executor), x @ array)
    assert calls and all(each.values.dtype == dtype for each in calls)


@pytest.mark.parametrize("rows", [1, 4, 20])
@pytest.mark.parametrize("bits", [4, 8])
def test_the_kernel_multiplies_by_the_very_weights_that_dequantizing_gives(calls, bits, rows):
    """A scale that was applied to the sums instead would round differently, and overflow here."""
    scales = np.random.default_rng(0).standard_normal((2, 16)) * np.logspace(-42, -3, 16)
    wide, expected, _ = narrow_weight(Form(64, 16, bits, zeros="integer"), scales=scales)
    x = np.eye(64, dtype="float32")[7 : 7 + 2 * rows : 2] * np.float32(2.0**127)
    found = run(static.data("x", [rows, 64]) @ wide, x)
    np.testing.assert_array_equal(found, x.astype("float64") @ expected.astype("float32"))
    assert calls


@pytest.mark.parametrize("rounds", [False, True])
@pytest.mark.cuda_offline
def test_a_row_that_is_not_finite_spoils_only_its_own_results(executor, rounds):
    wide, expected, _ = narrow_weight(Form(64, 16))
    given = static.data("x", [4, 64])
    x = np.zeros((4, 64), "float32")
    x[0, 3], x[1, 40], x[2] = np.nan, np.inf, 127
    found = run(
        (apply("fake_quantize_blocks", given, block_size=32) if rounds else given) @ wide, x, executor
    )
    assert not np.isfinite(found[:2]).any()
    np.testing.assert_array_equal(found[2:], x[2:] @ expected)


@pytest.mark.parametrize("form", [FORMS[1], FORMS[3], FORMS[7]], ids=str)
@pytest.mark.cuda_offline
def test_other_uses_of_a_narrow_weight(executor, form):
    """A strided left operand, the transposed weight, gathers along each axis, and the gradient."""
    wide, expected, _ = narrow_weight(form)
    x = static.data("x", [form.depth, 3])
    x.stop_gradient = False
    product, index = x.T @ wide, np.array([[7, -1], [0, 7]])
    gathered = [apply("gather", wide, oarlock.assign(index), axis=axis) for axis in (0, 1)]
    fetches = [product, *static.gradients([(product * product).sum()], [x]), *gathered]
    fed = np.sign(whole_numbers(form.depth, 3))
    found = executor.run(feed={"x": fed}, fetch_list=fetches)
    np.testing.assert_array_equal(found[0], fed.T @ expected)
    wanted = 2 * expected @ expected.T @ fed
    np.testing.assert_allclose(found[1], wanted, atol=1e-5 * np.abs(wanted).max())
    for axis in (0, 1):
        np.testing.assert_array_equal(found[2 + axis], expected.take(index, axis))


@pytest.mark.cuda_offline
def test_the_gradient_passes_through_rounded_rows(executor):
    wide, expected, _ = narrow_weight(Form(64, 16))
    x = static.data("x", [2, 64])
    x.stop_gradient = False
    (gradient,) = static.gradients([(apply("fake_quantize_blocks", x, block_size=32) @ wide).sum()], [x])
    np.testing.assert_array_equal(run(gradient, whole_numbers(2, 64), executor), [expected.sum(1)] * 2)


def test_blocks_read_the_narrow_form_of_a_weight_from_outside(calls):
    wide, expected, _ = narrow_weight(Form(32, 32))
    x = static.data("x", [2, 32])
    chosen = static.nn.cond(x.sum() < 1000, lambda: x @ wide, lambda: x)
    count = oarlock.zeros([1], "int64")
    _, result = static.nn.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, y @ wide), [count, chosen])
    fed = whole_numbers(2, 32)
    np.testing.assert_allclose(run(result, fed), fed @ expected @ expected @ expected, atol=0.1)
    assert len(calls) == 2 and calls[0].values.buffer is calls[1].values.buffer


def test_a_processor_that_multiplies_bfloat16_still_keeps_the_weight_narrow(calls):
    values, x = np.arange(-64, 64, dtype="int8").reshape(8, 16), whole_numbers(2, 8)
    scales = weight("scales", np.full((1, 16), 0.5, ml_dtypes.bfloat16))
    wide = apply("dequantize_blocks", weight("values", values), scales, None, axis=0, block_size=0, offset=0)
    with using_target("portable_avx512_bf16"):
        found = run(static.data("x", [2, 8], "bfloat16") @ wide, x.astype(ml_dtypes.bfloat16))
    np.testing.assert_array_equal(found, (x @ values / 2).astype(ml_dtypes.bfloat16))
    assert [each.values.dtype for each in calls] == ["int8"]


@pytest.mark.parametrize("padding_idx", [None, 2])
def test_an_embedding_widens_only_its_rows(executor, place, mode, padding_idx):
    table, ids = whole_numbers(4096, 64), np.array([[2, 4095], [0, 7]])
    wide = weight("table", table.astype("float16")).astype("float32")
    result = oarlock.nn.functional.embedding(static.data("x", [2, 2], "int64"), wide, padding_idx)
    np.testing.assert_array_equal(run(result, ids, executor), table[ids] * (ids != padding_idx)[..., None])
    with pytest.raises(IndexError, match="id 4096 is out of range"):
        run(result, ids + 1, executor)
    if mode == "compiled":
        assert static.plan(static.default_main_program(), place, [result]).peak_bytes < 0.6 * table.nbytes


def test_a_new_value_of_a_narrow_weight_is_used():
    wide, expected, arrays = narrow_weight(Form(64, 16))
    result, executor, x = static.data("x", [1, 64]) @ wide, static.Executor("cpu"), whole_numbers(1, 64)
    for _ in range(5):
        run(result, x, executor)
    tensor("scales").set(2 * arrays["scales"], "cpu")
    np.testing.assert_array_equal(run(result, x, executor), 2 * x @ expected)
    tensor("values").set(np.full_like(arrays["values"], 0x88), "cpu")
    np.testing.assert_array_equal(run(result, x, executor), np.zeros((1, 16)))


@pytest.mark.parametrize("use", ["matmul", "gather", "gradient"])
@pytest.mark.parametrize("kind", ["4 bits", "8 bits", "float16"])
def test_a_narrow_weight_is_held_once_and_never_widened_whole(kind, use):
    side, executor = 2048, static.Executor("cpu")
    with static.program_guard(static.Program()):  # The first large run allocates the workers' scratch memory.
        x = static.data("x", [None, 512])
        run(x @ x.T, whole_numbers(512, 512), executor)
    tracemalloc.start()
    try:
        if kind == "float16":
            wide, size = weight("w", np.ones((side, side), "float16")).astype("float32"), 2 * side**2
        else:
            wide, *rest = narrow_weight(Form(side, side, int(kind[0]), is_transposed=False))
            size = sum(each.nbytes for each in rest[1].values())
            del rest
        x = static.data("x", [None, side])
        x.stop_gradient = False
        result = apply("gather", wide, x[:, 0].astype("int64"), axis=0) if use == "gather" else x @ wide
        if use == "gradient":  # It packs the weight a second time, transposed.
            (result,), size = static.gradients([(result * result).sum()], [x]), 2.2 * size
        for rows in (1, 20):
            run(result, whole_numbers(rows, side), executor)
        only_arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        held = sum(each.size for each in tracemalloc.take_snapshot().filter_traces([only_arrays]).traces)
    finally:
        tracemalloc.stop()
    # Each size of arena has a header, with the scratch memory of the calling thread.
    assert held < size + 2 * ARENA_HEADER + 2**19


INSTRUCTIONS = {
    "avx2": ["vpmaddubsw", "vcvtph2ps"],
    "avx512": ["vpmaddubsw", "vcvtph2ps", "zmm"],
    "avx_vnni": ["vpdpbusd", "vcvtph2ps"],
    "avx512_bf16": ["vpdpbusd", "vcvtph2ps", "zmm"],
    "neon": ["fcvtl"],
    "neon_dot": ["sdot", "fcvtl"],
}


@pytest.mark.parametrize("target", WITH_DOT_PRODUCTS, ids=lambda target: target.name)
def test_each_real_target_has_its_instructions(target):
    encoding = Encoding(UINT8, 4, False, 8, 0, 32, FLOAT16, None, 32, False)
    text = assembly(lambda: write_direct(encoding, True, target), target)
    assert [each for each in INSTRUCTIONS[target.name] if each not in text] == []


@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_the_portable_form_of_each_target(calls, name):
    with using_target(f"portable_{name}"):
        check_rounded_rows(calls, ROUNDED_FORMS[1])

"""uint16, uint32 and uint64 where the op table does not reach: values with the top bit set, and promotion."""

import pickle

import numpy as np
import pytest

import oarlock
from oarlock import fluid, static
from oarlock.nn import functional

UINT16 = np.dtype("uint16")
UNSIGNED = (UINT16, oarlock.uint32, oarlock.uint64)
TOP = 2**64 - 1


def spread(dtype, shape=(3, 37)):
    """Over the whole range, so that half would be negative if they were read as signed."""
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def check(executor, feed, pairs):
    results = executor.run(feed=feed, fetch_list=[variable for variable, _ in pairs])
    for number, (result, (_, expected)) in enumerate(zip(results, pairs, strict=True)):
        np.testing.assert_array_equal(result, expected, f"result {number}", strict=True)


def ordered(x, values):
    """Pairs of a result that depends on the order of the elements, and what it should be."""
    index, rising = np.arange(37)[None].repeat(3, 0) % 5, np.sort(values)
    pairs = [
        (oarlock.sort(x), rising),
        (oarlock.argsort(x, descending=True), np.argsort(~values, kind="stable")),
        (oarlock.topk(x, 4)[0], rising[:, :-5:-1]),
        (oarlock.unique(x), np.unique(values)),
        (oarlock.searchsorted(oarlock.sort(x[0]), x), np.searchsorted(rising[0], values)),
        (oarlock.cummax(x, 1)[0], np.maximum.accumulate(values, 1)),
        (oarlock.cummin(x, 0)[0], np.minimum.accumulate(values, 0)),
        (oarlock.clip(x, int(rising[0, 5]), int(rising[0, 30])), values.clip(rising[0, 5], rising[0, 30])),
    ]
    for name, function in {"amax": np.maximum, "amin": np.minimum, "add": np.add, "mul": np.multiply}.items():
        function.at(expected := values.copy(), (np.arange(3)[:, None], index), values)
        pairs.append((oarlock.put_along_axis(x, index, x, 1, name), expected))
    return pairs


@pytest.mark.cuda_offline
@pytest.mark.parametrize("dtype", UNSIGNED, ids=str)
def test_sorts_scans_and_scatters(executor, dtype):
    x, values = static.data("x", [3, 37], dtype), spread(dtype)
    wide = dtype if dtype == oarlock.uint64 else oarlock.int64
    pairs = [
        *ordered(x, values),
        (oarlock.cumsum(x, 1), values.cumsum(1, wide)),
        (oarlock.cumprod(x | 1, 1), (values | 1).cumprod(1, dtype)),
        (oarlock.prod(x | 1, 1), (values | 1).prod(1, dtype)),
    ]
    if dtype != UINT16:
        np.add.at(added := values.copy(), [1, 1, 0], values)
        pairs.append((oarlock.index_add(x, np.array([1, 1, 0]), 0, x), added))
    check(executor, {"x": values}, pairs)


@pytest.mark.cuda_offline
def test_python_numbers_beyond_int64_are_exact(executor):
    x, listed = static.data("x", [3], oarlock.uint64), [1, 2**63 + 1, TOP]
    values = np.array(listed, np.uint64)
    pairs = [
        (x + (TOP - 1), values - 2),
        (x // (2**63 + 2), np.uint64([0, 0, 1])),
        (x == TOP, np.array([False, False, True])),
        (oarlock.full([1], TOP - 2, oarlock.uint64), np.uint64([TOP - 2])),
        (oarlock.to_tensor(listed, oarlock.uint64), values),
        (static.setitem(x, slice(2), [TOP, 2]), np.uint64([TOP, 2, TOP])),
        (oarlock.where(x > 1, x, TOP - 5), np.uint64([TOP - 5, *listed[1:]])),
        (oarlock.take(np.arange(7), x, "wrap"), np.array([each % 7 for each in listed])),
        (oarlock.take(np.arange(7), x, "clip"), np.array([1, 6, 6])),
        (oarlock.clip(np.uint8([3, 200]), max=x[1]), np.uint8([3, 200])),
        (functional.sequence_mask(x, 2), np.array([[1, 0], [1, 1], [1, 1]])),
        (oarlock.randint(TOP, TOP + 1, [1], oarlock.uint64), np.uint64([TOP])),
        (oarlock.arange(TOP - 2, TOP, dtype=oarlock.uint64), np.uint64([TOP - 2, TOP - 1])),
        (oarlock.arange(5, 0, -2, oarlock.uint64), np.uint64([5, 3, 1])),
    ]
    check(executor, {"x": listed}, pairs)
    with pytest.raises(ValueError, match="would change its values"):
        executor.run(feed={"x": [-1, 0, TOP]}, fetch_list=[x])
    with pytest.raises(ValueError, match="does not fit in uint64"):
        x + -1


@pytest.mark.parametrize(
    "read",
    [
        lambda table, index: oarlock.gather(table, index),
        lambda table, index: oarlock.take_along_axis(table, index[:, None], 0),
        lambda table, index: functional.embedding(index, table),
        lambda table, index: functional.cross_entropy(table[:1], index, ignore_index=-1),
    ],
)
def test_a_huge_index_does_not_count_from_the_end(executor, read):
    result = read(oarlock.ones([4, 3]), static.data("index", [1], oarlock.uint64))
    executor.run(feed={"index": [2]}, fetch_list=[result])
    with pytest.raises(IndexError, match="out of range"):
        executor.run(feed={"index": [TOP]}, fetch_list=[result])


def test_promotion_keeps_every_value_or_refuses():
    def added(first, second):
        return (oarlock.ones([2], first) + oarlock.ones([2], second)).dtype

    assert added(UINT16, "int16") == "int32"
    assert added(oarlock.uint32, "int8") == "int64"
    assert added(oarlock.uint64, "uint8") == "uint64"
    assert added(oarlock.uint64, "float16") == "float16"
    with pytest.raises(TypeError, match="no integer dtype holds both uint64 and int8; cast one"):
        added(oarlock.uint64, "int8")


def test_paddles_name_and_bits_for_bfloat16_are_not_taken_for_integers(executor):
    with pytest.raises(TypeError, match=r"ambiguous.*oarlock\.bfloat16.*np\.dtype"):
        static.data("x", [1], "uint16")
    x = static.data("x", [1], "bfloat16")
    with pytest.raises(ValueError, match=r"array\.view\('bfloat16'\)"):
        executor.run(feed={"x": np.uint16([0x3F80])}, fetch_list=[x])


def holding(dtype):
    program = static.Program()
    with static.program_guard(program, static.Program()):
        return program, static.create_global_var([3, 37], 0, dtype, persistable=True, name="held")


@pytest.mark.parametrize("dtype", UNSIGNED, ids=str)
def test_saved_values_come_back(tmp_path, dtype):
    (program, held), values, executor = holding(dtype), spread(dtype), static.Executor("cpu")
    held.set_value(values)
    static.save(program, tmp_path / "run")
    fluid.io.save_persistables(executor, tmp_path / "folder", program)
    fluid.io.save_persistables(executor, tmp_path, program, "all")
    for load in (
        lambda: static.load(program, tmp_path / "run"),
        lambda: fluid.io.load_persistables(executor, tmp_path / "folder", program),
        lambda: fluid.io.load_persistables(executor, tmp_path, program, "all"),
    ):
        held.set_value(np.zeros_like(values))
        load()
        np.testing.assert_array_equal(np.array(held.get_value()), values, strict=True)


def test_a_file_keeps_uint16_and_bfloat16_apart(tmp_path):
    values = spread(UINT16)
    for saved, wanted in ((UINT16, oarlock.bfloat16), (oarlock.bfloat16, UINT16)):
        oarlock.save({"held": values.view(saved)}, path := tmp_path / f"{saved}.pdparams")
        with pytest.raises(ValueError, match="the dtypes differ"):
            static.load(holding(wanted)[0], path)
    # Paddle would take uint16 for bfloat16.
    theirs = pickle.loads((tmp_path / "uint16.pdparams").read_bytes())["held"]
    np.testing.assert_array_equal(theirs, values.astype("int32"), strict=True)


def test_bits_in_a_state_dict_are_taken_for_bfloat16_with_a_warning():
    program, held = holding(oarlock.bfloat16)
    with pytest.warns(UserWarning, match="taken for the bits of bfloat16"):
        static.set_program_state(program, {"held": np.full((3, 37), 0x3F80, np.uint16)})
    assert (np.array(held.get_value()) == 1).all()


def test_paddles_names_for_bfloat16_give_no_integers():
    x = static.data("x", [2])
    with pytest.raises(AttributeError, match="Paddle uses it for bfloat16"):
        x.astype(oarlock.uint16)
    with pytest.raises(TypeError, match="Paddle uses it for bfloat16"):
        x.astype(np.uint16)

"""Ops in Paddle's files follow Paddle's rules. The expected values are those of its predictor."""

import numpy as np
import pytest

import oarlock
from oarlock import static
from oarlock.nn import functional
from support.paddle_writers import json_op, result, write_json, write_pdmodel


@pytest.fixture
def run(executor):
    def run(path, *inputs):
        program, feeds, fetches = static.load_inference_model(path, executor)
        return executor.run(program, dict(zip(feeds, inputs, strict=True)), fetches)[0]

    return run


@pytest.fixture
def run_op(run, tmp_path):
    def run_op(op, inputs, attributes, version=3_003_001):
        """One op of a .pdmodel. Only the sizes of `X` are left open."""
        feeds = {
            slot: (each.dtype.name, [-1] * each.ndim if slot == "X" else each.shape)
            for slot, each in inputs.items()
        }
        ops, declared = (
            [(op, {slot: slot for slot in inputs}, {"Out": "y"}, attributes)],
            {"y": ("int64", [-1])},
        )
        return run(
            write_pdmodel(tmp_path / "m.pdmodel", feeds, {}, ops, ["y"], declared, version), *inputs.values()
        )

    return run_op


def line(length):
    return np.arange(length, dtype="float32").reshape(1, 1, 1, length)


NEAREST = {"interp_method": "nearest", "align_corners": False}
# Each is (size, scale, the result by that float64 scale, the result by the nearest float32).
SCALED = [(720, 0.7, 503, 503), (10, 0.7, 7, 6), (100, 1.05, 105, 104), (50, 2.3, 114, 114)]


@pytest.mark.parametrize(("size", "scale", "by_float64", "by_float32"), SCALED)
def test_a_size_is_multiplied_by_the_stored_scale_in_float64(
    size, scale, by_float64, by_float32, run, run_op, tmp_path
):
    for declared in (size, -1):
        ops = [
            json_op("data", [], [result(1, shape=[1, 1, 1, declared])], name="x"),
            json_op("nearest_interp", [1], [2], scale=[1.0, scale], **NEAREST),
            json_op("fetch", [2], [3], name="y", col=0),
        ]
        assert run(write_json(tmp_path / "m.json", {}, ops), line(size)).shape[-1] == by_float64
    stored = run_op("nearest_interp_v2", {"X": line(size)}, {"scale": [1.0, scale], **NEAREST})
    fed = run_op("nearest_interp_v2", {"X": line(size), "Scale": np.float32([1, scale])}, NEAREST)
    assert stored.shape[-1] == by_float32
    np.testing.assert_array_equal(fed, stored)


@pytest.mark.parametrize(("size", "scale", "by_float64", "by_float32"), SCALED)
def test_our_interpolate_gives_paddles_sizes_too(size, scale, by_float64, by_float32, executor):
    known, unknown = static.data("known", [1, 1, size]), static.data("unknown", [1, 1, None])
    pairs = [(known, scale), (unknown, scale), (unknown, oarlock.to_tensor(scale))]
    fetches = [functional.interpolate(x, scale_factor=factor) for x, factor in pairs]
    results = executor.run(feed={"known": line(size)[0], "unknown": line(size)[0]}, fetch_list=fetches)
    assert [each.shape[-1] for each in results] == [by_float64, by_float64, by_float32]


def test_a_whole_scale_may_take_a_pixel_once_more(run_op):
    resized = run_op("nearest_interp_v2", {"X": line(2)}, {"scale": [1.0, 41.0], **NEAREST})
    assert resized.ravel().tolist() == [0] * 42 + [1] * 40


LOWEST = np.finfo("float32").min
CASES = {
    "cast": ("cast", {"X": np.float32([-1, 300])}, {"out_dtype": 20}, np.uint8([255, 44])),
    "divide": (
        "elementwise_div",
        {"X": np.int64([-(2**63), -7]), "Y": np.int64([2])},
        {},
        np.int64([-(2**62), -3]),
    ),
    "integer power": ("pow", {"X": np.int32([2, 9, -2])}, {"factor": 2.5}, np.int32([4, 81, 4])),
    "scale of bytes": (
        "scale",
        {"X": np.uint8([0, 5, 200])},
        {"scale": 2.5, "bias": 1.5},
        np.uint8([1, 11, 145]),
    ),
    "fed scale": (
        "scale",
        {"X": np.int32([0, 5]), "ScaleTensor": np.float32([2.5])},
        {"bias": 1.5},
        np.int32([1, 11]),
    ),
    "integer mean": ("reduce_mean", {"X": np.int64([[-7, 0], [7, 2]])}, {"dim": [1]}, np.int64([-3, 4])),
    "log softmax": ("log_softmax", {"X": np.float32([0, -30, -100])}, {}, np.float32([0, -30, -64])),
    "max pool": (
        "pool2d",
        {"X": np.float32([[[[-np.inf, -np.inf, 1]]]])},
        {"pooling_type": "max", "ksize": [1, 2]},
        np.float32([[[[LOWEST, 1]]]]),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_an_op(name, run_op):
    *call, expected = CASES[name]
    np.testing.assert_allclose(run_op(*call), expected, rtol=0, atol=1e-6, strict=True)


@pytest.mark.parametrize(("version", "expected"), [(2_006_002, [2, 1, 0]), (3_000_000, [])])
def test_a_backward_slice_to_minus_one_follows_the_version_that_wrote_it(version, expected, run_op):
    bounds = {"axes": [0], "starts": [-1], "ends": [-1], "strides": [-1]}
    assert run_op("strided_slice", {"Input": np.arange(3)}, bounds, version).tolist() == expected


@pytest.mark.parametrize("kind", ["if", "while"])
def test_a_block_fails_only_if_it_runs(kind, run, tmp_path):
    condition = result(4)
    condition["TT"]["D"][0]["#"] = "0.t_bool"
    failing = [
        json_op("full_int_array", [], [result(5, "int64")], value=[5], dtype="int64"),
        json_op("reshape", [1, 5], [6]),
    ]
    if kind == "if":
        blocks = [([], [*failing, json_op("2.yield", [6], [])]), ([], [json_op("2.yield", [1], [])])]
        owner = json_op("if", [4], [7], blocks)
    else:
        owner = json_op("while", [4, 1], [7], [([-1], [*failing, json_op("2.yield", [4, 6], [])])])
    ops = [
        json_op("data", [], [result(1, shape=[2])], name="x"),
        json_op("data", [], [result(2, shape=[])], name="flag"),
        json_op("cast", [2], [condition], dtype="bool"),
        owner,
        json_op("fetch", [7], [8], name="y", col=0),
    ]
    path, x = write_json(tmp_path / "m.json", {}, ops), np.float32([1, 2])
    assert run(path, x, np.float32(0)).tolist() == [1, 2]
    with pytest.raises(IndexError, match=r"cannot reshape \[2\] to \[5\]"):
        run(path, x, np.float32(1))

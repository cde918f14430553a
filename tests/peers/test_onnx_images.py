"""ONNX's movement, window, resizing and sampling ops against ONNX Runtime, with sizes left open.

The standard's own node tests have fixed sizes, and few combinations of attributes.
"""

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from onnx import helper, numpy_helper, parser  # noqa: E402

import oarlock  # noqa: E402
from oarlock import static  # noqa: E402
from oarlock.importing.problems import ModelError, UnsupportedModelError  # noqa: E402
from oarlock.onnx import backend  # noqa: E402

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape, "float32")


def ints(*values):
    return np.array(values, "int64")


def scales(*values):
    return np.array(values, "float32")


def one_node(op, *inputs, fed=1, outputs=1, opset=22, **attributes):
    """(model, feed). The first `fed` inputs are fed and have no declared sizes; the others are stored."""
    names = ["" if array is None else f"in{number}" for number, array in enumerate(inputs)]
    arrays, results = list(zip(names, inputs, strict=True)), [f"out{number}" for number in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, **attributes)],
        op,
        [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(each.dtype), [None] * each.ndim
            )
            for name, each in arrays[:fed]
            if name
        ],
        [onnx.ValueInfoProto(name=name) for name in results],
        [numpy_helper.from_array(each, name) for name, each in arrays[fed:] if name],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    return model, dict(arrays[:fed])


def compare(results, model, feed):
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    for ours, theirs in zip(results, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, strict=True)


@pytest.fixture
def load(tmp_path):
    def load(model):
        onnx.save(model, tmp_path / "model.onnx")
        return oarlock.onnx.load(tmp_path / "model.onnx")

    return load


LINE, IMAGE, VOLUME = floats(2, 4, 9), floats(2, 4, 5, 7), floats(2, 4, 5, 4, 6)
UNEVEN = {"strides": [2, 1, 2], "pads": [1, 0, 1, 0, 1, 1]}
BOXES = (scales(-2, 1, 4, 9, 1.5, 0.5, 2, 3).reshape(2, 4), ints(1, 0))


def resize(*inputs, rule="half_pixel", **attributes):
    return one_node("Resize", IMAGE, *inputs, axes=[2, 3], coordinate_transformation_mode=rule, **attributes)


CASES = {
    "conv 1-D": one_node("Conv", LINE, floats(6, 2, 3), floats(6), group=2, dilations=[2], pads=[2, 1]),
    "conv same lower": one_node("Conv", IMAGE, floats(3, 4, 2, 4), strides=[2, 3], auto_pad="SAME_LOWER"),
    "conv 3-D": one_node("Conv", VOLUME, floats(6, 2, 2, 3, 2), group=2, dilations=[2, 1, 1], **UNEVEN),
    "transposed 3-D": one_node(
        "ConvTranspose", VOLUME, floats(4, 3, 2, 3, 2), floats(6), group=2, output_padding=[1, 0, 1], **UNEVEN
    ),
    "transposed to a shape": one_node(
        "ConvTranspose", IMAGE, floats(4, 2, 3, 3), strides=[2, 2], output_shape=[10, 12]
    ),
    "transposed same": one_node("ConvTranspose", LINE, floats(4, 2, 3), strides=[2], auto_pad="SAME_UPPER"),
    "max pool with ties": one_node(
        "MaxPool", VOLUME.round(), outputs=2, kernel_shape=[2, 2, 3], ceil_mode=1, **UNEVEN
    ),
    "max pool same lower": one_node(
        "MaxPool", VOLUME, outputs=2, kernel_shape=[2, 3, 3], strides=[2, 2, 2], auto_pad="SAME_LOWER"
    ),
    "average same lower": one_node(
        "AveragePool", IMAGE, kernel_shape=[2, 4], strides=[2, 3], auto_pad="SAME_LOWER"
    ),
    "max pool by columns": one_node("MaxPool", IMAGE, outputs=2, kernel_shape=[2, 3], storage_order=1),
    "no window outside": one_node(
        "AveragePool", IMAGE[:, :, 1:], kernel_shape=[1, 1], strides=[2, 2], ceil_mode=1
    ),
    "average with padding": one_node(
        "AveragePool", VOLUME, kernel_shape=[3, 2, 3], ceil_mode=1, count_include_pad=1, **UNEVEN
    ),
    "lp pool": one_node("LpPool", LINE, kernel_shape=[4], strides=[2], p=3, auto_pad="SAME_UPPER"),
    "global lp pool": one_node("GlobalLpPool", IMAGE, p=3, opset=17),
    "nearest by fractions": resize(None, scales(0.6, 2.3), rule="asymmetric", nearest_mode="floor"),
    "nearest that does not repeat": resize(None, scales(3, 2), rule="asymmetric"),
    "linear to one row": resize(None, None, ints(1, 9), rule="pytorch_half_pixel", mode="linear"),
    "cubic corners": resize(None, None, ints(8, 3), rule="align_corners", mode="cubic", exclude_outside=1),
    "antialiased": resize(
        None, None, ints(2, 6), mode="linear", antialias=1, keep_aspect_ratio_policy="not_larger"
    ),
    "cropped": resize(
        scales(0.1, -0.2, 0.9, 0.7), None, ints(4, 4), rule="tf_crop_and_resize", mode="linear"
    ),
    "resize of opset 10": one_node("Resize", IMAGE, scales(1, 1, 0.7, 1.5), opset=10),
    "upsample of opset 7": one_node("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 1.5], mode="linear", opset=7),
    "grid cubic": one_node(
        "GridSample", IMAGE, floats(2, 3, 3, 2), fed=2, mode="cubic", padding_mode="border"
    ),
    "grid 3-D": one_node("GridSample", VOLUME, floats(2, 2, 1, 3, 3), fed=2, padding_mode="reflection"),
    "boxes": one_node("RoiAlign", IMAGE, *BOXES, fed=3, output_height=2, output_width=3, opset=16),
    "boxes of opset 10": one_node("RoiAlign", IMAGE, *BOXES, fed=3, mode="max", sampling_ratio=2, opset=10),
    "columns": one_node(
        "Col2Im", floats(2, 8, 12), ints(5, 4), ints(2, 2), strides=[2, 1], pads=[1, 1, 0, 0]
    ),
    "cut and reflect": one_node("Pad", LINE, ints(0, -1, 3, 0, 2, -2), mode="reflect"),
    "pad of opset 7": one_node("Pad", LINE, pads=[0, 1, -2, 0, 0, 3], value=1.5, opset=7),
    "backwards from before the front": one_node("Slice", LINE, ints(-20), ints(-(2**63)), ints(2), ints(-2)),
    "expand both ways": one_node("Expand", floats(3, 1), ints(2, 1, 4)),
    "uneven split": one_node("Split", IMAGE, outputs=3, num_outputs=3, axis=-1),
    "zero as a size": one_node("Reshape", floats(2, 0), ints(0, 0), allowzero=1),
    "batched coordinates": one_node("GatherND", LINE, ints(3, -1, 0, 2).reshape(2, 1, 2), batch_dims=1),
    "blocks": one_node("DepthToSpace", IMAGE, blocksize=2, mode="CRD"),
    "padded transform": one_node("DFT", floats(2, 5, 1), np.array(8), fed=0, onesided=1),
}


@pytest.mark.parametrize("name", CASES)
def test_a_node_matches(name, place, load):
    model, feed = CASES[name]
    program, _, fetches = load(model)
    compare(static.Executor(place).run(program, feed, fetches), model, feed)


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
@pytest.mark.parametrize("rule", ["half_pixel", "half_pixel_symmetric", "asymmetric", "align_corners"])
def test_the_nearest_pixel_is_the_same_on_every_boundary(rule, rounding, place, load):
    """The scales are fed, so that one program serves them all."""
    options = {"axes": [0], "coordinate_transformation_mode": rule, "nearest_mode": rounding}
    model, _ = one_node("Resize", floats(1), None, scales(1), fed=3, **options)
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_value = 1
    (program, _, fetches), executor = load(model), static.Executor(place)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for length in (20, 29, 53, 100):
        for twentieths in range(1, 60):
            feed = {"in0": np.arange(length, dtype="float32"), "in2": scales(twentieths / 20)}
            (ours,), (theirs,) = executor.run(program, feed, fetches), session.run(None, feed)
            # ONNX Runtime copies an input that keeps its size, whatever the scale.
            if len(theirs) != length:
                np.testing.assert_array_equal(ours, theirs, f"{length} by {twentieths / 20}")


def from_text(graph):
    return parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {graph}')


def test_shapes_that_a_model_computes_stay_in_one_segment(place, load):
    model = from_text("""
        g (float[n, 4, h, w] x) => (float[] tiled, float[] resized, float[] ramp)
        <int64[2] order = {3, 0}, int64[1] zero = {0}, int64[1] two = {2}, int64[1] rest = {-1},
         int64[2] twice = {2, 2}, int64 last = {-1}, float start = {0}, float step = {1}> {
            shape = Shape(x)
            front, back = Split(shape, twice)
            larger = Mul(back, twice)
            sizes = Concat<axis = 0>(front, larger)
            resized = Resize(x, , , sizes)
            picked = Gather(shape, order)
            wanted = Concat<axis = 0>(picked, rest)
            folded = Reshape<allowzero = 1>(x, wanted)
            height = Shape<start = 2, end = 3>(x)
            cut = Slice(folded, zero, height, two)
            counts = Concat<axis = 0>(height, twice)
            tiled = Tile(cut, counts)
            width = Gather(shape, last)
            limit = Cast<to = 1>(width)
            steps = Range(start, limit, step)
            ramp = Expand(steps, shape)
        }""")
    program, _, fetches = load(model)
    assert len(static.plan(program, "cpu", fetch_list=fetches).steps) == 1
    assert fetches[1].shape == [-1, 4, -1, -1]
    types = {op.type for op in program.global_block().ops}
    assert "repeat_pixels" in types
    assert not types & {"gather", "resample"}
    for feed in ({"x": floats(2, 4, 3, 5)}, {"x": floats(1, 4, 2, 1)}):
        compare(static.Executor(place).run(program, feed, fetches), model, feed)


def test_sampling_has_the_gradient_of_its_grid(place, load):
    model, feed = one_node("GridSample", IMAGE, floats(2, 2, 2, 2) / 2, fed=2)
    program, _, (sampled,) = load(model)
    with static.program_guard(program):
        (grid := program.global_block().var("in1")).stop_gradient = False
        gradients = static.gradients([sampled.sum()], [grid])
    (slope,) = static.Executor(place).run(program, feed, gradients)
    session, nudge = onnxruntime.InferenceSession(model.SerializeToString()), scales(1e-3, 0)
    ahead, behind = (session.run(None, feed | {"in1": feed["in1"] + each})[0] for each in (nudge, -nudge))
    np.testing.assert_allclose(slope[..., 0], (ahead - behind).sum(1) / 2e-3, atol=0.01)


def test_seeded_draws_differ_by_run_and_repeat_with_each_load(place):
    model, _ = one_node("RandomNormal", shape=[4000], mean=3.0, scale=2.0, seed=0.0)
    first, second = (backend.prepare(model, place) for _ in range(2))
    (draws,) = first.run([])
    assert (draws.mean(), draws.std()) == pytest.approx((3, 2), abs=0.15)
    assert not np.array_equal(first.run([])[0], draws)
    np.testing.assert_array_equal(second.run([])[0], draws)


@pytest.mark.parametrize(
    ("case", "mean"),
    [
        (one_node("RandomUniform", shape=[4000], low=-1.0, high=2.0), 0.5),
        (one_node("RandomUniformLike", np.zeros(4000), low=1.0, high=2.0), 1.5),
        (one_node("RandomNormalLike", np.zeros(4000, "int32"), dtype=1, mean=-1.0), -1),
        (one_node("Bernoulli", np.full(4000, 0.2, "float32")), 0.2),
        (one_node("Multinomial", np.log(scales(1, 1e-30, 3))[None], sample_size=4000), 1.5),
    ],
)
def test_draws_have_the_right_mean(case, mean, place):
    oarlock.seed(1)
    (draws,) = backend.prepare(case[0], place).run(case[1])
    assert (draws.size, draws.mean()) == pytest.approx((4000, mean), abs=0.06)


@pytest.mark.parametrize(
    ("case", "error", "message"),
    [
        (one_node("Conv", IMAGE, floats(3, 4, 2, 2), kernel_shape=[3, 3]), ModelError, "does not fit"),
        (one_node("Conv", IMAGE, floats(3, 4, 2, 2), floats(1)), ModelError, "one element for each channel"),
        (one_node("MaxPool", IMAGE, kernel_shape=[2, 2], strides=[0, 1]), ModelError, "strides must be 2"),
        (one_node("Unsqueeze", LINE, ints(1, -4)), ModelError, "one axis twice"),
        (resize(None, scales(2, 2), ints(4, 4)), ModelError, "either scales or sizes"),
        (resize(None, scales(2, np.nan)), ModelError, "must be positive"),
        (resize(None, scales(2, 2), mode="area"), UnsupportedModelError, "mode = 'area'"),
    ],
)
def test_what_cannot_be_imported_is_named(case, error, message, load):
    with pytest.raises(error, match=message):
        load(case[0])


@pytest.mark.parametrize(
    "case",
    [
        one_node("Squeeze", floats(2, 1, 3)),
        one_node("Resize", IMAGE, scales(1, 1, 2, 2), fed=2, opset=10),
    ],
)
def test_a_form_that_depends_on_the_feed(case, place):
    model, feed = case
    compare(backend.prepare(model, place).run(feed), model, feed)

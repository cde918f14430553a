"""Volumes, sampling and the ops of detectors: built here, loaded from Paddle's files, and exported."""

import numpy as np
import onnxruntime
import pytest

import oarlock
from support.parity import assert_same, paddle, with_gradient

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape, "float32")


def boxes(*shape):
    """Crowded into an image of 24 x 24, so that many overlap."""
    low = RANDOM.uniform(-1, 12, (*shape, 2))
    return np.concatenate([low, low + RANDOM.uniform(3, 12, low.shape)], -1).astype("float32")


def call(name, x, *arguments, **options):
    """Arrays among the arguments are fed."""

    def function(p, x, tensor):
        owner = p.nn.functional if hasattr(p.nn.functional, name) else p.vision.ops
        given = (tensor(each) if isinstance(each, np.ndarray) else each for each in arguments)
        return getattr(owner, name)(x, *given, **options)

    settings = [str(each) for each in arguments if not isinstance(each, np.ndarray)]
    described = ", ".join([*settings, *(f"{key}={value}" for key, value in options.items())])
    return pytest.param(function, x, id=f"{name}({described})")


def multiclass_nms3(*, shared, **settings):
    """Paddle has no public function for it."""
    scores, counts = (SCORES, None) if shared else (SCORES[0].T.copy(), np.int32([12, 0, 18]))

    def function(p, x, tensor):
        return p._C_ops.multiclass_nms3(x, tensor(scores), None if shared else tensor(counts), *values)

    values = (
        {"floor": 0.3, "each": 9, "all": 7, "iou": 0.3, "normalized": True, "eta": 1.0, "skip": -1} | settings
    ).values()
    return pytest.param(
        function, BOXES if shared else boxes(30, 3), id=f"multiclass_nms3({shared}, {settings})"
    )


VOLUME, IMAGE = floats(2, 4, 5, 6, 4), floats(2, 3, 6, 5)
BOXES, SCORES = boxes(2, 30), RANDOM.random((2, 3, 30), "float32")
SIZES = np.int32([[60, 40], [33, 50]])

DIFFERENTIABLE = [
    call("conv3d", VOLUME, floats(6, 2, 2, 3, 2), floats(6), [2, 1, 2], [1, 0, 2, 1, 0, 1], [2, 1, 1], 2),
    call("conv3d", VOLUME, floats(3, 4, 3, 1, 1), padding="SAME", stride=2, data_format="NDHWC"),
    call("conv3d", VOLUME, floats(4, 1, 3, 3, 3), padding=1, groups=4),
    call("conv3d", VOLUME, floats(3, 4, 2, 1, 1), padding=[1, 0, 0]),
    call("conv3d_transpose", VOLUME, floats(4, 3, 3, 2, 2), floats(6), 2, 1, [1, 0, 1], 2),
    call(
        "conv3d_transpose",
        VOLUME,
        floats(4, 2, 2, 2, 2),
        stride=2,
        output_size=[9, 10, 13],
        data_format="NDHWC",
    ),
    call("max_pool3d", VOLUME, 3, 2, 1, ceil_mode=True),
    call("avg_pool3d", VOLUME, [2, 3, 2], 2, 1, exclusive=False),
    call("avg_pool3d", VOLUME, 3, 2, "SAME", data_format="NDHWC"),
    call("adaptive_max_pool3d", VOLUME, [2, 4, 3]),
    call("adaptive_avg_pool3d", VOLUME, [2, 4, 3]),
    call("grid_sample", IMAGE, floats(2, 4, 3, 2)),
    call("grid_sample", IMAGE, floats(2, 4, 3, 2), "nearest", "reflection", False),
    call("grid_sample", VOLUME, floats(2, 2, 3, 2, 3), "bilinear", "border", False),
    call("affine_grid", floats(2, 2, 3), [2, 3, 4, 5]),
    call("affine_grid", floats(2, 3, 4), [2, 3, 2, 4, 5], False),
    call("roi_align", IMAGE, BOXES[0, :5], np.int32([2, 3]), (2, 3), 0.4),
    call("roi_align", IMAGE, BOXES[0, :5], np.int32([0, 5]), 2, 0.25, 2, False),
]
OTHERS = [
    call("max_pool3d", VOLUME, 2, 2, 1, True),
    call("adaptive_max_pool3d", VOLUME, [2, 4, 3], True),
    call("yolo_box", floats(2, 14, 3, 3), SIZES, [10, 13, 16, 30], 2, 0.4, 8),
    call("yolo_box", floats(2, 16, 3, 4), SIZES, [10, 13, 16, 30], 2, 0.4, 8, False, None, 1.1, True, 0.3),
    call("prior_box", IMAGE, floats(2, 3, 30, 20), [4.0, 6.0], [8.0, 9.0], [2.0, 1.0], flip=True, clip=True),
    call(
        "prior_box",
        IMAGE,
        floats(2, 3, 30, 20),
        [4.0],
        [8.0],
        [3.0],
        steps=[4.0, 6.0],
        min_max_aspect_ratios_order=True,
    ),
    call("box_coder", boxes(4), [0.1, 0.1, 0.2, 0.2], boxes(3), box_normalized=False),
    call("box_coder", boxes(3), floats(3, 4), floats(3, 2, 4), "decode_center_size", False, 1),
    call("nms", BOXES[0]),
    call("nms", BOXES[0], 0.2, SCORES[0, 0]),
    call("matrix_nms", BOXES, SCORES, 0.3, 0.2, 9, 7, return_index=True),
    call("matrix_nms", BOXES, SCORES, 0.3, 0.4, -1, -1, True, 1.5, -1, False, True),
]
ONLY_IN_FILES = [
    multiclass_nms3(shared=True),
    multiclass_nms3(shared=True, each=-1, all=-1, normalized=False, skip=0),
    multiclass_nms3(shared=True, floor=2.0),
    multiclass_nms3(shared=False, each=5),
]


@pytest.fixture
def executor():
    """These are compositions, whose ops the op table compiles. test_volumes_and_boxes.py compiles a few."""
    return oarlock.static.Executor(mode="reference")


@pytest.mark.parametrize(("function", "x"), DIFFERENTIABLE)
def test_values_and_gradients(executor, function, x):
    assert_same(executor, with_gradient(function, x), rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize(("function", "x"), OTHERS)
def test_values(executor, function, x):
    assert_same(executor, lambda p, tensor: paddle.utils.flatten(function(p, tensor(x), tensor)), atol=2e-5)


@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
def test_the_gradient_of_a_grid(executor, padding_mode):
    def function(p, grid, tensor):
        return p.nn.functional.grid_sample(tensor(IMAGE), grid, padding_mode=padding_mode)

    assert_same(executor, with_gradient(function, floats(2, 4, 3, 2) * 2), atol=2e-4)


@pytest.mark.parametrize(
    ("function", "x"), DIFFERENTIABLE[::2] + DIFFERENTIABLE[-3::2] + OTHERS + ONLY_IN_FILES
)
def test_paddles_files_load_and_export(executor, function, x, tmp_path):
    feed, inputs, theirs = {}, [], paddle.static.Executor(paddle.CPUPlace())

    def tensor(array):
        feed[name := f"input{len(feed)}"] = array
        inputs.append(paddle.static.data(name, list(array.shape), array.dtype.name))
        return inputs[-1]

    with paddle.static.program_guard(main := paddle.static.Program(), paddle.static.Program()):
        outputs = paddle.utils.flatten(function(paddle, tensor(x), tensor))
        expected = theirs.run(main, feed, outputs)
        paddle.static.save_inference_model(str(tmp_path / "model"), inputs, outputs, theirs)
    program, feeds, fetches = oarlock.static.load_inference_model(tmp_path / "model.json", executor)
    inputs = [program.global_block().var(name) for name in feeds]
    oarlock.onnx.export(tmp_path / "model.onnx", inputs, fetches, program=program)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    exported = session.run(None, {each.name: feed[each.name] for each in session.get_inputs()})
    for results in (executor.run(program, feed, fetches), exported):
        for actual, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=2e-5, strict=True)

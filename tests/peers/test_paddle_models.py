"""Files that Paddle saved give the results that Paddle gives."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from paddle import inference

import oarlock
from downloads import pp_ocr_paddle
from oarlock import static

# AlexNet and VGG have no op that these lack, and hundreds of megabytes of weights.
VISION = [
    *("LeNet:28", "resnet18:32", "resnext50_32x4d:32", "densenet121:32", "googlenet:224", "inception_v3:96"),
    *("mobilenet_v1:32", "mobilenet_v2:32", "mobilenet_v3_small:64", "shufflenet_v2_swish:32"),
    "squeezenet1_1:64",
]
SMALL = ["transformer", "recommender", "mathematics", "movement", "images", "branches", "recurrent"]
# With PIR off, Paddle 3.3 cannot save the others of `SMALL`.
MODELS = {".json": VISION + SMALL, ".pdmodel": ["shufflenet_v2_swish:32", "mobilenet_v3_small:64", "images"]}


def assert_close(actual, expected, what):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), what
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4, err_msg=what)


def steps(program, fetches):
    return len(static.plan(program, oarlock.CPUPlace(), fetch_list=fetches).steps)


def predictor_for(folder):
    config = inference.Config(str(folder / "inference.pdmodel"), str(folder / "inference.pdiparams"))
    config.disable_glog_info()
    config.disable_mkldnn()
    config.switch_ir_optim(False)
    predictor = inference.create_predictor(config)

    def predict(x):
        predictor.get_input_handle("x").copy_from_cpu(x)
        predictor.run()
        return predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()

    return predict


def strokes(batch, height, width):
    """Dark marks in a line on white, which pass for text. On noise the detector gives 0 everywhere."""
    random, images = np.random.default_rng(width), np.ones((batch, 3, height, width), "float32")
    for image in images:
        for left in range(8, width - 16, 12):
            marks = np.kron(random.random((7, 3)) < 0.55, np.ones((3, 3)))
            image[:, height // 2 - 10 :, left:][:, :21, :9] -= 2 * marks
    return images + random.normal(0, 0.05, images.shape).astype("float32")


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("det", [(1, 64, 160), (2, 96, 64)]),
        ("rec", [(1, 48, 160), (2, 48, 75)]),
        ("cls", [(1, 48, 192), (3, 40, 77)]),
    ],
)
def test_pp_ocr_matches_paddles_predictor(name, sizes):
    folder, executor = pp_ocr_paddle(name), static.Executor()
    program, (feed,), fetches = static.load_inference_model(folder, executor)
    predict = predictor_for(folder)
    for size in sizes:
        expected, (actual,) = predict(x := strokes(*size)), executor.run(program, {feed: x}, fetches)
        assert ((expected > 0.01) & (expected < 0.99)).any()
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert steps(program, fetches) == 1
    frozen = {each.name for each in program.all_parameters() if not each.trainable}
    statistics = {each.name for each in program.all_parameters() if each.name.endswith((".w_1", ".w_2"))}
    assert frozen == {each for each in statistics if each.startswith("batch_norm")} != set()


@pytest.mark.parametrize("suffix", MODELS)
def test_exported_models_match_paddle(suffix, tmp_path):
    """All in one test, so that Paddle starts once however the tests are shared out."""
    command = [sys.executable, Path(__file__).with_name("paddle_zoo.py"), tmp_path, *MODELS[suffix]]
    environment = os.environ | {"FLAGS_enable_pir_api": str(int(suffix == ".json"))}
    child = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert child.returncode == 0, child.stderr
    for entry in MODELS[suffix]:
        name = entry.partition(":")[0]
        inputs, expected = (
            [*np.load(tmp_path / f"{name}.{each}.npz").values()] for each in ("inputs", "results")
        )
        executor = static.Executor()
        program, feeds, fetches = static.load_inference_model(tmp_path / (name + suffix), executor)
        actual = executor.run(program, dict(zip(feeds, inputs, strict=True)), fetches)
        for number, pair in enumerate(zip(actual, expected, strict=True)):
            assert_close(*pair, f"result {number} of {name}")
        if entry in VISION:
            assert np.abs(expected[0][0] - expected[0][1]).max() > 0.01, f"{name} ignores its input"
        if entry in (*VISION, "transformer"):
            assert steps(program, fetches) == 1, name

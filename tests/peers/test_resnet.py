"""The photograph sample, against a ResNet-18 in PyTorch with the same downloaded weights."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")
hub = pytest.importorskip("huggingface_hub")
Image = pytest.importorskip("PIL.Image")

import classify_photograph as sample  # noqa: E402
from safetensors.torch import load_file  # noqa: E402


def torch_logits(images):
    weights, functional = load_file(hub.hf_hub_download(*sample.WEIGHTS)), torch.nn.functional

    def unit(x, convolution, norm, stride=1):
        filter = weights[f"{convolution}.weight"]
        state = (weights[f"{norm}.{each}"] for each in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(functional.conv2d(x, filter, None, stride, filter.shape[2] // 2), *state)

    x = functional.max_pool2d(unit(torch.tensor(images), "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{number}" for stage in (1, 2, 3, 4) for number in (0, 1)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        hidden = unit(x, f"{block}.conv1", f"{block}.bn1", stride).relu()
        shortcut = unit(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if stride == 2 else x
        x = (unit(hidden, f"{block}.conv2", f"{block}.bn2") + shortcut).relu()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"]).numpy()


def test_logits_match_pytorch_and_name_the_picture(place):
    images = sample.read_photograph(sample.EXAMPLE)
    logits = sample.compute_logits(place, images)
    np.testing.assert_allclose(logits, torch_logits(images), rtol=0, atol=1e-3)
    names = [name for name, _ in sample.best_classes(logits[0])]
    assert len(names) == 5
    assert "palace" in names


def test_photographs_are_read_upright_and_in_any_colour_mode(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(30, 40), dtype="uint8")
    grey = Image.fromarray(pixels)

    def read(image, **options):
        image.save(tmp_path / "image.png", **options)
        return sample.read_photograph(tmp_path / "image.png")

    expected, exif = read(grey.convert("RGB")), Image.Exif()
    exif[0x0112] = 6  # To be turned clockwise.
    assert expected.shape == (1, 3, 224, 224)
    for image in (grey, grey.convert("RGBA"), Image.fromarray(pixels.astype("uint16") * 257)):
        np.testing.assert_array_equal(read(image), expected)
    np.testing.assert_array_equal(read(grey.rotate(90, expand=True), exif=exif), expected)
    np.testing.assert_array_equal(read(Image.new("RGBA", (9, 9))), read(Image.new("RGB", (9, 9), "white")))

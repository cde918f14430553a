"""Say what a photograph shows, with a ResNet-18 that was trained on ImageNet.

The first run downloads the weights (47 MB) from Hugging Face, which keeps them in its cache.
"""

import argparse
import json
from importlib import resources
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file
from tqdm import tqdm

import oarlock
from oarlock import nn, static

WEIGHTS = ("timm/resnet18.a1_in1k", "model.safetensors")
# The weights come without class names, and this model has the same thousand classes.
CLASS_NAMES = ("microsoft/resnet-50", "config.json")
EXAMPLE = resources.files("sklearn.datasets.images") / "china.jpg"
# How the model's own evaluation prepares an image.
SIZE, CROP, MEAN, DEVIATION = 224, 0.95, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def convolution(in_channels, out_channels, size, stride):
    return nn.Conv2D(in_channels, out_channels, size, stride, size // 2, bias_attr=False)


class Block(nn.Layer):
    def __init__(self, in_channels, channels):
        super().__init__()
        stride = channels // in_channels
        self.conv1, self.bn1 = convolution(in_channels, channels, 3, stride), nn.BatchNorm2D(channels)
        self.conv2, self.bn2 = convolution(channels, channels, 3, 1), nn.BatchNorm2D(channels)
        shortcut = (
            [convolution(in_channels, channels, 1, stride), nn.BatchNorm2D(channels)] if stride > 1 else []
        )
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x):
        hidden = nn.functional.relu(self.bn1(self.conv1(x)))
        return nn.functional.relu(self.bn2(self.conv2(hidden)) + self.downsample(x))


def resnet18():
    """The layers have the names that they have in the file of weights."""
    stages = enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1)
    return nn.Sequential(
        ("conv1", convolution(3, 64, 7, 2)),
        ("bn1", nn.BatchNorm2D(64)),
        ("relu", nn.ReLU()),
        ("maxpool", nn.MaxPool2D(3, 2, 1)),
        *(
            (f"layer{number}", nn.Sequential(Block(old, new), Block(new, new)))
            for number, (old, new) in stages
        ),
        ("avgpool", nn.AdaptiveAvgPool2D(1)),
        ("flatten", nn.Flatten()),
        ("fc", nn.Linear(512, 1000)),
    )


def load_weights():
    """PyTorch names the running statistics differently, and keeps a linear layer's weight transposed."""
    return {
        name.replace("running_mean", "_mean").replace("running_var", "_variance"): (
            values.T if name == "fc.weight" else values
        )
        for name, values in load_file(hf_hub_download(*WEIGHTS)).items()
        if not name.endswith("num_batches_tracked")
    }


def read_photograph(path):
    """The upright centre of the picture, as a normalized [1, 3, SIZE, SIZE] batch."""
    with Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I;16"):  # Converting 16-bit grey would clip it, not scale it.
        image = Image.fromarray((np.asarray(image) >> 8).astype("uint8"))
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    square = ImageOps.fit(image.convert("RGB"), (SIZE, SIZE), Image.Resampling.BICUBIC, bleed=(1 - CROP) / 2)
    return ((np.asarray(square) / 255 - MEAN) / DEVIATION).astype("float32").transpose(2, 0, 1)[None]


def compute_logits(place, images):
    """The scores of the thousand classes, for a batch of images of any size."""
    main, startup = static.Program(), static.Program()
    with tqdm(desc="Building", total=3, unit="stage", leave=False) as progress:
        with static.program_guard(main, startup), oarlock.utils.unique_name.guard():
            network = resnet18().eval()
            logits = network(static.data("images", [None, 3, None, None], "float32"))
        executor = static.Executor(place)
        executor.run(startup)
        progress.update()
        progress.set_description("Loading the weights")
        network.set_state_dict(load_weights())
        progress.update()
        progress.set_description("Compiling and running")
        return executor.run(main, {"images": images}, fetch_list=[logits])[0]


def best_classes(logits):
    """The five likeliest classes of one image, as (name, probability)."""
    weights = np.exp(logits - logits.max())
    names = json.loads(Path(hf_hub_download(*CLASS_NAMES)).read_bytes())["id2label"]
    return [(names[str(best)], weights[best] / weights.sum()) for best in np.argsort(-logits)[:5]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Say what a photograph shows, with ResNet-18.")
    parser.add_argument("photograph", nargs="?", default=EXAMPLE, help="an image file (default: a palace)")
    parser.add_argument("--place", choices=["cpu", "gpu"], default="cpu")
    arguments = parser.parse_args()
    try:
        batch = read_photograph(arguments.photograph)
    except OSError as error:
        parser.error(f"cannot read the photograph: {error}")
    for name, probability in best_classes(compute_logits(arguments.place, batch)[0]):
        print(f"{probability:6.1%}  {name}")

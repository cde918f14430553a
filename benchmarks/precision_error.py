"""How far bfloat16 and float16 move the results of real models from float32's.

The simulated place rounds operands as a GPU does, so this runs on any processor.
"""

import argparse
import codecs
import contextlib
import io

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image
from sklearn.datasets import load_sample_images
from tokenizers import Tokenizer

import downloads
import oarlock
from oarlock import static
from tables import print_table


def crops(mean, deviation):
    """Eight random squares of scikit-learn's two photographs."""
    random, squares = np.random.default_rng(0), []
    for image in load_sample_images().images * 4:
        side = random.integers(224, min(image.shape[:2]))
        top, left = (random.integers(size - side) for size in image.shape[:2])
        squares.append(Image.fromarray(image[top : top + side, left : left + side]).resize((224, 224)))
    return [((np.stack(squares) / 255 - mean) / deviation).transpose(0, 3, 1, 2).astype("float32", order="C")]


def tokens(model):
    """The ids of the Zen of Python, and their mask."""
    with contextlib.redirect_stdout(io.StringIO()):
        import this

    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json")).compile()
    ids = np.array([tokenizer.encode(codecs.decode(this.s, "rot13")).ids], "int64")
    return [ids, np.ones_like(ids)]


def with_empty_cache(ids, mask):
    return [ids, mask, np.arange(ids.size)[None], *[np.zeros((1, 3, 0, 64), "float32")] * 60]


# For each exported model: its feeds, and whether its result scores classes.
MODELS = {
    "resnet50": (lambda: crops((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), True),
    "vit": (lambda: crops(0.5, 0.5), True),
    "distilbert": (lambda: tokens("distilbert/distilbert-base-uncased"), False),
    "smollm2": (lambda: with_empty_cache(*tokens("HuggingFaceTB/SmolLM2-135M-Instruct")), True),
}


def measure(name, place):
    make_feeds, scores_classes = MODELS[name]
    program, names, fetches = oarlock.onnx.load(downloads.exported(name))
    feed, row = dict(zip(names, make_feeds(), strict=True)), {"Model": name}
    (expected,) = static.Executor(place).run(program, feed, fetches[:1])
    for precision in ("bfloat16", "float16"):
        (result,) = static.Executor(place, precision=precision).run(program, feed, fetches[:1])
        row[f"{precision}: error"] = f"{np.linalg.norm(result - expected) / np.linalg.norm(expected):.2%}"
        same = result.argmax(-1) == expected.argmax(-1)
        row[f"{precision}: same best class"] = f"{same.sum()} of {same.size}" if scores_classes else ""
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--place", default="simulated")
    options = parser.parse_args()
    rows = [measure(name, options.place) for name in options.models]
    print_table("The norm of the difference from float32, over the norm of its result", rows)


if __name__ == "__main__":
    main()

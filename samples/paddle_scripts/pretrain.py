"""Trains a small net on the digits 0 to 4, and saves it for fine_tune.py.

pretrained.pdparams is what Paddle 3.3.1 wrote for `python pretrain.py pretrained`.
"""

import sys

import numpy as np
import paddle
from paddle import nn, static
from sklearn.datasets import load_digits

rng = np.random.RandomState(0)


def drawn(name, *shape):
    """Weights from NumPy, since each framework has its own random numbers."""
    values = rng.normal(0, 0.1, shape).astype("float32")
    return paddle.ParamAttr(name, initializer=nn.initializer.Assign(values))


def classifier(head):
    """A backbone whose names are always the same, under a head of five classes."""
    backbone = nn.Linear(64, 24, drawn("backbone_weight", 64, 24), drawn("backbone_bias", 24))
    last = nn.Linear(24, 5, drawn(f"{head}_weight", 24, 5), drawn(f"{head}_bias", 5))
    return nn.Sequential(backbone, nn.ReLU(), last)


def five_digits(first):
    digits = load_digits()
    rows = (first <= digits.target) & (digits.target < first + 5)
    return {"image": (digits.data[rows] / 16).astype("float32"), "label": digits.target[rows, None] - first}


if __name__ == "__main__":
    paddle.enable_static()
    image, label = static.data("image", [None, 64]), static.data("label", [None, 1], "int64")
    loss = nn.functional.cross_entropy(classifier("low")(image), label)
    paddle.optimizer.Adam(0.02).minimize(loss)
    exe = static.Executor(paddle.CPUPlace())
    exe.run(static.default_startup_program())
    feed = five_digits(0)
    for _ in range(40):
        (value,) = exe.run(feed=feed, fetch_list=[loss])
    print(f"loss {value:.6f}")
    static.save(static.default_main_program(), sys.argv[1] if sys.argv[1:] else "output/pretrained")

"""Train a convolutional network, with batch norm and dropout, to read scikit-learn's 8 x 8 digits."""

import argparse
import math
from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import oarlock
from oarlock import nn, static

BATCH_SIZE = 64
EPOCHS = 15


class Programs(NamedTuple):
    startup: static.Program
    main: static.Program
    test: static.Program
    loss: static.Variable
    accuracy: static.Variable


def convolution(in_channels, out_channels):
    return nn.Sequential(
        nn.Conv2D(in_channels, out_channels, 3, padding=1, bias_attr=False),
        nn.BatchNorm2D(out_channels),
        nn.ReLU(),
    )


def build_programs(learning_rate=0.01, precision="float32", level="O1"):
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup), oarlock.utils.unique_name.guard():
        image = static.data("image", [None, 1, 8, 8], "float32")
        label = static.data("label", [None, 1], "int64")
        network = nn.Sequential(
            convolution(1, 16),
            convolution(16, 32),
            nn.MaxPool2D(2),
            nn.Flatten(),
            nn.Dropout(0.3),
            nn.Linear(32 * 4 * 4, 10),
        )
        logits = network(image)
        loss = nn.functional.cross_entropy(logits, label)
        accuracy = static.accuracy(logits, label)
        optimizer = oarlock.optimizer.Adam(learning_rate)
        if precision != "float32":
            optimizer = static.amp.decorate(optimizer, level=level, dtype=precision)
        optimizer.minimize(loss)
    # The clone drops nothing out, normalizes by the running statistics and changes no state.
    return Programs(startup, main, main.clone(for_test=True), loss, accuracy)


def train(place, mode="compiled", epochs=EPOCHS, seed=0, precision="float32", level="O1"):
    """Train on three quarters of the digits and return the accuracy on the rest."""
    digits = load_digits()
    images = (digits.images / 16).astype("float32").reshape(-1, 1, 8, 8)
    labels = digits.target.astype("int64").reshape(-1, 1)
    train_images, test_images, train_labels, test_labels = train_test_split(
        images, labels, test_size=0.25, stratify=labels, random_state=0
    )

    oarlock.enable_static()
    oarlock.seed(seed)
    schedule = oarlock.optimizer.lr.CosineAnnealingDecay(0.01, max(epochs, 1))
    programs = build_programs(schedule, precision, level)
    executor = static.Executor(place, mode=mode)
    executor.run(programs.startup)

    generator = np.random.default_rng(seed)
    progress = trange(epochs, desc="Training", unit="epoch")
    for _ in progress:
        order = generator.permutation(len(train_images))
        losses = []
        for batch in np.array_split(order, math.ceil(len(order) / BATCH_SIZE)):
            feed = {"image": train_images[batch], "label": train_labels[batch]}
            (loss,) = executor.run(programs.main, feed, fetch_list=[programs.loss])
            losses.append(loss)
        schedule.step()
        progress.set_postfix(loss=f"{np.mean(losses):.4f}", refresh=False)

    feed = {"image": test_images, "label": test_labels}
    (accuracy,) = executor.run(programs.test, feed, fetch_list=[programs.accuracy])
    return accuracy.item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a convolutional network to read handwritten digits.")
    parser.add_argument("--place", choices=["cpu", "gpu", "simulated"], default="cpu")
    parser.add_argument("--mode", choices=["compiled", "reference"], default="compiled")
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--precision", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--level", choices=["O1", "O2"], default="O1", help="of mixed precision")
    print(f"Accuracy on held-out digits: {train(**vars(parser.parse_args())):.1%}")

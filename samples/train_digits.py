"""Train a small neural network to read scikit-learn's 8 x 8 handwritten digits.

This is a PaddlePaddle static-graph script with `oarlock` in place of `paddle`; only `mode` is Oarlock's own.
"""

import argparse
from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import oarlock
from oarlock import static

BATCH_SIZE = 64
EPOCHS = 40


class Programs(NamedTuple):
    startup: static.Program
    main: static.Program
    test: static.Program
    loss: static.Variable
    accuracy: static.Variable


def build_programs():
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup), oarlock.utils.unique_name.guard():
        image = static.data("image", [None, 64], "float32")
        label = static.data("label", [None, 1], "int64")
        hidden = static.nn.fc(image, 256, activation="relu")
        logits = static.nn.fc(hidden, 10)
        loss = oarlock.nn.functional.cross_entropy(logits, label)
        accuracy = static.accuracy(logits, label)
        test = main.clone(for_test=True)
        oarlock.optimizer.Adam(learning_rate=0.003).minimize(loss)
    return Programs(startup, main, test, loss, accuracy)


def train(place, mode, epochs=EPOCHS, seed=0):
    """Train on three quarters of the digits and return the accuracy on the rest."""
    digits = load_digits()
    images = (digits.data / 16).astype("float32")
    labels = digits.target.astype("int64").reshape(-1, 1)
    train_images, test_images, train_labels, test_labels = train_test_split(
        images, labels, test_size=0.25, stratify=labels, random_state=0
    )

    oarlock.enable_static()
    oarlock.seed(seed)
    programs = build_programs()
    executor = static.Executor(place, mode=mode)
    executor.run(programs.startup)

    generator = np.random.default_rng(seed)
    progress = trange(epochs, desc="Training", unit="epoch")
    for _ in progress:
        order = generator.permutation(len(train_images))
        losses = []
        for start in range(0, len(order), BATCH_SIZE):
            batch = order[start : start + BATCH_SIZE]
            feed = {"image": train_images[batch], "label": train_labels[batch]}
            (loss,) = executor.run(programs.main, feed, fetch_list=[programs.loss])
            losses.append(loss)
        progress.set_postfix(loss=f"{np.mean(losses):.4f}", refresh=False)

    feed = {"image": test_images, "label": test_labels}
    (accuracy,) = executor.run(programs.test, feed, fetch_list=[programs.accuracy])
    return accuracy.item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a small neural network to read handwritten digits.")
    parser.add_argument("--place", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--mode", choices=["compiled", "reference"], default="compiled")
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    parser.add_argument("--seed", type=int, default=0)
    print(f"Accuracy on held-out digits: {train(**vars(parser.parse_args())):.1%}")

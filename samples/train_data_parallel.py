"""Train a digit classifier on several ranks: mpiexec -n 2 python samples/train_data_parallel.py

With plain `python` it is one rank. With --checkpoint, a job that has been stopped goes on where it was.
"""

import argparse
import contextlib

import numpy as np
from sklearn.datasets import load_digits
from tqdm import trange

import oarlock
from oarlock import distributed, io, nn, static
from oarlock.distributed import fleet

# Of all ranks together.
BATCH_SIZE = 64


def train(place, epochs, checkpoint=None):
    """Train on three quarters of the digits and return the accuracy on the rest."""
    fleet.init(is_collective=True)
    digits = load_digits()
    images, labels = (digits.data / 16).astype("float32"), digits.target.astype("int64")
    is_held_out = np.arange(len(images)) % 4 == 0
    train_images, train_labels = images[~is_held_out], labels[~is_held_out]

    oarlock.seed(0)
    image, label = static.data("image", [None, 64]), static.data("label", [None], "int64")
    logits = static.nn.fc(nn.functional.dropout(static.nn.fc(image, 256, activation="relu"), 0.1), 10)
    loss = nn.functional.cross_entropy(logits, label)
    main = static.default_main_program()
    test = main.clone(for_test=True)
    schedule = oarlock.optimizer.lr.CosineAnnealingDecay(0.01, epochs)
    fleet.distributed_optimizer(oarlock.optimizer.Adam(schedule)).minimize(loss)

    executor = static.Executor(f"gpu:{distributed.ParallelEnv().device_id}" if place == "gpu" else place)
    executor.run(static.default_startup_program())
    if checkpoint:
        with contextlib.suppress(FileNotFoundError):
            static.load(main, checkpoint)
    # The schedule is part of the checkpoint, so it knows how many epochs are done.
    if (done := schedule.last_epoch) and fleet.is_first_worker():
        print(f"Resuming after epoch {done}", flush=True)
    # It also brings the earlier job's length, at the end of which the rate is 0.
    schedule.T_max = epochs
    schedule.step(done)

    sampler = io.DistributedBatchSampler(train_images, max(BATCH_SIZE // fleet.worker_num(), 1), shuffle=True)
    title = f"Training, world size {fleet.worker_num()}"
    progress = trange(done, epochs, desc=title, unit="epoch", disable=not fleet.is_first_worker())
    for epoch in progress:
        sampler.set_epoch(epoch)
        feeds = ({"image": train_images[batch], "label": train_labels[batch]} for batch in sampler)
        own_loss = np.mean([executor.run(main, feed, [loss]) for feed in feeds])
        progress.set_postfix(
            loss=f"{fleet.util.all_reduce(own_loss) / fleet.worker_num():.4f}", refresh=False
        )
        schedule.step()
        if checkpoint and fleet.is_first_worker():
            static.save(main, checkpoint)

    (scores,) = executor.run(test, {"image": images[is_held_out]}, [logits])
    return np.mean(scores.argmax(1) == labels[is_held_out])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a digit classifier on all ranks of an MPI job.")
    parser.add_argument("--place", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--checkpoint", help="save here after each epoch, and resume from here")
    accuracy = train(**vars(parser.parse_args()))
    if fleet.is_first_worker():
        print(f"Accuracy on held-out digits: {accuracy:.1%}")

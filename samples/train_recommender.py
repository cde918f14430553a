"""Train a recommender with a million-row sparse embedding on made-up clicks.

Each user and item has hidden tastes, and a click is likelier the better they agree. A few ids are far more
common than the rest, so a batch repeats rows. A step reads and writes only the rows of its batch.
"""

import argparse
from typing import NamedTuple

import numpy as np
from tqdm import trange

import oarlock
from oarlock import nn, static

ROWS = 1_000_000
STEPS = 2000
BATCH_SIZE = 2048
WIDTH = 16
HIDDEN_RANK = 4


class Clicks:
    """Users have the first half of the ids, and items the second."""

    def __init__(self, rows, seed):
        self.generator = np.random.default_rng(seed)
        self.tastes = self.generator.standard_normal((rows, HIDDEN_RANK), "float32")
        self.by_popularity = self.generator.permutation(rows // 2)

    def batch(self, size):
        # Zipf's law: the id of rank r is drawn in proportion to 1 / r.
        half = len(self.by_popularity)
        ranks = (half ** self.generator.random((size, 2))).astype("int64") - 1
        ids = self.by_popularity[ranks] + [0, half]
        agreement = (self.tastes[ids[:, 0]] * self.tastes[ids[:, 1]]).sum(1)
        clicked = 2 * agreement + self.generator.logistic(size=size) > 0
        return {"ids": ids, "clicked": clicked.astype("float32")}


class Programs(NamedTuple):
    startup: static.Program
    main: static.Program
    test: static.Program
    loss: static.Variable
    score: static.Variable
    scheduler: oarlock.optimizer.lr.LRScheduler


def build_programs(rows=ROWS, steps=STEPS):
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup), oarlock.utils.unique_name.guard():
        ids = static.data("ids", [None, 2], "int64")
        clicked = static.data("clicked", [None], "float32")
        small = oarlock.ParamAttr(initializer=nn.initializer.Uniform(-0.05, 0.05))
        vectors = static.nn.embedding(ids, [rows, WIDTH], is_sparse=True, param_attr=small)
        score = (vectors[:, 0] * vectors[:, 1]).sum(1)
        loss = nn.functional.binary_cross_entropy_with_logits(score, clicked)
        test = main.clone(for_test=True)
        scheduler = oarlock.optimizer.lr.CosineAnnealingDecay(0.05, T_max=steps)
        oarlock.optimizer.Adam(scheduler, lazy_mode=True).minimize(loss)
    return Programs(startup, main, test, loss, score, scheduler)


def area_under_curve(scores, clicked):
    """How often a click scores higher than a non-click. Chance is 0.5."""
    others = np.sort(scores[clicked == 0])
    return np.searchsorted(others, scores[clicked == 1]).mean() / len(others)


def train(place, mode="compiled", rows=ROWS, steps=STEPS, seed=0):
    """Returns the area under the ROC curve on held-out impressions."""
    clicks = Clicks(rows, seed)
    held_out = clicks.batch(50_000)

    oarlock.enable_static()
    oarlock.seed(seed)
    programs = build_programs(rows, steps)
    executor = static.Executor(place, mode=mode)
    executor.run(programs.startup)

    progress = trange(steps, desc="Training", unit="step")
    for _ in progress:
        (loss,) = executor.run(programs.main, clicks.batch(BATCH_SIZE), fetch_list=[programs.loss])
        programs.scheduler.step()
        progress.set_postfix(loss=f"{loss:.4f}", refresh=False)

    (scores,) = executor.run(programs.test, {"ids": held_out["ids"]}, fetch_list=[programs.score])
    return area_under_curve(scores, held_out["clicked"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a recommender with a large sparse embedding.")
    parser.add_argument("--place", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--mode", choices=["compiled", "reference"], default="compiled")
    parser.add_argument("--rows", type=int, default=ROWS)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seed", type=int, default=0)
    print(f"AUC on held-out impressions: {train(**vars(parser.parse_args())):.3f} (chance is 0.5)")

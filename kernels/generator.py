"""The source of each scope's first random key."""

import itertools
import operator
import os
import threading
from typing import NamedTuple

import numpy as np

from oarlock.graph.support.locks import FORK_LOCK, at_fork


class Branch(NamedTuple):
    """What a forked child's stream follows from."""

    seed: int | None
    lineage: tuple[int, ...]


class Generator:
    """Ops draw from a counter in their scope. This hands out the number that such a counter starts from.

    A forked child gets a stream of its own, which follows from its parent's seed and from how many forks the
    parent has made since that seed. Forking takes nothing from the parent's stream.
    """

    def __init__(self) -> None:
        # NumPy's generator has a lock of its own, which a child must not find held.
        self._lock = FORK_LOCK
        self._entropy = int.from_bytes(os.urandom(16))
        # What `manual_seed` was last given, in this process or before it was forked.
        self.seed: int | None = None
        # Goes up with each new stream, which tells a scope that its counter is out of date.
        self.epoch = 0
        self._forking = threading.local()
        self._start_stream(())
        at_fork(before=self._count_fork, after_in_child=self._branch_off)

    def _start_stream(self, lineage: tuple[int, ...]) -> None:
        # The number of each fork that lies between the seeding and this process.
        self.lineage, self._forks = lineage, itertools.count()
        # Made on first use, since `np.random` is slow to import and serving a model needs none.
        self._source: np.random.Generator | None = None

    def manual_seed(self, seed: int) -> "Generator":
        with self._lock:
            self.seed = operator.index(seed) % 2**64
            self._start_stream(())
            self.epoch += 1
        return self

    def _count_fork(self) -> None:
        # Kept by thread, since two may be forking at once.
        self._forking.number = next(self._forks)

    def _branch_off(self) -> None:
        self._start_stream((*self.lineage, getattr(self._forking, "number", 0)))
        self.epoch += 1

    def new_branch(self) -> Branch:
        """Counts a child that is not forked as one more fork. That child passes the result to `follow`."""
        return Branch(self.seed, (*self.lineage, next(self._forks)))

    def follow(self, branch: Branch) -> None:
        with self._lock:
            self.seed = branch.seed
            self._start_stream(branch.lineage)
            self.epoch += 1

    def next_key(self) -> int:
        with self._lock:
            if self._source is None:
                entropy = self._entropy if self.seed is None else self.seed
                self._source = np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=self.lineage))
            return int(self._source.integers(2**62))


# Every context shares one, so that a seed gives the same numbers on every place.
GENERATOR = Generator()

"""The source of each scope's first random key."""

import operator
import os

import numpy as np

from oarlock.graph.locks import FORK_LOCK
from oarlock.kernels.versions import CHANGES


class Generator:
    """Ops draw from a counter in their scope. This hands out the number that such a counter starts from."""

    def __init__(self) -> None:
        # NumPy's generator has a lock of its own, which a child must not find held.
        self._lock = FORK_LOCK
        self._seed = int.from_bytes(os.urandom(16))
        # Made on first use, since `np.random` is slow to import and serving a model needs none.
        self._source: np.random.Generator | None = None
        # Goes up with each seeding, which tells a scope that its counter is out of date.
        self.epoch = 0

    def manual_seed(self, seed: int) -> "Generator":
        with self._lock:
            self._seed, self._source = operator.index(seed) % 2**64, None
            self.epoch += 1
        CHANGES.rebound()
        return self

    def next_key(self) -> int:
        with self._lock:
            if self._source is None:
                self._source = np.random.default_rng(self._seed)
            return int(self._source.integers(2**62))


# Every context shares one, so that a seed gives the same numbers on every place.
GENERATOR = Generator()

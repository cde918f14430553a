"""Where loaders, samplers and readers get their random numbers, in a forked child too.

As in Paddle, loaders and samplers draw from NumPy's global generator, which every child inherits in the same
state. What it gives the script is not ours to change, so in a child our own draws are mixed with which fork
that is, until the child seeds it or sets its state.

Readers draw from Python's, which Python seeds afresh in every child. If the child has not seeded it by its
first shuffle, it is then seeded from the parent's state and which fork that is.
"""

import random
import sys
from typing import Any

import numpy as np

from oarlock.graph.support.locks import at_fork
from oarlock.kernels.generator import GENERATOR

# The numbers that set this process apart from the others that have inherited NumPy's state.
_identity: tuple[int, ...] = ()
# Python's state before the last fork, and what a child's first shuffle seeds it with.
_parents_state: object = None
_childs_seed = ""
# Python's state includes a normal sample that it holds in reserve, and seeding drops that. So a child is
# given one, and while it is still there the child has not seeded.
_reserve: float | None = None


def _is_inherited() -> bool:
    return bool(getattr(np.random.mtrand.get_bit_generator(), "is_inherited", False))


def _is_unseeded_child() -> bool:
    return _reserve is not None and random.getstate()[2] == _reserve


def _before_fork() -> None:
    global _parents_state
    _parents_state = _childs_seed if _is_unseeded_child() else random.getstate()


def _after_fork() -> None:
    global _childs_seed, _reserve
    fork = (GENERATOR.seed or 0, *GENERATOR.lineage)
    _childs_seed, _reserve = repr((_parents_state, fork)), random.Random().gauss()
    random.setstate((*random.getstate()[:2], _reserve))
    # If it is yet to be imported, this process will seed it afresh.
    if hasattr(sys.modules.get("numpy.random"), "get_bit_generator"):
        _inherit_numpys_state(fork)


def _inherit_numpys_state(fork: tuple[int, ...]) -> None:
    from oarlock.inherited_generator import MT19937

    global _identity
    current = np.random.mtrand.get_bit_generator()
    # Its lock stays held if another thread of the parent was drawing.
    if type(current) not in (np.random.MT19937, MT19937) or not current.lock.acquire(blocking=False):
        return
    current.lock.release()
    _identity = (*(_identity if _is_inherited() else ()), *fork)
    state, inherited = np.random.get_state(), MT19937()
    np.random.mtrand.set_bit_generator(inherited)
    np.random.set_state(state)
    inherited.is_inherited = True


at_fork(before=_before_fork, after_in_child=_after_fork)


def random_source() -> Any:
    """An object with the functions of `numpy.random`, for one draw."""
    if not _is_inherited():
        return np.random
    entropy = np.random.randint(2**62, dtype=np.int64).item()
    return np.random.RandomState(np.random.MT19937(np.random.SeedSequence(entropy, spawn_key=_identity)))


def shuffle_samples(samples: list[Any]) -> None:
    """`random.shuffle`, which in a forked child follows from the parent's seeds."""
    if _is_unseeded_child():
        random.seed(_childs_seed)
    random.shuffle(samples)

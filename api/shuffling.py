"""Where loaders and samplers get their random numbers.

As in Paddle that is NumPy's global generator, which every forked child inherits in the same state. What it
gives the script is not ours to change, so in a child our own draws are mixed with which fork that is, until
the child calls `numpy.random.seed`.
"""

import sys
from typing import Any

import numpy as np

from oarlock.graph.locks import at_fork
from oarlock.kernels.generator import GENERATOR

# NumPy's global bit generator as the last fork left it, and the numbers that set this process apart.
_inherited: Any = None
_identity: tuple[int, ...] = ()


def _is_inherited() -> bool:
    """`numpy.random.seed` takes the seed sequence away from the bit generator."""
    return np.random.mtrand.get_bit_generator() is _inherited and _inherited.seed_seq is not None


def _note_fork() -> None:
    global _inherited, _identity
    # If it is yet to be imported, this process will seed it afresh.
    if not hasattr(sys.modules.get("numpy.random"), "get_bit_generator"):
        return
    current = np.random.mtrand.get_bit_generator()
    # Its lock stays held if another thread of the parent was drawing.
    if type(current) is not np.random.MT19937 or not current.lock.acquire(blocking=False):
        return
    current.lock.release()
    _identity = (*(_identity if _is_inherited() else ()), GENERATOR.seed or 0, *GENERATOR.lineage)
    # The same state, in a bit generator that has a seed sequence.
    state, _inherited = np.random.get_state(), np.random.MT19937(0)
    np.random.mtrand.set_bit_generator(_inherited)
    np.random.set_state(state)


at_fork(after_in_child=_note_fork)


def random_source() -> Any:
    """An object with the functions of `numpy.random`, for one draw."""
    if not _is_inherited():
        return np.random
    entropy = np.random.randint(2**62, dtype=np.int64).item()
    return np.random.RandomState(np.random.MT19937(np.random.SeedSequence(entropy, spawn_key=_identity)))

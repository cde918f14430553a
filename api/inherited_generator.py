"""NumPy's global bit generator in a forked child. It is imported late, since `numpy.random` loads slowly."""

from typing import Any

import numpy as np

_Base: Any = np.random.MT19937


def _fingerprint(state: Any) -> int:
    return hash((np.asarray(state["state"]["key"], np.uint32).tobytes(), state["state"]["pos"]))


class MT19937(_Base):  # type: ignore[misc]
    """Draws as NumPy's own does, and notices when the script seeds it or sets its state.

    A saved state holds the name of its class, which must therefore be NumPy's.
    """

    def __init__(self) -> None:
        super().__init__(0)
        # Whether the state follows from the parent's, by draws alone.
        self.is_inherited = False
        # The inherited states that the script has read. Putting one back is not seeding.
        self._read: set[int] = set()

    @property
    def state(self) -> Any:
        state = _Base.state.__get__(self)
        if self.is_inherited:
            self._read.add(_fingerprint(state))
        return state

    @state.setter
    def state(self, state: Any) -> None:
        _Base.state.__set__(self, state)
        self.is_inherited = _fingerprint(_Base.state.__get__(self)) in vars(self).get("_read", ())

    def _legacy_seeding(self, seed: Any) -> None:
        """What `numpy.random.seed` calls."""
        super()._legacy_seeding(seed)
        self.is_inherited = False

    def __reduce__(self) -> Any:
        """A copy or a pickle is NumPy's own."""
        plain = _Base(0)
        plain.state = self.state
        return plain.__reduce__()

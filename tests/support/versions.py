"""Marks for tests that need more of a package than its lowest allowed version has."""

import numpy as np
import pytest

writes_through_dlpack = pytest.mark.skipif(
    not np.from_dlpack(np.ones(1)).flags.writeable, reason="this NumPy's from_dlpack gives read-only arrays"
)

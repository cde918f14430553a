"""Which of the tests marked `rotated` are left out under `--rotate`, as in `make test`.

A marked test always runs for the parameters that `always` accepts. Of its other instances a quarter run, but
at least eight, so a small table runs whole. A hash of their names picks them, so every run picks the same.

By default a case always runs compiled on the CPU, and in reference mode on the simulated place. That leaves
two crossings, which repeat the kernels of those two: the simulated place runs the CPU's compiled code, and
the CPU runs the same reference kernels on plain NumPy. Do not mark a test whose subject is placement.
"""

import zlib
from collections import defaultdict

_SHARE, _FEWEST = 4, 8
_REPEATING = (("simulated", "compiled"), ("cpu", "reference"))


def _has_kernels_of_its_own(place=None, mode="compiled", **_):
    return (str(place), mode) not in _REPEATING


def left_out(items):
    optional = defaultdict(list)
    for item in items:
        if (marker := item.get_closest_marker("rotated")) and hasattr(item, "callspec"):
            always = marker.kwargs.get("always", _has_kernels_of_its_own)
            if not always(**item.callspec.params):
                optional[item.path, item.originalname].append(item)
    for instances in optional.values():
        instances.sort(key=lambda item: zlib.crc32(item.name.encode()))
        yield from instances[max(len(instances) // _SHARE, _FEWEST) :]

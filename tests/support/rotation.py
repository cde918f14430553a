"""Which instances of the tests marked `rotated` are left out under `--rotate`, as in `make test`.

`@pytest.mark.rotated(always=function)` always runs the instances whose parameters the function accepts. Of
the others a quarter run, but at least four. A hash of their names picks them, so every run picks the same.

The default function is `has_kernels_of_its_own`, if the test is crossed with the CPU and the simulated place.
It does not suit a test that is about placement.
"""

import zlib
from collections import defaultdict

_SHARE, _FEWEST = 4, 4


def has_kernels_of_its_own(place, mode="compiled", **_):
    """The simulated place runs the CPU's compiled kernels, and the CPU the same reference kernels as it."""
    return (str(place), mode) not in (("simulated", "compiled"), ("cpu", "reference"))


def left_out(items):
    tests = defaultdict(list)
    for item in items:
        if item.get_closest_marker("rotated") and hasattr(item, "callspec"):
            tests[item.path, item.originalname].append(item)
    for instances in tests.values():
        places = {str(item.callspec.params.get("place")) for item in instances}
        always = instances[0].get_closest_marker("rotated").kwargs.get("always")
        if always is None and not places >= {"cpu", "simulated"}:
            continue
        optional = [
            item for item in instances if not (always or has_kernels_of_its_own)(**item.callspec.params)
        ]
        optional.sort(key=lambda item: zlib.crc32(item.name.encode()))
        yield from optional[max(len(optional) // _SHARE, _FEWEST) :]

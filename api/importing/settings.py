"""Float settings, such as the scales of a resize, that a model passes as tensors."""

from oarlock.graph.builder import apply
from oarlock.graph.program import Variable
from oarlock.importing.problems import NeedsValueError
from oarlock.importing.values import required


def floats(setting: Variable, what: str) -> list[float | Variable]:
    """The elements as numbers, or as 0-d tensors if only a run can tell them. No gradient flows to them."""
    try:
        return [float(each) for each in required(setting, what).flat]
    except NeedsValueError:
        if not isinstance(count := setting.meta.size, int) or not setting.meta.is_tiny:
            raise
    flat = setting.detach().reshape([count])
    return [apply("select", flat, axis=0, index=index) for index in range(count)]

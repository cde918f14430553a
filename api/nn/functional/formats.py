"""Paddle's `data_format`: whether the channels come after the batch, or last."""

from oarlock.arguments import Tensor, as_variable
from oarlock.graph.variable import Variable

# By the number of axes beside the batch and the channels.
FORMATS = {1: ("NCL", "NLC"), 2: ("NCHW", "NHWC"), 3: ("NCDHW", "NDHWC")}
_BATCHES = {1: "sequences", 2: "images", 3: "volumes"}


def is_channels_last(data_format: str, dimensions: int | None = None) -> bool:
    """Without `dimensions`, the format of any rank will do."""
    every = ("NC", *(each for pair in FORMATS.values() for each in pair))
    allowed = every if dimensions is None else FORMATS[dimensions]
    if data_format not in allowed:
        raise ValueError(f"data_format must be {' or '.join(map(repr, allowed))}, but it is {data_format!r}")
    return data_format[1] != "C"


def channel_axis(x: Variable, data_format: str) -> int:
    if x.ndim < 2:
        raise ValueError(f"the input needs axes for the batch and the channels, but it is {x!r}")
    return x.ndim - 1 if is_channels_last(data_format) else 1


def as_batch(x: Tensor, dimensions: int) -> Variable:
    batch = as_variable(x)
    if batch.ndim != dimensions + 2:
        raise ValueError(
            f"a batch of {_BATCHES[dimensions]} must have {dimensions + 2} axes, but it is {batch!r}"
        )
    return batch

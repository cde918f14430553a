"""The form in which a workload reaches every engine: its layers' weights, its feeds and its function."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

LEARNING_RATE = 1e-3
ALIGNMENT = 64


class Linear(NamedTuple):
    weight: np.ndarray  # Inputs by outputs; an engine stores it in whichever order it prefers.
    bias: np.ndarray


class Projection(NamedTuple):
    """A linear layer with no bias."""

    weight: np.ndarray


class Convolution(NamedTuple):
    """Of [N, C, H, W] images, with a stride of 1 and no padding."""

    weight: np.ndarray  # Outputs by inputs by height by width.
    bias: np.ndarray


class Filter(NamedTuple):
    """A convolution with no bias. It is called with `(x, stride, padding, groups)`."""

    weight: np.ndarray


class BatchNorm(NamedTuple):
    """Of images, by the batch's statistics in training, and otherwise by a mean of 0 and a variance of 1."""

    weight: np.ndarray
    bias: np.ndarray


class LayerNorm(NamedTuple):
    """Over the last axis, with an epsilon of 1e-5."""

    weight: np.ndarray
    bias: np.ndarray


class RMSNorm(NamedTuple):
    """Over the last axis, with an epsilon of 1e-5."""

    weight: np.ndarray


class EmbeddingSum(NamedTuple):
    """Adds up the rows that each sample's ids name. It comes first, and its gradient is sparse."""

    weight: np.ndarray


class Embedding(NamedTuple):
    """The row that each id names. Its gradient is dense."""

    weight: np.ndarray


class LSTM(NamedTuple):
    """One layer over [batch, tokens, width], from a state of zeros. It returns its outputs and last state."""

    weight_ih_l0: np.ndarray  # The input, forget, candidate and output gates by inputs.
    weight_hh_l0: np.ndarray
    bias_ih_l0: np.ndarray
    bias_hh_l0: np.ndarray


@dataclass(frozen=True)
class Case:
    """One workload at one size.

    A "forward" step returns the function's value, a "gradient" step the gradient of its sum with respect
    to the first feed, and a "train" step its value, the loss, after updating the layers. A "model" step
    returns the first output of the ONNX file at `path`. With a `rate_decay`, training step n, counted from
    0, has the learning rate `LEARNING_RATE / (1 + rate_decay * n)`.

    A "generate" step decodes greedily. Its feed has a token for each position, or -1 where the likeliest
    one is to be taken, and it returns each position's highest logit. The engine runs the loop, and gives the
    function the tokens, the position and `attend(layer, query, key, value)`, which keeps the KV cache.
    """

    kind: Literal["forward", "gradient", "train", "generate", "model"]
    function: Callable | None
    feeds: list[np.ndarray]
    layers: list[NamedTuple] = field(default_factory=list)
    optimizer: Literal["Adam", "AdamW", "SGD"] = "Adam"
    path: str = ""
    rate_decay: float = 0
    # Of the operands of its matmuls and convolutions.
    precision: str = "float32"
    # The KV cache's number of layers, heads and head size.
    cache_sizes: tuple[int, int, int] | None = None
    # Feeds on which the results are compared, if those that are timed would not do.
    checked_feeds: list[np.ndarray] | None = None

    @property
    def state_traffic(self) -> int:
        """The bytes of parameters and optimizer state that any step must read and write."""
        looked_up = (
            self.feeds[0].size * each.weight[0].nbytes
            for each in self.layers
            if isinstance(each, EmbeddingSum)
        )
        dense = (array.nbytes for each in self.layers if not isinstance(each, EmbeddingSum) for array in each)
        return 2 * (sum(looked_up) + sum(dense) * (1 if self.optimizer == "SGD" else 3))


@dataclass(frozen=True)
class Workload:
    build: Callable[..., Case]  # Takes a random generator and then the sizes.
    sizes: tuple[int, ...]
    odd_sizes: tuple[int, ...]
    # For workloads that need more data to keep a GPU busy.
    gpu_sizes: tuple[int, ...] | None = None
    odd_gpu_sizes: tuple[int, ...] | None = None
    # For the emulated GPU, which only tries the code.
    tiny_sizes: tuple[int, ...] | None = None
    # For a model: a function that downloads its file. `build` takes the path after the generator.
    download: Callable[[], object] | None = None
    # The packages whose engines have its layers, if not all do.
    packages: tuple[str, ...] | None = None
    # By what fraction of their norm two engines' results may differ, where they cannot agree element by
    # element. In a quantized or bfloat16 model, a rounding that flips in one layer flips more in the next.
    # Engines draw different dropout masks, and AdamW magnifies the rounding of gradients near zero.
    norm_tolerance: float | None = None
    precision: str = "float32"

    def sizes_on(self, place: str, odd: bool) -> tuple[int, ...]:
        if place == "emulated_gpu" and self.tiny_sizes:
            return self.tiny_sizes
        if place == "gpu" and (sizes := self.odd_gpu_sizes if odd else self.gpu_sizes):
            return sizes
        return self.odd_sizes if odd else self.sizes

"""Layers, the functions that they apply, and initializers."""

from oarlock.nn import functional, initializer
from oarlock.nn.layer import Layer, Sequential
from oarlock.nn.layers import GELU, CrossEntropyLoss, Linear, MSELoss, ReLU, Sigmoid, Softmax, Tanh

__all__ = [
    "GELU",
    "CrossEntropyLoss",
    "Layer",
    "Linear",
    "MSELoss",
    "ReLU",
    "Sequential",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "functional",
    "initializer",
]
from oarlock.nn.convolution_layers import *  # noqa: E402, F403 WIRING
from oarlock.nn.embedding import *  # noqa: E402, F403 WIRING

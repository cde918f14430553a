"""Layers, the functions that they apply, and initializers."""

from oarlock.nn import functional, initializer
from oarlock.nn.convolution_layers import AvgPool2D, Conv2D, Flatten, MaxPool2D
from oarlock.nn.embedding import Embedding
from oarlock.nn.layer import Layer, Sequential
from oarlock.nn.layers import GELU, CrossEntropyLoss, Linear, MSELoss, ReLU, Sigmoid, Softmax, Tanh

__all__ = [
    "GELU",
    "AvgPool2D",
    "Conv2D",
    "CrossEntropyLoss",
    "Embedding",
    "Flatten",
    "Layer",
    "Linear",
    "MSELoss",
    "MaxPool2D",
    "ReLU",
    "Sequential",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "functional",
    "initializer",
]

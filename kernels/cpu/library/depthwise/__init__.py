"""Depthwise convolution, max pooling and their gradients, vectorised along an image's adjacent channels."""

"""Depthwise convolution of a channels-last image and its two gradients, vectorised along the channels."""

"""Tensors, device contexts and their pool, the kernel registry, and the kernels of each place."""

"""The CPU's built-in kernels, which are written by hand and not generated from loop nests."""

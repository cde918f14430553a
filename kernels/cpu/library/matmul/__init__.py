"""The matmul, which is the dense convolution too.

A block of the right operand is packed into panels one tile wide, and stays in the second-level cache. A few
rows of the left operand at a time are multiplied by it, each tile summed in registers. Those rows are read
through two small tables of offsets, one for the rows and one for the depth, so each may stand for several
axes with any strides: an image's windows are multiplied without being copied. The epilogue, an ordinary loop
nest, runs on the results while they are still in cache.
"""

"""What an op lowers to: scalar formulas, strided views, loops and calls of built-in kernels."""

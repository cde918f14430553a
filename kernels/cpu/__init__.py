"""The CPU back end: fused kernels as LLVM IR, compiled in the process and run on native threads."""

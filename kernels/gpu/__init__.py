"""The NVIDIA back end: CuPy for memory and reference kernels, NVRTC for fused ones, cuBLAS and cuDNN."""

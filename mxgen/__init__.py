"""Generated CUDA kernels for block-scaled FP8, FP6 and FP4 matmul and casts."""

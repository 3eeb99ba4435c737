"""The kernels that run before and after a matmul."""

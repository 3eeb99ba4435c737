"""Plans: which kernels a call launches, with what sizes and arguments. Pure Python, with no GPU and no tensors."""

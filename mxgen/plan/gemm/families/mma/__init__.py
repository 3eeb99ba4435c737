"""The mma.sync matmul, which runs on every GPU."""

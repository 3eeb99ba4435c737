"""Finds the fastest tiling for a matmul by measuring, and keeps it for later calls."""

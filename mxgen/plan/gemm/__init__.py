"""Matmul plans."""

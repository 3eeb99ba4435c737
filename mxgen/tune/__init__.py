"""Finds the fastest config for a matmul by measuring, and keeps it for later calls."""

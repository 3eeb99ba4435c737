"""Looks for races: runs matmul kernels many times under real conditions, and compares the bits of every call."""

"""Hopper's matmul: TMA loads, and warpgroups multiply."""

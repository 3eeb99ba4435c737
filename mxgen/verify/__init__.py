"""Checks kernels against the reference on small calls with known answers."""

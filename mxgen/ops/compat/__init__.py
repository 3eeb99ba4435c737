"""Matmuls under the names and signatures that torch, torchao and FBGEMM gave them."""

"""Loads cubins and launches programs. Works on addresses, not tensors."""

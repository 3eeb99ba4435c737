"""The PyTorch layer: tensors, checks, dispatch and custom operators."""

"""Layers that keep their weights packed or train in narrow formats, and the functions that put them into a model."""

from mxgen.nn.conversion import convert, convert_for_training
from mxgen.nn.dense import to_dense
from mxgen.nn.linear import Linear
from mxgen.nn.training import TrainingLinear
from mxgen.nn.warming import warm

__all__ = ["Linear", "TrainingLinear", "convert", "convert_for_training", "to_dense", "warm"]

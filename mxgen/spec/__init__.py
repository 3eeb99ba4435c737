"""YAML specs to frozen dataclasses. A spec is data: its values are parsed, and no text reaches a template."""

from mxgen.spec.finding import find_specs, load_spec
from mxgen.spec.model import OperandSpec, Spec
from mxgen.spec.values import get_target, get_targets

__all__ = ["OperandSpec", "Spec", "find_specs", "get_target", "get_targets", "load_spec"]

"""The options that transformers hands to mxgen's quantizer."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from mxgen.errors import ArgumentError, checked_flag
from mxgen.formats import FormatLike, checked_precision, get_format
from mxgen.nn.calibration import Batches, checked_batches
from mxgen.nn.conversion import Skip
from mxgen.nn.options import activation_format, scale_options, weight_format

AUTO = "auto"


@register_quantization_config("mxgen")
class MxgenConfig(QuantizationConfigMixin):
    """The options of `mxgen.nn.convert`, as the `quantization_config` of transformers' `from_pretrained`.

    Args:
        weight: The format to pack a dense checkpoint in. None takes a quantised checkpoint as it is stored.
        activation: "auto" is what a quantised checkpoint's config says, and no cast for a dense one.
        skip: Layers to keep dense, beside output heads and routers. A function, or an empty list, decides alone.
        scale_search: By default, on for every format that has a search.
        calibration: The whole dense model is loaded for it, and packed afterwards.
    """

    def __init__(
        self,
        weight: FormatLike | None = "mxfp4",
        activation: FormatLike | None = AUTO,
        *,
        skip: Skip = None,
        precision: str = "exact",
        fuse_mlp: bool = False,
        scale_search: bool | None = None,
        scale_rounding: str | None = None,
        calibration: Batches | None = None,
    ) -> None:
        checked_flag("fuse_mlp", fuse_mlp)
        self.quant_method = "mxgen"  # type: ignore[assignment]
        self.weight = None if weight is None else weight_format(weight)
        self.activation = AUTO if activation == AUTO else activation_format(activation)
        self.skip = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else skip
        self.precision, self.fuse_mlp = checked_precision(precision), fuse_mlp
        if self.weight is None:
            given = {"scale_search": scale_search, "scale_rounding": scale_rounding, "calibration": calibration}
            for name in (name for name, value in given.items() if value is not None):
                raise ArgumentError(f"{name}: got one, expected None unless weight= names a format to pack in")
        else:
            if scale_search is None and calibration is None:
                scale_search = bool(get_format(self.weight).search_factors)
            scale_search = scale_options(self.weight, scale_search, scale_rounding, calibration is not None)[
                "scale_search"
            ]
        self.scale_search, self.scale_rounding = scale_search, scale_rounding
        self.calibration = None if calibration is None else checked_batches(calibration)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        """A saved model's config has `groups` and no options. The quantizer reads those beside the weights."""
        options = {key: value for key, value in config_dict.items() if key not in ("quant_method", "groups")}
        return super().from_dict({"weight": None} | options, return_unused_kwargs, **kwargs)

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"calibration": None} | ({"skip": None} if callable(self.skip) else {})

    def get(self, key: str, default: object = None) -> object:
        """transformers takes this for a dict, where a loaded model's config is used again."""
        return vars(self).get(key, default)

    def __eq__(self, other: object) -> bool:
        """The base class's looks at `quant_method` alone."""
        return isinstance(other, MxgenConfig) and self.to_dict() == other.to_dict()

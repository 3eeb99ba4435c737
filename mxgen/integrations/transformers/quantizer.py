"""mxgen as one of transformers' quantizers."""

from __future__ import annotations

import re
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers import HfQuantizer, register_quantizer

from mxgen.checkpoint.layouts import find_entries
from mxgen.checkpoint.quantization_config import find_section, read_config
from mxgen.checkpoint.schemes import Schemes, read_schemes
from mxgen.checkpoint.shards import Files
from mxgen.errors import ArgumentError
from mxgen.integrations.transformers.config import MxgenConfig
from mxgen.integrations.transformers.conversions import extra_converters
from mxgen.integrations.transformers.packing import DenseLoad
from mxgen.integrations.transformers.stored import Origin, StoredLoad, find_origins
from mxgen.nn.conversion import finish_packing
from mxgen.nn.dense import to_dense
from mxgen.nn.unused import UNUSED

__all__ = ["MxgenConfig", "MxgenQuantizer"]


@register_quantizer("mxgen")
class MxgenQuantizer(HfQuantizer):
    """The model stays dense, on the meta device, and each layer is packed when its weights have come."""

    quantization_config: MxgenConfig
    # Only while loading.
    _model: Any
    _files: list[Path]
    _load: DenseLoad | StoredLoad | None = None

    def __init__(self, quantization_config: MxgenConfig, **kwargs: Any) -> None:
        # The files say whether they are quantised. If told so, the loader would read ahead of the packing.
        super().__init__(quantization_config, pre_quantized=False)

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        if getattr(model.config, "distributed_config", None) is not None:
            raise ArgumentError("distributed_config: got one, expected None; use device_map, or serve with vLLM")
        self._model, self._files = model, [Path(file) for file in kwargs.get("checkpoint_files") or ()]
        return model

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any = None) -> list[Any]:
        model, files, config = vars(self).pop("_model"), vars(self).pop("_files"), self.quantization_config
        table = [*weight_conversions, *extra_converters(model, weight_conversions)]
        section = find_section(files[0].parent) if files else None
        schemes = Schemes() if section is None else read_schemes(section)
        origins: dict[str, Origin] = {}
        if files and files[0].suffix == ".safetensors":
            with ExitStack() as stack:
                entries = find_entries(Files(files, stack), read_config(files[0].parent, None))
                origins = find_origins(model, entries, table)
        elif schemes.rules:
            raise ArgumentError(f"{files[0]}: got a quantised checkpoint in this kind of file, expected safetensors")
        if not origins:
            if config.weight is None:
                raise ArgumentError(
                    f"weight: got None, expected a format such as 'nvfp4': {model.name_or_path} is dense"
                )
            self._load = DenseLoad(model, config)
            return table
        if config.weight is not None:
            raise ArgumentError(
                f"weight: got {config.weight!r}, expected None: {model.name_or_path} is quantised already, "
                "and mxgen.from_pretrained loads it as it is stored"
            )
        if section is None and not all(origin.rows_first for origin in origins.values()):
            raise ArgumentError(f"{files[0].parent}: got quantised weights, expected a config that describes them")
        self._load = StoredLoad(model, config, schemes, origins)
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), UNUSED.pattern}
        return [self._load, *table]

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return isinstance(self._load, DenseLoad) and param_name in self._load.keys

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        return ({} if self._load is None else self._load.sizes).get(param_name, param.element_size())

    def get_quantize_ops(self) -> Any:
        return self._load

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        load = vars(self).pop("_load")
        _refuse_absent(model, load.missing_keys)
        if isinstance(load, DenseLoad):
            load.finish(model)
        finish_packing(model, load.layers, self.quantization_config.fuse_mlp)
        return model

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        return to_dense(model)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def _refuse_absent(model: Any, missing: Collection[str]) -> None:
    """transformers has given them random values. That is meant only for the head of a class with another task."""
    ignored = model._keys_to_ignore_on_load_missing or ()
    keys = [key for key in missing if not any(re.search(pattern, key) for pattern in ignored)]
    if type(model).__name__ not in (model.config.architectures or ()):
        body = set(model.base_model.modules())
        keys = [key for key in keys if model.get_submodule(key.rpartition(".")[0]) in body and "pooler." not in key]
    if keys:
        more = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
        raise ArgumentError(
            f"{model.name_or_path}: got no usable {', '.join(sorted(keys)[:3])}{more}, "
            f"expected every weight of {type(model).__name__}"
        )

"""`mxgen.from_pretrained`."""

from __future__ import annotations

import copy
import inspect
import os
import warnings
from collections.abc import Iterable
from typing import Any

from mxgen.errors import ArgumentError, ArgumentTypeError, MxgenError, MxgenWarning, checked_flag

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def from_pretrained(
    id_or_folder: str | os.PathLike[str], *, model_class: Any = None, warm: bool = True, **kwargs: Any
) -> Any:
    """A model of transformers with packed weights, from a folder or the hub.

    A quantised checkpoint loads as its config says. A dense one needs `weight=`, and is packed layer by layer. The
    options of `MxgenConfig` go there, and other keywords to transformers. An absent weight is an error.
    `model_class` takes the place of the one that the config names, and may have a new head. With `warm`, the
    model goes through `mxgen.nn.warm`.
    """
    import transformers

    from mxgen import nn
    from mxgen.integrations.transformers.quantizer import MxgenConfig

    checked_flag("warm", warm)
    if not isinstance(id_or_folder, str | os.PathLike):
        raise ArgumentTypeError(f"id_or_folder: got {type(id_or_folder).__name__}, expected a model's id or a folder")
    name = os.path.expanduser(id_or_folder)
    options = _taken(kwargs, inspect.signature(MxgenConfig).parameters)
    given = kwargs.pop("quantization_config", None)
    if given is not None and (options or not isinstance(given, MxgenConfig)):
        raise ArgumentError("quantization_config: got one, expected an MxgenConfig in place of its options, or None")
    quantization = given or MxgenConfig(options.pop("weight", None), **options)
    hub, kept = _taken(kwargs, _HUB_OPTIONS), _taken(kwargs, ("dtype", "torch_dtype"))
    trust = kwargs.pop("trust_remote_code", None)
    config = kwargs.pop("config", None) or name
    if not isinstance(config, transformers.PreTrainedConfig):
        config, kwargs = transformers.AutoConfig.from_pretrained(
            config, return_unused_kwargs=True, trust_remote_code=trust, **hub, **kwargs
        )
    config = _without_quantization(copy.deepcopy(config))
    # ModelOpt's older checkpoints describe themselves in this file, which transformers does not download.
    transformers.utils.cached_file(name, "hf_quant_config.json", _raise_exceptions_for_missing_entries=False, **hub)
    kwargs |= hub | kept | {"trust_remote_code": trust, "quantization_config": quantization}
    loaded = (model_class or _model_class(config)).from_pretrained(name, config=config, **kwargs)
    if warm:
        try:
            nn.warm(loaded[0] if kwargs.get("output_loading_info") else loaded)
        except MxgenError as error:  # as for a kernel that MXGEN_NO_COMPILE refuses, and that no call may ever need
            message = (
                f"The model is loaded, but not all its kernels are ready; warm=False leaves this step out. {error}"
            )
            warnings.warn(message, MxgenWarning, stacklevel=2)
    return loaded


def _taken(kwargs: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    return {key: kwargs.pop(key) for key in keys if key in kwargs}


def _without_quantization(config: Any) -> Any:
    """transformers would hand the checkpoint to its publisher's quantizer. mxgen's reads the config from the folder."""
    vars(config).pop("quantization_config", None)
    for key in config.sub_configs:
        if (part := getattr(config, key, None)) is not None:
            _without_quantization(part)
    return config


def _model_class(config: Any) -> Any:
    import transformers

    for name in config.architectures or ():
        if type(config).__module__.startswith("transformers.") and hasattr(transformers, name):
            return getattr(transformers, name)
        for auto, reference in getattr(config, "auto_map", {}).items():  # the model's own code
            if str(reference).endswith(f".{name}"):
                return getattr(transformers, auto)
    raise ArgumentError(
        f"architectures: got {config.architectures} in the model's config, expected a class of transformers "
        f"{transformers.__version__} or of the model's own code"
    )

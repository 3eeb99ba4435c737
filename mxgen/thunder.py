"""A Lightning Thunder executor that runs `torch.nn.functional.scaled_mm` on mxgen's kernels.

Import this module before Thunder, and pass `executors=[mxgen.thunder.executor]` to `thunder.jit`.
"""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any

import torch

import mxgen
from mxgen.ops.compat.scaled_mm import scaled_mm

__all__ = ["executor"]

_NAMED_TENSOR_METHODS = ("align_as", "align_to", "has_names", "refine_names", "rename")
_INSTALL = "install it with: pip install '.[thunder]' in a clone of mxgen"


def _import_thunder() -> ModuleType:
    """Thunder's tables name methods that torch 2.13 removed, so stand-ins exist for as long as it takes to import."""
    missing = [name for name in _NAMED_TENSOR_METHODS if not hasattr(torch.Tensor, name)]
    for name in missing:
        setattr(torch.Tensor, name, _stand_in(name))
    try:
        module = importlib.import_module("thunder")
    except ModuleNotFoundError as error:
        raise ImportError(f"mxgen.thunder needs Lightning Thunder ({error}); {_INSTALL}") from error
    finally:
        for name in missing:
            delattr(torch.Tensor, name)
    if not hasattr(module.torch, "scaled_mm"):
        raise ImportError(f"Thunder {module.__version__} cannot trace scaled_mm, and a newer one can; {_INSTALL}")
    return module


def _stand_in(name: str) -> Any:
    def removed(*_: Any, **__: Any) -> None:
        raise NotImplementedError(f"torch {torch.__version__} has no Tensor.{name}")

    removed.__name__ = name
    return removed


def _run(
    mat_a: torch.Tensor,
    mat_b: torch.Tensor,
    scale_a: Any,
    scale_recipe_a: Any,
    scale_b: Any,
    scale_recipe_b: Any,
    swizzle_a: Any = None,
    swizzle_b: Any = None,
    bias: torch.Tensor | None = None,
    output_dtype: Any = torch.bfloat16,
    contraction_dim: Any = (),
    use_fast_accum: bool = False,
) -> torch.Tensor:
    # The rest of the trace was built for bf16 when the dtype is None, although torch would follow mat_a.
    dtype = _thunder.core.dtypes.to_torch_dtype(output_dtype) or torch.bfloat16
    scales = scale_a, scale_recipe_a, scale_b, scale_recipe_b, swizzle_a, swizzle_b
    return scaled_mm(mat_a, mat_b, *scales, bias, dtype, contraction_dim, use_fast_accum)


def _can_run(mat_a: Any, *_: Any, **__: Any) -> bool:
    """Every call that torch would take runs here, and a wrong one is better refused by a message that names it."""
    return mat_a.device.type in ("cuda", "cpu")


_thunder = _import_thunder()

executor = _thunder.extend.OperatorExecutor("mxgen", version=mxgen.__version__)
_thunder.extend.register_executor(executor)
executor.register_implementation(
    _thunder.torch.scaled_mm,
    executor.register_operator("mxgen_scaled_mm", like=_thunder.torch.scaled_mm, fn=_run),
    checker=_can_run,
)

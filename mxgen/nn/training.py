"""A linear layer that keeps a full-precision weight and runs its three matmuls in a narrow format."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from mxgen.errors import ArgumentError, checked_flag
from mxgen.formats import E4M3, checked_precision
from mxgen.nn.products import output_dtype, sum_by_group
from mxgen.ops.arguments import check_features
from mxgen.ops.cast import quantize, quantize_both
from mxgen.ops.gemm import gemm, grouped_gemm
from mxgen.ops.operators import NoDerivativeError, define
from mxgen.ops.qtensor import FORMATS, QTensor

HADAMARD_SIGNS = 0xD7E8
"""Sixteen random signs. Any fixed choice serves, so long as both operands of the weight gradient share it."""


@dataclass(frozen=True)
class Recipe:
    rows: str  # the format of activations and gradients
    weight: str
    scale_layout: str = "plain"
    scale_rounding: str | None = None
    square_blocks: bool = False  # the weight and its transpose get the same values
    hadamard: int | None = None  # spreads outliers along the tokens before the weight gradient's casts
    stochastic: bool = False  # gradients are rounded without bias


RECIPES = {
    "mxfp8": Recipe("mxfp8", "mxfp8", "swizzled", scale_rounding="rceil"),
    "fp8_block": Recipe("fp8_1x128", "fp8_128x128"),
    "nvfp4": Recipe("nvfp4", "nvfp4", "swizzled", square_blocks=True, hadamard=HADAMARD_SIGNS, stochastic=True),
}


def checked_recipe(recipe: str) -> str:
    if not isinstance(recipe, str) or recipe not in RECIPES:
        raise ArgumentError(f"recipe: got {recipe!r}, expected one of {', '.join(RECIPES)}")
    return recipe


class TrainingLinear(torch.nn.Linear):
    """`torch.nn.Linear` whose output and both gradients come from `mxgen.gemm`, in the formats of `recipe`.

    Stochastic rounding draws its seeds from torch's generator for the device, so `torch.manual_seed` repeats a run.
    Only the backward pass draws, so a forward pass that is recomputed leaves dropout the same numbers in any grad mode.

    With `main_grad`, the weight's gradient is added into `weight.main_grad`, an fp32 tensor that the caller provides,
    and `weight.grad` gets none of it.
    """

    main_grad: bool = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str = "mxfp8",
        precision: str = "exact",
        main_grad: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.recipe, self.precision = checked_recipe(recipe), checked_precision(precision)
        self.main_grad = checked_flag("main_grad", main_grad)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        check_features(input, self.in_features)
        y = training_product(self, input.reshape(-1, self.in_features), self.weight, self.bias)
        return y.view(*input.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        options = f"recipe={self.recipe}, precision={self.precision}" + ", main_grad=True" * self.main_grad
        return f"{super().extra_repr()}, {options}"


def training_product(
    layer: Any,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    offs: torch.Tensor | None = None,
    transposed: bool = False,
) -> torch.Tensor:
    """x @ weight.T + bias, with the layer's options. With `offs`, each matrix of a stack takes its own rows of x."""
    training = torch.is_grad_enabled()
    wanted = (training and x.requires_grad, training and weight.requires_grad)
    total = _main_grad_of(weight) if layer.main_grad and wanted[1] else None
    if transposed:
        weight, total = weight.mT, None if total is None else total.mT
    return _Product.apply(x, weight, bias, total, offs, layer.recipe, layer.precision, output_dtype(x), *wanted)


def _main_grad_of(weight: torch.Tensor) -> torch.Tensor:
    total = getattr(weight, "main_grad", None)
    if not isinstance(total, torch.Tensor):
        got = type(total).__name__
    elif total.dtype != torch.float32 or total.shape != weight.shape or total.device != weight.device:
        got = f"{total.dtype} of shape {tuple(total.shape)} on {total.device}"
    elif total.requires_grad:
        got = "a tensor that requires a gradient"
    else:
        return total
    raise ArgumentError(
        f"weight.main_grad: got {got}, expected a torch.float32 buffer of shape {tuple(weight.shape)} "
        f"on {weight.device}, such as torch.zeros_like(weight, dtype=torch.float32)"
    )


def _cast(
    x: torch.Tensor, format: str, recipe: Recipe, transposed_too: bool, hadamard: int | None = None, **options: Any
) -> tuple[QTensor, QTensor | None]:
    options = {"scale_layout": recipe.scale_layout, "scale_rounding": recipe.scale_rounding, **options}
    if x.dim() > 2 and FORMATS[format].scale == E4M3:
        options["global_scale"] = "per_matrix"
    if transposed_too:
        return quantize_both(x, format, hadamard=hadamard, **options)
    return quantize(x, format, **options), None


def _matmul(a: QTensor, b: QTensor, offs: torch.Tensor | None, **options: Any) -> torch.Tensor:
    return gemm(a, b, **options) if offs is None else grouped_gemm(a, b, offs, **options)


def _parts(q: QTensor | None) -> tuple[torch.Tensor | None, ...]:
    return (None, None, None) if q is None else (q.data, q.scale, q.global_scale)


def _draw_seed(grad: torch.Tensor) -> torch.Tensor:
    return torch.randint(1 << 62, (1,), device=grad.device)


# An operator of the gradient, since torch.compile would move a bare randint into the forward pass.
_DRAW_SEED = define("draw_seed(Tensor grad) -> Tensor", _draw_seed, _draw_seed)


class _Product(torch.autograd.Function):
    """Each matmul sums along another axis, so each of x, the weight and the gradient is cast both ways at once.

    Only the transposed casts of x and the weight are saved.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        total: torch.Tensor | None,
        offs: torch.Tensor | None,
        name: str,
        precision: str,
        dtype: torch.dtype,
        wants_x: bool,
        wants_weight: bool,
    ) -> torch.Tensor:
        recipe = RECIPES[name]
        qx, qx_t = _cast(x, recipe.rows, recipe, wants_weight, recipe.hadamard)
        qw, qw_t = _cast(weight, recipe.weight, recipe, wants_x, square_blocks=recipe.square_blocks)
        ctx.save_for_backward(*_parts(qx_t), *_parts(qw_t), offs)
        ctx.recipe, ctx.precision, ctx.x_dtype, ctx.weight_dtype = name, precision, x.dtype, weight.dtype
        ctx.total = total  # not a saved tensor, since other backward passes change it before this one
        return _matmul(qx, qw, offs, bias=bias, out_dtype=dtype, precision=precision)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # type: ignore[override]
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            raise NoDerivativeError("create_graph: got True, expected False: a training layer has no second derivative")
        recipe = RECIPES[ctx.recipe]
        x_data, x_scale, x_global, w_data, w_scale, w_global, offs = ctx.saved_tensors
        grad_x = grad_weight = grad_bias = None
        if x_data is not None or w_data is not None:
            seed = _DRAW_SEED(grad) if recipe.stochastic else None
            qg, qg_t = _cast(grad, recipe.rows, recipe, x_data is not None, recipe.hadamard, seed=seed)
            if w_data is not None:
                qw_t = QTensor._wrap(w_data, w_scale, recipe.weight, w_global, recipe.scale_layout, qg.k)
                grad_x = _matmul(qg, qw_t, offs, out_dtype=ctx.x_dtype, precision=ctx.precision)
            if qg_t is not None:
                qx_t = QTensor._wrap(x_data, x_scale, recipe.rows, x_global, recipe.scale_layout, qg_t.k)
                if ctx.total is None:
                    grad_weight = _matmul(qg_t, qx_t, offs, out_dtype=ctx.weight_dtype, precision=ctx.precision)
                elif offs is not None:
                    ctx.total.add_(grouped_gemm(qg_t, qx_t, offs, out_dtype=torch.float32, precision=ctx.precision))
                else:
                    gemm(qg_t, qx_t, epilogue="y + c", inputs={"c": ctx.total}, out=ctx.total, precision=ctx.precision)
        if ctx.needs_input_grad[2]:
            grad_bias = grad.sum(0) if offs is None else sum_by_group(grad, offs)
        return grad_x, grad_weight, grad_bias, *[None] * 7

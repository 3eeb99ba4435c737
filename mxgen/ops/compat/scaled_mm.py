"""`scaled_mm` and `scaled_grouped_mm`, with the arguments and layouts of `torch.nn.functional`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import ScalingType, SwizzleType

from mxgen.errors import ArgumentError, ArgumentTypeError
from mxgen.formats import E2M1, E4M3, E5M2, E8M0, FP32, GROUPS, Format, round_up
from mxgen.operand import Operand
from mxgen.ops.gemm.call import Arguments, MatmulOperator
from mxgen.ops.gemm.checks import (
    OUTPUT_DTYPES,
    RAW_BYTES,
    Matmul,
    check_axes,
    check_dtype,
    check_groups,
    checked_matmul,
    has_shape,
    one_or_per_group,
    shaped,
    swizzled_scales,
)
from mxgen.ops.planes import operand_of
from mxgen.ops.storage import NUMBERS, TORCH_DTYPES

Scales = Tensor | Sequence[Tensor]
Recipes = ScalingType | Sequence[ScalingType]
Swizzles = SwizzleType | Sequence[SwizzleType] | None

_TENSOR_WISE, _ROW_WISE = ScalingType.TensorWise.value, ScalingType.RowWise.value
_GROUPS = {
    _TENSOR_WISE: "tensor",
    _ROW_WISE: "row",
    ScalingType.BlockWise1x16.value: "16",
    ScalingType.BlockWise1x32.value: "32",
    ScalingType.BlockWise1x128.value: "128",
    ScalingType.BlockWise128x128.value: "128x128",
}
_RAW_SCALES = {"16": E4M3, "32": E8M0}
_ELEMENTS = {torch.float8_e4m3fn: E4M3, torch.float8_e5m2: E5M2, torch.float4_e2m1fn_x2: E2M1, torch.uint8: E2M1}
_SCALE_DTYPES = tuple(TORCH_DTYPES[number] for number in (E8M0, E4M3, FP32))

# Reading or hashing a member of these C++ enumerations is slow, so eager calls look members up by `id`. The two
# tuples keep them alive, so no other object has their ids. Copies of members are not found, and are read as usual.
_RECIPES, _SWIZZLES = tuple(ScalingType.__members__.values()), tuple(SwizzleType.__members__.values())
_VALUES = {id(member): member.value for member in (*_RECIPES, *_SWIZZLES)}
_ONE_LEVEL = {
    (id(recipe), id(swizzle)): (recipe.value, 0 if swizzle is None else swizzle.value, _TENSOR_WISE)
    for recipe in _RECIPES
    for swizzle in (None, *_SWIZZLES)
}


def scaled_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    scale_a: Scales,
    scale_recipe_a: Recipes,
    scale_b: Scales,
    scale_recipe_b: Recipes,
    swizzle_a: Swizzles = None,
    swizzle_b: Swizzles = None,
    bias: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.bfloat16,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.scaled_mm` for every recipe on every GPU: `mat_a` (M, K) times `mat_b` (K, N), plus `bias`.

    Any two recipes go together, and no size needs to be a multiple of anything.
    """
    if contraction_dim != ():
        _check_contraction(contraction_dim, mat_a, mat_b)
    scale_a, global_a, recipe_a = _levels("a", scale_a, scale_recipe_a, swizzle_a)
    scale_b, global_b, recipe_b = _levels("b", scale_b, scale_recipe_b, swizzle_b)
    options = (*recipe_a, *recipe_b, output_dtype, use_fast_accum)
    return _SCALED_MM.call((mat_a, mat_b, scale_a, global_a, scale_b, global_b, bias, out), options)


def scaled_grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    scale_a: Scales,
    scale_recipe_a: Recipes,
    scale_b: Scales,
    scale_recipe_b: Recipes,
    swizzle_a: Swizzles = None,
    swizzle_b: Swizzles = None,
    bias: Tensor | None = None,
    offs: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.bfloat16,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.scaled_grouped_mm`, in all four layouts and for every recipe of `scaled_mm`.

    `offs` holds where each group ends: along M for (M, K) by (G, K, N), along N for (G, M, K) by (K, N), and along K
    for two matrices. Two stacks need none. Outputs that no group covers are not written.
    """
    if contraction_dim != ():
        _check_contraction(contraction_dim, mat_a, mat_b)
    scale_a, global_a, recipe_a = _levels("a", scale_a, scale_recipe_a, swizzle_a)
    scale_b, global_b, recipe_b = _levels("b", scale_b, scale_recipe_b, swizzle_b)
    options = (*recipe_a, *recipe_b, output_dtype, use_fast_accum)
    return _SCALED_GROUPED_MM.call((mat_a, mat_b, scale_a, global_a, scale_b, global_b, bias, offs, out), options)


def _check_contraction(dims: Any, mat_a: Tensor, mat_b: Tensor) -> None:
    """torch accepts other pairs and then contracts the usual axes all the same, so no reading of them is safe."""
    if dims is None or not (isinstance(mat_a, Tensor) and isinstance(mat_b, Tensor)):
        return
    usual = (mat_a.dim() - 1, mat_b.dim() - 2)
    pair = isinstance(dims, list | tuple) and len(dims) == 2
    if dims != [] and not (pair and dims[0] in (usual[0], -1) and dims[1] in (usual[1], -2)):
        raise ArgumentError(f"contraction_dim: got {dims!r}, expected () or {usual}; transpose the operands instead")


def _levels(side: str, scale: Any, recipe: Any, swizzle: Any) -> tuple[Tensor, Tensor | None, tuple[int, int, int]]:
    """The scale, the global scale, and the values of the recipe, the swizzle and the global scale's recipe."""
    known = None if is_dynamo_compiling() else _ONE_LEVEL.get((id(recipe), id(swizzle)))
    if known is not None and isinstance(scale, Tensor):
        return scale, None, known
    scales = scale if isinstance(scale, (list, tuple)) else (scale,)
    recipes = _values("scale_recipe_", side, recipe, ScalingType)
    swizzles = [] if swizzle is None else _values("swizzle_", side, swizzle, SwizzleType)
    if not 1 <= len(scales) <= 2:
        raise ArgumentError(f"scale_{side}: got {len(scales)} scales, expected one, or block scales and a global one")
    if len(recipes) != len(scales):
        raise ArgumentError(f"scale_recipe_{side}: got {len(recipes)} recipes, expected {len(scales)}, one per scale")
    if len(swizzles) > len(scales) or any(swizzles[1:]):
        raise ArgumentError(f"swizzle_{side}: got {swizzle}, expected one per scale, and NO_SWIZZLE for a global scale")
    first = swizzles[0] if swizzles else 0
    if len(scales) == 1:
        return scales[0], None, (recipes[0], first, _TENSOR_WISE)
    if scales[1] is None:
        raise ArgumentTypeError(f"scale_{side}: got None as the global scale, expected a torch.Tensor")
    return scales[0], scales[1], (recipes[0], first, recipes[1])


def _values(argument: str, side: str, items: Any, kind: type) -> list[int]:
    values = []
    for item in items if isinstance(items, (list, tuple)) else (items,):
        if not isinstance(item, kind):
            expected = f"torch.nn.functional.{kind.__name__.lstrip('_')}"
            raise ArgumentTypeError(f"{argument}{side}: got {item!r}, expected a {expected} or a list of them")
        known = None if is_dynamo_compiling() else _VALUES.get(id(item))
        values.append(item.value if known is None else known)  # type: ignore[attr-defined]
    return values


def _operand(side: str, given: Arguments, groups: int | None) -> Operand[Tensor]:
    """`groups` is None unless the matmul is grouped."""
    name, data = f"scale_{side}", given["mat_a"] if side == "a" else given["mat_b"].mT
    scale, kind, swizzle = given[name], given[f"recipe_{side}"], given[f"swizzle_{side}"]
    global_scale, global_kind = given[f"global_scale_{side}"], given[f"global_recipe_{side}"]
    cuts_k = given["mat_a"].dim() == given["mat_b"].dim() == 2
    check_dtype(f"mat_{side}", data.dtype, tuple(_ELEMENTS))
    if kind not in _GROUPS:
        raise ArgumentError(f"scale_recipe_{side}: got the value {kind}, expected one of {list(_GROUPS)}")
    if swizzle not in (0, 1):
        raise ArgumentError(f"swizzle_{side}: got the value {swizzle}, expected NO_SWIZZLE or SWIZZLE_32_4_4")
    group, element = _GROUPS[kind], _ELEMENTS[data.dtype]
    check_dtype(name, scale.dtype, _SCALE_DTYPES + RAW_BYTES if group in _RAW_SCALES else _SCALE_DTYPES)
    format = Format(element, NUMBERS.get(scale.dtype) or _RAW_SCALES[group], *GROUPS[group])
    *leading, rows, stored = data.shape
    k = stored * (8 // element.bits)

    def per_row(argument: str, values: Tensor) -> Tensor:
        shapes = [(*leading, rows, 1) if side == "a" else (*leading, 1, rows), (*leading, rows)]
        if cuts_k and groups is not None:
            if has_shape(values, (groups * rows,), (groups, rows)):
                return values.view(groups, rows)
            shapes.insert(0, (groups * rows,))
        return shaped(argument, values, (*leading, rows), *shapes)

    if swizzle:
        scale = swizzled_scales(name, scale, format, data, k, cut=groups is not None and not leading)
    elif kind == _TENSOR_WISE:
        scale = one_or_per_group(name, scale, groups).unsqueeze(-1)
    elif kind == _ROW_WISE:
        scale = per_row(name, scale).unsqueeze(-1)
    elif format.group_rows == 1:
        scale = shaped(name, scale, (*leading, *format.scale_shape(rows, k)))
    else:
        blocks, columns = format.scale_shape(rows, k)
        padded = (*leading, round_up(columns, 4), blocks)
        scale = scale if has_shape(scale, (*leading, columns, blocks)) else shaped(name, scale, padded)
        scale = scale.mT[..., :columns]

    if global_scale is not None:
        check_dtype(f"{name}[1]", global_scale.dtype, (torch.float32,))
        if global_kind == _TENSOR_WISE:
            global_scale = one_or_per_group(f"{name}[1]", global_scale, groups)
        elif global_kind == _ROW_WISE:
            global_scale = per_row(f"{name}[1]", global_scale)
        else:
            raise ArgumentError(f"scale_recipe_{side}: got a block recipe second, expected TensorWise or RowWise")
    return operand_of(format, k, data, scale, global_scale, "swizzled" if swizzle else "plain")


def _describe(given: Arguments, groups: int | None, default_dtype: torch.dtype) -> Matmul:
    a, w = _operand("a", given, groups), _operand("b", given, groups)
    dtype, use_fast_accum, bias = given["output_dtype"], given["use_fast_accum"], given["bias"]
    if dtype is None:
        dtype = default_dtype if given["out"] is None else given["out"].dtype
    check_dtype("output_dtype", dtype, OUTPUT_DTYPES)
    if use_fast_accum not in (False, True):
        raise ArgumentTypeError(f"use_fast_accum: got {use_fast_accum!r}, expected True or False")
    if groups is None and bias is not None and bias.dim() != 1 and bias.numel() == w.rows:
        bias = bias.reshape(w.rows)
    offs, precision = given.get("offs"), "fast_accum" if use_fast_accum else "exact"
    return checked_matmul(a, w, dtype, offs=offs, bias=bias, precision=precision, a_name="mat_a", w_name="mat_b")


def _describe_scaled_mm(given: Arguments) -> Matmul:
    check_axes("mat_a", given["mat_a"], 2)
    check_axes("mat_b", given["mat_b"], 2)
    return _describe(given, None, given["mat_a"].dtype)


def _describe_scaled_grouped_mm(given: Arguments) -> Matmul:
    groups = check_groups("offs", given["offs"], mat_a=given["mat_a"], mat_b=given["mat_b"])
    return _describe(given, groups, torch.bfloat16)


_TENSORS = {
    "mat_a": "a",
    "mat_b": "w",
    "scale_a": "a_scale",
    "global_scale_a?": "a_global",
    "scale_b": "w_scale",
    "global_scale_b?": "w_global",
    "bias?": "bias",
}
_OPTIONS = (
    "int recipe_a, int swizzle_a, int global_recipe_a, int recipe_b, int swizzle_b, int global_recipe_b, "
    "ScalarType? output_dtype, bool use_fast_accum"
)
_SCALED_MM = MatmulOperator("scaled_mm", _TENSORS, _OPTIONS, _describe_scaled_mm)
_SCALED_GROUPED_MM = MatmulOperator(
    "scaled_grouped_mm", _TENSORS | {"offs?": "offs"}, _OPTIONS, _describe_scaled_grouped_mm
)

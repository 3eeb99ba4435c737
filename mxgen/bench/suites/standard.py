"""The suites that time mxgen on a GPU beside torch, torchao and Humming."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from mxgen.bench.suites.contenders import CastContender, MatmulContender, MlpContender, MoeContender, Read
from mxgen.bench.suites.shapes import ExpertsShape, MoeShape, Shape
from mxgen.bench.suites.suite import Comparison, Suite


def _shapes(*sizes: tuple[int, ...]) -> tuple[Shape, ...]:
    return tuple(Shape(*size) for size in sizes)


def _block_scaled(a: str, w: str | None = None, precision: str = "exact") -> MatmulContender:
    return MatmulContender(a, w or a, precision, swizzled=(True, True))


def beside_torch(ours: MatmulContender, shapes: tuple[Shape, ...]) -> Comparison:
    return Comparison(ours, replace(ours, by="torch"), shapes)


def _beside_humming(weights: str, shapes: tuple[Shape, ...]) -> Comparison:
    return Comparison(MatmulContender("bf16", weights), MatmulContender("bf16", weights, by="humming"), shapes)


def _with_fp8_rows(shapes: tuple[Shape, ...]) -> tuple[Comparison, ...]:
    """Humming keeps its sums in the tensor cores, as `fast` does."""
    fast = MatmulContender("fp8_row", "mxfp4", "fast", casts_a=True, repacked=True)
    humming = MatmulContender("fp8_row", "mxfp4", by="humming", casts_a=True)
    ours = fast, replace(fast, precision="exact"), replace(fast, repacked=False)
    return tuple(Comparison(each, humming, shapes) for each in ours)


def _moe_table(table: str, ours: Sequence[MoeContender], *models: ExpertsShape) -> tuple[Comparison, ...]:
    shapes = tuple(MoeShape(model, m, skewed) for model in models for m in MOE_TOKENS for skewed in (False, True))
    return tuple(Comparison(each, MoeContender(each.a, each.w, by="humming"), shapes, table) for each in ours)


def _beside_bare_matmuls(a: str, w: str, shapes: tuple[Shape, ...]) -> tuple[Comparison, ...]:
    bare = MlpContender(a, w, "bare")
    return Comparison(MlpContender(a, w), bare, shapes), Comparison(MlpContender(a, w, "unfused"), bare, shapes)


def _beside_torchao(ours: CastContender) -> Comparison:
    return Comparison(ours, replace(ours, by="torchao"), CAST)


LARGE = _shapes((4096, 4096, 4096), (8192, 8192, 8192), (4096, 7168, 16384), (2048, 28672, 8192))
SMALL = _shapes(*((m, n, 8192) for n in (8192, 28672) for m in (1, 16, 64, 256)))
PREFILL = _shapes((8192, 8192, 8192), (8192, 28672, 8192))
# One row past a tile's height is where a cliff would show.
SWEEP = _shapes(*((m, 8192, 8192) for m in sorted({*(2**p for p in range(14)), 17, 33, 65, 129, 257, 384, 768})))
RAGGED = _shapes((1000, 3024, 5008), (4100, 4112, 4112), (332, 2880, 2880))
SHORT_K = _shapes((8192, 8192, 512), (4096, 32768, 512))
LLAMA_8B = _shapes((2048, 6144, 4096), (2048, 28672, 4096), (2048, 4096, 14336), (32, 6144, 4096), (32, 4096, 14336))
DEEPSEEK_V3 = _shapes((4096, 2112, 7168), (4096, 24576, 1536), (4096, 7168, 2048), (128, 576, 7168), (128, 7168, 2048))
LLAMA_TOKEN = _shapes((1, 6144, 4096), (1, 4096, 4096), (1, 28672, 4096), (1, 4096, 14336), (1, 128256, 4096))
OTHER = RAGGED + SHORT_K + LLAMA_8B + DEEPSEEK_V3
OTHER_LARGE = _shapes((6144, 6144, 6144), (8192, 14336, 4096), (2048, 28672, 4096), (4096, 2112, 7168))
FP8_MLPS = _shapes((4096, 4096, 14336), (16384, 2048, 768), (8192, 1024, 4096))
PACKED_MLPS = _shapes(*((m, 4096, 14336) for m in (1, 32, 4096)))
CAST = _shapes((16384, 0, 16384))
WEIGHTS_8B = _shapes((14336, 0, 4096, 137))  # as many elements as Llama 3 8B has parameters
BATCHES = _shapes(*((m, 8192, 8192) for m in (16, 64, 128, 256, 512, 1024, 8192)))

QWEN3 = ExpertsShape("Qwen3-30B-A3B", 128, 8, 2048, 768)
GPT_OSS = ExpertsShape("gpt-oss-120b", 128, 4, 2880, 2880, "swiglu_oai", interleaved=True, biased=True)
DEEPSEEK_LITE = ExpertsShape("DeepSeek-V2-Lite", 64, 6, 2048, 1408)
MOE_TOKENS = (1, 16, 256, 4096)

TORCH_BF16 = MatmulContender("bf16", "bf16", by="torch")
FP8_TENSOR = MatmulContender("fp8_tensor", "fp8_tensor", by="scaled_mm")
FP8_ROW = MatmulContender("fp8_row", "fp8_row", by="scaled_mm")
FP8_BLOCK = MatmulContender("fp8_1x128", "fp8_128x128", by="scaled_mm")
FP8_TENSOR_FAST = replace(FP8_TENSOR, precision="fast_accum")
FP8_ROW_FAST = replace(FP8_ROW, precision="fast_accum")
PACKED = ("mxfp4", "nvfp4", "mxfp8")
HUMMING_INT4 = MatmulContender("bf16", "int4_g128", by="humming")
MOE_BF16 = MoeContender("bf16", "mxfp4", repacked=True)
MOE_FP8 = MoeContender("fp8_row", "mxfp4", repacked=True)
MOE_FP8_FAST = replace(MOE_FP8, precision="fast")

_MX_FORMATS = ("mxfp8", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4")
_ONE_PASS_CASTS = (
    *map(CastContender, (*_MX_FORMATS, "nvfp4", "fp8_row", "fp8_1x128", "fp8_128x128")),
    CastContender("mxfp8", "column-wise"),
    CastContender("mxfp8", "both ways"),
    CastContender("mxfp8", "after RMSNorm"),
    CastContender("mxfp8", "after SwiGLU"),
)

STANDARD = (
    Suite(
        "mx",
        "Block-scaled matmul on large shapes",
        (
            Comparison(_block_scaled("mxfp4"), TORCH_BF16, LARGE),
            Comparison(_block_scaled("mxfp8", precision="fast"), TORCH_BF16, LARGE),
            Comparison(_block_scaled("mxfp8"), TORCH_BF16, LARGE),
            Comparison(_block_scaled("nvfp4", precision="fp8"), TORCH_BF16, LARGE),
            Comparison(_block_scaled("nvfp4"), TORCH_BF16, LARGE),
            Comparison(_block_scaled("mxfp6_e2m3"), TORCH_BF16, LARGE),
            Comparison(_block_scaled("mxfp8", "mxfp4"), TORCH_BF16, LARGE),
        ),
    ),
    Suite(
        "fp8",
        "FP8 recipes on large shapes",
        (
            beside_torch(FP8_TENSOR, LARGE),
            beside_torch(FP8_TENSOR_FAST, LARGE),
            beside_torch(FP8_ROW, LARGE),
            beside_torch(FP8_ROW_FAST, LARGE),
            beside_torch(FP8_BLOCK, LARGE),
            beside_torch(replace(FP8_BLOCK, by="gemm"), LARGE),
            beside_torch(replace(FP8_BLOCK, w="fp8_1x128"), LARGE),
        ),
    ),
    Suite(
        "casts",
        "Casts of bf16",
        (
            _beside_torchao(CastContender("mxfp8")),
            _beside_torchao(CastContender("mxfp8", "column-wise")),
            _beside_torchao(CastContender("mxfp4")),
            _beside_torchao(CastContender("nvfp4")),
            *(Comparison(cast, Read(), CAST) for cast in _ONE_PASS_CASTS),
            *(Comparison(CastContender(format, "to bf16"), Read(), CAST) for format in ("mxfp8", "mxfp4")),
        ),
    ),
    Suite(
        "search",
        "Scale search over the weights of an 8B model",
        tuple(Comparison(CastContender(w, scale_search=True), CastContender(w), WEIGHTS_8B) for w in PACKED),
        tuned=False,
        overhead=True,
    ),
    Suite("packed", "Packed weights at small M", tuple(_beside_humming(w, SMALL) for w in PACKED)),
    Suite(
        "int4",
        "INT4 and NF4 weights at small M",
        tuple(Comparison(MatmulContender("bf16", w), HUMMING_INT4, SMALL) for w in ("int4_g128", "nf4")),
    ),
    Suite("packed_fp8", "Packed weights by FP8 rows, with the cast", _with_fp8_rows(BATCHES), tuned=False),
    Suite(
        "moe",
        "A mixture-of-experts layer",
        (
            *_moe_table("bf16 activations", (MOE_BF16, replace(MOE_BF16, repacked=False)), QWEN3, GPT_OSS),
            *_moe_table(
                "FP8 activations", (MOE_FP8_FAST, MOE_FP8, replace(MOE_FP8_FAST, repacked=False)), QWEN3, GPT_OSS
            ),
            *_moe_table("A model that was not tuned", (MOE_BF16, MOE_FP8_FAST), DEEPSEEK_LITE),
        ),
        tuned=False,
    ),
    Suite(
        "decode",
        "One token through Llama 3 8B",
        (Comparison(MatmulContender("bf16", "mxfp4"), TORCH_BF16, LLAMA_TOKEN),),
    ),
    Suite(
        "prefill",
        "Packed weights at large M",
        tuple(Comparison(MatmulContender("bf16", w), TORCH_BF16, PREFILL) for w in PACKED),
    ),
    Suite(
        "fp8-small",
        "FP8 recipes at small M",
        tuple(beside_torch(recipe, SMALL) for recipe in (FP8_TENSOR, FP8_ROW, FP8_ROW_FAST, FP8_BLOCK)),
    ),
    Suite(
        "grouped",
        "Grouped matmul",
        (
            Comparison(MatmulContender("bf16", "mxfp4"), TORCH_BF16, _shapes((16, 4096, 7168, 32))),
            beside_torch(FP8_ROW, _shapes((512, 4096, 7168, 32))),
        ),
    ),
    Suite(
        "epilogues",
        "A gated MLP block beside its two matmuls",
        (
            *_beside_bare_matmuls("fp8_1x128", "fp8_128x128", FP8_MLPS),
            *_beside_bare_matmuls("bf16", "mxfp4", PACKED_MLPS),
        ),
        tuned=False,
        overhead=True,
    ),
    Suite(
        "sweep",
        "M from 1 to 8192",
        (
            _beside_humming("mxfp4", SWEEP),
            Comparison(MatmulContender("bf16", "mxfp4"), TORCH_BF16, SWEEP),
            beside_torch(FP8_ROW, SWEEP),
        ),
    ),
    Suite(
        "shapes",
        "Shapes that were not tuned",
        (
            *(beside_torch(recipe, OTHER) for recipe in (FP8_TENSOR, FP8_ROW, FP8_BLOCK)),
            *(
                Comparison(ours, TORCH_BF16, OTHER_LARGE, "Block-scaled")
                for ours in (_block_scaled("mxfp8", precision="fast"), _block_scaled("mxfp8"), _block_scaled("nvfp4"))
            ),
        ),
        tuned=False,
    ),
    Suite(
        "portable",
        "The portable path",
        (
            *(Comparison(_block_scaled(format), TORCH_BF16, LARGE) for format in PACKED),
            Comparison(FP8_ROW, TORCH_BF16, LARGE),
        ),
        portable=True,
        tuned=False,
    ),
)

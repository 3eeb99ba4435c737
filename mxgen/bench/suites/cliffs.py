"""Random calls beside their floors, to find those that are far slower than the card allows.

Every call moves more than ten megabytes, so that the latency of a launch does not head the list.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from random import Random

from mxgen.bench.suites.contenders import (
    CAST_KINDS,
    RESIDUAL,
    CastContender,
    Floor,
    MatmulContender,
    MoeContender,
    k_step,
)
from mxgen.bench.suites.shapes import ExpertsShape, MoeShape, Shape
from mxgen.bench.suites.suite import Comparison, Suite
from mxgen.formats import PRECISIONS, PRESETS, get_format, round_up

SEED = 0
COUNT = 120

_FLOAT_FORMATS = tuple(name for name, format in PRESETS.items() if format.element.kind == "float")
_ROW_FORMATS = ("fp8_row", "fp8_1x128", "mxfp8", "mxfp4", "nvfp4")
_EPILOGUES = ("gelu", "relu2", "swiglu", f"y + {RESIDUAL}")
_ALIGNMENTS = (128, 128, 128, 64, 32, 16, 8)


def cliffs(seed: int = SEED, calls: Iterable[int] = range(COUNT)) -> Suite:
    """A call depends only on the seed and its own number, so it can be drawn again alone."""
    comparisons = []
    for number in dict.fromkeys(calls):
        random = Random(f"{seed}/{number}")
        (draw,) = random.choices((_matmul, _cast, _moe), (7, 1.5, 1.5))
        ours, shape, description = draw(random)
        comparisons.append(Comparison(ours, Floor(), (shape,), label=f"seed {seed}, call {number}: {description}"))
    return Suite("cliffs", "Random calls beside their floors", tuple(comparisons), tuned=False, listed=("",))


def _size(random: Random, least: int, most: int, multiple: int = 1) -> int:
    """Each power of two between them is as likely as any other."""
    return round_up(int(least * ((most + 1) / least) ** random.random()), multiple)


def _ragged(random: Random, least: int, most: int) -> int:
    return _size(random, least, most, random.choice(_ALIGNMENTS))


def _formats(random: Random) -> tuple[str, str]:
    """Of A and W: 16-bit activations, a format by itself, or any two."""
    (kind,) = random.choices(("bf16", "fp16", "same", "mixed"), (4, 1.5, 3, 1.5))
    if kind == "same":
        w = random.choice(_FLOAT_FORMATS)
        return "fp8_1x128" if w == "fp8_128x128" else w, w
    return random.choice(_ROW_FORMATS) if kind == "mixed" else kind, random.choice(tuple(PRESETS))


def _precision(random: Random, a: str) -> str:
    return random.choice(PRECISIONS) if a in PRESETS and random.random() < 0.6 else "exact"


def _matmul_shape(random: Random, a: str, w: str) -> Shape:
    (kind,) = random.choices(("dense", "stack", "m", "k"), (6.5, 0.5, 2, 1))
    if kind in ("dense", "stack"):
        n, k = _ragged(random, 6144, 16384), _ragged(random, 6144, 16384)
        if kind == "dense":
            return Shape(_size(random, 1, 8192), n, k)
        return Shape(_size(random, 1, 512), n, k, _size(random, 2, 8), grouping="stack")
    n, groups, uneven = _ragged(random, 2048, 4096), _size(random, 8, 16), random.random() < 0.7
    if kind == "k":
        k = _size(random, 128, 2048, k_step(a, w))
        return Shape(_ragged(random, 1024, 4096), n, k, groups, grouping="k", uneven=uneven)
    empty = groups * random.choice((0, 0, 1, 3))
    return Shape(_size(random, 1, 1024), n, _ragged(random, 2048, 4096), groups, empty=empty, uneven=uneven)


def _matmul(random: Random) -> tuple[MatmulContender, Shape, str]:
    def chance(share: float) -> bool:
        return random.random() < share

    a, w = _formats(random)
    shape = _matmul_shape(random, a, w)
    layout = random.choice(("plain", "swizzled", "repacked")) if get_format(w).can_swizzle else "plain"
    along_k, epilogue = shape.grouping == "k", random.choice(_EPILOGUES) if chance(0.3) else None
    matmul = MatmulContender(
        a,
        w,
        _precision(random, a),
        swizzled=(get_format(a).can_swizzle and chance(0.5), layout == "swizzled"),
        out="fp32" if chance(0.5 if along_k else 0.1) else "fp16" if a == "fp16" else "bf16",
        casts_a=a in PRESETS and not shape.groups and chance(0.3),
        repacked=layout == "repacked" and not along_k,
        batch_invariant=chance(0.15),
        bias=chance(0.3),
        epilogue=epilogue,
        interleaved=epilogue == "swiglu" and chance(0.5),
    )
    if not along_k and chance(0.1):
        matmul = replace(matmul, out="bf16", out_format=random.choice(_ROW_FORMATS))
    unnamed = {
        "A swizzled": matmul.swizzled[0],
        "W swizzled": matmul.swizzled[1],
        "with the cast of A": matmul.casts_a,
        f"to {matmul.out}": matmul.out != "bf16",
    }
    return matmul, shape, ", ".join([f"gemm {matmul.name}", *(text for text, holds in unnamed.items() if holds)])


def _cast(random: Random) -> tuple[CastContender, Shape, str]:
    kind = random.choice(CAST_KINDS)
    format = random.choice(_ROW_FORMATS if kind.startswith("after") else tuple(PRESETS))
    cast = CastContender(format, kind, swizzled=get_format(format).can_swizzle and random.random() < 0.5)
    shape = Shape(_size(random, 4096, 16384, random.choice((1, 8, 128))), 0, _ragged(random, 2048, 16384))
    return cast, shape, f"cast {cast.name}{', swizzled' * cast.swizzled}"


def _moe(random: Random) -> tuple[MoeContender, MoeShape, str]:
    a, w = random.choice(("bf16", "bf16", "fp16", "fp8_row", "fp8_1x128", "mxfp8")), random.choice(tuple(PRESETS))
    moe = MoeContender(a, w, _precision(random, a), repacked=get_format(w).can_swizzle and random.random() < 0.5)
    count, top = random.choice((32, 48, 64, 128)), random.choice((4, 6, 8))
    hidden, inner = _size(random, 2048, 4096, 64), _size(random, 1024, 2048, random.choice((128, 32)))
    epilogue = random.choice(("swiglu", "swiglu_oai"))
    interleaved, biased, skewed = (random.random() < 0.4 for _ in range(3))
    model = f"{count} experts of {hidden}x{inner}, top {top}"
    experts = ExpertsShape(model, count, top, hidden, inner, epilogue, interleaved, biased)
    description = f"moe {moe.name}, {epilogue}{', interleaved' * interleaved}{', bias' * biased}"
    return moe, MoeShape(experts, _size(random, 1, 4096), skewed), description

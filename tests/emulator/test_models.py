"""The models against values worked out from the instruction set."""

import ml_dtypes
import numpy as np
import pytest

from mxgen.plan.program import TensorMap
from tests.emulator.snippet import AWAIT, elementwise, pointer, run

NARROW = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
NAN, INF, ONE = 0x7FC00000, 0x7F800000, 0x3F800000

BARRIER = 'asm("mbarrier.init.shared::cta.b64 [%0], 1; fence.proxy.async;" :: "r"(bar));'
WAIT = (
    'asm("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], 0; @!p bra again; }" :: "r"(bar));'
)


def evaluate(statements, inputs):
    padded = np.zeros((-(-len(inputs) // 32) * 32, 3), np.uint32)
    padded[: len(inputs)] = inputs
    body, arrays, geometry = elementwise(statements, padded)
    run(body, arrays, **geometry)
    return arrays["out"][:, : len(inputs)]


def test_scalar_instructions():
    cases = [
        ("cvt.rn.satfinite.e4m3x2.f32 h, %1, %2", (NAN, INF, 0), 0x7F7E),
        ("cvt.rn.satfinite.e5m2x2.f32 h, %1, %2", (INF | 1 << 31, ONE, 0), 0xFB3C),
        ("cvt.rn.satfinite.e2m1x2.f32 b, %1, %2", (NAN, 0xC0200000, 0), 0x7C),  # -2.5 ties to -2
        ("cvt.rp.satfinite.ue8m0x2.f32 h, %1, %2", (ONE + 1, ONE, 0), 0x807F),
        ("cvt.rp.satfinite.ue8m0x2.f32 h, %1, %2", (NAN, 0x7F7FFFFF, 0), 0xFFFE),
        ("cvt.rz.ue8m0x2.f32 h, %1, %2", (0x3FFFFFFF, 0, 0), 0x7F00),
        ("cvt.rn.bf16x2.ue8m0x2 %0, h1", (0x7F00, 0, 0), 0x3F800040),
        ("cvt.rn.bf16x2.f32 %0, %1, %2", (0x3F808000, 0x3F818000, 0), 0x3F803F82),
        ("cvt.rn.f16x2.f32 %0, %1, %2", (0x477FF000, 0x33000001, 0), 0x7C000001),
        ("mul.rn.bf16x2 %0, %1, %2", (0x00010040, 0x43004000, 0), 0x00800080),  # subnormals count
        ("fma.rn.bf16x2 %0, %1, %2, %3", (0x3F88, 0x3F88, 0x0001), 0x3F91),  # a tiny addend breaks the tie
        ("sub.f16x2 %0, %1, %2", (0x40003C00, 0x3C003C00, 0), 0x3C000000),
        ("max.bf16x2 %0, %1, %2", (0x7FC08000, 0x3F800000, 0), 0x3F800000),
        ("max.NaN.f32 %0, %1, %2", (ONE, NAN, 0), 0x7FFFFFFF),
        ("max.xorsign.abs.f16x2 %0, %1, %2", (0xC000BC00, 0x3C00C400, 0), 0xC0004400),
        ("prmt.b32 %0, %1, %2, %3", (0x83020100, 0x07060504, 0xB371), 0xFF830701),
        ("lop3.b32 %0, %1, %2, %3, 0xEA", (0xFF00, 0x0FF0, 0x1), 0x0F01),  # (a & b) | c
        ("shr.s32 %0, %1, %2", (1 << 31, 40, 0), 0xFFFFFFFF),
    ]
    results = evaluate([statement for statement, _, _ in cases], [inputs for _, inputs, _ in cases]).diagonal()
    assert [(case[0], hex(got)) for case, got in zip(cases, results, strict=True) if got != case[2]] == []


@pytest.mark.parametrize("name", NARROW)
def test_narrow_conversions_match_ml_dtypes(name):
    dtype, small = NARROW[name], name == "e2m1"
    limit, codes = float(ml_dtypes.finfo(dtype).max), np.arange(2 ** ml_dtypes.finfo(dtype).bits, dtype=np.uint8)
    values = np.arange(0, 2**32, 2**17, dtype=np.uint32).view(np.float32)  # has every tie
    values = values[~np.isnan(values)]
    inputs = np.stack([np.resize(codes, values.size), values.view(np.uint32), 0 * values.view(np.uint32)], axis=1)
    statements = [
        f"cvt.rn.satfinite.{name}x2.f32 {'b' if small else 'h'}, %3, %2",
        f"cvt.rn.f16x2.{name}x2 %0, {'b1' if small else 'h1'}",
    ]
    encoded, decoded = evaluate(statements, inputs)
    np.testing.assert_array_equal(encoded, values.clip(-limit, limit).astype(dtype).view(np.uint8))
    np.testing.assert_array_equal(decoded[: codes.size].astype("u2").view("f2"), codes.view(dtype).astype("f2"))


def test_directed_rounding():
    out = np.zeros(4, np.float32)
    body = """p.out[0] = __fmaf_rz(1, 1, -0x1p-99f); p.out[1] = __fadd_ru(1, 0x1p-99f);
              p.out[2] = __fmul_rz(0x1p99f, 0x1p99f); p.out[3] = __fsub_rd(1, 1);"""
    run(body, {"out": out}, threads=1)
    assert out.view(np.uint32).tolist() == [ONE - 1, ONE + 1, INF - 1, 1 << 31]


def test_warp_exchanges():
    out = np.zeros((4, 32), np.uint32)
    body = """p.out[t] = __shfl_xor_sync(~0u, t, 5); p.out[32 + t] = __shfl_up_sync(~0u, t, 3, 8);
              p.out[64 + t] = __reduce_max_sync(t < 16 ? 0xFFFFu : 0xFFFF0000u, t);
              p.out[96 + t] = __ballot_sync(~0u, t % 3);"""
    run(body, {"out": out})
    t = np.arange(32)
    np.testing.assert_array_equal(out, [t ^ 5, np.where(t % 8 < 3, t, t - 3), t | 15, 0 * t + 0xB6DB6DB6])


def mma(opcode, a, b, c, *, target, tail="", scales=None):
    """D for A (16 by 32 bytes), B (8 by 32 bytes) and C. `scales` has each lane's two scale registers."""
    body = f"""{AWAIT} const u32 g = t / 4, *a = p.a + 8 * g + t % 4, *b = p.b + 8 * g + t % 4;
        float* d = p.d + 8 * g + t % 4 * 2;
        asm("mma.sync.aligned.{opcode} {{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}}{tail};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[64]), "+f"(d[65])
            : "r"(a[0]), "r"(a[64]), "r"(a[4]), "r"(a[68]), "r"(b[0]), "r"(b[4]), "r"(p.s[t]), "r"(p.s[32 + t]));"""
    d = np.full((16, 8), c, np.float32)
    scales = np.zeros(256, np.uint8) if scales is None else scales
    run(body, {"a": a.view(np.uint32), "b": b.view(np.uint32), "s": scales.view(np.uint32), "d": d}, target=target)
    return d


@pytest.mark.parametrize(("target", "expected"), [("sm_89", 2**14 + 30), ("sm_120", 2**14 + 31 * 1.5 + 15 * 1.5)])
def test_fp8_products_are_cut_to_the_accumulator_s_bits(target, expected):
    # Beside 2^14, 13 fraction bits leave steps of 2: a product of 1.5 is lost, and one of 3 counts as 2.
    a, b = np.full((16, 32), 1.5), np.ones((8, 32))
    a[:, 0], b[:, 0], b[:, 1:16] = 128, 128, 2
    d = mma("m16n8k32.row.col.f32.e4m3.e4m3.f32", a.astype(NARROW["e4m3"]), b.astype(NARROW["e4m3"]), 0, target=target)
    np.testing.assert_array_equal(d, np.full((16, 8), expected))


def test_sums_are_truncated_and_keep_nan_and_inf():
    a, b = np.zeros((16, 16), ml_dtypes.bfloat16), np.ones((8, 16), ml_dtypes.bfloat16)
    a[:6, 0] = 3 * 2.0**-25, -(2.0**-25), -(2.0**-26), np.inf, np.inf, np.nan
    a[4, 1] = -np.inf
    d = mma("m16n8k16.row.col.f32.bf16.bf16.f32", a, b, 1, target="sm_90")
    np.testing.assert_array_equal(d[:6, 0], [1, 1 - 2.0**-24, 1, np.inf, np.nan, np.nan])


def fp4_operands(rows, seed):
    """Packed random FP4 rows of K = 64, and their values."""
    codes = np.random.default_rng(seed).integers(0, 16, (rows, 64), dtype=np.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4, codes.view(NARROW["e2m1"]).astype(np.float64)


def test_scale_selectors_pick_lanes_and_bytes():
    (a, a_values), (b, b_values) = fp4_operands(16, 0), fp4_operands(8, 1)
    scales = np.random.default_rng(2).integers(125, 130, (2, 32, 4), dtype=np.uint8)
    opcode = "m16n8k64.row.col.kind::mxf4.block_scale.scale_vec::2X.f32.e2m1.e2m1.f32.ue8m0"
    d = mma(opcode, a, b, 0.5, target="sm_120", tail=", %10, {2, 1}, %11, {0, 3}", scales=scales)
    m, n, factors = np.arange(16), np.arange(8), 2.0 ** (scales - 127.0)
    a_values *= factors[0, 4 * (m % 8) + 2 + m // 8, 2:].repeat(32, axis=1)
    b_values *= factors[1, 4 * n + 3, :2].repeat(32, axis=1)
    np.testing.assert_array_equal(d, a_values @ b_values.T + 0.5)


@pytest.mark.parametrize("span", [32, 64, 128])
def test_tma_swizzles_and_fills_with_zeros(span):
    source, out = np.arange(6 * 256, dtype=np.uint16).astype(np.uint8).reshape(6, 256) | 1, np.zeros(8 * span, np.uint8)
    source += 2 * np.arange(6, dtype=np.uint8)[:, None]
    body = f"""{AWAIT} const u32 bar = base + 1024; {BARRIER}
        asm("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(bar), "r"(8 * p.span));
        asm("cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1, {{16, 1}}], [%2];"
            :: "r"(base), "l"(&p.map), "r"(bar));
        {WAIT} for (int i = 0; i < 8 * p.span; ++i) p.out[i] = shared[i];"""
    maps = {"map": TensorMap(pointer("source", source), "u8", (250, 6), (256,), (span, 8), span), "span": span}
    run(body, {"source": source, "out": out}, target="sm_90", threads=1, shared_bytes=1032, maps=maps)
    offsets = np.arange(8 * span)
    tile = out[offsets ^ (offsets >> 7 & span // 16 - 1) << 4].reshape(8, span)
    np.testing.assert_array_equal(tile, np.pad(source[1:, 16 : 16 + span], ((0, 3), (0, 0))))


def test_padded_ldmatrix_spreads_fp6_over_bytes():
    codes = np.random.default_rng(0).integers(0, 64, (8, 16), dtype=np.uint8)
    bits = np.unpackbits(codes[..., None], axis=-1, count=6, bitorder="little").reshape(8, 96)
    rows, out = np.pad(np.packbits(bits, axis=1, bitorder="little"), ((0, 0), (0, 4))), np.zeros(32, np.uint32)
    body = """for (int i = t; i < 128; i += 32) shared[i] = p.rows[i];
        __syncwarp();
        asm("ldmatrix.sync.aligned.m8n16.x1.shared.b8x16.b6x16_p32 {%0}, [%1];"
            : "=r"(p.out[t]) : "r"(base + 16 * t));"""
    run(body, {"rows": rows, "out": out}, shared_bytes=128)
    np.testing.assert_array_equal(out.view(np.uint8).reshape(8, 16), codes)


def test_tcgen05_reads_descriptors_and_scales():
    (a, a_values), (b, b_values) = fp4_operands(128, 0), fp4_operands(256, 1)
    scales = np.random.default_rng(2).integers(1, 16, (384, 4)) / 4
    cells = [rows.reshape(-1, 8, 2, 16).swapaxes(1, 2) for rows in (a, b)]  # no swizzle: 8 rows by 16 bytes each
    tiles = scales.astype(NARROW["e4m3"]).view(np.uint8).reshape(3, 4, 32, 4).swapaxes(1, 2)
    image, d = np.concatenate([part.ravel() for part in (*cells, tiles)]), np.zeros((128, 256), np.float32)
    body = f"""{AWAIT} const u32 bar = base + 13824; u32& tmem = *(u32*)(shared + 13832);
        for (int i = t; i < 13824; i += 128) shared[i] = p.image[i];
        asm("fence.proxy.async;");
        if (t < 32) asm("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], 512;" :: "r"(bar + 8));
        if (t == 0) {BARRIER}
        __syncthreads();
        if (t == 0) {{
            for (int i = 0; i < 3; ++i)
                asm("tcgen05.cp.cta_group::1.32x128b.warpx4 [%0], %1;"
                    :: "r"(tmem + 256 + 4 * i), "l"(0x4008ull << 32 | (base + 12288 + 512 * i) >> 4));
            const u64 layout = 0x4010ull << 32 | 8 << 16;
            asm("tcgen05.mma.cta_group::1.kind::mxf4nvf4.block_scale.block16"
                " [%0], %1, %2, 0x08400480, [%0+256], [%0+260], 0;"
                :: "r"(tmem), "l"(layout | base >> 4), "l"(layout | (base + 4096) >> 4));
            asm("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" :: "r"(bar));
        }}
        {WAIT}
        for (int n = 0; n < 256; ++n)
            asm("tcgen05.ld.sync.aligned.32x32b.x1.b32 {{%0}}, [%1]; tcgen05.wait::ld.sync.aligned;"
                : "=f"(p.d[256 * t + n]) : "r"(tmem + (t / 32 * 32 << 16) + n));
        __syncthreads();
        if (t < 32) asm("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, 512;" :: "r"(tmem));"""
    run(body, {"image": image, "d": d}, target="sm_100", threads=128, shared_bytes=13836)
    factors = scales.repeat(16, axis=1)
    np.testing.assert_array_equal(d, (a_values * factors[:128]) @ (b_values * factors[128:]).T)

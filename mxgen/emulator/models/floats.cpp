// Floating-point arithmetic and conversions, scalar and packed.
#include "numbers.h"

namespace {

// a * b + c with a sticky last bit, so that rounding it to a narrower type rounds only once. The product is exact.
double fused(double a, double b, double c) {
    const double product = a * b, sum = product + c, part = sum - product;
    const double error = (product - (sum - part)) + (c - part);
    const u64 bits = bit_cast<u64>(sum);
    if (!(error < 0 || error > 0) || bits & 1) return sum;
    return bit_cast<double>((error > 0) == (sum > 0) ? bits + 1 : bits - 1);
}

// A NaN loses to a number, and -0 is less than +0.
double extreme(double a, double b, bool largest) {
    if (a != a || b != b) return a == a ? a : b;
    if (a == b) return bool(__builtin_signbit(a)) == largest ? b : a;
    return (a > b) == largest ? a : b;
}

Rounding rounding_of(const Opcode& op) {
    return op.has("rz") ? TO_ZERO : op.has("rp") ? UPWARD : op.has("rm") ? DOWNWARD : NEAREST;
}

int lanes_of(const char* type) { return strstr(type, "x2") ? 2 : 1; }

// FP6 codes take a byte each.
int container_bits(const Number& number) { return number.bits() == 6 ? 8 : number.bits(); }

// Applies `function` to each lane of up to three operands.
Model lanewise(const Opcode& op, double (*function)(double, double, double)) {
    const char* type = op.types()[0];
    const Number* number = &number_named(type);
    const int lanes = lanes_of(type), bits = number->bits();
    const Rounding rounding = rounding_of(op);
    const double flush_below = op.has("ftz") ? __builtin_ldexp(1, 1 - number->bias()) : 0;
    return [=, decode = Decoder(*number)](Call& c) {
        const auto flushed = [&](double x) { return __builtin_fabs(x) < flush_below ? x * 0 : x; };
        u64 operands[3] = {}, result = 0;
        for (int i = 1; i < smaller(c.arity, 4); ++i) operands[i - 1] = c.get(i);
        for (int lane = 0; lane < lanes; ++lane) {
            double x[3] = {0, 0, __builtin_nan("")};
            for (int i = 1; i < smaller(c.arity, 4); ++i) x[i - 1] = flushed(decode(operands[i - 1] >> lane * bits));
            result |= number->encode(flushed(function(x[0], x[1], x[2])), rounding) << lane * bits;
        }
        c.set(0, result);
    };
}

template <bool LARGEST, bool KEEP_NAN, bool XORSIGN> double min_max(double a, double b, double) {
    if (KEEP_NAN && (a != a || b != b)) return a + b;
    if (!XORSIGN) return extreme(a, b, LARGEST);
    const double magnitude = extreme(__builtin_fabs(a), __builtin_fabs(b), LARGEST);
    return bool(__builtin_signbit(a)) != bool(__builtin_signbit(b)) ? -magnitude : magnitude;
}

template <bool LARGEST> Model min_max_model(const Opcode& op) {
    const bool nan = op.has("NaN");
    const Model model =
        lanewise(op, op.has("xorsign") ? (nan ? min_max<LARGEST, true, true> : min_max<LARGEST, false, true>)
                                       : (nan ? min_max<LARGEST, true, false> : min_max<LARGEST, false, false>));
    return [=](Call& c) { c.arity == 3 ? model(c) : fail("the form with three inputs has no model"); };
}

u32 to_ue8m0(float value, bool upward, bool saturate) {
    const u32 magnitude = bit_cast<u32>(value) & 0x7FFFFFFF;
    if (value != value) return 255;
    const u32 code = magnitude <= 0x400000 ? 0 : (magnitude + (upward ? 0x7FFFFF : 0)) >> 23;  // code 0 is 2^-127
    return smaller(code, saturate ? 254u : 255u);
}

float directed(float a, float b, float c, Rounding rounding) {
    static const Number& f32 = number_named("f32");
    const double sum = rounding == DOWNWARD ? -fused(-a, b, -c) : fused(a, b, c);  // rounding down, x - x is -0
    return bit_cast<float>(f32.encode(sum, rounding));
}

int to_int(double value) { return value != value ? 0 : int(larger(-0x1p31, smaller(0x1p31 - 1, value))); }

}  // namespace

extern "C" {
float __fadd_rn(float a, float b) { return canonical(a + b); }
float __fsub_rn(float a, float b) { return canonical(a - b); }
float __fmul_rn(float a, float b) { return canonical(a * b); }
float __fdiv_rn(float a, float b) { return canonical(a / b); }
float __fmaf_rn(float a, float b, float c) { return canonical(__builtin_fmaf(a, b, c)); }
#define DIRECTED(r, rounding)                                                                              \
    float __fadd_##r(float a, float b) { return directed(a, 1, b, rounding); }                             \
    float __fsub_##r(float a, float b) { return directed(a, 1, -b, rounding); }                            \
    float __fmul_##r(float a, float b) { return directed(a, b, __builtin_copysignf(0, a * b), rounding); } \
    float __fmaf_##r(float a, float b, float c) { return directed(a, b, c, rounding); }
DIRECTED(rz, TO_ZERO)
DIRECTED(ru, UPWARD)
DIRECTED(rd, DOWNWARD)
float __saturatef(float a) { return a > 0 ? smaller(a, 1.0f) : 0; }
float __frcp_rn(float a) { return canonical(1 / a); }
float __fsqrt_rn(float a) { return canonical(__builtin_sqrtf(a)); }
float __frsqrt_rn(float a) { return canonical(1 / __builtin_sqrt(a)); }
float emu_fmax(float a, float b) { return canonical(extreme(a, b, true)); }
float emu_fmin(float a, float b) { return canonical(extreme(a, b, false)); }
int __float2int_rn(float a) { return to_int(__builtin_rintf(a)); }
int __float2int_rz(float a) { return to_int(a); }
}

#define ROUND "(.r[nzp])?(.ftz)?"
#define FLOAT ".(f32|b?f16(x2)?)"

MODEL("add" ROUND FLOAT) {
    return lanewise(op, [](double a, double b, double) { return fused(a, 1, b); });
}
MODEL("sub" ROUND FLOAT) {
    return lanewise(op, [](double a, double b, double) { return fused(a, 1, -b); });
}
MODEL("mul" ROUND FLOAT) {
    return lanewise(op, [](double a, double b, double) { return a * b; });
}
MODEL("fma" ROUND FLOAT) { return lanewise(op, fused); }
MODEL("abs(.ftz)?" FLOAT) {
    return lanewise(op, [](double a, double, double) { return __builtin_fabs(a); });
}
MODEL("neg(.ftz)?" FLOAT) {
    return lanewise(op, [](double a, double, double) { return -a; });
}
MODEL("max(.ftz)?(.NaN)?(.xorsign.abs)?" FLOAT) { return min_max_model<true>(op); }
MODEL("min(.ftz)?(.NaN)?(.xorsign.abs)?" FLOAT) { return min_max_model<false>(op); }

// The approximate forms are rounded correctly here, so their last bits may differ from the hardware's.
MODEL("div.(rn|approx|full)(.ftz)?.f32") {
    return lanewise(op, [](double a, double b, double) { return a / b; });
}
MODEL("rcp.(rn|approx)(.ftz)?.f32") {
    return lanewise(op, [](double a, double, double) { return 1 / a; });
}
MODEL("sqrt.(rn|approx)(.ftz)?.f32") {
    return lanewise(op, [](double a, double, double) { return __builtin_sqrt(a); });
}
MODEL("rsqrt.approx(.ftz)?.f32") {
    return lanewise(op, [](double a, double, double) { return 1 / __builtin_sqrt(a); });
}
MODEL("ex2.approx(.ftz)?" FLOAT) {
    return lanewise(op, [](double a, double, double) { return __builtin_exp2(a); });
}
MODEL("tanh.approx" FLOAT) {
    return lanewise(op, [](double a, double, double) { return __builtin_tanh(a); });
}

#define CONVERTIBLE ".(f32|b?f16(x2)?|(e4m3|e5m2|e3m2|e2m3|e2m1)x2)"

// With two sources, the first goes to the upper half.
MODEL("cvt(.r[nzpm]|.satfinite|.relu)*" CONVERTIBLE CONVERTIBLE) {
    const std::vector<const char*> types = op.types();
    const Number *to = &number_named(types[0]), *from = &number_named(types[1]);
    const int lanes = lanes_of(types[0]), to_bits = container_bits(*to), from_bits = container_bits(*from);
    const bool packed = lanes_of(types[1]) == 2, saturate = op.has("satfinite"), relu = op.has("relu");
    return [=, rounding = rounding_of(op), decode = Decoder(*from)](Call& c) {
        u32 result = 0;
        for (int lane = 0; lane < lanes; ++lane) {
            const double value = decode(packed ? c.get(1) >> lane * from_bits : c.get(lanes - lane));
            result |= to->encode(relu && value <= 0 ? 0 : value, rounding, saturate) << lane * to_bits;
        }
        c.set(0, result);
    };
}

MODEL("cvt.r[zp](.satfinite)?.ue8m0x2.(f32|bf16x2)") {
    return [upward = op.has("rp"), saturate = op.has("satfinite"), packed = op.has("bf16x2")](Call& c) {
        const u32 high = packed ? c.get(1) & 0xFFFF0000 : c.get(1), low = packed ? c.get(1) << 16 : c.get(2);
        c.set(0, to_ue8m0(bit_cast<float>(high), upward, saturate) << 8 |
                     to_ue8m0(bit_cast<float>(low), upward, saturate));
    };
}

MODEL("cvt.rn.bf16x2.ue8m0x2") {
    return [](Call& c) {
        const auto widened = [](u32 code) { return code == 255 ? 0x7FFF : code ? code << 7 : 0x40; };
        c.set(0, widened(field(c.get(1), 8, 8)) << 16 | widened(field(c.get(1), 0, 8)));
    };
}

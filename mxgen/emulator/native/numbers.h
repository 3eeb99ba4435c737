// Floating-point types by their bit fields, and the tensor cores' way of summing.
#pragma once

#include "ordering.h"

// A value as significand * 2^exponent, not normalised: a subnormal keeps its type's smallest exponent.
struct Term {
    float significand;
    int exponent;
};
constexpr int ZERO_EXPONENT = -2000, SPECIAL_EXPONENT = 10000;  // for zeros, and for NaN and Inf

enum Rounding { NEAREST, TO_ZERO, UPWARD, DOWNWARD };

struct Number {
    enum Specials { NONE, NAN_ONLY, IEEE };
    const char* name;
    int exponent_bits, mantissa_bits;
    Specials specials;

    int bits() const { return 1 + exponent_bits + mantissa_bits; }
    int bias() const { return (1 << (exponent_bits - 1)) - 1; }
    Term term(u32 code) const;
    const Term* terms() const;    // of every code, for types of up to 16 bits
    const float* values() const;  // likewise; none for f32
    u32 encode(double value, Rounding rounding = NEAREST, bool saturate = false) const;
};

// Reads a code from the low bits of a word.
struct Decoder {
    const float* values;
    u32 mask;
    explicit Decoder(const Number& number) : values(number.values()), mask(field(~0u, 0, number.bits())) {}
    double operator()(u32 word) const { return values ? values[word & mask] : bit_cast<float>(word); }
};

const Number& number_named(const char* name);  // ignores a suffix such as x2
Term scale_term(u8 code, bool power_of_two);   // ue8m0, or else ue4m3
float canonical(float value);                  // every NaN that arithmetic makes is 0x7FFFFFFF

struct Accumulation {
    int products;       // summed in one step
    int fraction_bits;  // kept of each, after alignment to the largest exponent
    int result_bits;    // kept of the sum
};

// The right operand of a matrix product, by K and then by column.
struct Columns {
    alignas(32) float significands[64][256 + 8];
    alignas(32) int exponents[64][256 + 8];
    void set(int k, int column, Term term) {
        significands[k][column] = term.significand, exponents[k][column] = term.exponent;
    }
};

inline Term scaled(Term term, Term scale) {
    return {term.significand * scale.significand, term.exponent + scale.exponent};
}

// sums[column] += row . column, for `columns` columns, a multiple of 8.
void accumulate(float* sums, const Term* row, const Columns& right, int depth, int columns, Accumulation how);

// The FP4 instructions of K = 64. Each group of 16 is summed exactly, and then scaled.
struct Fp4Vector {
    alignas(32) float values[16][4];  // by place in the group, then by group
    alignas(16) float scale_significands[4];
    alignas(16) int scale_exponents[4];

    void set(int k, u32 code) {
        static constexpr float VALUES[16] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6};
        values[k % 16][k / 16] = VALUES[code & 15];
    }
    void set_scale(int group, Term scale) {
        scale_significands[group] = scale.significand, scale_exponents[group] = scale.exponent;
    }
};
float accumulate_fp4(float sum, const Fp4Vector& row, const Fp4Vector& column);

// An operand in shared memory, as a wgmma or tcgen05 descriptor gives it.
struct SharedMatrix {
    u32 start, leading, stride, span;
    AsyncOperation reader;
    SharedMatrix(u64 descriptor, u32 swizzle_span, AsyncOperation operation);
    const u8* k_major(int row, int byte) const;  // the 16 bytes that start there
    const u8* mn_major(int row, int k, int element_bytes) const;
};

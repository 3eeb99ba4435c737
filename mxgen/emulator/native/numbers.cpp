#include "numbers.h"

namespace {

const Number NUMBERS[] = {
    {"f32", 8, 23, Number::IEEE}, {"bf16", 8, 7, Number::IEEE},     {"f16", 5, 10, Number::IEEE},
    {"e5m2", 5, 2, Number::IEEE}, {"e4m3", 4, 3, Number::NAN_ONLY}, {"e3m2", 3, 2, Number::NONE},
    {"e2m3", 2, 3, Number::NONE}, {"e2m1", 2, 1, Number::NONE},
};
const Number &F32 = NUMBERS[0], &E4M3 = NUMBERS[4];

using Floats = float __attribute__((vector_size(32)));
using Ints = int __attribute__((vector_size(32)));

double power_of_two(int exponent) { return bit_cast<double>(u64(exponent + 1023) << 52); }

// total * 2^exponent, cut towards zero to `bits` fraction bits.
float truncated(i64 total, int exponent, int bits) {
    if (!total) return 0;
    const double value = bit_cast<double>(bit_cast<u64>(total * power_of_two(exponent)) & ~0ull << (52 - bits));
    return __builtin_fabs(value) >= 0x1p-126 ? float(value)
                                             : bit_cast<float>(F32.encode(value, TO_ZERO) & ~0u << (23 - bits));
}

// One fused step for eight columns.
void fused_step(float* sums, const Term* row, const Columns& right, int first, int column, Accumulation how) {
    const auto exponents = [&](int k) {
        return *reinterpret_cast<const Ints*>(&right.exponents[k][column]) + row[k].exponent;
    };
    const auto products = [&](int k) {
        return *reinterpret_cast<const Floats*>(&right.significands[k][column]) * row[k].significand;
    };
    const int end = first + how.products;

    Ints bits;
    memcpy(&bits, sums, sizeof bits);
    const Ints biased = bits >> 23 & 255, mantissa = (bits & 0x7FFFFF) | (biased ? 0x800000 : 0 * bits);
    const Ints own_exponent = !mantissa       ? ZERO_EXPONENT
                              : biased == 255 ? SPECIAL_EXPONENT
                              : biased        ? biased - 127
                                              : -126;
    Ints top = own_exponent;
    for (int k = first; k < end; ++k) top = top > exponents(k) ? top : exponents(k);

    const Ints shift = how.fraction_bits + 127 - top;
    const auto aligned = [&](Floats significand, Ints exponent) {
        const Ints power = exponent + shift;
        return __builtin_convertvector(significand * Floats((power > 64 ? power : 64) << 23), Ints);
    };
    const Ints own = aligned(__builtin_convertvector(bits < 0 ? -mantissa : mantissa, Floats) * 0x1p-23f, own_exponent);
    Ints even = {}, odd = {};  // 16 terms fit 32 bits
    for (int k = first; k < end; k += 2)
        even += aligned(products(k), exponents(k)), odd += aligned(products(k + 1), exponents(k + 1));

    for (int i = 0; i < 8; ++i) {
        if (top[i] < SPECIAL_EXPONENT / 4) {
            sums[i] = truncated(i64(own[i]) + even[i] + odd[i], top[i] - how.fraction_bits, how.result_bits);
        } else {
            for (int k = first; k < end; ++k) sums[i] += products(k)[i];
            sums[i] = canonical(sums[i]);
        }
    }
}

}  // namespace

float canonical(float value) { return value == value ? value : bit_cast<float>(0x7FFFFFFF); }

const Number& number_named(const char* name) {
    for (const Number& number : NUMBERS)
        if (!strncmp(name, number.name, strlen(number.name))) return number;
    fail("the type %s has no model", name);
}

Term Number::term(u32 code) const {
    const u32 mantissa = field(code, 0, mantissa_bits), exponent = field(code, mantissa_bits, exponent_bits);
    const float sign = field(code, bits() - 1, 1) ? -1 : 1;
    if (exponent == field(~0u, 0, exponent_bits)) {
        if (specials == IEEE) return {mantissa ? __builtin_nanf("") : sign * __builtin_inff(), SPECIAL_EXPONENT};
        if (specials == NAN_ONLY && mantissa == field(~0u, 0, mantissa_bits))
            return {__builtin_nanf(""), SPECIAL_EXPONENT};
    }
    const float significand = sign * (mantissa * float(power_of_two(-mantissa_bits)) + (exponent != 0));
    return {significand, significand ? larger<int>(exponent, 1) - bias() : ZERO_EXPONENT};
}

const Term* Number::terms() const {
    static std::vector<Term> tables[sizeof NUMBERS / sizeof *NUMBERS];
    std::vector<Term>& table = tables[this - NUMBERS];
    for (u32 code = table.size(); code < 1u << bits(); ++code) table.push_back(term(code));
    return table.data();
}

const float* Number::values() const {
    static std::vector<float> tables[sizeof NUMBERS / sizeof *NUMBERS];
    if (this == &F32) return nullptr;
    std::vector<float>& table = tables[this - NUMBERS];
    for (u32 code = table.size(); code < 1u << bits(); ++code)
        table.push_back(__builtin_ldexpf(term(code).significand, term(code).exponent));
    return table.data();
}

u32 Number::encode(double value, Rounding rounding, bool saturate) const {
    const u32 ones = field(~0u, 0, bits() - 1), infinity = ones >> mantissa_bits << mantissa_bits;
    const u32 largest = specials == IEEE ? infinity - 1 : specials == NAN_ONLY ? ones - 1 : ones;
    if (value != value) return ones;  // a type with no NaN gives its largest value
    const u64 word = bit_cast<u64>(value);
    const u32 sign = u32(word >> 63) << (bits() - 1);
    if (value == 0) return sign;

    const int exponent = int(field(word, 52, 11)) - 1023, least = 1 - bias();
    const int shift = smaller(52 - mantissa_bits + larger(least - exponent, 0), 60);
    const u64 significand = word << 12 >> 12 | 1ull << 52, unit = 1ull << shift;
    const bool outward = rounding == (sign ? DOWNWARD : UPWARD);
    const u64 nudge = rounding == NEAREST ? unit / 2 - 1 + (significand >> shift & 1) : outward ? unit - 1 : 0;
    const u64 code = (u64(larger(exponent - least, 0)) << mantissa_bits) + ((significand + nudge) >> shift);
    if (code <= largest) return sign | code;
    return sign | (!saturate && (rounding == NEAREST || outward || exponent == 1024) ? infinity : largest);
}

Term scale_term(u8 code, bool power_of_two) {
    if (!power_of_two) return E4M3.terms()[code & 0x7F];
    return code == 255 ? Term{__builtin_nanf(""), SPECIAL_EXPONENT} : Term{1, code - 127};
}

void accumulate(float* sums, const Term* row, const Columns& right, int depth, int columns, Accumulation how) {
    for (int first = 0; first < depth; first += how.products)
        for (int column = 0; column < columns; column += 8) fused_step(sums + column, row, right, first, column, how);
}

float accumulate_fp4(float sum, const Fp4Vector& row, const Fp4Vector& column) {
    constexpr int FRACTION_BITS = 35;
    const Floats *left = reinterpret_cast<const Floats*>(row.values),
                 *right = reinterpret_cast<const Floats*>(column.values);
    Floats totals = {};
    for (int i = 0; i < 8; ++i) totals += left[i] * right[i];

    const int biased = field(bit_cast<u32>(sum), 23, 8);
    int top = sum == 0 ? ZERO_EXPONENT : biased == 255 ? SPECIAL_EXPONENT : larger(biased, 1) - 127;
    Term terms[4];
    for (int group = 0; group < 4; ++group) {
        const float significand =
            (totals[group] + totals[group + 4]) * row.scale_significands[group] * column.scale_significands[group];
        terms[group] = {significand,
                        significand == 0 ? ZERO_EXPONENT : row.scale_exponents[group] + column.scale_exponents[group]};
        top = larger(top, terms[group].exponent);
    }
    if (top == ZERO_EXPONENT) return 0;
    if (top > SPECIAL_EXPONENT / 4) {
        for (const Term& term : terms) sum += term.significand;
        return canonical(sum);
    }
    i64 total = sum * power_of_two(FRACTION_BITS - top);
    for (const Term& term : terms)
        total += i64(term.significand * power_of_two(larger(term.exponent - top + FRACTION_BITS, -100)));
    return truncated(total, top - FRACTION_BITS, 23);
}

SharedMatrix::SharedMatrix(u64 descriptor, u32 swizzle_span, AsyncOperation operation)
    : start(in_block(field(descriptor, 0, 14) << 4, self->block->rank)),
      leading(field(descriptor, 16, 14) << 4),
      stride(field(descriptor, 32, 14) << 4),
      span(swizzle_span),
      reader(std::move(operation)) {
    if (field(descriptor, 49, 4))
        fail("descriptor %#lx: a base offset or an absolute leading offset has no model", descriptor);
}

const u8* SharedMatrix::k_major(int row, int byte) const {
    const u32 within = span ? row % 8 * span + byte : row % 8 * 16 + byte / 16 * leading;
    return reader.read(cluster_memory(swizzled(start + row / 8 * stride + within, span), 16, 16), 16);
}

const u8* SharedMatrix::mn_major(int row, int k, int element_bytes) const {
    const u32 byte = row * element_bytes, width = span ? span : 16;
    const u32 outer = span ? byte / width * leading + k / 8 * stride : byte / width * stride + k / 8 * leading;
    const u32 address = swizzled(start + outer + k % 8 * width + byte % width, span);
    return reader.read(cluster_memory(address, element_bytes, element_bytes), element_bytes);
}

// mma.sync with fp32 sums, plain and block-scaled.
#include "numbers.h"

namespace {

enum { D, A, B, C, A_SCALES, A_SELECTORS, B_SCALES, B_SELECTORS };

// A row of A or a column of B is 32 bytes, four from each lane of a quad in each of two registers.
struct Vector {
    u8 bytes[32];
    u32 scales = 0;  // the first is in the low byte
};

Vector vector_of(Call** lanes, int operand, int index, int scales) {
    Vector vector;
    const int quad = index % 8 * 4, lower = index / 8;
    for (int word = 0; word < 4 * lanes[0]->size(B); ++word) {
        const u32 bits = lanes[quad + word % 4]->get(operand, operand == A ? word / 4 * 2 + lower : word / 4);
        memcpy(vector.bytes + 4 * word, &bits, 4);
    }
    if (scales) {
        const int selectors = operand == A ? A_SELECTORS : B_SELECTORS;
        const u16 byte = lanes[0]->get(selectors, 0), thread = lanes[0]->get(selectors, 1);
        if (byte % scales || byte > 3 || thread > (operand == A ? 1 : 3))
            fail("the scale selector {%u, %u} is out of range", byte, thread);
        vector.scales = u32(lanes[quad + (operand == A ? 2 * thread + lower : thread)]->get(selectors - 1)) >> 8 * byte;
    }
    return vector;
}

// Runs `update(m, sums)` on each row of C, and stores it in D.
template <class Update> void each_row(Call** lanes, Update update) {
    float sums[16][8];
    for (int m = 0; m < 16; ++m) {
        for (int n = 0; n < 8; ++n) sums[m][n] = lanes[m % 8 * 4 + n / 2]->get_float(C, m / 8 * 2 + n % 2);
        update(m, sums[m]);
    }
    for (int m = 0; m < 16; ++m)
        for (int n = 0; n < 8; ++n) lanes[m % 8 * 4 + n / 2]->set(D, m / 8 * 2 + n % 2, bit_cast<u32>(sums[m][n]));
}

struct Element {
    const Term* terms;
    int bits;
    explicit Element(const char* type) : terms(number_named(type).terms()), bits(number_named(type).bits()) {}

    Term at(const Vector& vector, int k) const {
        if (bits == 16) return terms[vector.bytes[2 * k] | vector.bytes[2 * k + 1] << 8];
        const u32 byte = vector.bytes[k], shift = bits == 4 ? 2 : 0;  // e2m1 sits in the middle of its byte
        if (field(byte, shift, bits) << shift != byte)
            fail("the byte %#x has bits set outside its %d-bit element", byte, bits);
        return terms[byte >> shift];
    }
};

Accumulation accumulation_for(int bits, int depth) {
    if (launch.sm >= 120) return {depth, 25, 23};
    if (launch.sm >= 90) return {smaller(depth, 16), 25, 23};
    return bits == 16 ? Accumulation{8, 24, 23} : Accumulation{16, 13, 13};
}

}  // namespace

#define NARROW ".(e4m3|e5m2|e3m2|e2m3|e2m1)"

MODEL(
    "mma.sync.aligned(.m16n8k(8|16|32)|.row.col|.kind::(mx)?f8f6f4|.block_scale|.scale_vec::1X)+"
    ".f32(.f16.f16|.bf16.bf16|" NARROW NARROW ").f32(.ue8m0)?") {
    const std::vector<const char*> types = op.types();
    const Element left(types[1]), right(types[2]);
    return [=, depth = op.number_after("m16n8k"), scales = int(op.has("block_scale"))](Call& call) {
        whole_warp(call, [&](Call** lanes) {
            static Columns columns;
            const auto scale_of = [&](const Vector& vector) {
                return scales ? scale_term(vector.scales, true) : Term{1, 0};
            };
            for (int n = 0; n < 8; ++n) {
                const Vector column = vector_of(lanes, B, n, scales);
                const Term scale = scale_of(column);
                for (int k = 0; k < depth; ++k) columns.set(k, n, scaled(right.at(column, k), scale));
            }
            each_row(lanes, [&](int m, float* sums) {
                const Vector vector = vector_of(lanes, A, m, scales);
                const Term scale = scale_of(vector);
                Term row[32];
                for (int k = 0; k < depth; ++k) row[k] = scaled(left.at(vector, k), scale);
                accumulate(sums, row, columns, depth, 8, accumulation_for(left.bits, depth));
            });
        });
    };
}

MODEL(
    "mma.sync.aligned(.m16n8k64|.row.col|.kind::mxf4(nvf4)?|.block_scale|.scale_vec::[24]X)+.f32.e2m1.e2m1.f32.(ue8m0|ue4m3)") {
    return [scales = op.has("scale_vec::4X") ? 4 : 2, power_of_two = op.has("ue8m0")](Call& call) {
        whole_warp(call, [&](Call** lanes) {
            const auto unpacked = [&](int operand, int index) {
                const Vector vector = vector_of(lanes, operand, index, scales);
                Fp4Vector values;
                for (int k = 0; k < 64; ++k) values.set(k, vector.bytes[k / 2] >> k % 2 * 4);
                for (int group = 0; group < 4; ++group)
                    values.set_scale(group, scale_term(vector.scales >> group * scales / 4 * 8, power_of_two));
                return values;
            };
            Fp4Vector columns[8];
            for (int n = 0; n < 8; ++n) columns[n] = unpacked(B, n);
            each_row(lanes, [&](int m, float* sums) {
                const Fp4Vector row = unpacked(A, m);
                for (int n = 0; n < 8; ++n) sums[n] = accumulate_fp4(sums[n], row, columns[n]);
            });
        });
    };
}

// Moves, comparisons, and integer and bit operations.
#include "machine.h"

namespace {

struct Integer {
    int bits;
    bool is_signed;
    explicit Integer(const char* type)
        : bits(*type == 'p' ? 1 : Opcode{type + 1}.number_after("")), is_signed(*type == 's') {}
    i64 extend(u64 value) const {
        return is_signed ? i64(value << (64 - bits)) >> (64 - bits) : value << (64 - bits) >> (64 - bits);
    }
};

Model integer_model(const Opcode& op, i64 (*function)(i64, i64, i64)) {
    return [function, type = Integer(op.types()[0])](Call& c) {
        const auto operand = [&](int i) { return i < c.arity ? type.extend(c.get(i)) : 0; };
        c.set(0, type.extend(function(operand(1), operand(2), operand(3))));
    };
}

// The top bit of a selector copies the sign of the chosen byte.
u32 permute(u32 low, u32 high, u32 selectors) {
    u32 result = 0;
    for (int i = 0; i < 4; ++i) {
        const u32 byte = field(u64(high) << 32 | low, 8 * field(selectors, 4 * i, 3), 8);
        result |= (field(selectors, 4 * i + 3, 1) ? (byte >> 7) * 255 : byte) << 8 * i;
    }
    return result;
}

u32 packed_extreme(u32 a, u32 b, int bits, u32 (*pick)(u32, u32)) {
    u32 result = 0;
    for (int first = 0; first < 32; first += bits)
        result |= pick(field(a, first, bits), field(b, first, bits)) << first;
    return result;
}

}  // namespace

extern "C" {
u32 __byte_perm(u32 low, u32 high, u32 selectors) { return permute(low, high, selectors & 0x7777); }
u32 __vmaxu2(u32 a, u32 b) { return packed_extreme(a, b, 16, larger<u32>); }
u32 __vminu2(u32 a, u32 b) { return packed_extreme(a, b, 16, smaller<u32>); }
u32 __vmaxu4(u32 a, u32 b) { return packed_extreme(a, b, 8, larger<u32>); }
u32 __brev(u32 a) {
    u32 result = 0;
    for (int i = 0; i < 32; ++i) result |= (a >> i & 1) << (31 - i);
    return result;
}
}

#define INTEGER ".[usb](16|32|64)"
#define LOGICAL ".(pred|b16|b32|b64)"

// Either side may be a list of equal parts, lowest first.
MODEL("mov.(pred|[usbf](16|32|64))") {
    return [bits = Integer(op.types()[0]).bits](Call& c) {
        const int from_bits = bits / c.size(1), to_bits = bits / c.size(0);
        u64 value = 0;
        for (int i = 0; i < c.size(1); ++i) value |= (c.get(1, i) & ~0ull >> (64 - from_bits)) << i * from_bits;
        for (int i = 0; i < c.size(0); ++i) c.set(0, i, value >> i * to_bits & ~0ull >> (64 - to_bits));
    };
}

MODEL("cvt.[us](8|16|32|64).[us](8|16|32|64)") {
    return [to = Integer(op.types()[0]), from = Integer(op.types()[1])](Call& c) {
        c.set(0, to.extend(from.extend(c.get(1))));
    };
}

MODEL("setp.(eq|ne|lt|le|gt|ge)" INTEGER) {
    const bool less = op.has("ne") || op.has("lt") || op.has("le"),
               greater = op.has("ne") || op.has("gt") || op.has("ge");
    const bool equal = op.has("eq") || op.has("le") || op.has("ge");
    return [=, type = Integer(op.types()[0])](Call& c) {
        const i64 a = type.extend(c.get(1)), b = type.extend(c.get(2));
        c.set(0, a == b ? equal : (type.is_signed ? a < b : u64(a) < u64(b)) ? less : greater);
    };
}

MODEL("selp.[usbf](16|32|64)") {
    return [](Call& c) { c.set(0, c.get(c.get(3) ? 1 : 2)); };
}
MODEL("add" INTEGER) {
    return integer_model(op, [](i64 a, i64 b, i64) -> i64 { return u64(a) + b; });
}
MODEL("sub" INTEGER) {
    return integer_model(op, [](i64 a, i64 b, i64) -> i64 { return u64(a) - b; });
}
MODEL("(mul|mad).lo" INTEGER) {
    return integer_model(op, [](i64 a, i64 b, i64 c) -> i64 { return u64(a) * b + c; });
}
MODEL("max.[us](16|32)") {
    return integer_model(op, [](i64 a, i64 b, i64) { return larger(a, b); });
}
MODEL("min.[us](16|32)") {
    return integer_model(op, [](i64 a, i64 b, i64) { return smaller(a, b); });
}
MODEL("max.u16x2") {
    return [](Call& c) { c.set(0, __vmaxu2(c.get(1), c.get(2))); };
}
MODEL("min.u16x2") {
    return [](Call& c) { c.set(0, __vminu2(c.get(1), c.get(2))); };
}
MODEL("and" LOGICAL) {
    return integer_model(op, [](i64 a, i64 b, i64) { return a & b; });
}
MODEL("or" LOGICAL) {
    return integer_model(op, [](i64 a, i64 b, i64) { return a | b; });
}
MODEL("xor" LOGICAL) {
    return integer_model(op, [](i64 a, i64 b, i64) { return a ^ b; });
}
MODEL("not" LOGICAL) {
    return integer_model(op, [](i64 a, i64, i64) { return ~a; });
}
MODEL("shl.b(16|32)") {
    return integer_model(op, [](i64 a, i64 n, i64) -> i64 { return u64(a) << smaller(u32(n), 32u); });
}
MODEL("shr.[usb](16|32)") {
    return integer_model(op, [](i64 a, i64 n, i64) { return a >> smaller(u32(n), 32u); });
}
MODEL("prmt.b32") {
    return [](Call& c) { c.set(0, permute(c.get(1), c.get(2), c.get(3))); };
}

MODEL("bfe.u32") {
    return [](Call& c) { c.set(0, field(u32(c.get(1)), smaller<u8>(c.get(2), 32), smaller<u8>(c.get(3), 32))); };
}

MODEL("lop3.b32") {
    return [](Call& c) {
        const u32 x = c.get(1), y = c.get(2), z = c.get(3), table = c.get(4);
        u32 result = 0;
        for (int row = 0; row < 8; ++row)
            if (table >> row & 1) result |= (row & 4 ? x : ~x) & (row & 2 ? y : ~y) & (row & 1 ? z : ~z);
        c.set(0, result);
    };
}

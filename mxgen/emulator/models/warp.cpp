// Exchanges between the lanes of a warp.
#include "numbers.h"

namespace {

struct Exchange {
    u64 value, result;
    int source;
};

Exchange& exchange_of(Thread& lane) { return *static_cast<Exchange*>(lane.operands); }

// The result, and whether the source lane was in range.
Exchange shuffle(int mode, u32 mask, u64 value, u32 operand, u32 clamp, bool& in_range) {
    const int lane = self->lane(), segment = field(clamp, 8, 5), step = operand & 31;
    const int last = (lane & segment) | (clamp & 31 & ~segment);
    const int source = mode == UP          ? lane - step
                       : mode == DOWN      ? lane + step
                       : mode == BUTTERFLY ? lane ^ step
                                           : (lane & segment) | (step & ~segment);
    in_range = mode == UP ? source >= last : source <= last;
    Exchange mine = {value, 0, in_range ? source : lane};
    meet_in_warp(mask, &mine, [](Thread* lanes, u32 present) {
        for (int i = 0; i < 32; ++i) {
            if (!(present >> i & 1)) continue;
            Exchange& to = exchange_of(lanes[i]);
            to.result = present >> to.source & 1 ? exchange_of(lanes[to.source]).value : ~0ull;  // undefined: poison
        }
    });
    return mine;
}

template <class Combine> u32 reduce(u32 mask, u32 value, Combine combine) {
    Exchange mine = {value};
    meet_in_warp(mask, &mine, [&](Thread* lanes, u32 present) {
        u32 total = exchange_of(lanes[__builtin_ctz(present)]).value;
        for (u32 rest = present; rest &= rest - 1;)
            total = combine(total, u32(exchange_of(lanes[__builtin_ctz(rest)]).value));
        for (u32 rest = present; rest; rest &= rest - 1) exchange_of(lanes[__builtin_ctz(rest)]).result = total;
    });
    return mine.result;
}

u32 reduce_integers(int operation, u32 mask, u32 value) {
    return reduce(mask, operation == BALLOT ? value << self->lane() : value, [=](u32 a, u32 b) -> u32 {
        switch (operation) {
            case ADD:
                return a + b;
            case MIN:
                return smaller(a, b);
            case MAX:
                return larger(a, b);
            case SIGNED_MIN:
                return smaller<int>(a, b);
            case SIGNED_MAX:
                return larger<int>(a, b);
            case AND:
                return a & b;
            default:
                return a | b;
        }
    });
}

void sync_warp(u32 mask) {
    meet_in_warp(mask, nullptr, [](Thread* lanes, u32 present) {
        Message message;
        for (u32 rest = present; rest; rest &= rest - 1) message.release(lanes[__builtin_ctz(rest)]);
        for (u32 rest = present; rest; rest &= rest - 1) message.acquire(lanes[__builtin_ctz(rest)]);
    });
}

// Names a built-in in reports while it runs.
struct Doing {
    explicit Doing(const char* name) { self->doing = name; }
    ~Doing() { self->doing = nullptr; }
};

}  // namespace

extern "C" {

float emu_fmax(float, float), emu_fmin(float, float);

u64 emu_shuffle(int mode, u32 mask, u64 value, u32 lane, u32 clamp) {
    const Doing doing("a warp shuffle");
    bool in_range;
    return shuffle(mode, mask, value, lane, clamp, in_range).result;
}

u32 emu_reduce(int operation, u32 mask, u32 value) {
    const Doing doing("a warp vote or reduction");
    return reduce_integers(operation, mask, value);
}

void __syncwarp(u32 mask) {
    const Doing doing("__syncwarp");
    sync_warp(mask);
}

void __nanosleep(u32) {
    const Doing doing("__nanosleep");
    yield();
}

void __trap() { fail("trap"); }

}  // extern "C"

MODEL("bar.warp.sync") {
    return [](Call& c) { sync_warp(c.get(0)); };
}
MODEL("nanosleep.u32") {
    return [](Call&) { yield(); };
}
MODEL("trap") {
    return [](Call&) { __trap(); };
}

MODEL("shfl.sync.(idx|up|down|bfly).b32") {
    return [mode = op.has("idx")    ? INDEXED
                   : op.has("up")   ? UP
                   : op.has("down") ? DOWN
                                    : BUTTERFLY](Call& c) {
        bool in_range;
        c.set(0, shuffle(mode, c.get(4), c.get(1), c.get(2), c.get(3), in_range).result);
        if (c.size(0) > 1) c.set(0, 1, in_range);
    };
}

MODEL("elect.sync") {
    return [](Call& c) {
        const int leader = reduce_integers(MIN, c.get(1), self->lane());
        c.set(0, 0, leader), c.set(0, 1, leader == self->lane());
    };
}

MODEL("redux.sync.(add|min|max|and|or).[usb]32") {
    const bool sign = op.has("s32");
    const Reduction operation = op.has("add")   ? ADD
                                : op.has("and") ? AND
                                : op.has("or")  ? OR
                                : op.has("min") ? (sign ? SIGNED_MIN : MIN)
                                                : (sign ? SIGNED_MAX : MAX);
    return [=](Call& c) { c.set(0, reduce_integers(operation, c.get(2), c.get(1))); };
}

MODEL("redux.sync.(min|max)(.abs)?(.NaN)?.f32") {
    return [pick = op.has("max") ? emu_fmax : emu_fmin, keep = op.has("abs") ? ~0u >> 1 : ~0u,
            nan = op.has("NaN")](Call& c) {
        c.set(0, reduce(c.get(2), c.get(1) & keep, [=](u32 a, u32 b) {
                  const float x = bit_cast<float>(a), y = bit_cast<float>(b);
                  return nan && (x != x || y != y) ? 0x7FFFFFFFu : bit_cast<u32>(pick(x, y));
              }));
    };
}

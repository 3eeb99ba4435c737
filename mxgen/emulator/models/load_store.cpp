// Loads, stores, atomics, the matrix forms of them, and cp.async.
#include <memory>

#include "numbers.h"

namespace {

using Space = u8* (*)(u64 address, u32 bytes);

Space space_of(const Opcode& op) {
    if (op.has("global")) return [](u64 address, u32 bytes) { return global_memory(address, bytes, bytes); };
    if (op.has("shared::cluster")) return [](u64 address, u32 bytes) { return cluster_memory(address, bytes, bytes); };
    if (op.has("shared") || op.has("shared::cta"))
        return [](u64 address, u32 bytes) { return shared_memory(address, bytes, bytes); };
    return [](u64 address, u32 bytes) { return generic_memory(address, bytes, bytes); };
}

int bytes_of(const Opcode& op) { return Opcode{op.types().back()}.number_after("") / 8; }

u64 load(const u8* from, int bytes, bool is_signed) {
    u64 value = 0;
    memcpy(&value, from, bytes);
    return is_signed ? i64(value << (64 - 8 * bytes)) >> (64 - 8 * bytes) : value;
}

bool is_strong(const Opcode& op) {
    return op.has("volatile") || op.has("relaxed") || op.has("acquire") || op.has("release");
}

Semantics semantics_of(const Opcode& op) {
    return {op.has("acquire") || op.has("acq_rel"), op.has("release") || op.has("acq_rel")};
}

struct Copy {
    u8* to;
    const u8* from;
    u32 bytes, read;
    int group;
};

// A thread's cp.async copies, oldest first. An mbarrier arrival may need them after the thread has exited.
struct Queue {
    std::vector<Copy> copies;
    size_t landed = 0;

    const Copy& land_next() {
        const Copy& copy = copies[landed++];
        memset(copy.to, 0, copy.bytes);
        if (copy.read) memcpy(copy.to, copy.from, copy.read);
        return copy;
    }
};

struct Copies : State {
    std::shared_ptr<Queue> queue = std::make_shared<Queue>();
    int committed = 0;
};

}  // namespace

// The two halves of CUDA's atomic functions, which are relaxed.
extern "C" void emu_begin_atomic(u64 at, void* old, int bytes) { memcpy(old, generic_memory(at, bytes, bytes), bytes); }
extern "C" void emu_end_atomic(u8* at, const u8* value, int bytes) {
    update_strongly(at, bytes, load(value, bytes, false), {});
}

#define HINTS                                                                                 \
    "(.(global|shared(::cta|::cluster)?|nc|ca|cg|cs|lu|cv|wb|wt|L[12]::[A-Za-z0-9_]+|v[248]|" \
    "weak|volatile|relaxed|acquire|release|acq_rel|cta|cluster|gpu|sys))*"
#define SCALAR ".[usbf](8|16|32|64)"

MODEL("ld" HINTS SCALAR) {
    const bool strong = is_strong(op);
    const Semantics semantics = semantics_of(op);
    return [=, space = space_of(op), bytes = bytes_of(op), is_signed = *op.types().back() == 's'](Call& c) {
        if (strong) yield();  // it may be polling
        const u8* from = space(c.get(1), bytes * c.size(0));
        if (!strong) accessed(READ, from, bytes * c.size(0));
        for (int i = 0; i < c.size(0); ++i) {
            if (strong) load_strongly(from + i * bytes, bytes, semantics);
            c.set(0, i, load(from + i * bytes, bytes, is_signed));
        }
    };
}

MODEL("st" HINTS SCALAR) {
    return [space = space_of(op), bytes = bytes_of(op), strong = is_strong(op), semantics = semantics_of(op)](Call& c) {
        u8* to = space(c.get(0), bytes * c.size(1));
        if (!strong) accessed(WRITE, to, bytes * c.size(1));
        for (int i = 0; i < c.size(1); ++i) {
            const u64 value = c.get(1, i);
            if (strong)
                store_strongly(to + i * bytes, bytes, value, semantics);
            else
                memcpy(to + i * bytes, &value, bytes);
        }
    };
}

MODEL("(atom|red)" HINTS "(.(add|min|max|inc|exch|and|or)" HINTS ".[usb]32|.add" HINTS ".f32)") {
    using Update = i64 (*)(i64, i64);
    const Update add_floats = [](i64 a, i64 b) -> i64 {
        return bit_cast<u32>(canonical(bit_cast<float>(u32(a)) + bit_cast<float>(u32(b))));
    };
    const Update update = op.has("f32")   ? add_floats
                          : op.has("add") ? +[](i64 a, i64 b) { return a + b; }
                          : op.has("min") ? smaller<i64>
                          : op.has("max") ? larger<i64>
                          : op.has("inc") ? +[](i64 a, i64 b) { return a >= b ? 0 : a + 1; }
                          : op.has("and") ? +[](i64 a, i64 b) { return a & b; }
                          : op.has("or")  ? +[](i64 a, i64 b) { return a | b; }
                                          : +[](i64, i64 b) { return b; };
    const Semantics semantics = semantics_of(op);
    return [=, space = space_of(op), address = int(op.has("atom")), is_signed = op.has("s32")](Call& c) {
        u8* words = space(c.get(address), 4 * c.size(address + 1));
        for (int i = 0; i < c.size(address + 1); ++i) {
            const u32 old = load(words + 4 * i, 4, false), operand = c.get(address + 1, i);
            const u32 value = is_signed ? update(int(old), int(operand)) : update(old, operand);
            update_strongly(words + 4 * i, 4, value, semantics);
            if (address) c.set(0, i, old);
        }
    };
}

// Hints. A prefetch of a bad address does not fault.
MODEL("prefetchu?(.[A-Za-z0-9_:]+)+") {
    return [](Call&) {};
}
MODEL("createpolicy(.[A-Za-z0-9_:]+)+") {
    return [](Call& c) { c.set(0, 0); };
}

// Lane 8i + r gives the address of row r of matrix i, and counts as accessing it.
// Lane 4r + t holds elements 2t and 2t + 1 of row r.
MODEL("(ld|st)matrix.sync.aligned(.m8n8|.x[124]|.trans|.shared(::cta)?)+.b16") {
    return [loads = op.has("ldmatrix"), transposed = op.has("trans"), matrices = op.number_after(".x")](Call& call) {
        if (self->lane() < 8 * matrices) accessed(loads ? READ : WRITE, shared_memory(call.get(loads), 16, 16), 16);
        whole_warp(call, [&](Call** lanes) {
            u16* rows[32];
            for (int i = 0; i < 8 * matrices; ++i)
                rows[i] = reinterpret_cast<u16*>(shared_memory(lanes[i]->get(loads), 16, 16));
            for (int matrix = 0; matrix < matrices; ++matrix) {
                for (int lane = 0; lane < 32; ++lane) {
                    const int g = lane / 4, t = lane % 4;
                    u16& low = transposed ? rows[8 * matrix + 2 * t][g] : rows[8 * matrix + g][2 * t];
                    u16& high = transposed ? rows[8 * matrix + 2 * t + 1][g] : rows[8 * matrix + g][2 * t + 1];
                    if (loads)
                        lanes[lane]->set(0, matrix, u32(high) << 16 | low);
                    else
                        low = lanes[lane]->get(1, matrix), high = lanes[lane]->get(1, matrix) >> 16;
                }
            }
        });
    };
}

// A row is 16 packed elements and then padding. Each element comes out in the low bits of a byte.
MODEL("ldmatrix.sync.aligned(.m8n16|.x[124]|.shared(::cta)?)+.b8x16.(b4x16_p64|b6x16_p32)") {
    return [bits = op.has("b4x16_p64") ? 4 : 6, matrices = op.number_after(".x")](Call& call) {
        if (self->lane() < 8 * matrices) accessed(READ, shared_memory(call.get(1), 16, 16), 16);
        whole_warp(call, [&](Call** lanes) {
            for (int row = 0; row < 8 * matrices; ++row) {
                const u8* packed = shared_memory(lanes[row]->get(1), 16, 16);
                for (int t = 0; t < 4; ++t) {
                    const u32 four = load(packed + t * bits / 2, 4, false);
                    u32 bytes = 0;
                    for (int j = 0; j < 4; ++j) bytes |= field(four, j * bits, bits) << 8 * j;
                    lanes[row % 8 * 4 + t]->set(0, row / 8, bytes);
                }
            }
        });
    };
}

MODEL("movmatrix.sync.aligned.m8n8.trans.b16") {
    return [](Call& call) {
        whole_warp(call, [](Call** lanes) {
            u32 cells[8][8];
            for (int i = 0; i < 64; ++i) cells[i % 8][i / 8] = field(lanes[i / 2]->get(1), i % 2 * 16, 16);
            for (int i = 0; i < 32; ++i) lanes[i]->set(0, cells[i / 4][i % 4 * 2 + 1] << 16 | cells[i / 4][i % 4 * 2]);
        });
    };
}

// The destination is poison from now until the thread waits for the copy, and counts as written at both ends.
MODEL("cp.async.c[ag].shared(::cta)?.global(.L2::[A-Za-z0-9_]+)*") {
    return [hinted = op.has("L2::cache_hint")](Call& c) {
        const u32 bytes = c.get(2), read = c.arity - hinted > 3 ? c.get(3) : bytes;
        if (read > bytes) fail("source size: got %d, expected 0 to %u", int(read), bytes);
        if (c.get(1) % bytes) fail("misaligned: the source address %#lx is not a multiple of %u", c.get(1), bytes);
        u8* to = shared_memory(c.get(0), bytes, bytes);
        memset(accessed(WRITE, to, bytes), POISON, bytes);
        const u8* from = read ? accessed(READ, global_memory(c.get(1), read, bytes), read) : nullptr;
        Copies& copies = self->state<Copies>();
        copies.queue->copies.push_back({to, from, bytes, read, copies.committed});
    };
}

MODEL("cp.async.commit_group") {
    return [](Call&) { ++self->state<Copies>().committed; };
}

MODEL("cp.async.wait_(group|all)") {
    return [all = op.has("wait_all")](Call& c) {
        Copies& copies = self->state<Copies>();
        Queue& queue = *copies.queue;
        const int first_left = all ? ++copies.committed : copies.committed - int(c.get(0));
        while (queue.landed < queue.copies.size() && queue.copies[queue.landed].group < first_left) {
            const Copy& copy = queue.land_next();
            accessed(WRITE, copy.to, copy.bytes);
        }
    };
}

MODEL("cp.async.mbarrier.arrive(.noinc)?.shared(::cta)?.b64") {
    return [counted = op.has("noinc")](Call& c) {
        const u32 barrier = c.get(0);
        if (!counted) barrier_add_pending(barrier);
        const std::shared_ptr<Queue> queue = self->state<Copies>().queue;
        defer(barrier, [=, end = queue->copies.size(), released = Message::released(*self)] {
            while (queue->landed < end) queue->land_next();
            barrier_arrive(barrier, released);
        });
    };
}

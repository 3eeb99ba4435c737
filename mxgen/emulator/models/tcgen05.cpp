// Tensor memory and the tensor cores of sm_100, for one block and M = 128.
// A thread's copies and products run in order, when the mbarrier of a later commit is awaited.
#include "numbers.h"

namespace {

constexpr int LANES = 128, COLUMNS = 512;

struct TensorMemory : State {
    u32 cells[LANES][COLUMNS];
    u16 allocation[COLUMNS] = {};  // the size of the allocation that holds each column
    int writers[COLUMNS] = {};     // copies and products in flight
    bool may_allocate = true;

    // The first column of `address`, checked.
    int columns(u32 address, int count) const {
        const int first = field(address, 0, 16);
        for (int column = first; column < first + count; ++column)
            if (column >= COLUMNS || !allocation[column])
                fail("out of bounds: column %d of tensor memory is not allocated", column);
        return first;
    }
    int whole_columns(u32 address, int count) const {
        if (address >> 16) fail("tensor memory address: got lane %u, expected 0", address >> 16);
        return columns(address, count);
    }
    int idle_columns(u32 address, int count) const {
        const int first = columns(address, count);
        for (int column = first; column < first + count; ++column)
            if (writers[column]) fail("a copy or a product may still be writing column %d of tensor memory", column);
        return first;
    }
    void finish() override {
        for (int column = 0; column < COLUMNS; ++column)
            if (allocation[column]) fail("column %d of tensor memory was never freed", column);
    }
};

TensorMemory& tensor_memory() { return self->block->state<TensorMemory>(); }

using Work = std::vector<std::function<void()>>;

struct Issued : State {
    Work uncommitted, stores;
    bool loading = false;
    void finish() override {
        if (!uncommitted.empty()) fail("a tcgen05 copy or product was never committed");
        if (loading || !stores.empty()) fail("a tcgen05 load or store was never awaited");
    }
};

// Committed work and its arrivals, in order, so that no commit overtakes an earlier one.
struct Pipeline : State {
    Work steps;
    size_t done = 0;
    void finish() override {
        if (done < steps.size()) fail("a tcgen05 commit has yet to arrive on its mbarrier");
    }
};

void issue(int first, int count, std::function<void()> work) {
    TensorMemory* memory = &tensor_memory();
    for (int column = first; column < first + count; ++column) ++memory->writers[column];
    self->state<Issued>().uncommitted.push_back([=] {
        work();
        for (int column = first; column < first + count; ++column) --memory->writers[column];
    });
}

SharedMatrix matrix_of(u64 descriptor) {
    static const u32 SPANS[4] = {0, 128, 64, 32};
    if (field(descriptor, 46, 3) != 1) fail("descriptor %#lx: bits 46 to 48 must hold 1", descriptor);
    if (field(descriptor, 61, 1)) fail("descriptor %#lx: this swizzle has no model", descriptor);
    return SharedMatrix(descriptor, SPANS[descriptor >> 62], AsyncOperation(*self));
}

enum Kind { F16, F8F6F4, FP4 };

struct Side {
    SharedMatrix matrix;
    const Number* number;
    bool negated, transposed;
    int scale_column, scale_byte;

    // FP6 and FP4 are packed at the start of a 16-byte slot, except under the FP4 kinds.
    void read_terms(int row, int depth, Term scale, Term* terms) const {
        const int bits = number->bits(), per_slot = depth / 2;
        const Term* table = number->terms();
        if (negated) scale.significand = -scale.significand;
        for (int slot = 0; slot < 2; ++slot) {
            u8 bytes[20] = {};
            if (!transposed)
                memcpy(bytes, matrix.k_major(row, 16 * slot), 16);
            else
                for (int k = 0; k < per_slot; ++k)
                    memcpy(bytes + k * bits / 8, matrix.mn_major(row, slot * per_slot + k, bits / 8), bits / 8);
            for (int k = 0; k < per_slot; ++k) {
                u32 word;
                memcpy(&word, bytes + k * bits / 8, 4);
                terms[slot * per_slot + k] = scaled(table[field(word, k * bits % 8, bits)], scale);
            }
        }
    }
};

struct Product {
    TensorMemory* memory;
    Kind kind;
    int scales;  // a row, for this instruction
    bool power_of_two, accumulates;
    int n, first_column;
    Side a, b;

    // Each quarter of the lanes reads its own copy of the scales.
    Term scale(const Side& side, int row, int quarter, int index) const {
        if (!scales) return {1, 0};
        const u32 cell = memory->cells[32 * quarter + row % 32][side.scale_column + row / 32];
        return scale_term(cell >> 8 * (side.scale_byte + index), power_of_two);
    }

    Fp4Vector fp4_vector(const Side& side, int row, int quarter) const {
        Fp4Vector vector;
        for (int slot = 0; slot < 2; ++slot) {
            const u8* bytes = side.matrix.k_major(row, 16 * slot);
            for (int k = 0; k < 32; ++k) vector.set(32 * slot + k, bytes[k / 2] >> k % 2 * 4 ^ 8 * side.negated);
        }
        for (int group = 0; group < 4; ++group) vector.set_scale(group, scale(side, row, quarter, group * scales / 4));
        return vector;
    }

    void run() const {
        static Columns columns;
        static Fp4Vector fp4_columns[256];
        const int depth = kind == F16 ? 16 : 32;
        Term terms[32];
        for (int m = 0; m < LANES; ++m) {
            const int quarter = m / 32;
            for (int column = 0; column < n && m % (scales ? 32 : LANES) == 0; ++column) {
                if (kind == FP4) {
                    fp4_columns[column] = fp4_vector(b, column, quarter);
                } else {
                    b.read_terms(column, depth, scale(b, column, quarter, 0), terms);
                    for (int k = 0; k < depth; ++k) columns.set(k, column, terms[k]);
                }
            }
            float* sums = reinterpret_cast<float*>(&memory->cells[m][first_column]);
            if (!accumulates) memset(sums, 0, 4 * n);
            if (kind == FP4) {
                const Fp4Vector row = fp4_vector(a, m, quarter);
                for (int column = 0; column < n; ++column)
                    sums[column] = accumulate_fp4(sums[column], row, fp4_columns[column]);
            } else {
                a.read_terms(m, depth, scale(a, m, quarter, 0), terms);
                accumulate(sums, terms, columns, depth, n, {depth, 25, 23});
            }
        }
    }
};

const Number* element_type(Kind kind, u32 code) {
    static const char* const NAMES[3][8] = {
        {"f16", "bf16"}, {"e4m3", "e5m2", nullptr, "e2m3", "e3m2", "e2m1"}, {nullptr, "e2m1"}};
    if (!NAMES[kind][code]) fail("instruction descriptor: this kind has no element type %u", code);
    return &number_named(NAMES[kind][code]);
}

void start_product(const Call& c, Kind kind, int scales) {
    TensorMemory& memory = tensor_memory();
    const u32 bits = c.get(3), reserved = scales ? 0x8700004F : 0xE080004F;
    const int m = scales ? field(bits, 27, 2) << 7 : field(bits, 24, 5) << 4, n = field(bits, 17, 6) << 3;
    const bool power_of_two = field(bits, 23, 1);
    if (bits & reserved)
        fail("instruction descriptor %#x: bits %#x are reserved or have no model", bits, bits & reserved);
    if (m != 128 || n < 8 || n > 256)
        fail("instruction descriptor: got M = %d and N = %d, expected 128 and 8 to 256", m, n);
    if (!scales && field(bits, 4, 2) != 1) fail("instruction descriptor: only fp32 sums have a model");
    if (scales && scales < 4 && !power_of_two) fail("instruction descriptor: blocks of 32 need ue8m0 scales");
    for (int i = 0; !scales && c.arity == 6 && i < c.size(4); ++i)
        if (c.get(4, i)) fail("disabled output lanes have no model");

    const auto side = [&](int which, int rows) {
        Side side = {matrix_of(c.get(1 + which)), element_type(kind, field(bits, 7 + 3 * which, 3)),
                     bool(field(bits, 13 + which, 1)), bool(field(bits, 15 + which, 1))};
        if (side.transposed && side.number->bits() < 8) fail("MN-major FP6 and FP4 have no model");
        if (scales) {
            side.scale_column = memory.whole_columns(c.get(4 + which), (rows + 31) / 32);
            side.scale_byte = field(bits, which ? 4 : 29, 2);
            if (side.scale_byte % scales)
                fail("first scale byte: got %d, expected a multiple of %d", side.scale_byte, scales);
        }
        return side;
    };
    const Product product = {
        &memory,    kind,      scales, power_of_two, bool(c.get(c.arity - 1)), n, memory.whole_columns(c.get(0), n),
        side(0, m), side(1, n)};
    issue(product.first_column, n, [product] { product.run(); });
}

// The row of tensor memory that a thread reaches with the 32x32b shape.
u32* own_cells(u32 address, int count) {
    const u32 first_lane = self->index / 32 % 4 * 32;
    if (address >> 16 != first_lane)
        fail("tensor memory address: got lane %u, expected %u for this warp", address >> 16, first_lane);
    TensorMemory& memory = tensor_memory();
    return &memory.cells[first_lane + self->lane()][memory.idle_columns(address, count)];
}

void require_uniform(Call& call, int operand) {
    whole_warp(call, [=](Call** lanes) {
        for (int lane = 1; lane < 32; ++lane)
            if (lanes[lane]->get(operand) != lanes[0]->get(operand))
                fail("lanes 0 and %d give different addresses", lane);
    });
}

}  // namespace

MODEL("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32") {
    return [](Call& c) {
        whole_warp(c, [&](Call**) {
            TensorMemory& memory = tensor_memory();
            const int count = c.get(1);
            if (count < 32 || count > COLUMNS || count & (count - 1))
                fail("columns: got %d, expected a power of two from 32 to 512", count);
            if (!memory.may_allocate) fail("the block has given up its right to allocate");
            for (int first = COLUMNS - count; first >= 0; first -= count) {  // from the top: the address need not be 0
                bool taken = false;
                for (int i = 0; i < count; ++i) taken |= memory.allocation[first + i];
                if (taken) continue;
                for (int i = 0; i < count; ++i) memory.allocation[first + i] = count;
                for (auto& lane : memory.cells) memset(lane + first, POISON, 4 * count);
                memcpy(accessed(WRITE, shared_memory(c.get(0), 4, 4), 4), &first, 4);
                return;
            }
            fail("deadlock: tensor memory has no %d free columns", count);
        });
    };
}

MODEL("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned") {
    return [](Call& c) { whole_warp(c, [](Call**) { tensor_memory().may_allocate = false; }); };
}

MODEL("tcgen05.dealloc.cta_group::1.sync.aligned.b32") {
    return [](Call& c) {
        whole_warp(c, [&](Call**) {
            TensorMemory& memory = tensor_memory();
            const int count = c.get(1), first = memory.idle_columns(memory.whole_columns(c.get(0), 1), count);
            if (memory.allocation[first] != count || first % count)
                fail("%d columns from %d are not one allocation", count, first);
            for (int i = 0; i < count; ++i) memory.allocation[first + i] = 0;
        });
    };
}

MODEL("tcgen05.fence::(before|after)_thread_sync") {
    return [](Call&) {
        if (self->state<Issued>().loading) fail("a tcgen05.ld needs its tcgen05.wait::ld first");
    };
}

MODEL("tcgen05.cp.cta_group::1.32x128b.warpx4") {
    return [](Call& c) {
        TensorMemory* memory = &tensor_memory();
        const int first = memory->whole_columns(c.get(0), 4);
        issue(first, 4, [=, from = matrix_of(c.get(1))] {
            for (int lane = 0; lane < LANES; ++lane)
                memcpy(&memory->cells[lane][first], from.k_major(lane % 32, 0), 16);
        });
    };
}

MODEL("tcgen05.mma.cta_group::1.kind::(f16|f8f6f4)") {
    return [kind = op.has("kind::f16") ? F16 : F8F6F4](Call& c) { start_product(c, kind, 0); };
}

MODEL("tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale(.block32|.scale_vec::1X)?") {
    return [](Call& c) { start_product(c, F8F6F4, 1); };
}

MODEL("tcgen05.mma.cta_group::1.kind::mxf4(nvf4)?.block_scale(.block32|.scale_vec::2X)?") {
    return [](Call& c) { start_product(c, FP4, 2); };
}

MODEL("tcgen05.mma.cta_group::1.kind::mxf4nvf4.block_scale(.block16|.scale_vec::4X)") {
    return [](Call& c) { start_product(c, FP4, 4); };
}

MODEL("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64") {
    return [](Call& c) {
        const u32 barrier = c.get(0);
        Pipeline* pipeline = &self->block->state<Pipeline>();
        Work& work = self->state<Issued>().uncommitted;
        for (auto& step : work) pipeline->steps.push_back(std::move(step));
        work.clear();
        pipeline->steps.push_back([=, released = Message::released(*self)] { barrier_arrive(barrier, released); });
        defer(barrier, [pipeline, block = self->block, end = pipeline->steps.size()] {
            while (block->live && pipeline->done < end) pipeline->steps[pipeline->done++]();
        });
    };
}

// The values arrive at once, since the compiler may move them; the wait is checked instead.
MODEL("tcgen05.ld.sync.aligned.32x32b.x[0-9]+.b32") {
    return [count = op.number_after(".x")](Call& c) {
        require_uniform(c, 1);
        const u32* cells = own_cells(c.get(1), count);
        for (int i = 0; i < count; ++i) c.set(0, i, cells[i]);
        self->state<Issued>().loading = true;
    };
}

MODEL("tcgen05.st.sync.aligned.32x32b.x[0-9]+.b32") {
    return [count = op.number_after(".x")](Call& c) {
        require_uniform(c, 0);
        u32* cells = own_cells(c.get(0), count);
        std::vector<u32> values;
        for (int i = 0; i < count; ++i) values.push_back(c.get(1, i));
        memset(cells, POISON, 4 * count);
        self->state<Issued>().stores.push_back([=] { memcpy(cells, values.data(), 4 * count); });
    };
}

MODEL("tcgen05.wait::(ld|st).sync.aligned") {
    return [loads = op.has("wait::ld")](Call& c) {
        Issued& issued = self->state<Issued>();
        if (loads) {
            issued.loading = false;
        } else {
            for (const auto& store : issued.stores) store();
            issued.stores.clear();
        }
        whole_warp(c, [](Call**) {});
    };
}

// Hopper's warpgroup matrix product. It reads shared memory and its sums, and writes them, only when it is awaited.
#include "numbers.h"

namespace {

struct Form {
    int n, k, element_bytes;
    const Term *left, *right;
    Accumulation accumulation;
};

struct Product {
    Form form;
    int group;
    bool in_registers, accumulates, left_transposed, right_transposed;
    float sign;
    u64 left, right;  // descriptors
    AsyncOperation operation;
    u32 fragments[128][4];
    std::vector<u32*> sums;  // by thread, then by register
};

struct Warpgroup {
    std::vector<Product> pending;
    int committed = 0;
    bool fenced = false;
};

struct Warpgroups : State {
    Warpgroup all[8];
    void finish() override {
        for (const Warpgroup& group : all)
            if (!group.pending.empty()) fail("a wgmma was never awaited");
    }
};

Warpgroup& own_warpgroup() { return self->block->state<Warpgroups>().all[self->index / 128]; }

SharedMatrix matrix_of(const Product& p, u64 descriptor) {
    static const u32 SPANS[4] = {0, 128, 64, 32};
    return SharedMatrix(descriptor, SPANS[descriptor >> 62], p.operation);
}

// The 32 bytes of K that one row holds.
void read_row(const SharedMatrix& matrix, bool transposed, int row, u8* bytes) {
    if (transposed)
        for (int k = 0; k < 16; ++k) memcpy(bytes + 2 * k, matrix.mn_major(row, k, 2), 2);
    else
        for (int byte : {0, 16}) memcpy(bytes + byte, matrix.k_major(row, byte), 16);
}

void run(const Product& p) {
    static Columns right;
    const Form& form = p.form;
    const int registers = form.n / 2;
    u8 bytes[32];
    const auto code = [&](int k) { return form.element_bytes == 1 ? bytes[k] : bytes[2 * k] | bytes[2 * k + 1] << 8; };
    const SharedMatrix right_matrix = matrix_of(p, p.right), left_matrix = matrix_of(p, p.in_registers ? 0 : p.left);
    for (int column = 0; column < form.n; ++column) {
        read_row(right_matrix, p.right_transposed, column, bytes);
        for (int k = 0; k < form.k; ++k) right.set(k, column, form.right[code(k)]);
    }
    for (int m = 0; m < 64; ++m) {
        const int quad = m / 16 * 32 + m % 8 * 4, lower = m / 8 % 2;  // the four threads that hold this row
        if (p.in_registers)
            for (int word = 0; word < 8; ++word)
                memcpy(bytes + 4 * word, &p.fragments[quad + word % 4][word / 4 * 2 + lower], 4);
        else
            read_row(left_matrix, p.left_transposed, m, bytes);
        Term row[32];
        for (int k = 0; k < form.k; ++k) row[k] = scaled(form.left[code(k)], {p.sign, 0});

        const auto variable = [&](u32 n) {
            return p.sums[(quad + n % 8 / 2) * registers + n / 8 * 4 + lower * 2 + n % 2];
        };
        float sums[256];
        for (int n = 0; n < form.n; ++n) sums[n] = p.accumulates ? bit_cast<float>(*variable(n)) : 0;
        accumulate(sums, row, right, form.k, form.n, form.accumulation);
        for (int n = 0; n < form.n; ++n) *variable(n) = bit_cast<u32>(sums[n]);
    }
}

void start(const Form& form, Call** threads) {
    Warpgroup& group = own_warpgroup();
    if (!group.fenced) fail("no wgmma.fence came before it");
    const Call& first = *threads[0];
    Product& p = group.pending.emplace_back();
    p.form = form, p.group = group.committed, p.in_registers = first.size(1) == 4;
    p.left = first.get(1), p.right = first.get(2), p.accumulates = first.get(3);
    p.sign = int(first.get(4)) * int(first.get(5));
    p.left_transposed = first.arity == 8 && first.get(6),
    p.right_transposed = first.arity > 6 && first.get(first.arity - 1);
    for (int warp = 0; warp < 4; ++warp) p.operation.add_issuer(self[32 * warp - self->index % 128]);
    p.sums.reserve(64 * form.n);
    for (int thread = 0; thread < 128; ++thread) {
        const Call& call = *threads[thread];
        if (call.get(2) != p.right || (!p.in_registers && call.get(1) != p.left) || bool(call.get(3)) != p.accumulates)
            fail("threads 0 and %d of the warpgroup give different descriptors or predicates", thread);
        for (int r = 0; p.in_registers && r < 4; ++r) p.fragments[thread][r] = call.get(1, r);
        for (int r = 0; r < form.n / 2; ++r) p.sums.push_back(call.variable(0, r));
    }
}

}  // namespace

MODEL("wgmma.mma_async.sync.aligned.m64n[0-9]+(k16.f32.(f16.f16|bf16.bf16)|k32.f32.(e4m3|e5m2).(e4m3|e5m2))") {
    const std::vector<const char*> types = op.types();
    const int k = op.number_after("k");
    const Form form = {op.number_after("m64n"),
                       k,
                       32 / k,
                       number_named(types[1]).terms(),
                       number_named(types[2]).terms(),
                       k == 32 ? Accumulation{32, 13, 13} : Accumulation{16, 25, 23}};
    return [form](Call& call) { whole_warpgroup(call, [&](Call** threads) { start(form, threads); }); };
}

MODEL("wgmma.fence.sync.aligned") {
    return [](Call&) { own_warpgroup().fenced = true; };
}

MODEL("wgmma.commit_group.sync.aligned") {
    return [](Call& call) { whole_warpgroup(call, [](Call**) { ++own_warpgroup().committed; }); };
}

MODEL("wgmma.wait_group.sync.aligned") {
    return [](Call& call) {
        whole_warpgroup(call, [&](Call**) {
            Warpgroup& group = own_warpgroup();
            auto product = group.pending.begin();
            for (; product != group.pending.end() && product->group < group.committed - int(call.get(0)); ++product)
                run(*product);
            group.pending.erase(group.pending.begin(), product);
        });
    };
}

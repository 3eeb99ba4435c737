// The copy engine: tiled and one-dimensional bulk copies.
// A load poisons its destination at once and lands when its mbarrier is awaited. A store reads when it is awaited.
#include "ordering.h"

namespace {

constexpr u32 MAGIC = 0x70616D74;

// As tensor_map.py packs it.
struct TensorMap {
    u64 base;
    u32 magic;
    u8 rank, global_bytes, shared_bytes, swizzle;  // the bytes that 16 elements fill, in each space
    i64 shape[5], strides[4];
    int box[5];
};

struct Box {
    TensorMap map;
    int corner[5] = {};

    Box(const Call& call, int operand, int rank) {
        memcpy(&map, reinterpret_cast<const void*>(call.get(operand)), sizeof map);
        if (map.magic != MAGIC) fail("the tensor map is null or damaged");
        if (map.rank != rank) fail("the tensor map has %d axes", map.rank);
        for (int axis = 0; axis < rank; ++axis) corner[axis] = call.get(operand, axis + 1);
        if (corner[0] * i64(map.global_bytes) % 256 || (padded() && corner[0] % 128))
            fail("misaligned: a box cannot start at element %d of a row", corner[0]);
        global_memory(map.base, 0, 16);
    }
    bool padded() const { return map.global_bytes != map.shared_bytes; }
    int rows() const { return map.box[1] * map.box[2] * map.box[3] * map.box[4]; }
    u32 shared_size() const { return rows() * map.box[0] * map.shared_bytes / 16; }
    u32 global_size() const { return rows() * map.box[0] * map.global_bytes / 16; }

    // Calls `visit(cell, global, bytes)` for each 16-byte cell in shared memory, with its part that is in bounds.
    template <class Visit> void each_cell(u32 shared, Visit visit) const {
        const int cells = map.box[0] * map.shared_bytes / 256, step = cell_bytes();
        const i64 first = i64(corner[0]) * map.global_bytes / 16, end = map.shape[0] * map.global_bytes / 16;
        for (int row = 0; row < rows(); ++row) {
            u64 address = map.base;
            bool inside = true;
            for (int axis = 1, rest = row; axis < 5; rest /= map.box[axis++]) {
                const i64 at = i64(corner[axis]) + rest % map.box[axis];
                inside &= at >= 0 && at < map.shape[axis];
                address += at * map.strides[axis - 1];
            }
            for (int cell = 0; cell < cells; ++cell, shared += 16) {
                const i64 at = first + cell * step;
                const int bytes = inside && at >= 0 ? larger<i64>(0, smaller<i64>(step, end - at)) : 0;
                visit(cluster_memory(swizzled(shared, map.swizzle), 16, 16),
                      bytes ? global_memory(address + at, bytes, 1) : nullptr, bytes);
            }
        }
    }
    int cell_bytes() const { return 16 * map.global_bytes / map.shared_bytes; }
};

struct Store {
    int group;
    std::function<void()> work;
};

struct Stores : State {
    std::vector<Store> pending;
    int committed = 0;

    void add(std::function<void()> work) { pending.push_back({committed, std::move(work)}); }
    void finish() override {
        if (!pending.empty()) fail("a bulk store may still be reading shared memory: wait for it first");
    }
};

// Starts `land(copy, to)` for each block that a load goes to. The mbarrier is the operand `barrier_operand`.
template <class Land>
void start_load(const Call& call, int barrier_operand, bool multicast, u32 size, u32 align, int counted, Land land) {
    const u32 to = call.get(0), barrier = call.get(barrier_operand);
    if (to >> 24 != barrier >> 24) fail("the destination and the mbarrier are in different blocks");
    const u32 blocks = multicast ? u16(call.get(barrier_operand + 1)) : 1u << (to >> 24);
    if (!blocks || blocks >> cluster.size()) fail("block mask: got %#x, in a cluster of %zu", blocks, cluster.size());
    const AsyncOperation copy(*self);
    for (size_t rank = 0; rank < cluster.size(); ++rank) {
        if (!(blocks >> rank & 1)) continue;
        const u32 its_to = in_block(to, rank), its_barrier = in_block(barrier, rank);
        const Moment done = barrier_moment(its_barrier);
        copy.read(cluster_memory(its_barrier, 8, 8), 8);
        memset(copy.write(cluster_memory(its_to, size, align), size, done), POISON, size);
        defer(its_barrier, [=] { land(copy, its_to), barrier_complete_bytes(its_barrier, counted); });
    }
}

u32 bulk_size(u32 bytes) {
    if (bytes % 16) fail("size: got %u, expected a multiple of 16", bytes);
    return bytes;
}

}  // namespace

#define TO_SHARED \
    ".shared::(cta|cluster).global(.tile|.mbarrier::complete_tx::bytes|.multicast::cluster|.cta_group::1|.L2::cache_hint)+"
#define TO_GLOBAL ".global.shared::cta(.tile)?.bulk_group(.L2::cache_hint)?"

MODEL("createpolicy.fractional.L2::evict_first.b64") {
    return [](Call& c) { c.set(0, 0); };  // the emulator has no cache
}

MODEL("cp.async.bulk.tensor.[1-5]d" TO_SHARED) {
    return [rank = op.number_after("tensor."), multicast = op.has("multicast::cluster")](Call& c) {
        const Box box(c, 1, rank);
        start_load(c, 2, multicast, box.shared_size(), 128, box.global_size(), [box](auto& copy, u32 to) {
            box.each_cell(to, [&](u8* cell, const u8* from, int bytes) {
                memset(cell, 0, box.cell_bytes());  // padding stays poison
                if (bytes) memcpy(cell, copy.read(from, bytes), bytes);
            });
        });
    };
}

MODEL("cp.async.bulk.tensor.[1-5]d" TO_GLOBAL) {
    return [rank = op.number_after("tensor.")](Call& c) {
        const Box box(c, 0, rank);
        const u32 from = c.get(1);
        shared_memory(from, box.shared_size(), 128);
        if (box.padded()) fail("a store of a padded type has no model");
        for (int at : box.corner)
            if (at < 0) fail("coordinate: got %d, expected none below 0 in a store", at);
        self->state<Stores>().add([=, copy = AsyncOperation(*self)] {
            box.each_cell(from, [&](const u8* cell, u8* to, int bytes) {
                if (bytes) memcpy(copy.write(to, bytes), copy.read(cell, bytes), bytes);
            });
        });
    };
}

MODEL("cp.async.bulk" TO_SHARED) {
    return [multicast = op.has("multicast::cluster")](Call& c) {
        const u32 bytes = bulk_size(c.get(2));
        const u8* from = global_memory(c.get(1), bytes, 16);
        start_load(c, 3, multicast, bytes, 16, bytes,
                   [=](auto& copy, u32 to) { memcpy(cluster_memory(to, bytes, 16), copy.read(from, bytes), bytes); });
    };
}

MODEL("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes") {
    return [](Call& c) {
        const u32 bytes = bulk_size(c.get(2)), from = c.get(1);
        shared_memory(from, bytes, 16);
        start_load(c, 3, false, bytes, 16, bytes, [=](auto& copy, u32 to) {
            memcpy(cluster_memory(to, bytes, 16), copy.read(cluster_memory(from, bytes, 16), bytes), bytes);
        });
    };
}

MODEL("cp.async.bulk" TO_GLOBAL) {
    return [](Call& c) {
        const u32 bytes = bulk_size(c.get(2));
        u8 *to = global_memory(c.get(0), bytes, 16), *from = shared_memory(c.get(1), bytes, 16);
        const AsyncOperation copy(*self);
        self->state<Stores>().add([=] { memcpy(copy.write(to, bytes), copy.read(from, bytes), bytes); });
    };
}

MODEL("cp.async.bulk.commit_group") {
    return [](Call&) { ++self->state<Stores>().committed; };
}

MODEL("cp.async.bulk.wait_group(.read)?") {
    return [](Call& c) {
        Stores& stores = self->state<Stores>();
        auto store = stores.pending.begin();
        for (; store != stores.pending.end() && store->group < stores.committed - int(c.get(0)); ++store) store->work();
        stores.pending.erase(stores.pending.begin(), store);
    };
}

MODEL("cp.async.bulk.prefetch(.tensor.[1-5]d)?.L2.global(.tile)?(.L2::cache_hint)?") {
    return [](Call&) {};
}

// Block barriers, cluster barriers, mbarriers and fences.
#include <cstdio>
#include <deque>

#include "ordering.h"

namespace {

// Arrivals release into the current phase. A wait acquires from the last phase that ended.
struct Phases {
    Message current, ended;
    void end() { ended = current, current = Message(); }
};

struct Barrier {
    u32 number;
    int expected, pending, bytes = 0;
    u32 phase = 0;
    Phases order;
    Moment moment() const { return {number, phase + 1}; }
};

// An mbarrier's 8 bytes hold a mark, so that one that is overwritten or never initialised is noticed.
constexpr u32 MARK = 0x7261626D;
constexpr int MAX_COUNT = (1 << 20) - 1;

struct Barriers : State {
    std::deque<Barrier> all;
};

struct NamedBarriers : State {
    Phases order[16];
};

Phases cluster_order;

struct Polling : State {
    u32 failed_on = 0;
    bool in_cluster_barrier = false;
    u32 cluster_phase;
};

struct Votes : State {
    int count = 0;
};

Barrier& barrier_at(u32 address) {
    const u32* words = reinterpret_cast<u32*>(cluster_memory(address, 8, 8));
    std::deque<Barrier>& all = cluster[address >> 24].state<Barriers>().all;
    if (words[0] != MARK || words[1] >= all.size())
        fail("the mbarrier at shared offset %u is not initialised, or was overwritten",
             field(address, 0, 24) - SHARED_BASE);
    return all[words[1]];
}

void advance(Barrier& barrier) {
    if (barrier.bytes > MAX_COUNT || barrier.bytes < -MAX_COUNT)
        fail("an mbarrier's byte count is out of range: %d", barrier.bytes);
    if (barrier.pending || barrier.bytes) return;
    barrier.order.current.add(barrier.moment());
    barrier.pending = barrier.expected, ++barrier.phase;
    barrier.order.ended = barrier.order.current;  // and it stays, since arrivals form one release sequence
}

u32 barrier_address(const Call& call, int operand, bool any_block) {
    const u32 address = call.get(operand);
    if (!any_block) shared_memory(address, 8, 8);
    return address;
}

// `threads` is 0 for all that have not exited.
void named_barrier(u32 number, int threads, bool wait) {
    Block& block = *self->block;
    if (number >= 16 || threads % 32)
        fail("got barrier %u for %d threads, expected one below 16 and whole warps", number, threads);
    Gate& gate = block.named[number];
    Phases& order = block.state<NamedBarriers>().order[number];
    const u32 phase = gate.phase;
    order.current.release(*self);
    for (++gate.arrived; gate.phase == phase; sleep_on(gate.signal)) {
        int absent = 0;  // a warp counts as 32 even when some of its lanes have exited
        if (threads && block.live < launch.threads && wait) {
            for (int warp = 0; warp < launch.threads / 32; ++warp) {
                const u32 live = block.warps[warp].live;
                const Thread& first = block.threads[32 * warp + (live ? __builtin_ctz(live) : 0)];
                if (live && (&first == self || first.signal == &gate.signal)) absent += __builtin_popcount(~live);
            }
        }
        if (gate.arrived + absent >= (threads ? threads : block.live)) order.end(), gate.open();
        if (!wait || gate.phase != phase) break;
    }
    if (wait) order.ended.acquire(*self);
}

bool open_cluster_gate() {
    int live = 0;
    for (const Block& block : cluster) live += block.live;
    if (cluster_gate.arrived < live) return false;
    cluster_order.end(), cluster_gate.open();
    return true;
}

}  // namespace

void barrier_arrive(u32 address, const View& released, int count) {
    Barrier& barrier = barrier_at(address);
    if (count > barrier.pending)
        fail("too many arrivals on the mbarrier at shared offset %u, which expects %d",
             field(address, 0, 24) - SHARED_BASE, barrier.expected);
    barrier.pending -= count;
    barrier.order.current.add(released);
    advance(barrier);
}

Moment barrier_moment(u32 address) { return barrier_at(address).moment(); }

void barrier_add_pending(u32 address) { ++barrier_at(address).pending; }

void barrier_complete_bytes(u32 address, int bytes) {
    Barrier& barrier = barrier_at(address);
    barrier.bytes -= bytes;
    advance(barrier);
}

void describe_barrier(u32 address, char* text, int size) {
    const Barrier& barrier = barrier_at(address);
    snprintf(text, size, " on the mbarrier at shared offset %u, whose phase %u lacks %d of %d arrivals and %d bytes",
             field(address, 0, 24) - SHARED_BASE, barrier.phase, barrier.pending, barrier.expected, barrier.bytes);
}

extern "C" {

void __syncthreads() {
    self->doing = "__syncthreads";
    named_barrier(0, 0, true);
    self->doing = nullptr;
}

void __threadfence() { fence_memory(); }
void __threadfence_block() { fence_memory(); }

int __syncthreads_count(int vote) {
    int& count = self->block->state<Votes>().count;
    count += vote != 0;
    __syncthreads();
    const int total = count;
    __syncthreads();
    count = 0;
    __syncthreads();
    return total;
}

int __syncthreads_or(int vote) { return __syncthreads_count(vote) != 0; }
int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }

}  // extern "C"

MODEL("(bar|barrier)(.cta)?.(sync|arrive)(.aligned)?") {
    return [wait = op.has("sync")](Call& c) { named_barrier(c.get(0), c.arity > 1 ? c.get(1) : 0, wait); };
}

MODEL("barrier.cluster.arrive(.release|.relaxed)?(.aligned)?") {
    return [releases = !op.has("relaxed")](Call&) {
        Polling& me = self->state<Polling>();
        if (me.in_cluster_barrier) fail("it arrives twice with no wait between");
        me.in_cluster_barrier = true, me.cluster_phase = cluster_gate.phase;
        if (!cluster_gate.arrived++) cluster_order.current = Message();
        cluster_order.current.add(Message::released(*self, releases));
        open_cluster_gate();
    };
}

MODEL("barrier.cluster.wait(.acquire)?(.aligned)?") {
    return [](Call&) {
        Polling& me = self->state<Polling>();
        if (!me.in_cluster_barrier) fail("it waits without having arrived");
        while (cluster_gate.phase == me.cluster_phase && !open_cluster_gate()) sleep_on(cluster_gate.signal);
        me.in_cluster_barrier = false;
        cluster_order.ended.acquire(*self);
    };
}

#define ORDER "(.(release|acquire|relaxed|cta|cluster))*"
#define SPACE ".shared(::cta|::cluster)?.b64"

MODEL("mbarrier.init" SPACE) {
    return [](Call& c) {
        u32* words = reinterpret_cast<u32*>(accessed(WRITE, shared_memory(c.get(0), 8, 8), 8));
        std::deque<Barrier>& all = self->block->state<Barriers>().all;
        const int count = c.get(1);
        if (count < 1 || count > MAX_COUNT) fail("arrival count: got %d, expected 1 to %d", count, MAX_COUNT);
        if (all.size() == MAX_BARRIERS) fail("more than %d mbarriers have no model", MAX_BARRIERS);
        words[0] = MARK, words[1] = all.size();
        all.push_back({self->block->threads[0].number + launch.threads + words[1], count, count});
    };
}

MODEL("mbarrier.inval" SPACE) {
    return [](Call& c) { memset(shared_memory(c.get(0), 8, 8), POISON, 8); };
}

MODEL("mbarrier.arrive(.expect_tx)?" ORDER SPACE) {
    return [expects = op.has("expect_tx"), any_block = op.has("shared::cluster"),
            releases = !op.has("relaxed")](Call& c) {
        const u32 address = barrier_address(c, 1, any_block);
        Barrier& barrier = barrier_at(address);
        c.set(0, barrier.phase);
        if (expects) barrier.bytes += c.get(2);
        barrier_arrive(address, Message::released(*self, releases), !expects && c.arity > 2 ? c.get(2) : 1);
    };
}

MODEL("mbarrier.expect_tx" ORDER SPACE) {
    return [any_block = op.has("shared::cluster")](Call& c) {
        barrier_complete_bytes(barrier_address(c, 0, any_block), -c.get(1));
    };
}

// The first failure returns, since the kernel may have other work. A second in a row sleeps until the phase ends.
MODEL("mbarrier.(try|test)_wait(.parity)?" ORDER SPACE) {
    return [by_parity = op.has("parity"), acquires = !op.has("relaxed")](Call& c) {
        const u32 address = barrier_address(c, 1, false), parity = c.get(2);
        if (by_parity && parity > 1) fail("parity: got %u, expected 0 or 1", parity);
        const Barrier& barrier = barrier_at(address);
        const auto done = [&] { return (barrier.phase ^ parity) & 1; };
        u32& failed_on = self->state<Polling>().failed_on;
        if (!done() && failed_on == address) {
            self->awaited_barrier = address;
            sleep_on(barrier.phase);
            self->awaited_barrier = 0;
        }
        failed_on = done() ? 0 : address;
        if (done()) barrier.order.ended.acquire(*self, acquires);
        c.set(0, done());
    };
}

MODEL("mapa.shared::cluster.u32") {
    return [](Call& c) {
        if (u32(c.get(2)) >= cluster.size())
            fail("rank: got %d, expected less than %zu", int(c.get(2)), cluster.size());
        c.set(0, in_block(c.get(1), c.get(2)));
    };
}

MODEL("griddepcontrol.wait") {
    return [](Call&) { self->may_touch_global = true; };
}

MODEL("fence.proxy.async(.global|.shared::cta|.shared::cluster)?") {
    const bool own = op.has("shared::cta"), global = !own && !op.has("shared::cluster"), shared = !op.has("global");
    return [=](Call&) { fence_async_proxy(global, !shared ? 0 : own ? 1u << self->block->rank : ~0u); };
}

MODEL("(fence|membar)(.(sc|acq_rel|acquire|release|mbarrier_init|cta|cluster|gpu|gl|sys))+") {
    return [](Call&) { fence_memory(); };
}

// One kernel runs at a time, and there is no register file to manage.
MODEL("griddepcontrol.launch_dependents|setmaxnreg.(inc|dec).sync.aligned.u32") {
    return [](Call&) {};
}

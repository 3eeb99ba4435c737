// Threads as fibres. One cluster is resident at a time, and a warp runs until it must wait, so that warps drift as
// far apart as the kernel's barriers allow. Every other cluster takes its threads in reverse.
#include <sys/mman.h>

#include <cstdio>

#include "ordering.h"

Dim threadIdx, blockIdx, blockDim, gridDim;
u8* emu_shared;
Launch launch;
Thread* self;
std::vector<Block> cluster;
Gate cluster_gate;

extern "C" void switch_stack(void** save, void* next);
asm(R"(
    .pushsection .text
switch_stack:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
    .popsection
)");

namespace {

constexpr u64 STACK_BYTES = 128 * 1024 + 576;  // the odd part spreads the stacks over the cache's sets
constexpr int MAX_THREADS = 8 * 1024;
constexpr int MAX_IDLE_ROUNDS = 20000;

struct Deferred {
    u32 barrier;
    std::function<void()> work;
};

std::vector<Thread> threads;
std::vector<Deferred> deferred;
void* scheduler_stack;
bool reversed;
u32 round_number;  // threads that yield sleep on this

bool runnable(const Thread& thread) { return !thread.exited && (!thread.signal || *thread.signal != thread.seen); }

void enter(Thread& thread) {
    self = &thread;
    threadIdx.x = thread.index, blockIdx = thread.block->index, emu_shared = thread.block->shared;
}

// Stays within the warp while any of its lanes can run.
void switch_away() {
    Thread& me = *self;
    Thread* lanes = &me - me.lane();
    const int width = smaller(32, launch.threads - me.index / 32 * 32);
    for (int step = 1, lane = me.lane(); step < width; ++step) {
        lane = reversed ? (lane ? lane : width) - 1 : lane + 1 == width ? 0 : lane + 1;
        if (!runnable(lanes[lane])) continue;
        enter(lanes[lane]);
        return switch_stack(&me.stack, lanes[lane].stack);
    }
    switch_stack(&me.stack, scheduler_stack);
}

void thread_main() {
    launch.entry(launch.params);
    Thread& me = *self;
    Block& block = *me.block;
    me.doing = "exit";
    if (!me.may_touch_global && me.index == 0 && launch.sm >= 90) fail("it never ran griddepcontrol.wait");
    me.finish_states();
    if (block.live == 1) block.finish_states();
    me.exited = true, --block.live;
    Warp& warp = block.warps[me.index / 32];
    warp.live &= ~(1u << me.lane()), ++warp.signal;
    for (Gate& gate : block.named) ++gate.signal;
    ++cluster_gate.signal;
    switch_away();
}

void* new_stack(int number) {
    static u8* const stacks = static_cast<u8*>(mmap(nullptr, MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                                                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    if (stacks == MAP_FAILED) fail("no memory for the threads' stacks");
    void** top = reinterpret_cast<void**>(stacks + (number + 1) * STACK_BYTES);
    top[-2] = reinterpret_cast<void*>(thread_main);
    return top - 8;  // under the return address lie six saved registers
}

// Completes the oldest work that a thread waits for, or else the oldest.
bool complete_deferred() {
    if (deferred.empty()) return false;
    size_t chosen = deferred.size();
    u32 previous = 0;
    for (const Thread& thread : threads) {
        if (!thread.awaited_barrier || thread.awaited_barrier == previous) continue;
        previous = thread.awaited_barrier;
        for (size_t i = 0; i < chosen; ++i)
            if (deferred[i].barrier == previous) chosen = i;
    }
    if (chosen == deferred.size()) chosen = 0;
    const std::function<void()> work = std::move(deferred[chosen].work);
    deferred.erase(deferred.begin() + chosen);
    work();
    return true;
}

[[noreturn]] void report_deadlock() {
    static char report[8192];
    int length = 0;
    for (size_t first = 0, last; first < threads.size() && length < 7000; first = last + 1) {
        const Thread& thread = threads[first];
        for (last = first; last + 1 < threads.size(); ++last) {
            const Thread& next = threads[last + 1];
            if (next.block != thread.block || next.exited != thread.exited || next.doing != thread.doing ||
                next.awaited_barrier != thread.awaited_barrier)
                break;
        }
        char barrier[200] = "";
        if (thread.awaited_barrier) describe_barrier(thread.awaited_barrier, barrier, sizeof barrier);
        const Dim at = thread.block->index;
        length += snprintf(report + length, sizeof report - length, "\n  block (%u, %u, %u), threads %d to %d: %s%s%s",
                           at.x, at.y, at.z, thread.index, threads[last].index, thread.exited ? "" : "waiting in ",
                           thread.doing, barrier);
    }
    fail("deadlock%s", report);
}

void run_cluster(Dim first) {
    cluster.assign(launch.cluster, Block());
    threads.assign(launch.cluster * launch.threads, Thread());
    cluster_gate = Gate();
    const u32 earlier_blocks = (first.z * gridDim.y + first.y) * gridDim.x + first.x;
    for (int rank = 0; rank < launch.cluster; ++rank) {
        Block& block = cluster[rank];
        block.rank = rank, block.live = launch.threads, block.index = {first.x + rank, first.y, first.z};
        block.shared = fresh_shared_memory(rank), block.threads = &threads[rank * launch.threads];
        for (int i = 0; i < launch.threads; ++i) {
            Thread& thread = block.threads[i];
            thread.block = &block, thread.index = i, thread.may_touch_global = launch.sm < 90;
            thread.number = (earlier_blocks + rank) * numbers_per_block() + i;
            thread.stack = new_stack(rank * launch.threads + i);
            block.warps[i / 32].live |= 1u << i % 32;
        }
    }
    start_ordering();
    forget_accesses();
    for (int idle_rounds = 0;;) {
        bool ran = false, live = false, polling = false;
        for (size_t i = 0; i < threads.size(); ++i) {
            Thread& thread = threads[reversed ? threads.size() - 1 - i : i];
            if (runnable(thread)) {
                ran = true;
                enter(thread);
                switch_stack(&scheduler_stack, thread.stack);
            }
            live |= !thread.exited;
            polling |= thread.signal == &round_number;
        }
        self = nullptr;
        if (!live) break;
        if (ran || complete_deferred()) continue;
        if (!polling || ++idle_rounds > MAX_IDLE_ROUNDS) report_deadlock();
        ++round_number;
    }
    while (complete_deferred()) {
    }  // reports any that needs the memory of a block that has gone
}

}  // namespace

int States::next_id() {
    static int count = 0;
    if (count == 16) fail("the models have more kinds of State than States can hold");
    return count++;
}

void States::finish_states() {
    for (State* state : states_)
        if (state) state->finish();
    for (State*& state : states_) delete state, state = nullptr;
}

void sleep_on(const u32& signal) {
    Thread& me = *self;
    me.signal = &signal, me.seen = signal;
    switch_away();
    me.signal = nullptr;
}

void yield() { sleep_on(round_number); }

void defer(u32 barrier, std::function<void()> work) { deferred.push_back({barrier, std::move(work)}); }

void run_launch() {
    reversed = false;
    gridDim = launch.grid, blockDim = {u32(launch.threads), 1, 1};
    for (u32 z = 0; z < gridDim.z; ++z)
        for (u32 y = 0; y < gridDim.y; ++y)
            for (u32 x = 0; x < gridDim.x; x += launch.cluster, reversed = !reversed) run_cluster({x, y, z});
}

void whole_warp(Call& call, const std::function<void(Call**)>& work) {
    meet_in_warp(~0u, &call, [&](Thread* lanes, u32 present) {
        if (~present) fail("it needs a whole warp, but lanes %#x are gone", ~present);
        Call* calls[32];
        for (int i = 0; i < 32; ++i) calls[i] = static_cast<Call*>(lanes[i].operands);
        work(calls);
    });
}

void whole_warpgroup(Call& call, const std::function<void(Call**)>& work) {
    Gate& gate = self->block->warpgroups[self->index / 128];
    self->operands = &call;
    if (++gate.arrived < 128) return sleep_on(gate.signal);
    const Thread* group = self - self->index % 128;
    Call* calls[128];
    for (int i = 0; i < 128; ++i) {
        if (group[i].doing != self->doing) fail("thread %d of its warpgroup is in %s", group[i].index, group[i].doing);
        calls[i] = static_cast<Call*>(group[i].operands);
    }
    work(calls);
    gate.open();
}

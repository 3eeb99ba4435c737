// Happens-before, as the PTX memory model defines it, kept with vector clocks (ordering.cpp), and the check of each
// memory access against it (races.cpp).
#pragma once

#include <memory>

#include "machine.h"

// Threads are numbered through the launch. After its threads, a block has a number for each of its mbarriers, which
// stands for the copies that complete on it. Its time is one more than the phase.
constexpr int MAX_BARRIERS = 64;
inline u32 numbers_per_block() { return launch.threads + MAX_BARRIERS; }

struct Moment {
    u32 thread = 0, time = 0;
};
Moment barrier_moment(u32 barrier);  // of its current phase (models/barrier.cpp)

// For a range of the launch's threads, the time up to which the accesses of each are covered. Threads with the same
// history share one clock, so a barrier costs a pass over it for each warp and not for each thread.
struct Clock {
    u32 first = 0;
    std::vector<u32> times;
    u32 at(u32 thread) const { return thread - first < times.size() ? times[thread - first] : 0; }
};

// A set of past accesses: those that `clock` covers, and those of `thread` up to `time`.
struct Past : Moment {
    std::shared_ptr<Clock> clock;
    bool holds(Moment m) const {
        return (m.thread == thread && m.time <= time) || (clock && m.time <= clock->at(m.thread));
    }
};

// A thread has one Past for each order. ORDINARY is all that happens before it. The others are the part of that which
// also happens before a fence.proxy.async: for global memory, and for the shared memory of each block of the cluster.
enum Order { ORDINARY, FENCED_GLOBAL, FENCED_SHARED, ORDERS = FENCED_SHARED + 8 };

struct View {
    Past pasts[ORDERS];
};

View& view_of(const Thread& thread);
void start_ordering();  // for a new cluster

// What a barrier or a flag carries from the threads that release to those that acquire. A copy is a snapshot.
class Message {
public:
    void release(const Thread& thread);
    void add(const View& released);
    void add(Moment moment, int order = ORDINARY);

    // Unless `at_once`, the operation is relaxed: it releases what came before the thread's last fence, or acquires at
    // its next.
    static View released(Thread& thread, bool at_once = true);
    void acquire(Thread& thread, bool at_once = true) const;

private:
    std::shared_ptr<Clock> clocks_[ORDERS], last_added_[ORDERS];
};

void fence_async_proxy(bool global, u32 shared_ranks);
void fence_memory();

// Atomic, volatile, relaxed, acquire and release accesses. They race only with ordinary ones.
struct Semantics {
    bool acquires = false, releases = false;
};
void load_strongly(const u8* memory, u32 bytes, Semantics semantics);
void store_strongly(u8* memory, u32 bytes, u64 value, Semantics semantics);
void update_strongly(u8* memory, u32 bytes, u64 value, Semantics semantics);  // the write of a read-modify-write

// ---- races.cpp. Pointers that are neither to shared nor to global memory are ignored.

enum Access { READ, WRITE, STRONG_READ, STRONG_WRITE, ASYNC_WRITE, ACCESSES };

// Fails unless every conflicting access so far happens before this one, by the running thread. Returns `memory`.
u8* accessed(Access access, const u8* memory, u32 bytes);
void forget_accesses();  // that a new cluster cannot race with

// An operation in the async proxy: a bulk copy, a wgmma, or a tcgen05 copy or product. Every conflicting access by a
// thread must happen before a fence.proxy.async that in turn happens before the operation is issued.
class AsyncOperation {
public:
    AsyncOperation() = default;
    explicit AsyncOperation(const Thread& issuer) { add_issuer(issuer); }
    void add_issuer(const Thread& issuer) { issuers_.push_back(view_of(issuer)); }
    const u8* read(const u8* memory, u32 bytes) const;
    u8* write(u8* memory, u32 bytes) const;
    u8* write(u8* memory, u32 bytes, Moment done) const;  // and later accesses must happen after `done`

private:
    std::vector<View> issuers_;
};

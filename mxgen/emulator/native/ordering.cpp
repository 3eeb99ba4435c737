// How barriers, flags and fences order the threads' accesses. A thread's time advances at each release and each fence.
#include "ordering.h"

#include <unordered_map>

namespace {

using SharedClock = std::shared_ptr<Clock>;

std::vector<View> views;  // of the resident cluster
u32 first_resident;

int orders() { return FENCED_SHARED + launch.cluster; }

// Widens the clock to these threads, after copying it if anything else refers to it.
Clock& writable(SharedClock& clock, u32 first, u32 count) {
    if (!clock) return *(clock = std::make_shared<Clock>(Clock{first, std::vector<u32>(count)}));
    if (clock.use_count() > 1) clock = std::make_shared<Clock>(*clock);
    std::vector<u32>& times = clock->times;
    if (first < clock->first) times.insert(times.begin(), clock->first - first, 0), clock->first = first;
    if (first + count > clock->first + times.size()) times.resize(first + count - clock->first);
    return *clock;
}

void merge(SharedClock& into, const SharedClock& from) {
    if (!from || into == from) return;
    if (!into) return void(into = from);
    const u32 count = from->times.size();
    Clock& clock = writable(into, from->first, count);
    u32* __restrict to = &clock.times[from->first - clock.first];
    const u32* __restrict times = from->times.data();
    for (u32 i = 0; i < count; ++i) to[i] = larger(to[i], times[i]);
}

// A fence makes the relaxed stores after it release, and the relaxed loads before it acquire.
struct Fences : State {
    View at_last_fence;
    Message loaded;
};

// A word of memory that was last written strongly, with `value`.
struct Flag {
    u64 value;
    Message message;
};

std::unordered_map<const u8*, Flag> shared_flags, global_flags;

u64 value_at(const u8* memory, u32 bytes) {
    u64 value = 0;
    memcpy(&value, memory, bytes);
    return value;
}

Flag& flag_at(const u8* memory, u32 bytes) {
    Flag& flag = (region_number(memory) < SHARED_REGIONS ? shared_flags : global_flags)[memory];
    const u64 value = value_at(memory, bytes);
    if (flag.value != value) flag = {value, Message()};  // an ordinary store came since
    return flag;
}

void send(Flag& flag, u8* memory, u32 bytes, u64 value, Semantics semantics) {
    memcpy(memory, &value, bytes);
    flag.value = value_at(memory, bytes);
    flag.message.add(Message::released(*self, semantics.releases));
}

}  // namespace

View& view_of(const Thread& thread) { return views[thread.number - first_resident]; }

void start_ordering() {
    first_resident = cluster[0].threads[0].number;
    shared_flags.clear();
    if (!first_resident) global_flags.clear();
    views.resize(launch.cluster * numbers_per_block());
    for (u32 i = 0; i < views.size(); ++i)
        for (int order = 0; order < orders(); ++order)
            views[i].pasts[order] = {{first_resident + i, order == ORDINARY}, nullptr};
}

View Message::released(Thread& thread, bool at_once) {
    if (!at_once) return thread.state<Fences>().at_last_fence;
    View& view = view_of(thread);
    const View before = view;
    ++view.pasts[ORDINARY].time;
    return before;
}

void Message::release(const Thread& thread) {
    View& view = view_of(thread);
    add(view);
    ++view.pasts[ORDINARY].time;
}

void Message::add(const View& released) {
    for (int order = 0; order < orders(); ++order) {
        const Past& past = released.pasts[order];
        if (past.clock != last_added_[order]) merge(clocks_[order], past.clock), last_added_[order] = past.clock;
        add(past, order);
    }
}

void Message::add(Moment moment, int order) {
    SharedClock& sum = clocks_[order];
    if (moment.time <= (sum ? sum->at(moment.thread) : 0)) return;
    Clock& clock = writable(sum, first_resident, views.size());
    clock.times[moment.thread - clock.first] = moment.time;
}

void Message::acquire(Thread& thread, bool at_once) const {
    if (!at_once) {
        Message& loaded = thread.state<Fences>().loaded;
        for (int order = 0; order < orders(); ++order) merge(loaded.clocks_[order], clocks_[order]);
        return;
    }
    // The lanes of a warp come one after another, with the same two clocks.
    static struct {
        SharedClock mine, theirs, merged;
    } last_merges[ORDERS];
    View& view = view_of(thread);
    for (int order = 0; order < orders(); ++order) {
        SharedClock& mine = view.pasts[order].clock;
        const SharedClock& theirs = clocks_[order];
        auto& last = last_merges[order];
        if (!theirs || mine == theirs) continue;
        if (mine != last.mine || theirs != last.theirs) last = {mine, theirs, mine}, merge(last.merged, theirs);
        mine = last.merged;
    }
}

void fence_async_proxy(bool global, u32 shared_ranks) {
    Past* pasts = view_of(*self).pasts;
    if (global) pasts[FENCED_GLOBAL] = pasts[ORDINARY];
    for (int rank = 0; rank < launch.cluster; ++rank)
        if (shared_ranks >> rank & 1) pasts[FENCED_SHARED + rank] = pasts[ORDINARY];
    ++pasts[ORDINARY].time;
}

void fence_memory() {
    Fences& fences = self->state<Fences>();
    fences.loaded.acquire(*self);
    fences.at_last_fence = Message::released(*self);
}

void load_strongly(const u8* memory, u32 bytes, Semantics semantics) {
    flag_at(memory, bytes).message.acquire(*self, semantics.acquires);
    accessed(STRONG_READ, memory, bytes);
}

// A store that leaves the value as it was releases nothing, since whoever sees that value may have read the old one.
void store_strongly(u8* memory, u32 bytes, u64 value, Semantics semantics) {
    Flag& flag = flag_at(accessed(STRONG_WRITE, memory, bytes), bytes);
    if (!memcmp(memory, &value, bytes)) return;
    flag.message = Message();
    send(flag, memory, bytes, value, semantics);
}

void update_strongly(u8* memory, u32 bytes, u64 value, Semantics semantics) {
    Flag& flag = flag_at(memory, bytes);
    flag.message.acquire(*self, semantics.acquires);
    send(flag, accessed(STRONG_WRITE, memory, bytes), bytes, value, semantics);
}

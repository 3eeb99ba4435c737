// What a model sees: threads, memory, waiting, and the table of instructions.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

template <class To, class From> To bit_cast(From from) { return __builtin_bit_cast(To, from); }
template <class T> T smaller(T a, T b) { return a < b ? a : b; }
template <class T> T larger(T a, T b) { return a > b ? a : b; }
inline u32 field(u64 word, int first, int bits) { return word >> first & ((1ull << bits) - 1); }

// Ends the run with a report that names the kernel and the running thread.
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

// ---- Threads (scheduler.cpp)

struct Dim {
    u32 x, y, z;
};
extern "C" Dim threadIdx, blockIdx, blockDim, gridDim;

struct Launch {
    const char* name;
    Dim grid;
    int threads, shared_bytes, cluster;
    int sm;  // 90 for sm_90
    void (*entry)(const void* params);
    const void* params;
};
extern Launch launch;

// What a model keeps for a thread or a block. `finish` runs when that exits.
struct State {
    virtual ~State() = default;
    virtual void finish() {}
};

class States {
public:
    template <class T> T& state() {
        static const int id = next_id();
        if (!states_[id]) states_[id] = new T;
        return *static_cast<T*>(states_[id]);
    }
    void finish_states();

private:
    static int next_id();
    State* states_[16] = {};
};

// Where threads wait for each other. `signal` changes whenever they should look again.
struct Gate {
    int arrived = 0;
    u32 phase = 0, signal = 0;
    void open() { arrived = 0, ++phase, ++signal; }
};

struct Block;
struct Thread : States {
    Block* block;
    int index;
    u32 number;  // in the launch: see ordering.h
    bool exited = false;
    bool may_touch_global;        // false until griddepcontrol.wait, from sm_90 on
    const char* doing = nullptr;  // the instruction or built-in under way
    const u32* signal = nullptr;  // it sleeps until this differs from `seen`
    u32 seen;
    u32 awaited_barrier = 0;  // the shared address of the mbarrier that it waits on
    u32 partners;             // its mask and its operands, while it meets other lanes
    void* operands;
    void* stack;
    int lane() const { return index % 32; }
};

struct Warp {
    u32 live = 0, arrived = 0, signal = 0;
};

struct Block : States {
    int rank, live;
    Dim index;
    u8* shared;
    Thread* threads;
    Warp warps[32];
    Gate named[16], warpgroups[8];
};

extern Thread* self;
extern std::vector<Block> cluster;
extern Gate cluster_gate;

void run_launch();
void sleep_on(const u32& signal);
void yield();

// Work that completes on an mbarrier. It runs only when no thread can, and first if a thread waits on `barrier`.
void defer(u32 barrier, std::function<void()> work);

// Waits for the live lanes of `mask` to reach the same instruction. The last to come runs `work(lanes, present)`.
template <class Work> void meet_in_warp(u32 mask, void* operands, Work work) {
    Thread& me = *self;
    Warp& warp = me.block->warps[me.index / 32];
    Thread* lanes = &me - me.lane();
    const u32 bit = 1u << me.lane();
    if (!(mask & bit)) fail("the mask %#x leaves out the calling lane", mask);
    me.partners = mask, me.operands = operands;
    for (warp.arrived |= bit; warp.arrived & bit; sleep_on(warp.signal)) {
        const u32 present = mask & warp.live;
        bool together = (warp.arrived & present) == present;
        for (int i = 0; together && i < 32; ++i)
            together = !(present >> i & 1) || (lanes[i].partners == mask && lanes[i].doing == me.doing);
        if (!together) continue;
        work(lanes, present);
        warp.arrived &= ~present, ++warp.signal;
        return;
    }
}

// ---- Memory (memory.cpp). Each function checks bounds and alignment, and gives the host's pointer.

constexpr u8 POISON = 0xFF;
constexpr u32 SHARED_BASE = 1024;  // a shared address is rank << 24 | SHARED_BASE + offset

// Each block's shared memory, by rank, and then each buffer. device.py places the buffers.
constexpr int REGION_BITS = 36;
constexpr u64 FIRST_REGION = 512, SHARED_REGIONS = 16, REGIONS = 64;

struct Region {
    u64 first, bytes;
    bool read_only;  // kernels get only const pointers to it
    char name[48];
};
extern Region regions[REGIONS];

inline u64 region_number(u64 address) { return (address >> REGION_BITS) - FIRST_REGION; }
inline u64 region_number(const u8* memory) { return region_number(reinterpret_cast<u64>(memory)); }

u8* global_memory(u64 address, u64 bytes, u32 align);
u8* shared_memory(u32 address, u32 bytes, u32 align);   // of the running block
u8* cluster_memory(u32 address, u32 bytes, u32 align);  // of any block of the cluster
u8* generic_memory(u64 address, u32 bytes, u32 align);
inline u32 in_block(u32 address, int rank) { return rank << 24 | field(address, 0, 24); }
inline u32 swizzled(u32 address, u32 span) { return span ? address ^ (address >> 7 & (span / 16 - 1)) << 4 : address; }
extern "C" u64 __cvta_generic_to_shared(const void* pointer);
extern "C" void* __cvta_shared_to_generic(u64 address);

u8* map_buffer(u64 address, u64 bytes, bool read_only, const char* name);
u64 buffer_bytes(u64 address);
void unmap_buffer(u64 address);
u8* fresh_shared_memory(int rank);

// ---- Instructions (instructions.cpp)

struct Operand {
    char kind;  // v: a value; h, w, d: the address of 2, 4 or 8 bytes; r: a local register; c: a constant; s: special
    int index;
    i64 constant;
};

// One execution of an instruction. Operands count from 0 as written; a {list} or an [address] has elements.
struct Call {
    const std::vector<Operand>* operands;
    int arity;
    u64* values;
    u64 registers[32];

    int size(int operand) const { return operand < arity ? operands[operand].size() : 0; }
    const Operand& at(int operand, int element) const {
        if (element >= size(operand)) fail("operand %d has no element %d", operand, element);
        return operands[operand][element];
    }
    u64 read(const Operand& from) const {
        if (from.kind == 'v') return values[from.index] + from.constant;
        if (from.kind == 'w') return *reinterpret_cast<u32*>(values[from.index]) + from.constant;
        return from.kind == 'c' ? from.constant : read_other(from);
    }
    u64 get(int operand, int element = 0) const { return read(at(operand, element)); }
    float get_float(int operand, int element = 0) const { return bit_cast<float>(u32(get(operand, element))); }
    void set(int operand, int element, u64 value) {
        const Operand& to = at(operand, element);
        if (to.kind == 'w')
            *reinterpret_cast<u32*>(values[to.index]) = value;
        else
            write_other(to, value);
    }
    void set(int operand, u64 value) { set(operand, 0, value); }
    u32* variable(int operand, int element) const;  // for results that arrive later
    u64 read_other(const Operand& from) const;
    void write_other(const Operand& to, u64 value);
};

struct Opcode {
    const char* text;
    bool has(const char* modifier) const;        // a whole word between dots
    int number_after(const char* prefix) const;  // 0 if `prefix` is never followed by a digit
    std::vector<const char*> types() const;      // the words that name types, in order
};

using Model = std::function<void(Call&)>;

struct TableEntry {
    TableEntry(const char* pattern, Model (*make)(const Opcode& op));
};

// Adds a row to the table. The pattern is a POSIX extended expression for the whole opcode, with literal dots.
// The body runs once for each use in a kernel, and returns the model.
#define MODEL(pattern) MODEL_NUMBERED(pattern, __COUNTER__)
#define MODEL_NUMBERED(pattern, n) MODEL_NAMED(pattern, n)
#define MODEL_NAMED(pattern, n)                           \
    static Model make_##n(const Opcode&);                 \
    static const TableEntry entry_##n(pattern, make_##n); \
    static Model make_##n([[maybe_unused]] const Opcode& op)

void use_listing(const char* listing);

// For .aligned instructions: once all 32 lanes, or all 128 threads, have come, `work` gets their calls.
void whole_warp(Call& call, const std::function<void(Call** lanes)>& work);
void whole_warpgroup(Call& call, const std::function<void(Call** threads)>& work);

// ---- Shared by instructions and built-ins (models/barrier.cpp, models/warp.cpp)

struct View;
void barrier_arrive(u32 barrier, const View& released, int count = 1);
void barrier_add_pending(u32 barrier);
void barrier_complete_bytes(u32 barrier, int bytes);
void describe_barrier(u32 barrier, char* text, int size);

enum Shuffle { INDEXED, UP, DOWN, BUTTERFLY };
enum Reduction { ADD, MIN, MAX, SIGNED_MIN, SIGNED_MAX, AND, OR, BALLOT };

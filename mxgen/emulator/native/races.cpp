// The race detector. Each byte of shared and global memory remembers its last plain write and every access since.
// Two accesses are compared by happens-before, so a race is found whichever of them the emulator ran first.
#include <cstdio>

#include "ordering.h"

namespace {

constexpr u32 CELL = 16;  // bytes that share their lists of accesses

// For each kind of access, the kinds that it conflicts with, a bit each.
constexpr u32 WEAK_WRITES = 1 << WRITE | 1 << ASYNC_WRITE, ALL = (1 << ACCESSES) - 1;
constexpr u32 CONFLICTS[ACCESSES] = {WEAK_WRITES | 1 << STRONG_WRITE, ALL, WEAK_WRITES, WEAK_WRITES | 1 << READ, ALL};

struct Record : Moment {
    u32 next;   // 0 ends a list
    u32 bytes;  // of the cell, a bit each
};

struct Cell {
    u32 lists[ACCESSES];
};

// The accesses to one region. It has no cells until the first is recorded.
struct Shadow {
    std::vector<Cell> cells;
    std::vector<Record> records;
    u32 spare = 0;  // a list of records to use again

    void cover(const Region& region) {
        if (cells.empty()) cells.resize(region.bytes / CELL + 2), records.resize(1);
    }

    void record(u32& list, Moment now, u32 bytes) {
        if (list && records[list].thread == now.thread && records[list].time == now.time)
            return void(records[list].bytes |= bytes);
        u32 index = spare;
        if (index)
            spare = records[index].next;
        else
            index = records.size(), records.emplace_back();
        records[index] = {now, list, bytes};
        list = index;
    }

    // Calls `check(kind, record)` for each access to these bytes that conflicts. A plain write supersedes them.
    template <class Check> void each_conflict(Cell& cell, u32 bytes, Access access, Check check) {
        for (int kind = 0; kind < ACCESSES; ++kind) {
            if (!(CONFLICTS[access] >> kind & 1)) continue;
            for (u32* link = &cell.lists[kind]; *link;) {
                const u32 index = *link;
                Record& record = records[index];
                if (record.bytes & bytes) check(Access(kind), record);
                if (WEAK_WRITES >> access & 1 && !(record.bytes &= ~bytes))
                    *link = record.next, record.next = spare, spare = index;
                else
                    link = &record.next;
            }
        }
    }
} shadows[REGIONS];

// Calls `visit(cell, bytes, address)` for each cell that the range meets, with its first address in that cell.
template <class Visit> void each_cell(const u8* memory, u32 bytes, Visit visit) {
    const u64 number = region_number(memory), first_cell = regions[number].first / CELL;
    for (u64 address = reinterpret_cast<u64>(memory), end = address + bytes; address < end;) {
        const u32 start = address % CELL, count = smaller<u64>(CELL - start, end - address);
        visit(shadows[number].cells[address / CELL - first_cell], ((1u << count) - 1) << start, address);
        address += count;
    }
}

struct ThreadName {
    char text[80];
    explicit ThreadName(u32 number) {
        const u32 block = number / numbers_per_block();
        const int index = number % numbers_per_block();
        const int length = index < launch.threads ? sprintf(text, "thread %d of", index) : sprintf(text, "a copy into");
        sprintf(text + length, " block (%u, %u, %u)", block % gridDim.x, block / gridDim.x % gridDim.y,
                block / gridDim.x / gridDim.y);
    }
};

const char* noun(Access access) { return access == READ || access == STRONG_READ ? "read" : "write"; }

void check_asynchronous(const std::vector<View>& issuers, Access access, const u8* memory, u32 bytes) {
    const u64 number = region_number(memory);
    if (shadows[number].cells.empty()) return;
    const int order = number < SHARED_REGIONS ? FENCED_SHARED + number : FENCED_GLOBAL;
    each_cell(memory, bytes, [&](Cell& cell, u32 mask, u64 address) {
        shadows[number].each_conflict(cell, mask, access, [&](Access kind, const Record& earlier) {
            for (const View& issuer : issuers) {
                const Past& ordinary = issuer.pasts[ORDINARY];
                if ((kind == ASYNC_WRITE ? ordinary : issuer.pasts[order]).holds(earlier)) continue;
                fail("race at offset %lu of %s: no %s orders the %s by %s before the asynchronous %s that %s issued",
                     address - regions[number].first, regions[number].name,
                     ordinary.holds(earlier) ? "fence.proxy.async" : "barrier or flag", noun(kind),
                     ThreadName(earlier.thread).text, noun(access), ThreadName(ordinary.thread).text);
            }
        });
    });
}

}  // namespace

u8* accessed(Access access, const u8* memory, u32 bytes) {
    u8* const result = const_cast<u8*>(memory);
    const u64 number = region_number(memory);
    if (number >= REGIONS) return result;
    Shadow& shadow = shadows[number];
    const Region& region = regions[number];
    if (region.read_only && access == READ && shadow.cells.empty()) return result;
    shadow.cover(region);
    const Past& now = view_of(*self).pasts[ORDINARY];
    each_cell(memory, bytes, [&](Cell& cell, u32 mask, u64 address) {
        shadow.each_conflict(cell, mask, access, [&](Access kind, const Record& earlier) {
            if (!now.holds(earlier))
                fail("race at offset %lu of %s: no barrier or flag orders the %s by %s before this %s",
                     address - region.first, region.name, noun(kind), ThreadName(earlier.thread).text, noun(access));
        });
        shadow.record(cell.lists[access], now, mask);
    });
    return result;
}

void forget_accesses() {
    const bool new_launch = cluster[0].threads[0].number == 0;
    for (u64 number = 0; number < (new_launch ? REGIONS : cluster.size()); ++number) {
        Shadow& shadow = shadows[number];
        if (number < SHARED_REGIONS)
            shadow.cells.clear(), shadow.records.clear(), shadow.spare = 0;  // the next cluster reuses the storage
        else
            shadow = Shadow();
    }
}

const u8* AsyncOperation::read(const u8* memory, u32 bytes) const {
    check_asynchronous(issuers_, READ, memory, bytes);
    return memory;
}

u8* AsyncOperation::write(u8* memory, u32 bytes) const {
    check_asynchronous(issuers_, ASYNC_WRITE, memory, bytes);
    return memory;
}

u8* AsyncOperation::write(u8* memory, u32 bytes, Moment done) const {
    Shadow& shadow = shadows[region_number(memory)];
    shadow.cover(regions[region_number(memory)]);
    each_cell(write(memory, bytes), bytes,
              [&](Cell& cell, u32 mask, u64) { shadow.record(cell.lists[ASYNC_WRITE], done, mask); });
    return memory;
}

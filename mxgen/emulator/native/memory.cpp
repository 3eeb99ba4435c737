// Device memory. Each buffer, and each block's shared memory, has 64 GiB of addresses to itself, so an address names
// its owner and bounds are exact however far an access strays.
#include <sys/mman.h>

#include <cstdio>

#include "ordering.h"

Region regions[REGIONS];

namespace {

constexpr u64 PAGE = 4096, MAX_SHARED_BYTES = 256 * 1024;

u8* checked(const Region& region, u64 address, u64 bytes, u32 align) {
    const u64 offset = address - region.first;
    if (offset > region.bytes || bytes > region.bytes - offset)
        fail("out of bounds: %lu bytes at offset %ld of %s, which has %lu bytes", bytes, offset, region.name,
             region.bytes);
    if (address & (align - 1))
        fail("misaligned: %lu bytes at offset %ld of %s, expected an address that is a multiple of %u", bytes, offset,
             region.name, align);
    return reinterpret_cast<u8*>(address);
}

}  // namespace

u8* map_buffer(u64 address, u64 bytes, bool read_only, const char* name) {
    if (region_number(address) >= REGIONS) fail("too many buffers");
    Region& region = regions[region_number(address)];
    region.first = address, region.bytes = bytes, region.read_only = read_only;
    snprintf(region.name, sizeof region.name, "%s", name);
    void* page = reinterpret_cast<void*>(address / PAGE * PAGE);
    if (mmap(page, bytes + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != page)
        fail("cannot map %s", name);
    return reinterpret_cast<u8*>(address);
}

u64 buffer_bytes(u64 address) { return regions[region_number(address)].bytes; }

void unmap_buffer(u64 address) {
    munmap(reinterpret_cast<void*>(address / PAGE * PAGE), buffer_bytes(address) + PAGE);
    regions[region_number(address)] = Region();
}

u8* fresh_shared_memory(int rank) {
    Region& region = regions[rank];
    if (!region.first)
        map_buffer((2 * (FIRST_REGION + rank) + 1) << (REGION_BITS - 1), MAX_SHARED_BYTES, false, "shared memory");
    region.bytes = launch.shared_bytes;
    return static_cast<u8*>(memset(reinterpret_cast<void*>(region.first), POISON, region.bytes));
}

u8* global_memory(u64 address, u64 bytes, u32 align) {
    const u64 number = region_number(address);
    if (number < SHARED_REGIONS || number >= REGIONS || !regions[number].first)
        fail("out of bounds: %#lx is in no buffer", address);
    if (self && !self->may_touch_global) fail("it touches %s before griddepcontrol.wait", regions[number].name);
    return checked(regions[number], address, bytes, align);
}

u8* cluster_memory(u32 address, u32 bytes, u32 align) {
    const u32 rank = address >> 24;
    if (rank >= cluster.size()) fail("out of bounds: shared address %#x is in no block of the cluster", address);
    if (!cluster[rank].live)
        fail("the shared memory of block %u of the cluster is used after that block has exited", rank);
    return checked(regions[rank], regions[rank].first + field(address, 0, 24) - SHARED_BASE, bytes, align);
}

u8* shared_memory(u32 address, u32 bytes, u32 align) {
    if (int(address >> 24) != self->block->rank)
        fail("out of bounds: shared address %#x is not in this block", address);
    return cluster_memory(address, bytes, align);
}

u8* generic_memory(u64 address, u32 bytes, u32 align) {
    const u64 number = region_number(address);
    if (number >= REGIONS) return reinterpret_cast<u8*>(address);  // a local variable, a constant or a parameter
    return number < SHARED_REGIONS ? checked(regions[number], address, bytes, align)
                                   : global_memory(address, bytes, align);
}

extern "C" {

u64 __cvta_generic_to_shared(const void* pointer) {
    const u64 address = reinterpret_cast<u64>(pointer), rank = region_number(address);
    if (rank >= SHARED_REGIONS) fail("%p does not point to shared memory", pointer);
    return (rank << 24) + SHARED_BASE + (address - regions[rank].first);
}

void* __cvta_shared_to_generic(u64 address) { return cluster_memory(address, 0, 1); }

// The calls that AddressSanitizer puts before a kernel's accesses. The sized ones are for naturally aligned types.
#define HOOKS(size, parameters, bytes, align)                                                                \
    void __asan_load##size##_noabort parameters {                                                            \
        if (region_number(address) < REGIONS) accessed(READ, generic_memory(address, bytes, align), bytes);  \
    }                                                                                                        \
    void __asan_store##size##_noabort parameters {                                                           \
        if (region_number(address) < REGIONS) accessed(WRITE, generic_memory(address, bytes, align), bytes); \
    }
HOOKS(1, (u64 address), 1, 1)
HOOKS(2, (u64 address), 2, 2)
HOOKS(4, (u64 address), 4, 4)
HOOKS(8, (u64 address), 8, 8)
HOOKS(16, (u64 address), 16, 16)
HOOKS(N, (u64 address, u64 bytes), bytes, 1)

void __asan_handle_no_return() {}
void __asan_before_dynamic_init(const char*) {}
void __asan_after_dynamic_init() {}

}  // extern "C"

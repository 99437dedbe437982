#include "machine/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <map>
#include <vector>

#include "errors.h"

namespace {

// One range of addresses is reserved, and cut into an area for each size of plot. An allocation has a plot to itself,
// four times its size or more. So an address leads to its allocation by two shifts.
constexpr unsigned AREA_BITS = 37, SMALLEST_PLOT_BITS = 15, AREAS = 22;
constexpr uint64_t ALIGNMENT = 512;
constexpr uint64_t LARGEST_KEPT = 32 << 20;  // the pages of a larger allocation go back to the system when it is freed

struct Area {
    std::vector<Allocation> plots;
    std::vector<uint32_t> vacant;
};

Area* const areas = new Area[AREAS];
auto& bytes_by_device = *new std::map<int, uint64_t>;
uint64_t base = 0;

[[noreturn]] void out_of_memory() { throw Error(Status::out_of_memory, "out of memory"); }

void reserve_addresses() {
    void* range =
        mmap(nullptr, uint64_t(AREAS) << AREA_BITS, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (range == MAP_FAILED) lacks("address space for device memory: lift the limit of `ulimit -v`");
    base = reinterpret_cast<uint64_t>(range);
}

}  // namespace

char* allocate(uint64_t bytes, int device) {
    if (!bytes) return nullptr;
    if (!base) reserve_addresses();
    if (bytes > DEVICE_BYTES - bytes_by_device[device]) out_of_memory();
    unsigned plot_bits = std::max<unsigned>(SMALLEST_PLOT_BITS, std::bit_width(bytes - 1) + 2);
    uint64_t area_index = plot_bits - SMALLEST_PLOT_BITS, plot_bytes = uint64_t(1) << plot_bits;
    Area& area = areas[area_index];
    if (area.vacant.empty()) {
        uint64_t index = area.plots.size(), plot = base + (area_index << AREA_BITS) + index * plot_bytes;
        if (index >> (AREA_BITS - plot_bits) ||
            mprotect(reinterpret_cast<void*>(plot), plot_bytes, PROT_READ | PROT_WRITE))
            out_of_memory();
        // Staggered, or the starts of all tensors would compete for the same lines of the processor's cache.
        area.plots.push_back({.start = plot + plot_bytes / 4 + index % 8 * ALIGNMENT});
        area.vacant.push_back(index);
    }
    Allocation& allocation = area.plots[area.vacant.back()];
    area.vacant.pop_back();
    allocation.bytes = bytes;
    allocation.device = device;
    bytes_by_device[device] += bytes;
    return reinterpret_cast<char*>(allocation.start);
}

void release(void* start) {
    if (!start) return;
    auto address = reinterpret_cast<uint64_t>(start);
    auto* allocation = const_cast<Allocation*>(allocation_near(address));
    if (!allocation || allocation->start != address || !allocation->bytes)
        throw Error(Status::invalid_value, "invalid argument: what is freed is no allocation");
    if (allocation->bytes > LARGEST_KEPT)
        madvise(reinterpret_cast<void*>(address & -4096), allocation->bytes, MADV_DONTNEED);
    bytes_by_device[allocation->device] -= allocation->bytes;
    allocation->bytes = 0;
    allocation->tensors.clear();
    Area& area = areas[(address - base) >> AREA_BITS];
    area.vacant.push_back(allocation - area.plots.data());
}

uint64_t allocated_bytes(int device) { return bytes_by_device[device]; }

void confine_reads(std::vector<Extent> tensors) {
    if (tensors.empty()) return;
    auto* allocation = const_cast<Allocation*>(allocation_near(tensors[0].start));
    if (!allocation) throw Error(Status::invalid_value, "invalid argument: a tensor lies in no allocation");
    uint64_t vacant = allocation->start, end = allocation->start + allocation->bytes;
    for (auto [start, bytes] : tensors) {
        if (start < vacant || start >= end || !bytes || bytes > end - start)
            throw Error(Status::invalid_value, "invalid argument: tensors have to lie in one allocation, in order");
        vacant = start + bytes;
    }
    allocation->tensors = std::move(tensors);
}

Extent tensor_near(const Allocation& allocation, uint64_t address) {
    auto next = std::ranges::upper_bound(allocation.tensors, address, {}, &Extent::start);
    if (next == allocation.tensors.begin()) return *next;
    Extent last = next[-1];
    bool is_next_nearer =
        next != allocation.tensors.end() && int64_t(next->start - address) < int64_t(address - last.start - last.bytes);
    return is_next_nearer ? *next : last;
}

const Allocation* allocation_near(uint64_t address) {
    uint64_t area_index = (address - base) >> AREA_BITS;
    if (area_index >= AREAS) return nullptr;
    uint64_t index = (address - base) % (uint64_t(1) << AREA_BITS) >> (SMALLEST_PLOT_BITS + area_index);
    const auto& plots = areas[area_index].plots;
    return index < plots.size() ? &plots[index] : nullptr;
}

// Every access to memory is checked here: for alignment, and against the allocation that it lies in.
#pragma once

#include "machine/memory.h"
#include "machine/warp.h"

enum class Access { read, write };

// Whether a read outside an allocation is a fault, as a write is. Otherwise it is reported, and gives bytes of 0xff.
extern bool stray_reads_fault;

// A range of addresses that may be touched, and where it lies in the host's memory.
struct Span {
    uint64_t start = 0, bytes = 0;
    uint64_t host = 0;
    uint64_t lane_stride = 0;  // in local memory, each lane has a copy of its own

    bool holds(uint64_t address, uint64_t size) const {
        return address - start < bytes && size <= bytes - (address - start);
    }
    char* at(uint64_t address, unsigned lane) const {
        return reinterpret_cast<char*>(host + (address - start) + lane * lane_stride);
    }
};

// The span that `address` lies in or beside. It is empty if there is none.
Span span_near(const Warp& warp, Space space, uint64_t address, Access access);

// Where one lane's access goes, if it doesn't fault.
char* locate(Warp& warp, Space space, uint64_t address, unsigned lane, unsigned bytes, Access access);

// Checks an access that a library function, such as a copy, makes for the host. Raises unless it is wholly inside.
void check_range(const char* function, const void* start, uint64_t bytes, Access access);

// Sets `places` for each of `lanes`, from the address `base + offset`. Returns whether all 32 lanes access one
// unbroken range, in order.
template <unsigned BYTES, class Address>
inline bool locate_lanes(Warp& warp, Space space, const Address* base, int64_t offset, Mask lanes, Access access,
                         char** places) {
    uint64_t first = Address(base[std::countr_zero(lanes)] + offset);
    Span span = span_near(warp, space, first, access);
    uint64_t limit = span.bytes - BYTES;
    if (lanes == ALL_LANES && span.bytes >= BYTES) {
        uint64_t outside = 0, low_bits = 0, out_of_line = 0, in_line = first, host = span.host;
        for (unsigned lane = 0; lane < LANES; lane++, in_line += BYTES, host += span.lane_stride) {
            uint64_t address = Address(base[lane] + offset), inside = address - span.start;
            outside |= inside | (limit - inside);  // one of them is negative outside the span
            low_bits |= address;
            out_of_line |= address ^ in_line;
            places[lane] = reinterpret_cast<char*>(host + inside);
        }
        if (!(outside >> 63) && low_bits % BYTES == 0) return !out_of_line && !span.lane_stride;
    }
    for (unsigned lane : LanesOf{lanes}) {
        uint64_t address = Address(base[lane] + offset);
        bool is_sound = span.bytes >= BYTES && address - span.start <= limit && address % BYTES == 0;
        places[lane] = is_sound ? span.at(address, lane) : locate(warp, space, address, lane, BYTES, access);
    }
    return false;
}

// The same, for the address of an instruction.
template <unsigned BYTES>
[[gnu::noinline]] bool locate_lanes(Warp& warp, const Instruction& instruction, Mask lanes, Access access,
                                    char** places) {
    Slot base = instruction.slots[0];
    if (instruction.has_wide_address)
        return locate_lanes<BYTES>(warp, instruction.space, warp.row<uint64_t>(base), instruction.number, lanes, access,
                                   places);
    return locate_lanes<BYTES>(warp, instruction.space, warp.row<uint32_t>(base), instruction.number, lanes, access,
                               places);
}

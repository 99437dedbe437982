#include "machine/access.h"

#include <cstring>

#include "errors.h"
#include "incidents.h"

bool stray_reads_fault = false;

namespace {

constexpr unsigned WIDEST_ACCESS = 32;

Space space_of(Space space, uint64_t address) {
    if (space != Space::generic) return space;
    uint64_t window = (address + (uint64_t(1) << 32)) >> 60;  // an address just before a window counts to it
    return window >= unsigned(Space::shared) && window <= unsigned(Space::param) ? Space(window) : Space::global;
}

[[noreturn]] void illegal(const std::string& what) {
    throw Error(Status::illegal_address, "an illegal memory access was encountered: " + what);
}

std::string act(std::string_view actor, Access access, uint64_t bytes) {
    return text(actor, access == Access::read ? " reads " : " writes ", bytes, bytes == 1 ? " byte " : " bytes ");
}

std::string how_far_outside(uint64_t address, uint64_t bytes, uint64_t start, uint64_t size, const char* what) {
    bool is_before = int64_t(address - start) < 0;
    uint64_t distance = is_before ? start - address : address + bytes - (start + size);
    return text("up to ", distance, is_before ? " before the start of " : " past the end of ", what, " of ", size,
                " bytes");
}

bool is_confined(uint64_t address, Access access) {
    return access == Access::read && !allocation_near(address)->tensors.empty();
}

// Why a global address has no span.
std::string where_astray(const Block& block, uint64_t address) {
    const Allocation* allocation = allocation_near(address);
    if (!allocation) return address < 1 << 20 ? "through a null pointer" : "far from any allocation";
    if (!allocation->bytes) return "in memory that was freed";
    return text("in the memory of device ", allocation->device, ", and runs on device ", block.device);
}

}  // namespace

Span span_near(const Warp& warp, Space space, uint64_t address, Access access) {
    const Block& block = *warp.block;
    Space actual = space_of(space, address);
    if (actual == Space::global) {
        const Allocation* near = allocation_near(address);
        if (!near || (near->device != block.device && near->device != EVERY_DEVICE)) return {};
        if (access == Access::write || near->tensors.empty()) return {near->start, near->bytes, near->start};
        auto [start, bytes] = tensor_near(*near, address);
        return {start, bytes, start};
    }
    const Signature& signature = block.program.signature;
    uint64_t window = space == Space::generic ? window_of(actual) : 0;
    if (actual == Space::local)
        return {window, signature.local_bytes, reinterpret_cast<uint64_t>(warp.local), warp.local_stride};
    if (actual == Space::param)
        return {window, signature.parameter_bytes, reinterpret_cast<uint64_t>(block.parameters)};
    bool is_dynamic = address - window >= DYNAMIC_SHARED_START - STATIC_SHARED_START;
    uint64_t start = is_dynamic ? DYNAMIC_SHARED_START : STATIC_SHARED_START;
    return {window + start, is_dynamic ? block.dynamic_shared_bytes : signature.shared_bytes,
            reinterpret_cast<uint64_t>(block.shared) + start};
}

char* locate(Warp& warp, Space space, uint64_t address, unsigned lane, unsigned bytes, Access access) {
    Block& block = *warp.block;
    if (address % bytes)
        throw Error(Status::misaligned, text("misaligned address: ", act(block.kernel, access, bytes), "at ",
                                             address % bytes, " past a multiple of ", bytes));
    Span span = span_near(warp, space, address, access);
    if (span.holds(address, bytes)) return span.at(address, lane);

    Space actual = space_of(space, address);
    if (actual == Space::global && !span.bytes)
        illegal(act(block.kernel, access, bytes) + where_astray(block, address));
    // An atomic on one or two bytes reads and swaps the whole word around them, which is no fault at a tensor's end.
    if (actual == Space::global && block.program.compares_and_swaps && bytes == 4 &&
        span_near(warp, space, address, Access::write).holds(address, 1) &&
        span.start < address + bytes && address < span.start + span.bytes)
        return span.at(address, lane);

    bool is_fault = access == Access::write || stray_reads_fault;
    if (is_fault || !block.has_read_astray) {
        const char* what = actual == Space::global   ? (is_confined(address, access) ? "a tensor" : "an allocation")
                           : actual == Space::shared ? "shared memory"
                           : actual == Space::local  ? "local memory"
                                                     : "parameters";
        std::string message =
            act(block.kernel, access, bytes) + how_far_outside(address, bytes, span.start, span.bytes, what);
        if (is_fault) illegal(message);
        note_stray_read(block.kernel, message);
        block.has_read_astray = true;
    }
    // All bits set is NaN in every float format, so a kernel that uses what it shouldn't have read gives itself away.
    alignas(WIDEST_ACCESS) static char substitutes[LANES][WIDEST_ACCESS];
    for (unsigned byte = 0; byte < bytes; byte++)
        substitutes[lane][byte] = span.holds(address + byte, 1) ? *span.at(address + byte, lane) : char(0xff);
    return substitutes[lane];
}

void check_range(const char* function, const void* start, uint64_t bytes, Access access) {
    auto address = reinterpret_cast<uint64_t>(start);
    const Allocation* near = allocation_near(address);
    if (!bytes || (near && Span{near->start, near->bytes}.holds(address, bytes))) return;
    bool is_beside = near && near->bytes;
    illegal(act(function, access, bytes) +
            (is_beside ? how_far_outside(address, bytes, near->start, near->bytes, "an allocation")
                       : "outside any allocation"));
}

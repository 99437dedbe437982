// The machine that kernels run on. One instruction runs for a whole warp: a register is a row of 32 lanes.
#pragma once

#include <immintrin.h>

#include <bit>
#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "ptx/syntax.h"

constexpr unsigned LANES = 32;
using Mask = uint32_t;  // a bit for each lane
constexpr Mask ALL_LANES = ~Mask(0);

// A lane has 8 bytes in a wide register, and 4 in any other. A true predicate has all of its 32 bits set.
constexpr uint32_t row_bytes(bool is_wide) { return LANES * (is_wide ? 8 : 4); }
struct alignas(64) Row {
    uint32_t lanes[LANES];
};

constexpr uint64_t MOST_PARAMETER_BYTES = 32764, MOST_LOCAL_BYTES = 512 << 10;
constexpr uint64_t MOST_STATIC_SHARED_BYTES = 48 << 10, MOST_SHARED_BYTES = 99 << 10;
// Addresses in shared memory. The gap between the two parts lets an overrun of the first be seen.
constexpr uint64_t STATIC_SHARED_START = 4 << 10, DYNAMIC_SHARED_START = 64 << 10;
// A generic address in a space other than the global one lies in that space's window, where no host memory can.
constexpr uint64_t window_of(Space space) { return space <= Space::global ? 0 : uint64_t(space) << 60; }

// The first `THREAD_REGISTERS` of these differ between the threads of a block.
inline constexpr std::string_view SPECIAL_REGISTERS[] = {
    "%tid.x",       "%tid.y",       "%tid.z",       "%warpid",   "%laneid",   "%lanemask_eq",       "%lanemask_le",
    "%lanemask_lt", "%lanemask_ge", "%lanemask_gt", "%ctaid.x",  "%ctaid.y",  "%ctaid.z",           "%ntid.x",
    "%ntid.y",      "%ntid.z",      "%nctaid.x",    "%nctaid.y", "%nctaid.z", "%dynamic_smem_size",
};
constexpr unsigned THREAD_REGISTERS = 10, BLOCK_REGISTERS = std::size(SPECIAL_REGISTERS) - THREAD_REGISTERS;

// Where an operand's row lies: in which of a warp's four tables, and at which offset.
struct Slot {
    enum Table : uint32_t { registers, constants, thread, block };
    uint32_t bits = 0;

    Slot() = default;
    Slot(Table table, uint32_t offset) : bits(offset | table) {}
    Table table() const { return Table(bits & 3); }
    uint32_t offset() const { return bits & ~3u; }
};

struct Warp;
struct Instruction;
using Handler = void (*)(Warp&, const Instruction&, Mask);

// What the scheduler has to do about an instruction.
enum class Flow : uint8_t {
    plain,
    branch,  // to the instruction `number`
    exit,
    collective,  // it runs once the lanes that the mask in `slots[0]` names have all come to it
    barrier,     // `slots[0]` is the barrier, and `slots[1]` how many threads it waits for; 0 is all
};

struct Instruction {
    Handler run = nullptr;
    Flow flow = Flow::plain;
    bool is_guarded = false, guard_is_negated = false;
    Slot guard;
    Slot slots[6];
    int64_t number = 0;  // an address's offset, a branch's target, or whatever else `run` needs
    union {
        Handler rounded = nullptr;  // what `run` calls under another rounding mode
        const Slot* list;           // the registers of vector operands
        const std::string* note;
    };
    Space space = Space::generic;  // of the address in `slots[0]`
    bool has_wide_address = false;
};

// A kernel that is ready to run.
struct Program {
    Signature signature;
    std::vector<Instruction> code;
    std::vector<Row> constants;
    std::deque<std::vector<Slot>> lists;
    std::deque<std::string> notes;
    uint32_t frame_bytes = 0;
    bool compares_and_swaps = false;
};

constexpr unsigned BARRIERS = 16;

// The block that is running.
struct Block {
    const Program& program;
    const std::string& kernel;  // its name, for messages
    int device;
    char* parameters;
    char* shared;
    uint64_t dynamic_shared_bytes;
    unsigned arrived[BARRIERS] = {};      // threads that have passed a barrier without waiting at it
    unsigned voters = 0, true_votes = 0;  // at the reducing barrier that is being released
    bool has_read_astray = false;
};

struct Warp {
    char* tables[4];
    char* local;  // each lane's local memory, one after the other
    uint64_t local_stride;
    Block* block;
    Mask alive, carry;

    template <class T>
    T* row(Slot slot) const {
        return reinterpret_cast<T*>(tables[slot.table()] + slot.offset());
    }

    Mask truths(Slot predicate) const {
        Mask mask = 0;
        for (unsigned part = 0; part < LANES; part += 8)
            mask |= Mask(_mm256_movemask_ps(_mm256_load_ps(row<float>(predicate) + part))) << part;
        return mask;
    }
};

// For `for (unsigned lane : LanesOf{mask})`.
struct LanesOf {
    Mask mask;

    LanesOf begin() const { return *this; }
    LanesOf end() const { return {0}; }
    bool operator!=(LanesOf other) const { return mask != other.mask; }
    unsigned operator*() const { return std::countr_zero(mask); }
    void operator++() { mask &= mask - 1; }
};

// Copies the lanes that `mask` names from one row to another.
template <class T>
inline void merge_lanes(T* target, const T* source, Mask mask) {
    auto* to = reinterpret_cast<float*>(target);
    auto* from = reinterpret_cast<const float*>(source);
    // Shifts that bring each lane's bit to the sign of its word, or of both of its words.
    __m256i shifts = sizeof(T) == 4 ? _mm256_setr_epi32(31, 30, 29, 28, 27, 26, 25, 24)
                                    : _mm256_setr_epi32(31, 31, 30, 30, 29, 29, 28, 28);
    __m256i bits = _mm256_set1_epi32(mask);
    for (unsigned word = 0; word < LANES * sizeof(T) / 4; word += 8, bits = _mm256_srli_epi32(bits, 32 / sizeof(T))) {
        __m256 chosen = _mm256_castsi256_ps(_mm256_sllv_epi32(bits, shifts));
        _mm256_store_ps(to + word, _mm256_blendv_ps(_mm256_load_ps(to + word), _mm256_load_ps(from + word), chosen));
    }
}

// The tensor cores' instructions. A matrix is spread over a warp: each four lanes hold pieces of one row or column.
#include <cstring>

#include "instructions/decoder.h"
#include "machine/access.h"

namespace {

struct TensorFloat32 {};

// One register of every lane, as 8 lines of numbers: 8 to a line in a 16-bit format, and 4 in TensorFloat-32.
template <class Format>
void unpack(const uint32_t* row, float* numbers) {
    if constexpr (std::is_same_v<Format, TensorFloat32>) {
        for (unsigned lane = 0; lane < LANES; lane++) numbers[lane] = std::bit_cast<float>(row[lane] & 0xffffe000);
    } else if constexpr (std::is_same_v<Format, Float16>) {
        for (unsigned part = 0; part < 8; part++)
            _mm256_store_ps(numbers + 8 * part, _mm256_cvtph_ps(reinterpret_cast<const __m128i*>(row)[part]));
    } else {
        for (unsigned index = 0; index < 2 * LANES; index++)
            numbers[index] = Format::widened(reinterpret_cast<const uint16_t*>(row)[index]);
    }
}

// D (16 x 8) = A (16 x K) B (K x 8) + C. The list has 4 registers of D, 2 * STEPS of A, STEPS of B and 4 of C.
template <class Format, unsigned STEPS>
void multiply_matrices(Warp& warp, const Instruction& instruction, Mask) {
    constexpr unsigned DEPTH = std::is_same_v<Format, TensorFloat32> ? 4 : 8;  // what one register holds of K
    const Slot *d = instruction.list, *a = d + 4, *b = a + 2 * STEPS, *c = b + STEPS;
    alignas(32) float left[2 * STEPS][8 * DEPTH], right[STEPS][8 * DEPTH], sums[2][8][8];
    __m256 right_rows[STEPS][DEPTH];
    for (unsigned index = 0; index < 2 * STEPS; index++) unpack<Format>(warp.row<uint32_t>(a[index]), left[index]);
    for (unsigned step = 0; step < STEPS; step++) {
        unpack<Format>(warp.row<uint32_t>(b[step]), right[step]);
        for (unsigned k = 0; k < DEPTH; k++)
            for (unsigned column = 0; column < 8; column++)
                right_rows[step][k][column] = right[step][column * DEPTH + k];
    }
    for (unsigned half = 0; half < 2; half++) {
        const float *even = warp.row<float>(c[2 * half]), *odd = warp.row<float>(c[2 * half + 1]);
        float* flat = sums[half][0];
        for (unsigned lane = 0; lane < LANES; lane++) flat[2 * lane] = even[lane], flat[2 * lane + 1] = odd[lane];
        __m256* rows = reinterpret_cast<__m256*>(flat);
        for (unsigned step = 0; step < STEPS; step++)
            for (unsigned k = 0; k < DEPTH; k++)
                for (unsigned row = 0; row < 8; row++)
                    rows[row] = _mm256_fmadd_ps(_mm256_set1_ps(left[2 * step + half][row * DEPTH + k]),
                                                right_rows[step][k], rows[row]);
    }
    for (unsigned half = 0; half < 2; half++) {
        float *even = warp.row<float>(d[2 * half]), *odd = warp.row<float>(d[2 * half + 1]);
        const float* flat = sums[half][0];
#pragma GCC ivdep
        for (unsigned lane = 0; lane < LANES; lane++)
            even[lane] = canonical(flat[2 * lane]), odd[lane] = canonical(flat[2 * lane + 1]);
    }
}

Slot whole_warp(Decoder& d) {
    if (!d.take("sync") || !d.take("aligned")) d.lack();
    return d.source(Value::number(ALL_LANES), false);
}

template <class Format>
Handler multiplier(unsigned steps) {
    return steps == 2 ? multiply_matrices<Format, 2> : multiply_matrices<Format, 1>;
}

void mma(Decoder& d) {
    auto shape = d.take_one_of({"m16n8k16", "m16n8k8", "m16n8k4"});
    auto result = d.take_type(), type = d.take_type(), other = d.take_type(), addend = d.take_type();
    unsigned depth = shape == "m16n8k16" ? 16 : shape == "m16n8k8" ? 8 : 4, steps = depth / (type == "tf32" ? 4 : 8);
    if (shape.empty() || !d.take("row") || !d.take("col") || result != "f32" || addend != "f32" || type != other ||
        !steps || steps > 2)
        d.lack();
    Handler run = type == "f16"    ? multiplier<Float16>(steps)
                  : type == "bf16" ? multiplier<BFloat16>(steps)
                  : type == "tf32" ? multiplier<TensorFloat32>(steps)
                                   : nullptr;
    std::vector<Slot> slots;
    const size_t counts[] = {4, 2 * steps, steps, 4};
    for (size_t index = 0; index < 4; index++) {
        if (!run || d.items(index).size() != counts[index]) d.lack();
        for (Value item : d.items(index)) slots.push_back(index ? d.source(item, false) : d.destination(item, false));
    }
    d.emit(run, {whole_warp(d)}, Flow::collective).list = d.keep(std::move(slots));
}

// Moves COUNT matrices of 8 x 8 halves between shared memory and registers. Each of the first lanes points to a row.
template <unsigned COUNT, bool TRANSPOSES, Access ACCESS>
void move_matrices(Warp& warp, const Instruction& instruction, Mask) {
    char* places[LANES];
    locate_lanes<16>(warp, instruction, ALL_LANES >> (LANES - 8 * COUNT), ACCESS, places);
    for (unsigned matrix = 0; matrix < COUNT; matrix++) {
        auto* held = warp.row<uint16_t>(instruction.slots[1 + matrix]);
        for (unsigned row = 0; row < 8; row++) {
            auto* stored = reinterpret_cast<uint16_t*>(places[8 * matrix + row]);
            if (!TRANSPOSES)
                ACCESS == Access::read ? memcpy(held + 8 * row, stored, 16) : memcpy(stored, held + 8 * row, 16);
            for (unsigned column = 0; TRANSPOSES && column < 8; column++)
                ACCESS == Access::read ? held[8 * column + row] = stored[column]
                                       : stored[column] = held[8 * column + row];
        }
    }
}

template <bool TRANSPOSES, Access ACCESS>
Handler mover(size_t count) {
    return count == 4   ? move_matrices<4, TRANSPOSES, ACCESS>
           : count == 2 ? move_matrices<2, TRANSPOSES, ACCESS>
                        : move_matrices<1, TRANSPOSES, ACCESS>;
}

template <Access ACCESS>
void matrix_transfer(Decoder& d) {
    constexpr bool READS = ACCESS == Access::read;
    auto items = d.items(!READS);
    auto count = d.take_one_of({"x4", "x2", "x1"});
    if (!d.take("m8n8") || !d.take("b16") || count.empty() || size_t(count[1] - '0') != items.size()) d.lack();
    Slot slots[4];
    for (size_t index = 0; index < items.size(); index++)
        slots[index] = READS ? d.destination(items[index], false) : d.source(items[index], false);
    d.emit(nullptr, {whole_warp(d)},
           Flow::collective);  // its own first slot is the address, so it waits in a step before
    Handler run = d.take("trans") ? mover<true, ACCESS>(items.size()) : mover<false, ACCESS>(items.size());
    d.emit_access(run, d.take_space(), d.operand(READS), {slots[0], slots[1], slots[2], slots[3]});
}

const Definitions::Entry ENTRIES[] = {
    {"mma", mma},
    {"ldmatrix", matrix_transfer<Access::read>},
    {"stmatrix", matrix_transfer<Access::write>},
};
const Definitions MATRICES(Definitions::any, ENTRIES);

}  // namespace

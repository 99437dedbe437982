// The tensor cores' instructions. A matrix is spread over a warp: each four lanes hold pieces of one row or column.
#include <cstring>

#include "instructions/decoder.h"
#include "machine/access.h"

namespace {

struct TensorFloat32 {};

// Sums of 32 products of these are exact in float32.
template <class T>
struct Integer8 {
    static float widened(uint8_t bits) { return T(bits); }
};

// How much of K one register holds, over four lanes.
template <class Format>
constexpr unsigned DEPTH_OF = std::is_same_v<Format, TensorFloat32>                                ? 4
                              : std::is_same_v<Format, Float16> || std::is_same_v<Format, BFloat16> ? 8
                                                                                                    : 16;

// One register of every lane, as 8 lines of `DEPTH_OF<Format>` numbers.
template <class Format>
void unpack(const uint32_t* row, float* numbers) {
    if constexpr (std::is_same_v<Format, TensorFloat32>) {
        for (unsigned lane = 0; lane < LANES; lane++) numbers[lane] = std::bit_cast<float>(row[lane] & 0xffffe000);
    } else if constexpr (std::is_same_v<Format, Float16>) {
        for (unsigned part = 0; part < 8; part++)
            _mm256_store_ps(numbers + 8 * part, _mm256_cvtph_ps(reinterpret_cast<const __m128i*>(row)[part]));
    } else if constexpr (DEPTH_OF<Format> == 16) {
        for (unsigned index = 0; index < 4 * LANES; index++)
            numbers[index] = Format::widened(reinterpret_cast<const uint8_t*>(row)[index]);
    } else {
        for (unsigned index = 0; index < 2 * LANES; index++)
            numbers[index] = Format::widened(reinterpret_cast<const uint16_t*>(row)[index]);
    }
}

// D (16 x 8) = A (16 x K) B (K x 8) + C. The list has 4 registers of D, 2 * STEPS of A, STEPS of B and 4 of C.
template <class Left, class Right, unsigned STEPS>
void multiply_matrices(Warp& warp, const Instruction& instruction, Mask) {
    constexpr unsigned DEPTH = DEPTH_OF<Left>;
    const Slot *d = instruction.list, *a = d + 4, *b = a + 2 * STEPS, *c = b + STEPS;
    alignas(32) float left[2 * STEPS][8 * DEPTH], right[STEPS][8 * DEPTH], sums[2][8][8];
    __m256 right_rows[STEPS][DEPTH];
    for (unsigned index = 0; index < 2 * STEPS; index++) unpack<Left>(warp.row<uint32_t>(a[index]), left[index]);
    for (unsigned step = 0; step < STEPS; step++) {
        unpack<Right>(warp.row<uint32_t>(b[step]), right[step]);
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

template <class Left, class Right = Left>
Handler multiplier(unsigned steps) {
    return steps == 2 ? multiply_matrices<Left, Right, 2> : multiply_matrices<Left, Right, 1>;
}

// A and B may be in different ones of two 8-bit formats.
template <class First, class Second>
Handler mixed_multiplier(bool is_left_first, bool is_right_first, unsigned steps) {
    if (is_left_first) return is_right_first ? multiplier<First>(steps) : multiplier<First, Second>(steps);
    return is_right_first ? multiplier<Second, First>(steps) : multiplier<Second>(steps);
}

// Null if the types of the sums, of A and of B don't go together.
Handler multiplier_for(std::string_view sums, std::string_view left, std::string_view right, unsigned steps) {
    auto are_among = [&](std::string_view one, std::string_view other) {
        return (left == one || left == other) && (right == one || right == other);
    };
    if (sums == "s32" && are_among("s8", "u8"))
        return mixed_multiplier<Integer8<int8_t>, Integer8<uint8_t>>(left == "s8", right == "s8", steps);
    if (sums != "f32" && sums != "f16") return nullptr;
    if (are_among("e4m3", "e5m2")) return mixed_multiplier<E4M3, E5M2>(left == "e4m3", right == "e4m3", steps);
    if (left != right) return nullptr;
    return left == "f16"    ? multiplier<Float16>(steps)
           : left == "bf16" ? multiplier<BFloat16>(steps)
           : left == "tf32" ? multiplier<TensorFloat32>(steps)
                            : nullptr;
}

// The product is always made in float32. Sums in float16 are converted on their way in and out, and integer sums are
// added afterwards.
void mma(Decoder& d) {
    auto shape = d.take_one_of({"m16n8k16", "m16n8k8", "m16n8k4", "m16n8k32"});
    auto sums = d.take_type(), left = d.take_type(), right = d.take_type();
    if (shape.empty() || !d.take("row") || !d.take("col") || d.take_type() != sums) d.lack();
    size_t steps = std::stoi(std::string(shape.substr(6))) * bytes_of_type(left) / 16, held = sums == "f16" ? 2 : 4;
    Handler run = multiplier_for(sums, left, right, steps);
    auto results = d.items(0), a = d.items(1), b = d.items(2), addends = d.items(3);
    if (!run || steps > 2 || results.size() != held || a.size() != 2 * steps || b.size() != steps ||
        addends.size() != held)
        d.lack();

    std::vector<Value> before = addends, after = results;
    if (sums != "f32") after = {d.temporary(), d.temporary(), d.temporary(), d.temporary()};
    if (sums == "s32") before.assign(4, Value::number(0));
    if (sums == "f16") {
        before = after;
        for (unsigned index = 0; index < 4; index++)
            d.map([](uint32_t pair, uint32_t shift) { return Float16::widened(pair >> shift); },
                  {before[index], addends[index / 2], Value::number(index % 2 * 16)});
    }

    std::vector<Slot> slots;
    for (Value item : after) slots.push_back(d.destination(item, false));
    for (const auto& part : {a, b, before})
        for (Value item : part) slots.push_back(d.source(item, false));
    d.emit(run, {whole_warp(d)}, Flow::collective).list = d.keep(std::move(slots));

    bool saturates = sums == "s32" && d.take("satfinite");
    for (unsigned index = 0; sums != "f32" && index < held; index++) {
        if (sums == "f16")
            d.map([](float low, float high) { return uint32_t(Float16::nearest(high)) << 16 | Float16::nearest(low); },
                  {results[index], after[2 * index], after[2 * index + 1]});
        else
            d.map([](float product, int32_t addend, uint32_t saturates) {
                int64_t sum = int64_t(int32_t(product)) + addend;
                return int32_t(saturates ? std::clamp<int64_t>(sum, INT32_MIN, INT32_MAX) : sum);
            }, {results[index], after[index], addends[index], Value::number(saturates)});
    }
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

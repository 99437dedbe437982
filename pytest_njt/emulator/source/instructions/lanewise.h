// Makes a handler for a whole warp from a function of one lane, in a loop that the compiler vectorizes.
#pragma once

#include <cmath>
#include <type_traits>
#include <utility>

#include "machine/warp.h"

// How a register holds a `T`. A narrow integer is extended when it is written, and cut when it is read.
template <class T>
using Lane = std::conditional_t<sizeof(T) >= 4, T, uint32_t>;

template <class T>
inline Lane<T> to_lane(T value) {
    if constexpr (std::is_same_v<T, bool>) return value ? ~0u : 0u;
    else return value;
}

// With FLUSH, a subnormal float32 becomes a zero of its sign, as under PTX's `.ftz`.
template <bool FLUSH, class T>
inline T flushed(T value) {
    if constexpr (FLUSH && std::is_same_v<T, float>) {
        auto bits = std::bit_cast<uint32_t>(value);
        return std::bit_cast<float>(bits & 0x7f800000 ? bits : bits & 0x80000000);
    }
    return value;
}

enum class Style {
    plain,
    flushing,     // with `.ftz`
    active_only,  // for a function that can't be vectorized, and is too slow to call for idle lanes
};

template <class F, Style STYLE, class Result, class... Arguments, size_t... INDEX>
inline void map_lanes(Warp& warp, const Instruction& instruction, Mask lanes, std::index_sequence<INDEX...>) {
    constexpr bool FLUSH = STYLE == Style::flushing;
    auto* target = warp.row<Lane<Result>>(instruction.slots[0]);
    [&](const Lane<Arguments>*... rows) {
        auto result = [&](unsigned lane) {
            return to_lane(flushed<FLUSH>(F{}(flushed<FLUSH>(Arguments(rows[lane]))...)));
        };
        if constexpr (STYLE == Style::active_only) {
            for (unsigned lane : LanesOf{lanes}) target[lane] = result(lane);
        } else {
            alignas(32) Lane<Result> staged[LANES];
            auto* results = lanes == ALL_LANES ? target : staged;
#pragma GCC ivdep
            for (unsigned lane = 0; lane < LANES; lane++) results[lane] = result(lane);
            if (lanes != ALL_LANES) merge_lanes(target, staged, lanes);
        }
    }(warp.row<Lane<Arguments>>(instruction.slots[INDEX + 1])...);
}

// The result goes to `slots[0]`, and the arguments come from the slots after it.
template <class F, Style STYLE, class Result, class... Arguments>
[[gnu::flatten]] void lanewise(Warp& warp, const Instruction& instruction, Mask lanes) {
    map_lanes<F, STYLE, Result, Arguments...>(warp, instruction, lanes, std::index_sequence_for<Arguments...>{});
}

// A GPU's float32 arithmetic has one NaN, which is positive. The host's may be negative.
template <class T>
inline T canonical(T value) {
    if constexpr (std::is_same_v<T, float>) return value != value ? std::bit_cast<float>(0x7fffffff) : value;
    return value;
}

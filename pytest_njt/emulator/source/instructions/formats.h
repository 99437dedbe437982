// The 16-bit and 8-bit float formats, as bits.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

struct Float16 {
    static constexpr int FRACTION_BITS = 10, LEAST_EXPONENT = -14;
    static constexpr uint16_t INFINITE = 0x7c00;

    static float widened(uint16_t bits) {
        uint32_t magnitude = bits & 0x7fff, sign = uint32_t(bits & 0x8000) << 16;
        uint32_t normal = (magnitude << 13) + (magnitude >= INFINITE ? 0x70000000 : 0x38000000);
        uint32_t subnormal = std::bit_cast<uint32_t>(float(int(magnitude)) * 0x1p-24f);
        return std::bit_cast<float>(sign | (magnitude < 0x400 ? subnormal : normal));
    }

    static uint16_t nearest(float value) {
        uint32_t bits = std::bit_cast<uint32_t>(value), sign = bits >> 16 & 0x8000;
        int32_t magnitude = bits & 0x7fffffff;
        // The last place of 0.5 is that of the subnormals, so adding it does the rounding.
        uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5f) - 0x3f000000;
        uint32_t normal = (uint32_t(magnitude) - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
        uint32_t result = magnitude < 0x38800000 ? subnormal : magnitude < 0x477ff000 ? normal : INFINITE;
        return magnitude > 0x7f800000 ? 0x7fff : sign | result;
    }
};

struct BFloat16 {
    static constexpr int FRACTION_BITS = 7, LEAST_EXPONENT = -126;
    static constexpr uint16_t INFINITE = 0x7f80;

    static float widened(uint16_t bits) { return std::bit_cast<float>(uint32_t(bits) << 16); }

    static uint16_t nearest(float value) {
        uint32_t bits = std::bit_cast<uint32_t>(value);
        return int32_t(bits & 0x7fffffff) > 0x7f800000 ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
};

// `LARGEST` is the bits of the largest finite number. Of those above it, only E5M2's first is an infinity.
template <int FRACTION_BITS, int LEAST_EXPONENT, int LARGEST>
struct Float8 {
    static float widened(uint8_t bits) {
        int magnitude = bits & 0x7f, binade = std::max(magnitude >> FRACTION_BITS, 1) - 1;
        if (magnitude > LARGEST && magnitude != 0x7c) return std::bit_cast<float>(0x7fffffff);
        float steps = magnitude > LARGEST ? INFINITY : float(magnitude - (binade << FRACTION_BITS));
        return std::ldexp(bits & 0x80 ? -steps : steps, binade + LEAST_EXPONENT - FRACTION_BITS);
    }

    // What is too large becomes the largest finite number, as under PTX's `.satfinite`.
    static uint8_t nearest(float value) {
        if (value != value) return 0x7f;
        float magnitude = std::min(std::fabs(value), widened(LARGEST));
        int exponent = magnitude == 0 ? LEAST_EXPONENT : std::max(std::ilogb(magnitude), LEAST_EXPONENT);
        int steps = int(std::nearbyint(std::ldexp(magnitude, FRACTION_BITS - exponent)));
        return (std::signbit(value) ? 0x80 : 0) | (((exponent - LEAST_EXPONENT) << FRACTION_BITS) + steps);
    }
};

using E4M3 = Float8<3, -6, 0x7e>;
using E5M2 = Float8<2, -14, 0x7b>;

// In the order of x86's rounding control.
enum class Rounding { nearest, down, up, toward_zero };

// The slow, general conversion. A long double holds every integer and every double exactly.
template <class Format>
uint16_t narrowed(long double value, Rounding rounding) {
    if (value != value) return 0x7fff;
    uint16_t sign = std::signbit(value) ? 0x8000 : 0;
    if (value == 0 || std::isinf(value)) return sign | (value == 0 ? 0 : Format::INFINITE);
    int exponent = std::max(std::ilogb(value), Format::LEAST_EXPONENT);
    long double steps = std::ldexp(std::fabs(value), Format::FRACTION_BITS - exponent);
    bool is_away = rounding == (sign ? Rounding::down : Rounding::up), is_nearest = rounding == Rounding::nearest;
    steps = is_nearest ? std::nearbyint(steps) : is_away ? std::ceil(steps) : std::floor(steps);
    int bits = ((exponent - Format::LEAST_EXPONENT) << Format::FRACTION_BITS) + int(steps);
    return sign | (bits < Format::INFINITE ? bits : is_nearest || is_away ? Format::INFINITE : Format::INFINITE - 1);
}

// Functions of one lane that several float types share.
#pragma once

#include <numbers>

#include "instructions/lanewise.h"

// PTX's `min` and `max`: -0 is less than +0, and a NaN is ignored unless `.NaN` is given.
template <bool IS_MAX, bool KEEPS_NAN, class T>
inline T extreme(T a, T b) {
    using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
    Bits x = std::bit_cast<Bits>(a), y = std::bit_cast<Bits>(b);
    T of_equals = std::bit_cast<T>(IS_MAX ? x & y : x | y), of_others = (IS_MAX ? a > b : a < b) ? a : b;
    T result = a == b ? of_equals : of_others;  // b, if either is NaN
    return canonical(KEEPS_NAN ? (a != a ? a : result) : (b != b ? a : result));
}

// The same with `.xorsign.abs`: the extreme of the magnitudes, with the sign that the product has.
template <bool IS_MAX, bool KEEPS_NAN, class T>
inline T extreme_magnitude(T a, T b) {
    T magnitude = extreme<IS_MAX, KEEPS_NAN>(std::fabs(a), std::fabs(b));
    return canonical(std::signbit(a) != std::signbit(b) ? -magnitude : magnitude);
}

// PTX's `.sat`: into [0, 1], with NaN as 0.
template <class T>
inline T saturated(T a) {
    return a > 0 ? (a < 1 ? a : T(1)) : T(0);
}

// 2 to the power of x, to about one unit in the last place, in a form that vectorizes.
inline float power_of_two(float x) {
    float bounded = x > -160 ? (x < 130 ? x : 130) : -160;
    float whole = std::nearbyint(bounded), y = bounded - whole;
    // The Taylor series of exp(y ln 2), for y in [-1/2, 1/2].
    float sum = 1.525273380e-5f;
    for (float coefficient :
         {1.540353039e-4f, 1.333355815e-3f, 9.618129108e-3f, 5.550410866e-2f, 2.402265070e-1f, 6.931471806e-1f, 1.0f})
        sum = std::fma(sum, y, coefficient);
    int exponent = int(whole), half = exponent >> 1;  // in two steps, since the result may be subnormal
    float result = sum * std::bit_cast<float>((half + 127) << 23) * std::bit_cast<float>((exponent - half + 127) << 23);
    return x != x ? canonical(x) : result;
}

// The sine of x + QUARTERS * pi / 2, in a form that vectorizes. As on a GPU, it loses its meaning for a huge x.
template <int QUARTERS>
inline float sine(float x) {
    double turns = x * (0.5 * std::numbers::inv_pi) + 0.25 * QUARTERS;
    turns -= std::nearbyint(turns);
    double folded = std::fabs(turns) > 0.25 ? std::copysign(0.5, turns) - turns : turns;
    float y = folded * (2 * std::numbers::pi), square = y * y;
    // The Taylor series, for y in [-pi/2, pi/2].
    float sum = 1.f / 6227020800;
    for (float coefficient : {-1.f / 39916800, 1.f / 362880, -1.f / 5040, 1.f / 120, -1.f / 6})
        sum = std::fma(sum, square, coefficient);
    return canonical(std::fma(sum * square, y, y));
}

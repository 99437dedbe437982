// Arithmetic in float32 and float64. An approximate instruction is at least as accurate as the ISA promises.
#include "instructions/decoder.h"
#include "instructions/float_math.h"

namespace {

// Adds `f`, under the statement's `.ftz`, `.sat` and rounding mode.
template <class T, class F>
void arithmetic(Decoder& d, F f) {
    auto rounding = d.take_rounding();
    if constexpr (std::is_same_v<T, float>) {
        Decoder::round(d.take("ftz") ? d.map<Style::flushing>(f) : d.map(f), rounding);
        if (d.take("sat")) d.map([](float a) { return saturated(a); }, {d.value(0), d.value(0)});
    } else {
        Decoder::round(d.map(f), rounding);
    }
}

template <class F>
void with_float(Decoder& d, F f) {
    d.with_type<float, double>(d.take_type(), f);
}

template <class F>
void unary(Decoder& d, F) {
    with_float(d, [&]<class T>() { arithmetic<T>(d, [](T a) { return F{}(a); }); });
}

template <class F>
void binary(Decoder& d, F) {
    with_float(d, [&]<class T>() { arithmetic<T>(d, [](T a, T b) { return canonical(F{}(a, b)); }); });
}

template <class F>
void ternary(Decoder& d, F) {
    with_float(d, [&]<class T>() { arithmetic<T>(d, [](T a, T b, T c) { return canonical(F{}(a, b, c)); }); });
}

// An instruction on `.f32x2`: two float32 in one wide register. Any other type is passed on.
template <unsigned ARITY, class F>
void pairs_or_one(Decoder& d, F f) {
    if (!d.take("f32x2")) {
        if constexpr (ARITY == 2) return binary(d, f);
        else return ternary(d, f);
    }
    auto rounding = d.take_rounding();
    Decoder::round(d.map(
                       [](uint64_t a, uint64_t b, uint64_t c) {
        auto half = [&](unsigned shift) -> uint64_t {
            auto of = [&](uint64_t bits) { return std::bit_cast<float>(uint32_t(bits >> shift)); };
            if constexpr (ARITY == 2) return std::bit_cast<uint32_t>(canonical(F{}(of(a), of(b))));
            else return std::bit_cast<uint32_t>(canonical(F{}(of(a), of(b), of(c))));
        };
        return half(0) | half(32) << 32;
    }, {d.value(0), d.value(1), d.value(2), d.value(ARITY)}),
                   rounding);
}

void fma(Decoder& d) {
    pairs_or_one<3>(d, [](auto a, auto b, auto c) { return std::fma(a, b, c); });
}

// What `fuse_multiplications` makes.
void fused(Decoder& d) {
    if (d.take("minus_addend")) ternary(d, [](auto a, auto b, auto c) { return std::fma(a, b, -c); });
    else if (d.take("minus_product")) ternary(d, [](auto a, auto b, auto c) { return std::fma(-a, b, c); });
    else fma(d);
}

void div(Decoder& d) {
    if (d.take_one_of({"approx", "full"}) != "approx") return binary(d, std::divides{});
    // It multiplies by a reciprocal that can't be subnormal, so a divisor above 2^126 gives 0.
    binary(d, [](auto a, auto b) { return std::fabs(b) > 0x1p126f ? a * std::copysign(decltype(b)(0), b) : a / b; });
}

// `rcp` and `rsqrt`. With `.approx.ftz.f64`, they read and write only the upper half of a float64.
template <class F>
void reciprocal(Decoder& d, F) {
    d.take("approx");
    with_float(d, [&]<class T>() {
        if (sizeof(T) == 4 || !d.take("ftz")) return arithmetic<T>(d, [](T a) { return canonical(F{}(a)); });
        d.map([](double a) {
            auto upper_half = [](double x) {
                auto bits = std::bit_cast<uint64_t>(x);
                return std::bit_cast<double>(bits & (bits >> 52 & 0x7ff ? 0xffffffff00000000 : 0x8000000000000000));
            };
            return upper_half(F{}(upper_half(a)));
        });
    });
}

template <bool IS_MAX>
void extremes(Decoder& d) {
    if (d.take("xorsign")) {
        if (!d.take("abs")) d.lack();
        if (d.take("NaN")) binary(d, [](auto a, auto b) { return extreme_magnitude<IS_MAX, true>(a, b); });
        else binary(d, [](auto a, auto b) { return extreme_magnitude<IS_MAX, false>(a, b); });
    } else if (d.take("NaN")) binary(d, [](auto a, auto b) { return extreme<IS_MAX, true>(a, b); });
    else binary(d, [](auto a, auto b) { return extreme<IS_MAX, false>(a, b); });
}

template <float (*FUNCTION)(float)>
void from_math_library(Decoder& d) {
    if (!d.take("approx") || d.take_type() != "f32") d.lack();
    if (d.take("ftz"))
        d.map<Style::active_only>([](float a) { return flushed<true>(canonical(FUNCTION(flushed<true>(a)))); });
    else d.map<Style::active_only>([](float a) { return canonical(FUNCTION(a)); });
}

template <class F>
void approximate(Decoder& d, F f) {
    if (!d.take("approx") || d.take_type() != "f32") d.lack();
    arithmetic<float>(d, f);
}

const Definitions::Entry ENTRIES[] = {
    {"add", [](Decoder& d) { pairs_or_one<2>(d, std::plus{}); }},
    {"sub", [](Decoder& d) { pairs_or_one<2>(d, std::minus{}); }},
    {"mul", [](Decoder& d) { pairs_or_one<2>(d, std::multiplies{}); }},
    {"fma", fma},
    {"mad", fma},
    {"fused", fused},
    {"div", div},
    {"neg", [](Decoder& d) { unary(d, std::negate{}); }},
    {"abs", [](Decoder& d) { unary(d, [](auto a) { return std::fabs(a); }); }},
    {"min", extremes<false>},
    {"max", extremes<true>},
    {"copysign",
     [](Decoder& d) { with_float(d, [&]<class T>() { d.map([](T sign, T a) { return std::copysign(a, sign); }); }); }},
    {"sqrt", [](Decoder& d) { d.take("approx"), unary(d, [](auto a) { return canonical(std::sqrt(a)); }); }},
    {"rcp", [](Decoder& d) { reciprocal(d, [](auto a) { return 1 / a; }); }},
    {"rsqrt", [](Decoder& d) { reciprocal(d, [](auto a) { return decltype(a)(1 / std::sqrt(double(a))); }); }},
    {"ex2", [](Decoder& d) { approximate(d, [](float a) { return power_of_two(a); }); }},
    {"lg2", from_math_library<log2f>},
    {"sin", [](Decoder& d) { approximate(d, [](float a) { return sine<0>(a); }); }},
    {"cos", [](Decoder& d) { approximate(d, [](float a) { return sine<1>(a); }); }},
    {"tanh", from_math_library<tanhf>},
};
const Definitions FLOATS(Definitions::floats, ENTRIES);

}  // namespace

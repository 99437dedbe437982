// Arithmetic in float16 and bfloat16, on one number or on a pair. It is done in float32, which is wide enough that
// rounding twice gives what rounding once would.
#include "instructions/decoder.h"
#include "instructions/float_math.h"

namespace {

// Both halves of a register are always computed. For a single number, nothing reads the upper one.
template <unsigned ARITY, class F>
void on_halves(Decoder& d, F) {
    d.take("rn");
    if (d.operand_count() != ARITY + 1) d.lack();
    d.with_type<Float16, BFloat16>(d.take_type(), [&]<class Format>() {
        d.map([](uint32_t a, uint32_t b, uint32_t c) {
            auto half = [&](unsigned shift) -> uint32_t {
                return Format::nearest(
                    F{}(Format::widened(a >> shift), Format::widened(b >> shift), Format::widened(c >> shift)));
            };
            return half(0) | half(16) << 16;
        }, {d.value(0), d.value(1), d.value(std::min(2u, ARITY)), d.value(ARITY)});
    });
}

// a * b + c, with the last bit set if the sum is inexact. Rounding that to a narrower format rounds the exact sum.
float fma_rounded_to_odd(float a, float b, float c) {
    double product = double(a) * b, sum = product + c;
    double part_of_c = sum - product, lost = (product - (sum - part_of_c)) + (c - part_of_c);
    float rounded = float(sum);
    double error = (sum - rounded) + lost;
    auto bits = std::bit_cast<uint32_t>(rounded);
    bool is_inexact = std::fabs(error) > 0 && std::fabs(rounded) < INFINITY;
    return std::bit_cast<float>(is_inexact ? (bits - ((error < 0) != (bits >> 31))) | 1 : bits);
}

template <bool IS_MAX>
void extremes(Decoder& d) {
    if (d.take("xorsign")) {
        if (!d.take("abs")) d.lack();
        if (d.take("NaN"))
            on_halves<2>(d, [](float a, float b, float) { return extreme_magnitude<IS_MAX, true>(a, b); });
        else on_halves<2>(d, [](float a, float b, float) { return extreme_magnitude<IS_MAX, false>(a, b); });
    } else if (d.take("NaN")) on_halves<2>(d, [](float a, float b, float) { return extreme<IS_MAX, true>(a, b); });
    else on_halves<2>(d, [](float a, float b, float) { return extreme<IS_MAX, false>(a, b); });
}

void tanh(Decoder& d) {
    if (!d.take("approx")) d.lack();
    on_halves<1>(d, [](float a, float, float) { return std::tanh(a); });
}

// Only the bfloat16 form has `.ftz`, and a subnormal bfloat16 is a subnormal float32.
void ex2(Decoder& d) {
    if (!d.take("approx")) d.lack();
    if (d.take("ftz")) on_halves<1>(d, [](float a, float, float) { return flushed<true>(power_of_two(a)); });
    else on_halves<1>(d, [](float a, float, float) { return power_of_two(a); });
}

const Definitions::Entry ENTRIES[] = {
    {"add", [](Decoder& d) { on_halves<2>(d, [](float a, float b, float) { return a + b; }); }},
    {"sub", [](Decoder& d) { on_halves<2>(d, [](float a, float b, float) { return a - b; }); }},
    {"mul", [](Decoder& d) { on_halves<2>(d, [](float a, float b, float) { return a * b; }); }},
    {"fma", [](Decoder& d) { on_halves<3>(d, [](float a, float b, float c) { return fma_rounded_to_odd(a, b, c); }); }},
    {"neg", [](Decoder& d) { on_halves<1>(d, [](float a, float, float) { return -a; }); }},
    {"abs", [](Decoder& d) { on_halves<1>(d, [](float a, float, float) { return std::fabs(a); }); }},
    {"min", extremes<false>},
    {"max", extremes<true>},
    {"tanh", tanh},
    {"ex2", ex2},
};
const Definitions HALVES(Definitions::halves, ENTRIES);

}  // namespace

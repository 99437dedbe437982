// `cvt`. A conversion from a 16-bit float, or one that rounds to a whole number, is done in two steps.
#include <limits>

#include "instructions/decoder.h"
#include "instructions/float_math.h"

namespace {

bool is_half(std::string_view type) { return type == "f16" || type == "bf16"; }
bool is_float(std::string_view type) { return type == "f32" || type == "f64"; }

template <class F>
void with_any_integer(Decoder& d, std::string_view type, F f) {
    d.with_type<uint32_t, int32_t, uint64_t, int64_t, uint16_t, int16_t, uint8_t, int8_t>(type, f);
}

// Out of range, it saturates. NaN becomes 0, or the sign bit alone where either type has 64 bits.
template <class To, class From>
To truncated(From a) {
    using Limits = std::numeric_limits<To>;
    constexpr To OF_NAN = sizeof(From) == 8 || sizeof(To) == 8 ? To(uint64_t(1) << (8 * sizeof(To) - 1)) : 0;
    constexpr From BEYOND = From(Limits::max() / 2 + 1) * 2;
    To inside = To(a > From(Limits::min()) && a < BEYOND ? a : 0);
    return a != a ? OF_NAN : a >= BEYOND ? Limits::max() : a <= From(Limits::min()) ? Limits::min() : inside;
}

void round_to_whole(Decoder& d, std::string_view type, std::string_view mode, Value result, Value source) {
    d.with_type<float, double>(type, [&]<class T>() {
        if (mode == "rni") d.map([](T a) { return canonical(std::nearbyint(a)); }, {result, source});
        else if (mode == "rzi") d.map([](T a) { return canonical(std::trunc(a)); }, {result, source});
        else if (mode == "rmi") d.map([](T a) { return canonical(std::floor(a)); }, {result, source});
        else d.map([](T a) { return canonical(std::ceil(a)); }, {result, source});
    });
}

void to_half(Decoder& d, std::string_view to, std::string_view from, Rounding rounding, Value result, Value source) {
    d.with_type<Float16, BFloat16>(to, [&]<class Format>() {
        auto in_general = [&]<class T>() {
            d.map<Style::active_only>([](T a, uint32_t mode) { return narrowed<Format>(a, Rounding(mode)); },
                                      {result, source, Value::number(int(rounding))});
        };
        if (from == "f32" && rounding == Rounding::nearest)
            d.map([](float a) { return Format::nearest(a); }, {result, source});
        else if (is_float(from)) d.with_type<float, double>(from, in_general);
        else with_any_integer(d, from, in_general);
    });
}

// With `.relu`, what is negative becomes 0.
Value rectified(Decoder& d, bool has_relu, Value source) {
    if (!has_relu) return source;
    Value result = d.temporary();
    d.map([](float a) { return a <= 0 ? 0.0f : a; }, {result, source});
    return result;
}

void to_pair(Decoder& d, std::string_view to, Rounding rounding) {
    bool has_relu = d.take("relu");
    Value high = d.temporary(), low = d.temporary();
    to_half(d, to, "f32", rounding, high, rectified(d, has_relu, d.value(1)));
    to_half(d, to, "f32", rounding, low, rectified(d, has_relu, d.value(2)));
    d.map([](uint32_t high, uint32_t low) { return high << 16 | low; }, {d.value(0), high, low});
}

// From two float32, or from a pair of float16.
template <class Format>
void to_float8_pair(Decoder& d, std::string_view from) {
    if (!d.take("satfinite") || (from != "f32" && from != "f16x2")) d.lack();
    Value high = from == "f32" ? d.value(1) : d.temporary(), low = from == "f32" ? d.value(2) : d.temporary();
    if (from == "f16x2") {
        d.map([](uint32_t pair) { return Float16::widened(pair >> 16); }, {high, d.value(1)});
        d.map([](uint32_t pair) { return Float16::widened(pair); }, {low, d.value(1)});
    }
    d.map([](float high, float low) { return uint16_t(Format::nearest(high) << 8 | Format::nearest(low)); },
          {d.value(0), high, low});
}

template <class Format>
void from_float8_pair(Decoder& d) {
    d.map([](uint16_t pair) {
        return uint32_t(Float16::nearest(Format::widened(pair >> 8))) << 16 | Float16::nearest(Format::widened(pair));
    });
}

// TensorFloat-32 is float32 without its last 13 bits.
template <class Increment>
void to_tf32(Decoder& d, Increment) {
    d.map([](uint32_t a) { return (a & 0x7fffffff) > 0x7f800000 ? 0x7fffe000 : (a + Increment{}(a)) & 0xffffe000; });
}

void to_float(Decoder& d, std::string_view to, std::string_view from, std::optional<Rounding> rounding, Value result,
              Value source) {
    d.with_type<float, double>(to, [&]<class To>() {
        auto convert = [&]<class From>() {
            Decoder::round(d.map([](From a) { return To(a); }, {result, source}), rounding);
        };
        if (is_float(from)) d.with_type<float, double>(from, convert);
        else with_any_integer(d, from, convert);
    });
}

void to_integer(Decoder& d, std::string_view to, std::string_view from, Value result, Value source) {
    with_any_integer(d, to, [&]<class To>() {
        if (is_float(from))
            d.with_type<float, double>(
                from, [&]<class From>() { d.map([](From a) { return truncated<To>(a); }, {result, source}); });
        else with_any_integer(d, from, [&]<class From>() { d.map([](From a) { return To(a); }, {result, source}); });
    });
}

void cvt(Decoder& d) {
    auto to = d.take_type(), from = d.take_type();
    auto rounding = d.take_rounding();
    if (to.ends_with("f16x2") && from == "f32" && rounding) return to_pair(d, to, *rounding);
    if (rounding == Rounding::nearest) {
        if (to == "e4m3x2") return to_float8_pair<E4M3>(d, from);
        if (to == "e5m2x2") return to_float8_pair<E5M2>(d, from);
        if (to == "f16x2" && from == "e4m3x2") return from_float8_pair<E4M3>(d);
        if (to == "f16x2" && from == "e5m2x2") return from_float8_pair<E5M2>(d);
    }
    if (d.operand_count() != 2) d.lack();
    if (to == "tf32" && from == "f32") {
        if (d.take("rna")) return to_tf32(d, [](uint32_t) { return 0x1000u; });
        if (rounding == Rounding::nearest) return to_tf32(d, [](uint32_t a) { return 0xfff + (a >> 13 & 1); });
        if (rounding == Rounding::toward_zero) return to_tf32(d, [](uint32_t) { return 0u; });
    }

    Value result = d.value(0), source = d.value(1);
    bool flushes = (from == "f32" || to == "f32") && d.take("ftz");
    if (is_half(from)) {
        Value wide = to == "f32" ? result : d.temporary();
        d.with_type<Float16, BFloat16>(
            from, [&]<class Format>() { d.map([](uint16_t a) { return Format::widened(a); }, {wide, source}); });
        source = wide, from = "f32";
    }
    if (flushes && from == "f32") {
        Value normal = d.temporary();
        d.map<Style::flushing>([](float a) { return a; }, {normal, source});
        source = normal;
    }
    bool is_to_integer = !is_float(to) && !is_half(to);
    if (auto mode = d.take_one_of({"rzi", "rni", "rmi", "rpi"}); !mode.empty() && !(is_to_integer && mode == "rzi")) {
        Value whole = to == from ? result : d.temporary(from == "f64");
        round_to_whole(d, from, mode, whole, source);
        source = whole;
    }

    if (is_half(to)) {
        to_half(d, to, from, rounding.value_or(Rounding::nearest), result,
                rectified(d, from == "f32" && d.take("relu"), source));
    } else if (is_to_integer) {
        if (is_float(from)) d.take("sat");  // it always does
        to_integer(d, to, from, result, source);
    } else {
        bool is_done = to == from && source.kind == Value::reg && source.bits == result.bits;
        if (!is_done) to_float(d, to, from, rounding, result, source);
        if (flushes && to == "f32") d.map<Style::flushing>([](float a) { return a; }, {result, result});
        if (d.take("sat"))
            d.with_type<float, double>(to,
                                       [&]<class T>() { d.map([](T a) { return saturated(a); }, {result, result}); });
    }
}

const Definitions::Entry ENTRIES[] = {
    {"cvt", cvt},
};
const Definitions CONVERSIONS(Definitions::any, ENTRIES);

}  // namespace

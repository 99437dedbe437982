// Comparisons, and selection by a predicate.
#include "instructions/decoder.h"

namespace {

// "Greater" is "less" with the operands swapped.
template <class T>
void relate(Decoder& d, std::string_view relation, Value result, Value a, Value b) {
    if (relation.starts_with('g') || relation.starts_with('h')) std::swap(a, b);
    std::initializer_list<Value> values = {result, a, b};
    if (relation == "eq") d.map([](T a, T b) { return a == b; }, values);
    else if (relation == "lt" || relation == "gt" || relation == "lo" || relation == "hi")
        d.map([](T a, T b) { return a < b; }, values);
    else if (relation == "le" || relation == "ge" || relation == "ls" || relation == "hs")
        d.map([](T a, T b) { return a <= b; }, values);
    else if (relation == "ne")
        d.map([](T a, T b) { return std::is_integral_v<T> ? a != b : bool((a < b) | (b < a)); }, values);
    else if constexpr (std::is_integral_v<T>) d.lack();
    // Those that end in "u" are also true where an operand is NaN.
    else if (relation == "equ") d.map([](T a, T b) { return !((a < b) | (b < a)); }, values);
    else if (relation == "neu") d.map([](T a, T b) { return a != b; }, values);
    else if (relation == "ltu" || relation == "gtu") d.map([](T a, T b) { return !(a >= b); }, values);
    else if (relation == "leu" || relation == "geu") d.map([](T a, T b) { return !(a > b); }, values);
    else if (relation == "num") d.map([](T a, T b) { return bool((a == a) & (b == b)); }, values);
    else if (relation == "nan") d.map([](T a, T b) { return bool((a != a) | (b != b)); }, values);
    else d.lack();
}

// The comparison of a `set` or a `setp`.
class Comparison {
public:
    Comparison(Decoder& d, std::string_view type)
        : d_(d),
          type_(type),
          relation_(d.take_one_of({"eq", "lt", "ge", "ne", "gt", "le", "equ", "neu", "ltu", "leu", "gtu", "geu", "num",
                                   "nan", "lo", "ls", "hi", "hs"})),
          combination_(d.take_one_of({"and", "or", "xor"})),
          flushes_(type == "f32" && d.take("ftz")) {
        if (d.operand_count() != (combination_.empty() ? 3 : 4)) d.lack();
    }

    bool is_of_pairs() const { return type_.ends_with("16x2"); }
    bool is_combined() const { return !combination_.empty(); }

    // `half` is which number of a pair is compared.
    void compare(Value result, unsigned half = 0) {
        if (type_.find("f16") != type_.npos || flushes_)
            return relate<float>(d_, relation_, result, as_float(1, half), as_float(2, half));
        d_.with_type<int32_t, uint32_t, float, int64_t, uint64_t, double, int16_t, uint16_t>(
            type_, [&]<class T>() { relate<T>(d_, relation_, result, d_.value(1), d_.value(2)); });
    }

    // Joins an outcome with the statement's fourth operand, if it has one.
    void combine(Value result, Value outcome) {
        if (combination_ == "and") d_.map([](bool a, bool b) { return bool(a & b); }, {result, outcome, d_.value(3)});
        else if (combination_ == "or")
            d_.map([](bool a, bool b) { return bool(a | b); }, {result, outcome, d_.value(3)});
        else if (combination_ == "xor") d_.map([](bool a, bool b) { return a != b; }, {result, outcome, d_.value(3)});
        else d_.map([](bool a) { return a; }, {result, outcome});
    }

private:
    Value as_float(size_t operand, unsigned half) {
        Value wide = d_.temporary();
        if (flushes_) d_.map<Style::flushing>([](float a) { return a; }, {wide, d_.value(operand)});
        else
            d_.with_type<Float16, BFloat16>(type_, [&]<class Format>() {
                d_.map([](uint32_t a, uint32_t shift) { return Format::widened(a >> shift); },
                       {wide, d_.value(operand), Value::number(16 * half)});
            });
        return wide;
    }

    Decoder& d_;
    std::string_view type_, relation_, combination_;
    bool flushes_;
};

// The second of two results is for the upper halves of pairs, and otherwise for the opposite outcome.
void setp(Decoder& d) {
    Comparison comparison(d, d.take_type());
    if (d.operand(0).items.empty() && !comparison.is_combined()) return comparison.compare(d.value(0));
    auto results = d.items(0);
    Value first = d.temporary(), second = d.temporary();
    comparison.compare(first);
    if (comparison.is_of_pairs()) comparison.compare(second, 1);
    else d.map([](bool a) { return !a; }, {second, first});
    comparison.combine(second, second);
    comparison.combine(results[0], first);
    if (results.size() > 1) d.map([](bool a) { return a; }, {results[1], second});
}

// True is all ones in an integer, and 1.0 in a float.
void set(Decoder& d) {
    auto result_type = d.take_type();
    Comparison comparison(d, d.take_type());
    uint32_t truth = result_type == "f32"              ? 0x3f800000
                     : result_type.starts_with("f16")  ? 0x3c003c00
                     : result_type.starts_with("bf16") ? 0x3f803f80
                                                       : ~0u;
    Value low = d.temporary(), high = comparison.is_of_pairs() ? d.temporary() : low;
    for (unsigned half = 0; half <= comparison.is_of_pairs(); half++) {
        comparison.compare(half ? high : low, half);
        comparison.combine(half ? high : low, half ? high : low);
    }
    d.map([](uint32_t low, uint32_t high, uint32_t truth) { return ((low & 0xffff) | high << 16) & truth; },
          {d.value(0), low, high, Value::number(truth)});
}

void selp(Decoder& d) {
    if (bytes_of_type(d.take_type()) == 8) d.map([](uint64_t a, uint64_t b, bool first) { return first ? a : b; });
    else d.map([](uint32_t a, uint32_t b, bool first) { return first ? a : b; });
}

const Definitions::Entry ENTRIES[] = {
    {"setp", setp},
    {"set", set},
    {"selp", selp},
};
const Definitions COMPARISONS(Definitions::any, ENTRIES);

}  // namespace

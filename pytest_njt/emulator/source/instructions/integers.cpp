// Integer arithmetic. Signed numbers wrap, since the emulator is compiled with -fwrapv.
#include <algorithm>

#include "instructions/decoder.h"

namespace {

// The type of twice the width, and the same sign.
template <class T>
using Doubled = std::conditional_t<
    std::is_signed_v<T>,
    std::conditional_t<sizeof(T) == 2, int32_t, std::conditional_t<sizeof(T) == 4, int64_t, __int128>>,
    std::conditional_t<sizeof(T) == 2, uint32_t, std::conditional_t<sizeof(T) == 4, uint64_t, unsigned __int128>>>;

// Where the sign makes no difference to the bits, only the width matters.
template <class F>
void with_width(Decoder& d, std::string_view type, F f) {
    if (type[0] != 's' && type[0] != 'u') d.lack();
    d.with_type<uint32_t, uint64_t>(bytes_of_type(type) == 8 ? "u64" : "u32", f);
}

// For a subtraction, the carry flag holds the borrow.
template <class T, bool SUBTRACTS>
void add_with_carry(Warp& warp, const Instruction& instruction, Mask lanes) {
    bool reads_carry = instruction.number & 1, writes_carry = instruction.number & 2;
    for (unsigned lane : LanesOf{lanes}) {
        Doubled<T> a = warp.row<T>(instruction.slots[1])[lane], b = warp.row<T>(instruction.slots[2])[lane];
        Doubled<T> carry = reads_carry ? warp.carry >> lane & 1 : 0, result = SUBTRACTS ? a - b - carry : a + b + carry;
        warp.row<T>(instruction.slots[0])[lane] = result;
        if (writes_carry) warp.carry = (warp.carry & ~(1u << lane)) | Mask(result >> 8 * sizeof(T) & 1) << lane;
    }
}

template <bool SUBTRACTS>
void sum(Decoder& d, bool is_wide, bool reads_carry, Value result, Value a, Value b) {
    bool writes_carry = d.take("cc");
    if (reads_carry || writes_carry) {
        Handler run = is_wide ? add_with_carry<uint64_t, SUBTRACTS> : add_with_carry<uint32_t, SUBTRACTS>;
        d.emit(run, {d.destination(result, is_wide), d.source(a, is_wide), d.source(b, is_wide)}).number =
            reads_carry + 2 * writes_carry;
    } else {
        with_width(d, is_wide ? "u64" : "u32",
                   [&]<class T>() { d.map([](T a, T b) { return SUBTRACTS ? a - b : a + b; }, {result, a, b}); });
    }
}

template <bool SUBTRACTS, bool READS_CARRY>
void add(Decoder& d) {
    auto type = d.take_type();
    if (type == "s32" && d.take("sat")) {
        d.map([](int32_t a, int32_t b) {
            return int32_t(std::clamp<int64_t>(SUBTRACTS ? int64_t(a) - b : int64_t(a) + b, INT32_MIN, INT32_MAX));
        });
    } else if (!SUBTRACTS && !READS_CARRY && (type == "s16x2" || type == "u16x2")) {
        d.map([](uint32_t a, uint32_t b) { return ((a + b) & 0xffff) | ((a >> 16) + (b >> 16)) << 16; });
    } else {
        if (d.operand_count() != 3 || type.ends_with("x2")) d.lack();
        sum<SUBTRACTS>(d, bytes_of_type(type) == 8, READS_CARRY, d.value(0), d.value(1), d.value(2));
    }
}

// Random numbers and divisions by a constant are made of this, and compilers vectorize it poorly.
void high_product_u32(Warp& warp, const Instruction& instruction, Mask lanes) {
    const __m256i *a = warp.row<__m256i>(instruction.slots[1]), *b = warp.row<__m256i>(instruction.slots[2]);
    __m256i results[LANES / 8];
    for (unsigned part = 0; part < LANES / 8; part++) {
        __m256i even = _mm256_mul_epu32(a[part], b[part]);
        __m256i odd = _mm256_mul_epu32(_mm256_srli_epi64(a[part], 32), _mm256_srli_epi64(b[part], 32));
        results[part] = _mm256_blend_epi32(_mm256_srli_epi64(even, 32), odd, 0b10101010);
    }
    merge_lanes(warp.row<uint32_t>(instruction.slots[0]), reinterpret_cast<uint32_t*>(results), lanes);
}

void product(Decoder& d, std::string_view type, std::string_view part, Value result) {
    std::initializer_list<Value> values = {result, d.value(1), d.value(2)};
    if (part == "lo") with_width(d, type, [&]<class T>() { d.map([](T a, T b) { return a * b; }, values); });
    else if (part == "hi" && type == "u32")
        d.emit(high_product_u32,
               {d.destination(result, false), d.source(d.value(1), false), d.source(d.value(2), false)});
    else if (part == "hi")
        d.with_integer(
            type, [&]<class T>() { d.map([](T a, T b) { return T(Doubled<T>(a) * b >> 8 * sizeof(T)); }, values); });
    else if (part == "wide")
        d.with_type<int16_t, uint16_t, int32_t, uint32_t>(
            type, [&]<class T>() { d.map([](T a, T b) { return Doubled<T>(a) * b; }, values); });
    else d.lack();
}

void mul(Decoder& d) { product(d, d.take_type(), d.take_one_of({"lo", "hi", "wide"}), d.value(0)); }

template <bool READS_CARRY>
void mad(Decoder& d) {
    auto type = d.take_type(), part = d.take_one_of({"lo", "hi", "wide"});
    bool is_wide = bytes_of_type(type) * (part == "wide" ? 2 : 1) == 8;
    Value multiplied = d.temporary(is_wide);
    product(d, type, part, multiplied);
    sum<false>(d, is_wide, READS_CARRY, d.value(0), multiplied, d.value(3));
}

// The ISA leaves a division by zero open. GPUs give all ones.
template <bool REMAINDER>
void divide(Decoder& d) {
    d.with_integer(d.take_type(), [&]<class T>() {
        d.map<Style::active_only>([](T a, T b) -> T {
            if (b == 0) return -1;
            if (std::is_signed_v<T> && b == T(-1)) return REMAINDER ? 0 : -a;
            return REMAINDER ? a % b : a / b;
        });
    });
}

// The products of a's fields of `A`'s width with as many bytes of b, from the byte `FIRST` on, added to c.
template <class A, class B, unsigned FIRST>
void dot_product(Decoder& d) {
    d.map([](uint32_t a, uint32_t b, uint32_t c) {
        for (unsigned field = 0; field < 4 / sizeof(A); field++)
            c += A(a >> 8 * sizeof(A) * field) * B(b >> 8 * (FIRST + field));
        return c;
    });
}

template <class Signed, unsigned FIRST>
void dot(Decoder& d) {
    using Unsigned = std::make_unsigned_t<Signed>;
    bool a_is_signed = d.take_type() == "s32", b_is_signed = d.take_type() == "s32";
    if (a_is_signed) b_is_signed ? dot_product<Signed, int8_t, FIRST>(d) : dot_product<Signed, uint8_t, FIRST>(d);
    else b_is_signed ? dot_product<Unsigned, int8_t, FIRST>(d) : dot_product<Unsigned, uint8_t, FIRST>(d);
}

const Definitions::Entry ENTRIES[] = {
    {"add", add<false, false>},
    {"addc", add<false, true>},
    {"sub", add<true, false>},
    {"subc", add<true, true>},
    {"mul", mul},
    {"mad", mad<false>},
    {"madc", mad<true>},
    {"div", divide<false>},
    {"rem", divide<true>},
    {"neg", [](Decoder& d) { with_width(d, d.take_type(), [&]<class T>() { d.map([](T a) { return -a; }); }); }},
    {"abs",
     [](Decoder& d) {
    d.with_type<int16_t, int32_t, int64_t>(d.take_type(),
                                           [&]<class T>() { d.map([](T a) { return T(a < 0 ? -a : a); }); });
}},
    {"min",
     [](Decoder& d) {
    d.with_integer(d.take_type(), [&]<class T>() { d.map([](T a, T b) { return a < b ? a : b; }); });
}},
    {"max",
     [](Decoder& d) {
    d.with_integer(d.take_type(), [&]<class T>() { d.map([](T a, T b) { return a > b ? a : b; }); });
}},
    {"dp4a", dot<int8_t, 0>},
    {"dp2a", [](Decoder& d) { d.take_one_of({"lo", "hi"}) == "hi" ? dot<int16_t, 2>(d) : dot<int16_t, 0>(d); }},
};
const Definitions INTEGERS(Definitions::any, ENTRIES);

}  // namespace

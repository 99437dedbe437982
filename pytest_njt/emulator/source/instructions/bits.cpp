// Logic, shifts and bit fields.
#include <algorithm>

#include "instructions/decoder.h"

namespace {

template <class T>
constexpr uint32_t WIDTH = 8 * sizeof(T);

// The lowest `count` bits.
template <class T>
T low_bits(uint32_t count) {
    return count >= WIDTH<T> ? ~T(0) : (T(1) << count) - 1;
}

template <class F>
void logic(Decoder& d, F) {
    auto type = d.take_type();
    if (type == "pred") d.map([](bool a, bool b) { return bool(F{}(a, b)); });
    else if (type == "b64") d.map([](uint64_t a, uint64_t b) { return F{}(a, b); });
    else d.map([](uint32_t a, uint32_t b) { return F{}(a, b); });
}

void invert(Decoder& d) {
    auto type = d.take_type();
    if (type == "pred") d.map([](bool a) { return !a; });
    else d.with_type<uint16_t, uint32_t, uint64_t>(type, [&]<class T>() { d.map([](T a) { return T(~a); }); });
}

// A shift by a literal is the commonest, and every lane can then use the same count.
template <class T, bool LEFT>
void shift_by_number(Warp& warp, const Instruction& instruction, Mask lanes) {
    alignas(32) T staged[LANES];
    T *target = warp.row<T>(instruction.slots[0]), *results = lanes == ALL_LANES ? target : staged;
    const T* source = warp.row<T>(instruction.slots[1]);
    int count = instruction.number;
#pragma GCC ivdep
    for (unsigned lane = 0; lane < LANES; lane++) results[lane] = LEFT ? source[lane] << count : source[lane] >> count;
    if (lanes != ALL_LANES) merge_lanes(target, staged, lanes);
}

template <bool LEFT>
void shift(Decoder& d) {
    d.with_integer(d.take_type(), [&]<class T>() {
        if constexpr (sizeof(T) == 8) {
            if (Value count = d.value(2); count.kind == Value::integer && count.bits < WIDTH<T>) {
                d.emit(shift_by_number<T, LEFT>, {d.destination(d.value(0), true), d.source(d.value(1), true)}).number =
                    count.bits;
                return;
            }
        }
        d.map([](T a, uint32_t count) {
            if (std::is_signed_v<T> && !LEFT) return T(a >> std::min(count, WIDTH<T> - 1));
            T shifted = LEFT ? a << count % WIDTH<T> : a >> count % WIDTH<T>;
            return count < WIDTH<T> ? shifted : T(0);
        });
    });
}

template <bool LEFT, bool WRAPS>
void funnel_shift(Decoder& d) {
    d.map([](uint32_t low, uint32_t high, uint32_t count) {
        uint64_t both = uint64_t(high) << 32 | low;
        count = WRAPS ? count % 32 : std::min(count, 32u);
        return uint32_t(LEFT ? both << count >> 32 : both >> count);
    });
}

void shf(Decoder& d) {
    bool is_left = d.take_one_of({"l", "r"}) == "l", wraps = d.take_one_of({"wrap", "clamp"}) == "wrap";
    if (d.take_type() != "b32") d.lack();
    if (is_left) wraps ? funnel_shift<true, true>(d) : funnel_shift<true, false>(d);
    else wraps ? funnel_shift<false, true>(d) : funnel_shift<false, false>(d);
}

template <class F>
void with_word(Decoder& d, F f) {
    d.with_type<uint32_t, uint64_t>(d.take_type(), f);
}

template <class F>
void with_signed_word(Decoder& d, F f) {
    d.with_type<uint32_t, uint64_t, int32_t, int64_t>(d.take_type(), f);
}

void bfe(Decoder& d) {
    with_signed_word(d, [&]<class T>() {
        d.map([](T a, uint32_t position, uint32_t length) {
            using Bits = std::make_unsigned_t<T>;
            position &= 0xff, length &= 0xff;
            uint32_t start = std::min(position, WIDTH<T>), taken = std::min(length, WIDTH<T> - start);
            Bits mask = low_bits<Bits>(taken), field = Bits(a) >> start % WIDTH<T> & mask;
            bool is_negative = std::is_signed_v<T> && length && a >> std::min(position + length - 1, WIDTH<T> - 1) & 1;
            return T(is_negative ? field | ~mask : field);
        });
    });
}

void bfi(Decoder& d) {
    with_word(d, [&]<class T>() {
        d.map([](T field, T into, uint32_t position, uint32_t length) {
            position &= 0xff;
            T mask = position < WIDTH<T> ? low_bits<T>(length & 0xff) << position % WIDTH<T> : 0;
            return T((into & ~mask) | (field << position % WIDTH<T> & mask));
        });
    });
}

template <bool AS_SHIFT>
void find_highest_bit(Decoder& d) {
    with_signed_word(d, [&]<class T>() {
        d.map([](T a) -> uint32_t {
            std::make_unsigned_t<T> bits = a < 0 ? ~a : a;
            return !bits ? ~0u : AS_SHIFT ? std::countl_zero(bits) : std::bit_width(bits) - 1;
        });
    });
}

void brev(Decoder& d) {
    with_word(d, [&]<class T>() {
        d.map([](T a) {
            T mask = ~T(0);
            for (unsigned half = WIDTH<T> / 2; half; half /= 2) {
                mask ^= mask << half;
                a = (a >> half & mask) | (a << half & ~mask);
            }
            return a;
        });
    });
}

void prmt(Decoder& d) {
    if (d.take_type() != "b32") d.lack();
    d.map([](uint32_t low, uint32_t high, uint32_t selectors) {
        uint32_t result = 0;
        for (unsigned place = 0; place < 4; place++, selectors >>= 4) {
            uint32_t byte = (selectors & 4 ? high : low) >> 8 * (selectors & 3) & 0xff;
            result |= (selectors & 8 ? (byte >> 7) * 0xff : byte) << 8 * place;
        }
        return result;
    });
}

void lop3(Decoder& d) {
    if (d.take_type() != "b32") d.lack();
    d.map([](uint32_t a, uint32_t b, uint32_t c, uint32_t table) {
        uint32_t result = 0;
        for (unsigned row = 0; row < 8; row++)
            result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c) & -(table >> row & 1);
        return result;
    });
}

const Definitions::Entry ENTRIES[] = {
    {"and", [](Decoder& d) { logic(d, std::bit_and{}); }},
    {"or", [](Decoder& d) { logic(d, std::bit_or{}); }},
    {"xor", [](Decoder& d) { logic(d, std::bit_xor{}); }},
    {"not", invert},
    {"shl", shift<true>},
    {"shr", shift<false>},
    {"shf", shf},
    {"popc", [](Decoder& d) { with_word(d, [&]<class T>() { d.map([](T a) { return std::popcount(a); }); }); }},
    {"clz", [](Decoder& d) { with_word(d, [&]<class T>() { d.map([](T a) { return std::countl_zero(a); }); }); }},
    {"bfind", [](Decoder& d) { d.take("shiftamt") ? find_highest_bit<true>(d) : find_highest_bit<false>(d); }},
    {"brev", brev},
    {"bfe", bfe},
    {"bfi", bfi},
    {"prmt", prmt},
    {"lop3", lop3},
};
const Definitions BITS(Definitions::any, ENTRIES);

}  // namespace

// `atom` and `red`. The lanes take their turns in order.
#include "instructions/ordering.h"
#include "machine/access.h"

namespace {

// The slots are the address, the old value, and the two operands of `F`.
template <class T, class F>
void update(Warp& warp, const Instruction& instruction, Mask lanes) {
    char* places[LANES];
    locate_lanes<sizeof(T)>(warp, instruction, lanes, Access::write, places);
    for (unsigned lane : LanesOf{lanes}) {
        T &cell = *reinterpret_cast<T*>(places[lane]), old = cell;
        cell = F{}(old, T(warp.row<Lane<T>>(instruction.slots[2])[lane]),
                   T(warp.row<Lane<T>>(instruction.slots[3])[lane]));
        warp.row<Lane<T>>(instruction.slots[1])[lane] = old;
    }
}

template <class Format>
uint32_t half_sum(uint16_t a, uint16_t b) {
    return Format::nearest(Format::widened(a) + Format::widened(b));
}

// A vector is updated item by item, but has to be aligned and in bounds as a whole.
template <unsigned BYTES>
void check_vector(Warp& warp, const Instruction& instruction, Mask lanes) {
    char* places[LANES];
    locate_lanes<BYTES>(warp, instruction, lanes, Access::write, places);
}

template <bool RETURNS>
void atomic(Decoder& d) {
    auto type = d.take_type(),
         operation = d.take_one_of({"add", "cas", "exch", "min", "max", "and", "or", "xor", "inc", "dec"});
    Space space = d.take_space();
    ignore_ordering(d);
    auto vector = d.take_one_of({"v2", "v4", "v8"});
    size_t count = vector.empty() ? 1 : vector[1] - '0', bytes = count * bytes_of_type(type);
    auto operands = d.items(RETURNS + 1), results = RETURNS ? d.items(0) : std::vector<Value>(count);
    if (operands.size() != count || results.size() != count || (count > 1 && (bytes < 4 || bytes > 16))) d.lack();
    Operand address = d.operand(RETURNS);
    if (count > 1)
        d.emit_access(bytes == 4 ? check_vector<4> : bytes == 8 ? check_vector<8> : check_vector<16>, space, address);
    auto emit = [&]<class T, class F>(T, F) {
        constexpr bool IS_WIDE = sizeof(T) == 8;
        for (size_t item = 0; item < count; item++, address.offset += sizeof(T)) {
            Slot operand = d.source(operands[item], IS_WIDE),
                 second = operation == "cas" ? d.source(d.value(RETURNS + 2), IS_WIDE) : operand;
            d.emit_access(update<T, F>, space, address, {d.destination(results[item], IS_WIDE), operand, second});
        }
    };
    if (operation == "add" && d.take("noftz")) {
        return d.with_type<Float16, BFloat16>(type, [&]<class Format>() {
            if (type.ends_with("x2"))
                emit(uint32_t(), [](uint32_t a, uint32_t b, uint32_t) {
                    return half_sum<Format>(a, b) | half_sum<Format>(a >> 16, b >> 16) << 16;
                });
            else emit(uint16_t(), [](uint16_t a, uint16_t b, uint16_t) { return half_sum<Format>(a, b); });
        });
    }
    // Outside shared memory, a float32 sum flushes subnormal numbers.
    if (operation == "add" && type == "f32" && space == Space::shared)
        return emit(float(), [](float a, float b, float) { return canonical(a + b); });
    if (operation == "add" && type == "f32")
        return emit(float(), [](float a, float b, float) {
            return canonical(flushed<true>(flushed<true>(a) + flushed<true>(b)));
        });
    if (operation == "add" && type == "f64") return emit(double(), [](double a, double b, double) { return a + b; });
    d.program().compares_and_swaps |= operation == "cas";
    d.with_type<uint16_t, uint32_t, int32_t, uint64_t, int64_t>(type, [&]<class T>() {
        if (operation == "add") emit(T(), [](T a, T b, T) { return a + b; });
        else if (operation == "cas") emit(T(), [](T a, T b, T c) { return a == b ? c : a; });
        else if (operation == "exch") emit(T(), [](T, T b, T) { return b; });
        else if (operation == "min") emit(T(), [](T a, T b, T) { return a < b ? a : b; });
        else if (operation == "max") emit(T(), [](T a, T b, T) { return a > b ? a : b; });
        else if (operation == "and") emit(T(), [](T a, T b, T) { return a & b; });
        else if (operation == "or") emit(T(), [](T a, T b, T) { return a | b; });
        else if (operation == "xor") emit(T(), [](T a, T b, T) { return a ^ b; });
        else if (operation == "inc") emit(T(), [](T a, T b, T) { return a >= b ? 0 : a + 1; });
        else if (operation == "dec") emit(T(), [](T a, T b, T) { return a == 0 || a > b ? b : a - 1; });
        else d.lack();
    });
}

const Definitions::Entry ENTRIES[] = {
    {"atom", atomic<true>},
    {"red", atomic<false>},
};
const Definitions ATOMICS(Definitions::any, ENTRIES);

}  // namespace

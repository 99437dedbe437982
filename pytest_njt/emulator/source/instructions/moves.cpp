// Moves between registers, and conversions of addresses.
#include <algorithm>

#include "instructions/decoder.h"

namespace {

// The clock jumps at each reading, so a kernel that waits for time to pass ends soon.
template <class T>
void read_clock(Warp& warp, const Instruction& instruction, Mask lanes) {
    static uint64_t now = 0;
    now += 1 << 20;
    for (unsigned lane : LanesOf{lanes}) warp.row<T>(instruction.slots[0])[lane] = now;
}

template <class T>
void pack(Decoder& d, const std::vector<Value>& parts) {
    if (parts.size() == 2) {
        d.map([](uint32_t low, uint32_t high) {
            return T(low & (~0u >> (sizeof(T) == 8 ? 0 : 16))) | T(high) << 4 * sizeof(T);
        }, {d.value(0), parts[0], parts[1]});
    } else {
        d.map([](uint32_t a, uint32_t b, uint32_t c, uint32_t e) {
            constexpr unsigned BITS = 2 * sizeof(T), MASK = (1 << BITS) - 1;
            return T(a & MASK) | T(b & MASK) << BITS | T(c & MASK) << 2 * BITS | T(e) << 3 * BITS;
        }, {d.value(0), parts[0], parts[1], parts[2], parts[3]});
    }
}

void mov(Decoder& d) {
    auto type = d.take_type();
    unsigned bytes = bytes_of_type(type);
    if (d.operand_count() != 2) d.lack();
    const auto &targets = d.operand(0).items, &sources = d.operand(1).items;
    if (size_t parts = std::max(targets.size(), sources.size());
        parts > 1 && ((parts != 2 && parts != 4) || parts > bytes))
        d.lack();
    if (targets.size() > 1) {
        for (size_t index = 0; index < targets.size(); index++) {
            std::initializer_list<Value> values = {targets[index], d.value(1),
                                                   Value::number(8 * bytes / targets.size() * index)};
            if (targets[index].kind == Value::sink) continue;
            if (bytes == 8) d.map([](uint64_t a, uint64_t shift) { return uint32_t(a >> shift); }, values);
            else d.map([](uint32_t a, uint32_t shift) { return a >> shift; }, values);
        }
    } else if (sources.size() > 1) {
        if (bytes == 2)
            d.map([](uint8_t low, uint8_t high) { return uint16_t(low | high << 8); },
                  {d.value(0), sources[0], sources[1]});
        else bytes == 8 ? pack<uint64_t>(d, sources) : pack<uint32_t>(d, sources);
    } else if (d.value(1).kind == Value::clock) {
        d.emit(bytes == 8 ? read_clock<uint64_t> : read_clock<uint32_t>, {d.destination(d.value(0), bytes == 8)});
    } else if (type == "pred") {
        d.map([](bool a) { return a; });
    } else if (bytes == 8) {
        d.map([](uint64_t a) { return a; });
    } else {
        d.map([](uint32_t a) { return a; });
    }
}

void cvta(Decoder& d) {
    uint64_t window = window_of(d.take_space());
    if (d.take_type() != "u64") d.lack();
    d.map([](uint64_t address, uint64_t step) { return address + step; },
          {d.value(0), d.value(1), Value::number(d.take("to") ? -window : window)});
}

void isspacep(Decoder& d) {
    Value window = Value::number(window_of(d.take_space()));
    d.map([](uint64_t address, uint64_t window) { return (address ^ window) >> 60 == 0; },
          {d.value(0), d.value(1), window});
}

const Definitions::Entry ENTRIES[] = {
    {"mov", mov},
    {"cvta", cvta},
    {"isspacep", isspacep},
};
const Definitions MOVES(Definitions::any, ENTRIES);

}  // namespace

// Loads, stores, and copies from global to shared memory.
#include <algorithm>
#include <cstring>

#include "instructions/ordering.h"
#include "machine/access.h"

namespace {

template <class T, unsigned COUNT>
void load(Warp& warp, const Instruction& instruction, Mask lanes) {
    char* places[LANES];
    bool is_in_line = locate_lanes<sizeof(T) * COUNT>(warp, instruction, lanes, Access::read, places);
    const Slot* slots = COUNT == 1 ? instruction.slots + 1 : instruction.list;
    Lane<T>* rows[COUNT];
    for (unsigned item = 0; item < COUNT; item++) rows[item] = warp.row<Lane<T>>(slots[item]);
    if (is_in_line) {
        const T* values = reinterpret_cast<const T*>(places[0]);
        // The next warp will want what follows, and comes too late for the processor to see the pattern.
        for (unsigned line = 0; line < LANES * COUNT; line += 64 / sizeof(T))
            __builtin_prefetch(values + LANES * COUNT + line, 0, 2);
#pragma GCC ivdep
        for (unsigned lane = 0; lane < LANES; lane++)
            for (unsigned item = 0; item < COUNT; item++) rows[item][lane] = values[lane * COUNT + item];
    } else {
        for (unsigned lane : LanesOf{lanes})
            for (unsigned item = 0; item < COUNT; item++)
                rows[item][lane] = reinterpret_cast<const T*>(places[lane])[item];
    }
}

// A kernel's parameter at a fixed offset, which was checked when it was decoded.
template <class T>
void load_parameter(Warp& warp, const Instruction& instruction, Mask lanes) {
    Lane<T> value = *reinterpret_cast<const T*>(warp.block->parameters + instruction.number);
    auto* target = warp.row<Lane<T>>(instruction.slots[0]);
    alignas(32) Lane<T> staged[LANES];
    std::fill_n(lanes == ALL_LANES ? target : staged, LANES, value);
    if (lanes != ALL_LANES) merge_lanes(target, staged, lanes);
}

template <class T, unsigned COUNT>
void store(Warp& warp, const Instruction& instruction, Mask lanes) {
    char* places[LANES];
    bool is_in_line = locate_lanes<sizeof(T) * COUNT>(warp, instruction, lanes, Access::write, places);
    const Slot* slots = COUNT == 1 ? instruction.slots + 1 : instruction.list;
    const Lane<T>* rows[COUNT];
    for (unsigned item = 0; item < COUNT; item++) rows[item] = warp.row<Lane<T>>(slots[item]);
    if (is_in_line) {
        T* values = reinterpret_cast<T*>(places[0]);
#pragma GCC ivdep
        for (unsigned lane = 0; lane < LANES; lane++)
            for (unsigned item = 0; item < COUNT; item++) values[lane * COUNT + item] = rows[item][lane];
    } else {
        for (unsigned lane : LanesOf{lanes})
            for (unsigned item = 0; item < COUNT; item++) reinterpret_cast<T*>(places[lane])[item] = rows[item][lane];
    }
}

// Takes the vector modifier, which has to agree with the number of registers.
std::vector<Value> vector_operand(Decoder& d, size_t index, unsigned item_bytes) {
    auto vector = d.take_one_of({"v2", "v4", "v8"});
    auto items = d.items(index);
    if (items.size() != size_t(vector.empty() ? 1 : vector[1] - '0') || items.size() * item_bytes > 32) d.lack();
    return items;
}

// The type in which memory is moved: only a narrow signed integer is more than its bits.
std::string_view moved_type(std::string_view type) {
    unsigned bytes = bytes_of_type(type);
    return type == "s8" || type == "s16" ? type : bytes == 1 ? "u8" : bytes == 2 ? "u16" : bytes == 4 ? "u32" : "u64";
}

void emit_transfer(Decoder& d, const std::array<Handler, 4>& by_count, Space space, const Operand& address,
                   std::vector<Slot> slots) {
    Instruction& instruction = d.emit_access(by_count[std::countr_zero(slots.size())], space, address, {slots[0]});
    if (slots.size() > 1) instruction.list = d.keep(std::move(slots));
}

void ld(Decoder& d) {
    auto type = d.take_type();
    Space space = d.take_space();
    auto items = vector_operand(d, 0, bytes_of_type(type));
    ignore_ordering(d);
    const Operand& address = d.operand(1);
    d.with_type<uint32_t, uint64_t, uint16_t, uint8_t, int16_t, int8_t>(moved_type(type), [&]<class T>() {
        std::vector<Slot> slots;
        for (Value item : items) slots.push_back(d.destination(item, sizeof(T) == 8, type[0] == 's'));
        uint64_t offset = address.value.bits + address.offset, size = d.program().signature.parameter_bytes;
        if (address.value.space == Space::param && offset % sizeof(T) == 0 && offset < size &&
            items.size() * sizeof(T) <= size - offset) {
            for (size_t item = 0; item < slots.size(); item++)
                d.emit(load_parameter<T>, {slots[item]}).number = offset + item * sizeof(T);
        } else {
            emit_transfer(d, {load<T, 1>, load<T, 2>, load<T, 4>, load<T, 32 / std::max<unsigned>(sizeof(T), 4)>},
                          space, address, slots);
        }
    });
}

void st(Decoder& d) {
    unsigned bytes = bytes_of_type(d.take_type());
    Space space = d.take_space();
    std::vector<Slot> slots;
    for (Value item : vector_operand(d, 1, bytes)) slots.push_back(d.source(item, bytes == 8));
    ignore_ordering(d);
    d.with_type<uint32_t, uint64_t, uint16_t, uint8_t>(bytes == 1   ? "u8"
                                                       : bytes == 2 ? "u16"
                                                       : bytes == 4 ? "u32"
                                                                    : "u64",
                                                       [&]<class T>() {
        emit_transfer(d, {store<T, 1>, store<T, 2>, store<T, 4>, store<T, 32 / std::max<unsigned>(sizeof(T), 4)>},
                      space, d.operand(0), slots);
    });
}

// The copy is made at once. The slots are the target, the source, and how many bytes to read; the rest become zeros.
template <unsigned BYTES>
void copy_to_shared(Warp& warp, const Instruction& instruction, Mask lanes) {
    char *targets[LANES], *sources[LANES];
    locate_lanes<BYTES>(warp, instruction, lanes, Access::write, targets);
    const auto* addresses = warp.row<uint64_t>(instruction.slots[1]);
    const auto* sizes = warp.row<uint32_t>(instruction.slots[2]);
    Mask whole = 0;
    for (unsigned lane = 0; lane < LANES; lane++) whole |= Mask(sizes[lane] >= BYTES) << lane;
    if (lanes & whole) locate_lanes<BYTES>(warp, Space::global, addresses, 0, lanes & whole, Access::read, sources);
    for (unsigned lane : LanesOf{lanes & whole}) memcpy(targets[lane], sources[lane], BYTES);
    for (unsigned lane : LanesOf{lanes & ~whole}) {
        memset(targets[lane], 0, BYTES);
        for (unsigned byte = 0; byte < sizes[lane]; byte++)
            targets[lane][byte] = *locate(warp, Space::global, addresses[lane] + byte, lane, 1, Access::read);
    }
}

void cp(Decoder& d) {
    if (!d.take("async")) d.lack();
    if (!d.take_one_of({"commit_group", "wait_group", "wait_all"}).empty()) return;
    bool has_policy = d.take("L2::cache_hint");
    ignore_ordering(d);
    uint64_t bytes = d.value(2).bits;
    if (!d.take("global") || d.take_space() != Space::shared || (bytes != 4 && bytes != 8 && bytes != 16)) d.lack();
    Value address = d.temporary(true), size = d.operand_count() - has_policy > 3 ? d.value(3) : d.value(2);
    if (d.is_predicate(size)) {  // it says whether to ignore the source
        Value ignores = std::exchange(size, d.temporary());
        d.map([](uint32_t bytes, bool ignores) { return ignores ? 0 : bytes; }, {size, d.value(2), ignores});
    }
    d.map([](uint64_t base, uint64_t offset) { return base + offset; },
          {address, d.operand(1).value, Value::number(d.operand(1).offset)});
    Handler run = bytes == 16 ? copy_to_shared<16> : bytes == 8 ? copy_to_shared<8> : copy_to_shared<4>;
    d.emit_access(run, Space::shared, d.operand(0), {d.source(address, true), d.source(size, false)});
}

void prefetch(Decoder& d) {
    d.take_space();
    ignore_ordering(d);
}

// A cache policy, which every access ignores.
void createpolicy(Decoder& d) {
    d.take_with_prefix("");
    d.map([](uint64_t zero) { return zero; }, {d.value(0), Value::number(0)});
}

const Definitions::Entry ENTRIES[] = {
    {"ld", ld},
    {"ldu", ld},
    {"st", st},
    {"cp", cp},
    {"prefetch", prefetch},
    {"createpolicy", createpolicy},
    {"membar", ignore_ordering},
    {"fence", ignore_ordering},
};
const Definitions LOADS(Definitions::any, ENTRIES);

}  // namespace

// What the lanes of a warp do together: shuffles, votes and reductions. `slots[0]` is always the mask of members.
#include <algorithm>

#include "instructions/decoder.h"

namespace {

enum class Shuffle { up, down, bfly, idx };

// The other slots are the result, whether its source was in range, the value, the distance or index, and the bounds.
template <Shuffle MODE>
void shuffle(Warp& warp, const Instruction& instruction, Mask lanes) {
    const auto* values = warp.row<uint32_t>(instruction.slots[3]);
    const auto *picks = warp.row<int32_t>(instruction.slots[4]), *bounds = warp.row<int32_t>(instruction.slots[5]);
    alignas(32) uint32_t results[LANES], in_range[LANES];
    for (int lane = 0; lane < int(LANES); lane++) {
        int pick = picks[lane] & 31, segment = bounds[lane] >> 8 & 31;
        int first = lane & segment, limit = first | (bounds[lane] & 31 & ~segment);
        int source = MODE == Shuffle::up     ? lane - pick
                     : MODE == Shuffle::down ? lane + pick
                     : MODE == Shuffle::bfly ? lane ^ pick
                                             : first | (pick & ~segment);
        bool is_valid = MODE == Shuffle::up ? source >= limit : source <= limit;
        in_range[lane] = to_lane(is_valid);
        results[lane] = is_valid ? source : lane;
    }
    for (uint32_t& each : results) each = values[each];
    merge_lanes(warp.row<uint32_t>(instruction.slots[1]), results, lanes);
    merge_lanes(warp.row<uint32_t>(instruction.slots[2]), in_range, lanes);
}

void shfl(Decoder& d) {
    auto mode = d.take_one_of({"down", "bfly", "idx", "up"});
    if (!d.take("sync") || !d.take("b32") || mode.empty()) d.lack();
    Handler run = mode == "up"     ? shuffle<Shuffle::up>
                  : mode == "down" ? shuffle<Shuffle::down>
                  : mode == "bfly" ? shuffle<Shuffle::bfly>
                                   : shuffle<Shuffle::idx>;
    auto results = d.items(0);
    results.resize(2);
    auto in = [&](size_t index) { return d.source(d.value(index), false); };
    d.emit(run, {in(4), d.destination(results[0], false), d.destination(results[1], false), in(1), in(2), in(3)},
           Flow::collective);
}

// Gives each lane `F(row, row as a predicate, members, lane)`, where `members` are those of its mask that take part.
template <class F>
void among_members(Warp& warp, const Instruction& instruction, Mask lanes) {
    alignas(32) uint32_t results[LANES];
    const Mask* masks = warp.row<Mask>(instruction.slots[0]);
    Mask truths = warp.truths(instruction.slots[2]);
    for (unsigned lane : LanesOf{lanes})
        results[lane] = F{}(warp.row<uint32_t>(instruction.slots[2]), truths, masks[lane] & lanes, lane);
    merge_lanes(warp.row<uint32_t>(instruction.slots[1]), results, lanes);
}

template <class F>
void collective(Decoder& d, F) {
    if (!d.take("sync")) d.lack();
    d.emit(among_members<F>,
           {d.source(d.value(2), false), d.destination(d.value(0), false), d.source(d.value(1), false)},
           Flow::collective);
}

void vote(Decoder& d) {
    auto mode = d.take_one_of({"ballot", "all", "any", "uni"});
    d.take_type();
    if (mode == "ballot") collective(d, [](auto, Mask truths, Mask members, auto) { return truths & members; });
    else if (mode == "all")
        collective(d, [](auto, Mask truths, Mask members, auto) { return to_lane(!(members & ~truths)); });
    else if (mode == "any")
        collective(d, [](auto, Mask truths, Mask members, auto) { return to_lane(bool(members & truths)); });
    else if (mode == "uni")
        collective(d, [](auto, Mask truths, Mask members, auto) {
            return to_lane(!(members & truths) || !(members & ~truths));
        });
    else d.lack();
}

void match(Decoder& d) {
    if (!d.take("any") || !d.take("b32")) d.lack();
    collective(d, [](const uint32_t* row, Mask, Mask members, unsigned lane) {
        Mask equal = 0;
        for (unsigned other : LanesOf{members}) equal |= Mask(row[other] == row[lane]) << other;
        return equal;
    });
}

template <class T, class F>
void reduction(Decoder& d, F) {
    collective(d, [](const uint32_t* row, Mask, Mask members, unsigned lane) {
        T result = row[lane];
        for (unsigned other : LanesOf{members & ~(1u << lane)}) result = F{}(result, T(row[other]));
        return result;
    });
}

void redux(Decoder& d) {
    auto operation = d.take_one_of({"add", "min", "max", "and", "or", "xor"});
    d.with_type<int32_t, uint32_t>(d.take_type(), [&]<class T>() {
        if (operation == "add") reduction<T>(d, std::plus{});
        else if (operation == "min") reduction<T>(d, [](T a, T b) { return std::min(a, b); });
        else if (operation == "max") reduction<T>(d, [](T a, T b) { return std::max(a, b); });
        else if (operation == "and") reduction<T>(d, std::bit_and{});
        else if (operation == "or") reduction<T>(d, std::bit_or{});
        else if (operation == "xor") reduction<T>(d, std::bit_xor{});
        else d.lack();
    });
}

void activemask(Decoder& d) {
    d.take_type();
    Handler run = [](Warp& warp, const Instruction& instruction, Mask lanes) {
        for (unsigned lane : LanesOf{lanes}) warp.row<Mask>(instruction.slots[0])[lane] = lanes;
    };
    d.emit(run, {d.destination(d.value(0), false)});
}

const Definitions::Entry ENTRIES[] = {
    {"shfl", shfl}, {"vote", vote}, {"match", match}, {"redux", redux}, {"activemask", activemask},
};
const Definitions COLLECTIVES(Definitions::any, ENTRIES);

}  // namespace

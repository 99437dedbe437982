// Branches, barriers and traps. The scheduler does most of their work.
#include "instructions/decoder.h"

namespace {

// The slots after the barrier and its count are the predicate and the result.
template <class F>
void reduce_votes(Warp& warp, const Instruction& instruction, Mask lanes) {
    for (unsigned lane : LanesOf{lanes})
        warp.row<uint32_t>(instruction.slots[3])[lane] = to_lane(F{}(warp.block->true_votes, warp.block->voters));
}

template <class F>
Handler reducer(F) {
    return reduce_votes<F>;
}

void arrive(Warp& warp, const Instruction& instruction, Mask lanes) {
    warp.block->arrived[warp.row<uint32_t>(instruction.slots[1])[std::countr_zero(lanes)] % BARRIERS] += LANES;
}

void bar(Decoder& d) {
    d.take("cta"), d.take("aligned");
    auto in = [&](size_t index) { return d.source(d.value(index), false); };
    Slot everyone = d.source(Value::number(0), false);
    if (d.take("warp") && d.take("sync")) {
        d.emit(nullptr, {in(0)}, Flow::collective);
    } else if (d.take("sync")) {
        d.emit(nullptr, {in(0), d.operand_count() > 1 ? in(1) : everyone}, Flow::barrier);
    } else if (d.take("arrive")) {
        d.emit(arrive, {d.source(Value::number(ALL_LANES), false), in(0)}, Flow::collective);
    } else if (d.take("red")) {
        auto operation = d.take_one_of({"popc", "and", "or"});
        d.take_type();
        Handler run = operation == "popc"  ? reducer([](unsigned yes, unsigned) { return yes; })
                      : operation == "and" ? reducer([](unsigned yes, unsigned all) { return yes == all; })
                                           : reducer([](unsigned yes, unsigned) { return yes > 0; });
        size_t last = d.operand_count() - 1;
        d.emit(run, {in(1), last == 3 ? in(2) : everyone, in(last), d.destination(d.value(0), false)}, Flow::barrier);
    } else {
        d.lack();
    }
}

void trap(Decoder& d) {
    d.emit([](Warp& warp, const Instruction&, Mask) {
        throw Error(Status::launch_failure, text("unspecified launch failure: ", warp.block->kernel, " trapped"));
    }, {});
}

const Definitions::Entry ENTRIES[] = {
    {"bra", [](Decoder& d) { d.emit(nullptr, {}, Flow::branch).number = d.value(0).bits; }},
    {"exit", [](Decoder& d) { d.emit(nullptr, {}, Flow::exit); }},
    {"bar", bar},
    {"barrier", bar},
    {"trap", trap},
    {"brkpt", trap},
    {"nop", [](Decoder&) {}},
    {"nanosleep", [](Decoder& d) { d.take_type(); }},
    // Launches never overlap, so there is nothing to wait for.
    {"griddepcontrol", [](Decoder& d) { d.take_one_of({"wait", "launch_dependents"}); }},
};
const Definitions CONTROL(Definitions::any, ENTRIES);

}  // namespace

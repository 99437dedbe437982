#include "machine/scheduler.h"

#include <algorithm>

#include "errors.h"

namespace {

Mask members_of(const Warp& warp, const Instruction& instruction, Mask lanes) {
    const Mask* masks = warp.row<Mask>(instruction.slots[0]);
    if (instruction.slots[0].table() == Slot::constants) return masks[0];
    Mask members = 0;
    for (unsigned lane : LanesOf{lanes}) members |= masks[lane];
    return members;
}

uint32_t barrier_operand(const Warp& warp, const Group& group, unsigned index) {
    return warp.row<uint32_t>(group.next->slots[index])[std::countr_zero(group.lanes)];
}

template <class Visit>
void each_at_barrier(std::span<ScheduledWarp> warps, unsigned barrier, Visit visit) {
    for (ScheduledWarp& warp : warps)
        for (Group& group : std::span(warp.groups, warp.group_count))
            if (group.state == Group::at_barrier && barrier_operand(warp, group, 0) % BARRIERS == barrier)
                visit(warp, group);
}

}  // namespace

void ScheduledWarp::start(Mask lanes) {
    alive = lanes;
    group_count = 0;
    park(block->program.code.data(), lanes);
}

void ScheduledWarp::park(const Instruction* next, Mask lanes, Group::State state) {
    if (lanes) groups[group_count++] = {next, lanes, state};
}

void ScheduledWarp::run() {
    const Instruction* end = block->program.code.data() + block->program.code.size();
    while (group_count) {
        const Instruction *lowest = end, *stop = end;
        for (const Group& group : std::span(groups, group_count))
            if (group.state == Group::ready) lowest = std::min(lowest, group.next);
        if (lowest == end) {
            if (release_warp_barriers()) continue;
            return;
        }
        Mask lanes = 0;
        for (unsigned index = group_count; index--;) {
            Group& group = groups[index];
            if (group.next == lowest && group.state != Group::at_barrier) {
                lanes |= group.lanes;
                group = groups[--group_count];
            } else if (group.state == Group::ready) {
                stop = std::min(stop, group.next);
            }
        }
        run_group(lowest, lanes, stop);
    }
}

// Runs `active` until it splits, waits, ends, or comes to `stop`, where another group is.
void ScheduledWarp::run_group(const Instruction* next, Mask active, const Instruction* stop) {
    const Instruction* code = block->program.code.data();
    while (next < stop) {
        const Instruction& instruction = *next++;
        Mask lanes = active;
        if (instruction.is_guarded) {
            lanes &= truths(instruction.guard) ^ -Mask(instruction.guard_is_negated);
            if (!lanes) continue;
        }
        if (instruction.flow == Flow::plain) [[likely]] {
            instruction.run(*this, instruction, lanes);
        } else if (instruction.flow == Flow::branch) {
            if (lanes != active) {
                park(code + instruction.number, lanes);
                return park(next, active & ~lanes);
            }
            next = code + instruction.number;
        } else if (instruction.flow == Flow::collective) {
            if (members_of(*this, instruction, lanes) & alive & ~active) {
                // Lanes that came by a backward branch have not merged with those that are here already.
                bool has_company = std::ranges::count(groups, groups + group_count, &instruction, &Group::next);
                return park(&instruction, active, has_company ? Group::ready : Group::awaiting_lanes);
            }
            if (instruction.run) instruction.run(*this, instruction, lanes);
        } else if (instruction.flow == Flow::barrier) {
            park(&instruction, lanes, Group::at_barrier);
            return park(next, active & ~lanes);
        } else {
            alive &= ~lanes;
            for (Group& group : std::span(groups, group_count))  // these lanes may be all that it waited for
                if (group.state == Group::awaiting_lanes) group.state = Group::ready;
            return park(next, active & ~lanes);
        }
    }
    park(next, active);
}

// Lanes may meet at different `bar.warp.sync` instructions, so those go on once no other lane can.
bool ScheduledWarp::release_warp_barriers() {
    bool has_released = false;
    for (Group& group : std::span(groups, group_count))
        if (group.state == Group::awaiting_lanes && !group.next->run) {
            group = {group.next + 1, group.lanes, Group::ready};
            has_released = true;
        }
    return has_released;
}

bool release_barrier(Block& block, std::span<ScheduledWarp> warps) {
    unsigned alive = 0;
    for (const ScheduledWarp& warp : warps) alive += std::popcount(warp.alive);
    if (!alive) return false;
    for (unsigned barrier = 0; barrier < BARRIERS; barrier++) {
        unsigned waiting = 0, whole_warps = 0, expected = 0;
        block.true_votes = 0;
        const Warp* last = nullptr;
        Mask waiting_in_last = 0;
        each_at_barrier(warps, barrier, [&](Warp& warp, Group& group) {
            waiting += std::popcount(group.lanes);
            waiting_in_last = (std::exchange(last, &warp) == &warp ? waiting_in_last : 0) | group.lanes;
            whole_warps += waiting_in_last == warp.alive;
            expected = barrier_operand(warp, group, 1);
            if (group.next->run) block.true_votes += std::popcount(warp.truths(group.next->slots[2]) & group.lanes);
        });
        if (waiting < alive && !(expected && block.arrived[barrier] + whole_warps * LANES >= expected)) continue;
        block.arrived[barrier] = 0;
        block.voters = waiting;
        each_at_barrier(warps, barrier, [&](Warp& warp, Group& group) {
            if (group.next->run) group.next->run(warp, *group.next, group.lanes);
            group = {group.next + 1, group.lanes, Group::ready};
        });
        return true;
    }
    lacks("a way on in ", block.kernel, ", whose threads wait for each other at different instructions");
}

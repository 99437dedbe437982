// Control flow. Lanes that branch apart form groups; the group at the lowest address runs, and groups that meet merge.
#pragma once

#include <span>

#include "machine/warp.h"

struct Group {
    enum State : uint8_t { ready, awaiting_lanes, at_barrier };

    const Instruction* next;
    Mask lanes;
    State state;
};

struct ScheduledWarp : Warp {
    Group groups[LANES];
    unsigned group_count;

    void start(Mask lanes);

    // Runs until every lane has ended, or waits at a barrier.
    void run();

private:
    void run_group(const Instruction* next, Mask lanes, const Instruction* stop);
    void park(const Instruction* next, Mask lanes, Group::State state = Group::ready);
    bool release_warp_barriers();
};

// Lets the threads at one complete barrier go on. Returns false if all warps have ended.
bool release_barrier(Block& block, std::span<ScheduledWarp> warps);

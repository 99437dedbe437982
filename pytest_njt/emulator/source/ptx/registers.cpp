#include <algorithm>

#include "machine/warp.h"
#include "ptx/parser.h"

namespace {

// The statements over which a register has to keep its place.
struct Life {
    int first = -1, last = -1;
    bool is_temporary = false;  // it is written first, and used up before any branch can enter
};

std::vector<Life> mentioned_ranges(const Function& function) {
    std::vector<Life> lives(function.register_bytes.size());
    std::vector<bool> targets = function.branch_targets();
    int block_start = 0;
    for (int at = 0; at < int(function.statements.size()); at++) {
        const Statement& statement = function.statements[at];
        if (targets[at]) block_start = at;
        statement.each_register([&](size_t reg, bool is_written) {
            Life& life = lives[reg];
            if (life.first < 0) life = {at, at, is_written && !statement.is_guarded()};
            life.last = at;
            life.is_temporary &= life.first >= block_start;
        });
    }
    return lives;
}

// A register that isn't temporary may carry its value around any loop that it is mentioned in.
void extend_over_loops(const Function& function, std::vector<Life>& lives) {
    int count = function.statements.size();
    std::vector<int> loop_start(count), loop_end(count);  // of the overlapping loops around each statement
    for (int at = count - 1, start = count, end = count; at >= 0; at--) {
        if (at < start) start = end = at;
        const Statement& statement = function.statements[at];
        if (statement.is_branch()) start = std::min<int>(start, statement.operands[0].value.bits);
        loop_end[at] = end;
    }
    for (int at = 0; at < count; at++)
        loop_start[at] = at && loop_end[at - 1] == loop_end[at] ? loop_start[at - 1] : at;
    for (Life& life : lives)
        if (life.first >= 0 && !life.is_temporary) life = {loop_start[life.first], loop_end[life.last]};
}

}  // namespace

Frame allocate_registers(const Function& function, uint32_t reserved_bytes) {
    std::vector<Life> lives = mentioned_ranges(function);
    extend_over_loops(function, lives);

    // At one statement, registers are born (even times) before others die (odd times).
    std::vector<std::pair<int, uint32_t>> events;
    for (uint32_t reg = 0; reg < lives.size(); reg++)
        if (lives[reg].first >= 0)
            events.insert(events.end(), {{2 * lives[reg].first, reg}, {2 * lives[reg].last + 1, reg}});
    std::ranges::sort(events);

    // Lanes that have diverged use one place for different registers at once. That is safe only if those have the
    // same width, so the two widths never share.
    Frame frame{std::vector<uint32_t>(lives.size()), reserved_bytes};
    std::vector<uint32_t> vacant[2];
    for (auto [time, reg] : events) {
        bool is_wide = function.register_bytes[reg] == 8;
        auto& places = vacant[is_wide];
        if (time % 2) {
            places.push_back(frame.offsets[reg]);
        } else if (places.empty()) {
            frame.offsets[reg] = std::exchange(frame.bytes, frame.bytes + row_bytes(is_wide));
        } else {
            frame.offsets[reg] = places.back();
            places.pop_back();
        }
    }
    return frame;
}

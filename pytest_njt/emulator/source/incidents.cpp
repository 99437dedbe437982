#include "incidents.h"

#include <cstdio>
#include <map>
#include <set>
#include <utility>

namespace {

// Only the first incident of a kind in each kernel is kept, so the log stays small where nobody empties it.
auto& messages = *new std::map<std::pair<std::string, std::string>, std::string>;
auto& announced_kernels = *new std::set<std::string>;

}  // namespace

void note_stray_read(const std::string& kernel, const std::string& message) {
    messages.try_emplace({"stray-read", kernel}, message);
    if (announced_kernels.insert(kernel).second) fprintf(stderr, "pytest-njt emulate: %s\n", message.c_str());
}

void note_gap(const std::string& message) { messages.try_emplace({"gap", ""}, message); }

std::string take_incidents() {
    std::string lines;
    for (auto& [key, message] : std::exchange(messages, {})) {
        for (char& each : message)
            if (each == '\n' || each == '\t') each = ' ';
        lines += key.first + "\t" + key.second + "\t" + message + "\n";
    }
    return lines;
}

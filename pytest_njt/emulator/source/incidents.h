// A log of what no status code can carry: reads outside a tensor, and gaps that a caller may have swallowed.
#pragma once

#include <string>

void note_stray_read(const std::string& kernel, const std::string& message);
void note_gap(const std::string& message);

// Empties the log. Each line has a kind ("stray-read" or "gap"), a kernel's name and a message, parted by tabs.
std::string take_incidents();

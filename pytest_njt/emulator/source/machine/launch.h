// Runs a kernel's grid: one block after another, and in a block each warp until it ends or waits at a barrier.
#pragma once

#include "machine/warp.h"

struct Dim3 {
    unsigned x, y, z;

    uint64_t volume() const { return uint64_t(x) * y * z; }
    bool operator==(const Dim3&) const = default;
};

struct Launch {
    Dim3 grid, block;
    uint64_t dynamic_shared_bytes;
    void** arguments;  // a pointer to each
    int device;
};

void run_grid(const Program& program, const std::string& kernel, const Launch& launch);

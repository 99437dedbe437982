// Device memory. It is host memory, with a wide gap around each allocation, so that a stray access hits no other one.
#pragma once

#include <cstdint>
#include <vector>

constexpr int EVERY_DEVICE = -1;  // the owner of pinned host memory, and of a module's variables
constexpr uint64_t DEVICE_BYTES = uint64_t(16) << 30;

struct Extent {
    uint64_t start, bytes;
};

struct Allocation {
    uint64_t start = 0, bytes = 0;  // no bytes: it was freed
    int device = 0;
    std::vector<Extent> tensors;  // if there are any, kernels may read only these parts; in order, and apart
};

char* allocate(uint64_t bytes, int device);
void release(void* start);
uint64_t allocated_bytes(int device);

// Says where the tensors of one allocation lie, until it is freed. A kernel's read of the rest is then a stray read.
void confine_reads(std::vector<Extent> tensors);

// The one of `allocation.tensors` that `address` lies in, or else the nearest.
Extent tensor_near(const Allocation& allocation, uint64_t address);

// The allocation that `address` lies in, or in whose gaps it lies. Null for an address that is far from any.
const Allocation* allocation_near(uint64_t address);

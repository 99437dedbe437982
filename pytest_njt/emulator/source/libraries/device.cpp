#include "libraries/device.h"

#include <algorithm>
#include <cstring>

#include "machine/memory.h"

namespace {

constexpr int THREADS_PER_MULTIPROCESSOR = 1536, BLOCKS_PER_MULTIPROCESSOR = 24;

// One fact: its attribute's number, and its field's offsets in CUDA 12 and 13 and size. 0 where it has none of them.
struct Fact {
    int attribute, offset_12, offset_13, bytes;
    uint64_t value;
};

std::vector<Fact> facts(int device) {
    return {
        {0, 288, 288, 8, DEVICE_BYTES},
        {1, 320, 320, 4, 1024},  // threads in a block
        {2, 324, 324, 4, 1024},  // a block's three sizes
        {3, 328, 328, 4, 1024},
        {4, 332, 332, 4, 64},
        {5, 336, 336, 4, INT32_MAX},  // a grid's three sizes
        {6, 340, 340, 4, 65535},
        {7, 344, 344, 4, 65535},
        {8, 296, 296, 8, MOST_STATIC_SHARED_BYTES},
        {9, 352, 352, 8, 65536},  // constant memory
        {10, 308, 308, 4, LANES},
        {11, 312, 312, 8, INT32_MAX},         // pitch
        {12, 304, 304, 4, 65536},             // registers in a block
        {13, 0, 0, 0, 1'000'000},             // clock, in kHz
        {14, 368, 368, 8, 512},               // alignment of textures
        {16, 388, 384, 4, 4},                 // multiprocessors: few, since many grids grow with their number
        {19, 400, 392, 4, 1},                 // it can map host memory
        {20, 0, 0, 0, 0},                     // compute mode
        {31, 576, 560, 4, 1},                 // concurrent kernels
        {33, 584, 568, 4, uint64_t(device)},  // PCI bus
        {36, 0, 0, 0, 1'000'000},             // memory clock, in kHz
        {37, 612, 592, 4, 128},               // width of the memory bus
        {38, 616, 596, 4, 4 << 20},           // L2 cache
        {39, 624, 604, 4, THREADS_PER_MULTIPROCESSOR},
        {41, 604, 588, 4, 1},  // unified addressing
        {75, 360, 360, 4, uint64_t(settings().capability / 10)},
        {76, 364, 364, 4, uint64_t(settings().capability % 10)},
        {78, 628, 608, 4, 1},                         // streams have priorities
        {81, 640, 624, 8, MOST_SHARED_BYTES + 1024},  // shared memory of a multiprocessor
        {82, 648, 632, 4, 65536},                     // registers of a multiprocessor
        {95, 0, 0, 0, 0},                             // no cooperative launches
        {97, 696, 672, 8, MOST_SHARED_BYTES},
        {106, 712, 688, 4, BLOCKS_PER_MULTIPROCESSOR},
        {111, 720, 696, 8, 1024},  // shared memory that a block reserves
        {115, 0, 0, 0, 0},         // no memory pools
    };
}

}  // namespace

int device_attribute(int attribute, int device) {
    check_device(device);
    for (const Fact& fact : facts(device))
        if (attribute && fact.attribute == attribute) return fact.value;
    lacks("the device attribute number ", attribute);
}

void describe_device(char* properties, int device, bool is_cuda_13) {
    check_device(device);
    memset(properties, 0, is_cuda_13 ? 1008 : 1032);
    strcpy(properties, "pytest-njt emulator");
    properties[256] = char(device + 1);  // the first byte of its UUID
    for (const Fact& fact : facts(device))
        memcpy(properties + (is_cuda_13 ? fact.offset_13 : fact.offset_12), &fact.value, fact.bytes);
}

int resident_blocks(int block_threads) {
    return std::min(BLOCKS_PER_MULTIPROCESSOR, THREADS_PER_MULTIPROCESSOR / std::max(block_threads, 1));
}

#include "machine/launch.h"

#include <algorithm>
#include <cstring>

#include "errors.h"
#include "machine/scheduler.h"

namespace {

constexpr unsigned MOST_WARPS = 32;

// Launches never overlap, so they all use the same storage.
alignas(64) char parameters[MOST_PARAMETER_BYTES];
alignas(64) char shared[DYNAMIC_SHARED_START + MOST_SHARED_BYTES];
Row thread_tables[MOST_WARPS][THREAD_REGISTERS], block_table[BLOCK_REGISTERS];
ScheduledWarp warps[MOST_WARPS];
auto& frames = *new std::vector<Row>;

// The host may have been told to flush subnormal numbers, or to round in another way.
class DefaultArithmetic {
public:
    DefaultArithmetic() { _mm_setcsr(_MM_MASK_MASK); }
    ~DefaultArithmetic() { _mm_setcsr(before_); }

private:
    unsigned before_ = _mm_getcsr();
};

void number_threads(Dim3 shape) {
    static Dim3 numbered;
    if (std::exchange(numbered, shape) == shape) return;
    Dim3 id{0, 0, 0};
    for (unsigned thread = 0; thread < shape.volume(); thread++) {
        unsigned warp = thread / LANES, lane = thread % LANES, own = 1u << lane, below = own - 1;
        const uint32_t values[THREAD_REGISTERS] = {id.x, id.y,        id.z,  warp,   lane,
                                                   own,  below | own, below, ~below, ~(below | own)};
        for (unsigned index = 0; index < THREAD_REGISTERS; index++)
            thread_tables[warp][index].lanes[lane] = values[index];
        if (++id.x < shape.x) continue;
        id.x = 0;
        if (++id.y == shape.y) id.y = 0, id.z++;
    }
}

void set_block_registers(std::initializer_list<uint32_t> values) {
    Row* row = block_table;
    for (uint32_t value : values) std::ranges::fill((row++)->lanes, value);
}

void run_block(Block& block, unsigned threads) {
    const Program& program = block.program;
    uint64_t local_stride = (program.signature.local_bytes + 31) & -32;
    size_t frame_rows = (program.frame_bytes + LANES * local_stride) / sizeof(Row);
    if (frames.size() < frame_rows * MOST_WARPS) frames.resize(frame_rows * MOST_WARPS);

    // A warp that ends without waiting leaves its frame to the next, which finds it in the processor's cache.
    size_t waiting = 0;
    for (unsigned first = 0; first < threads; first += LANES) {
        ScheduledWarp& warp = warps[waiting];
        char* frame = reinterpret_cast<char*>(frames.data() + waiting * frame_rows);
        warp.tables[Slot::registers] = frame;
        warp.tables[Slot::constants] = reinterpret_cast<char*>(const_cast<Row*>(program.constants.data()));
        warp.tables[Slot::thread] = reinterpret_cast<char*>(thread_tables[first / LANES]);
        warp.tables[Slot::block] = reinterpret_cast<char*>(block_table);
        warp.local = frame + program.frame_bytes;
        warp.local_stride = local_stride;
        warp.block = &block;
        warp.start(ALL_LANES >> (LANES - std::min(LANES, threads - first)));
        warp.run();
        waiting += warp.alive != 0;
    }
    std::span<ScheduledWarp> unfinished(warps, waiting);
    while (release_barrier(block, unfinished))
        for (ScheduledWarp& warp : unfinished) warp.run();
}

}  // namespace

void run_grid(const Program& program, const std::string& kernel, const Launch& launch) {
    const Signature& signature = program.signature;
    auto [grid, shape, dynamic_bytes, arguments, device] = launch;
    bool grid_fits = grid.volume() && grid.x <= INT32_MAX && grid.y <= 65535 && grid.z <= 65535;
    if (!grid_fits || shape.x > 1024 || shape.y > 1024 || shape.z > 64 || !shape.volume() || shape.volume() > 1024)
        throw Error(Status::invalid_configuration, "invalid configuration argument");
    if (shape.volume() > signature.most_threads || dynamic_bytes > MOST_SHARED_BYTES - signature.shared_bytes)
        throw Error(Status::invalid_value, "invalid argument");

    for (auto [offset, bytes] : signature.parameters) memcpy(parameters + offset, *arguments++, bytes);
    // Zeroed, so that no result depends on the kernel that ran before.
    memset(shared + STATIC_SHARED_START, 0, signature.shared_bytes);
    memset(shared + DYNAMIC_SHARED_START, 0, dynamic_bytes);
    number_threads(shape);
    set_block_registers({0, 0, 0, shape.x, shape.y, shape.z, grid.x, grid.y, grid.z, uint32_t(dynamic_bytes)});

    DefaultArithmetic arithmetic;
    Block block{program, kernel, device, parameters, shared, dynamic_bytes};
    for (unsigned z = 0; z < grid.z; z++)
        for (unsigned y = 0; y < grid.y; y++)
            for (unsigned x = 0; x < grid.x; x++) {
                set_block_registers({x, y, z});
                std::ranges::fill(block.arrived, 0);
                run_block(block, shape.volume());
            }
}

// What PyTorch's multi-tensor headers need of CUDA, for a host compiler. It is included before any of them.
#pragma once

#include <math.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define C10_LAUNCH_BOUNDS_1(threads)
#define C10_CUDA_KERNEL_LAUNCH_CHECK()

namespace host {

struct Index {
  unsigned x = 0;
};

struct Grid {
  int64_t blocks, threads;
  size_t shared_bytes = 0;
  int stream = 0;
};

inline const char* launch_frame;  // what lies on the stack below it would be in a GPU's registers

[[gnu::noinline]] inline bool is_register(const void* address) {
  return address < launch_frame && address > __builtin_frame_address(0);
}

}  // namespace host

inline host::Index threadIdx, blockIdx, blockDim, gridDim;

namespace host {

constexpr size_t kMostArgumentBytes = CUDART_VERSION >= 13000 ? 32764 : 4096;

// Stands for kernel<<<...>>>(arguments). The arguments are copied once, and the threads run one after another.
template <typename Kernel, typename... Arguments>
void launch(Grid grid, Kernel kernel, Arguments... arguments) {
  if (grid.blocks < 1 || grid.threads < 1 || grid.threads > 1024) {
    throw std::runtime_error("CUDA error: invalid configuration argument");
  }
  if (size_t bytes = (sizeof(arguments) + ...); bytes > kMostArgumentBytes) {
    throw std::runtime_error("CUDA error: a launch has no room for " + std::to_string(bytes) + " bytes of arguments");
  }
  launch_frame = static_cast<const char*>(__builtin_frame_address(0));
  gridDim.x = grid.blocks;
  blockDim.x = grid.threads;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) {
      kernel(arguments...);
    }
  }
}

}  // namespace host

namespace at::cuda {
inline int getCurrentCUDAStream() { return 0; }
}  // namespace at::cuda

namespace at::native::memory {

// A GPU faults on a vector load or store that isn't aligned, where the host would carry on.
template <typename Element, int width>
struct aligned_vector {
  Element val[width];

  void operator=(const aligned_vector& source) {
    for (const void* address : {static_cast<const void*>(this), static_cast<const void*>(&source)}) {
      if (reinterpret_cast<uintptr_t>(address) % sizeof(val) != 0 && !host::is_register(address)) {
        throw std::runtime_error("CUDA error: misaligned address");
      }
    }
    __builtin_memmove(val, source.val, sizeof(val));
  }
};

}  // namespace at::native::memory

// Sums the rows of each component of a jagged tensor. A block of 32 x 8 threads takes 32 columns of one component.
#include <cuda_bf16.h>

__device__ float load(const float* place) { return *place; }
__device__ float load(const __nv_bfloat16* place) { return __bfloat162float(*place); }
__device__ void store(float* place, float value) { *place = value; }
__device__ void store(__nv_bfloat16* place, float value) { *place = __float2bfloat16(value); }

template <class T, bool MASKS_LOAD>
__global__ void sum_rows(const T* values, const long long* offsets, T* out, int width) {
    __shared__ float partial_sums[8][32];
    int column = blockIdx.y * 32 + threadIdx.x;
    float sum = 0;
    // The bug: without this test, the threads beyond the last column read past the tensor's end. Their sums are never
    // stored, so every value is right, and a GPU faults only if the tensor happens to end near unmapped memory.
    if (column < width || !MASKS_LOAD)
        for (long long row = offsets[blockIdx.x] + threadIdx.y; row < offsets[blockIdx.x + 1]; row += 8)
            sum += load(values + row * width + column);
    partial_sums[threadIdx.y][threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.y > 0 || column >= width) return;
    for (int other = 1; other < 8; other++) sum += partial_sums[other][threadIdx.x];
    store(out + blockIdx.x * width + column, sum);
}

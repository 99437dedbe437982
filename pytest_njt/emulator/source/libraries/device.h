// What the emulated device says about itself, through the runtime and the driver alike.
#pragma once

#include "libraries/session.h"

// `attribute` is a `cudaDeviceAttr`, which is also a `CUdevice_attribute`.
int device_attribute(int attribute, int device);

// Fills a `cudaDeviceProp`, which CUDA 12 and 13 lay out differently.
void describe_device(char* properties, int device, bool is_cuda_13);

int resident_blocks(int block_threads);

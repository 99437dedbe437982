// The stand-in for CUDA's runtime: allocations and copies.
#include <cstring>

#include "libraries/session.h"
#include "machine/access.h"

namespace {

enum CopyKind { HOST_TO_HOST, HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE };

int copy(void* target, const void* source, size_t bytes, int kind) {
    return runtime_call([&] {
        check_usable();
        if (kind == HOST_TO_DEVICE || kind == DEVICE_TO_DEVICE || allocation_near(uint64_t(target)))
            check_range("cudaMemcpy", target, bytes, Access::write);
        if (kind == DEVICE_TO_HOST || kind == DEVICE_TO_DEVICE || allocation_near(uint64_t(source)))
            check_range("cudaMemcpy", source, bytes, Access::read);
        memmove(target, source, bytes);
    });
}

int fill(void* target, int value, size_t bytes) {
    return runtime_call([&] {
        check_usable();
        check_range("cudaMemset", target, bytes, Access::write);
        memset(target, value, bytes);
    });
}

}  // namespace

EXPORT int cudaMalloc(void** start, size_t bytes) {
    return runtime_call([&] {
        check_device(current_device());
        *start = allocate(bytes, current_device());
    });
}
EXPORT int cudaMallocAsync(void** start, size_t bytes, void*) { return cudaMalloc(start, bytes); }
EXPORT int cudaHostAlloc(void** start, size_t bytes, unsigned) {
    return runtime_call([&] { *start = allocate(bytes, EVERY_DEVICE); });
}
EXPORT int cudaMallocHost(void** start, size_t bytes) {
    return runtime_call([&] { *start = allocate(bytes, EVERY_DEVICE); });
}
// These succeed after a fault too. Torch frees in destructors, where an error would abort the process.
EXPORT int cudaFree(void* start) {
    return runtime_call([&] { release(start); });
}
EXPORT int cudaFreeAsync(void* start, void*) { return cudaFree(start); }
EXPORT int cudaFreeHost(void* start) {
    return runtime_call([&] { release(start); });
}

EXPORT int cudaMemGetInfo(size_t* free, size_t* total) {
    return runtime_call([&] { *total = DEVICE_BYTES, *free = DEVICE_BYTES - allocated_bytes(current_device()); });
}

EXPORT int cudaMemcpy(void* target, const void* source, size_t bytes, int kind) {
    return copy(target, source, bytes, kind);
}
EXPORT int cudaMemcpyAsync(void* target, const void* source, size_t bytes, int kind, void*) {
    return copy(target, source, bytes, kind);
}
EXPORT int cudaMemcpyPeerAsync(void* target, int, const void* source, int, size_t bytes, void*) {
    return copy(target, source, bytes, DEVICE_TO_DEVICE);
}
EXPORT int cudaMemset(void* target, int value, size_t bytes) { return fill(target, value, bytes); }
EXPORT int cudaMemsetAsync(void* target, int value, size_t bytes, void*) { return fill(target, value, bytes); }

struct PointerAttributes {
    enum { unregistered, host, on_device } type;
    int device;
    const void *device_pointer, *host_pointer;
};

EXPORT int cudaPointerGetAttributes(PointerAttributes* attributes, const void* pointer) {
    return runtime_call([&] {
        const Allocation* near = allocation_near(uint64_t(pointer));
        if (!near || !near->bytes) *attributes = {PointerAttributes::unregistered, -2, nullptr, pointer};
        else if (near->device == EVERY_DEVICE)
            *attributes = {PointerAttributes::host, current_device(), pointer, pointer};
        else *attributes = {PointerAttributes::on_device, near->device, pointer, nullptr};
    });
}

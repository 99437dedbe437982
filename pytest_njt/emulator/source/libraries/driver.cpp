// The stand-ins for CUDA's driver and for NVML. Code that is compiled at run time is loaded and launched through these.
#include <fstream>
#include <iterator>

#include "libraries/device.h"
#include "machine/memory.h"

namespace {

// A context is its device's index, plus one.
using Context = intptr_t;

struct LaunchConfiguration {
    Dim3 grid, block;
    unsigned shared_bytes;
    void* stream;
    const struct {
        int kind;
        alignas(8) unsigned value[16];
    }* attributes;
    unsigned attribute_count;
};

int load(Module** module, const void* image) {
    return guarded([&] { *module = load_module(image, false); });
}

}  // namespace

EXPORT int cuInit(unsigned) {
    return guarded([] { check_device(0); });
}
EXPORT int cuDriverGetVersion(int* version) { return *version = settings().cuda_version, 0; }
EXPORT int cuGetErrorString(int status, const char** message) { return *message = message_of(status), 0; }
EXPORT int cuDeviceGet(int* device, int index) {
    return guarded([&] { check_device(*device = index); });
}
EXPORT int cuDeviceGetCount(int* count) { return *count = settings().visible_devices, 0; }
EXPORT int cuDeviceGetAttribute(int* value, int attribute, int device) {
    return guarded([&] { *value = device_attribute(attribute, device); });
}

EXPORT int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* is_active) { return *flags = 0, *is_active = 1, 0; }
EXPORT int cuDevicePrimaryCtxRetain(Context* context, int device) { return *context = device + 1, 0; }
EXPORT int cuCtxGetCurrent(Context* context) { return *context = current_device() + 1, 0; }
EXPORT int cuCtxSetCurrent(Context context) { return current_device() = context ? context - 1 : 0, 0; }
EXPORT int cuCtxGetDevice(int* device) { return *device = current_device(), 0; }

EXPORT int cuModuleLoadData(Module** module, const void* image) { return load(module, image); }
EXPORT int cuModuleLoadDataEx(Module** module, const void* image) { return load(module, image); }
EXPORT int cuModuleLoad(Module** module, const char* path) {
    std::ifstream file(path, std::ios::binary);
    if (!file) return guarded([&] { throw Error(Status::file_not_found, text("file not found: ", path)); });
    return load(module, std::string(std::istreambuf_iterator<char>(file), {}).c_str());
}
EXPORT int cuModuleUnload(Module*) { return 0; }

EXPORT int cuModuleGetFunction(Kernel** kernel, Module* module, const char* name) {
    return guarded([&] {
        if (!module->function(name)) throw Error(Status::not_found, text("named symbol not found: ", name));
        *kernel = new Kernel(*module, (new std::string(name))->c_str());
    });
}

EXPORT int cuFuncGetAttribute(int* value, int attribute, Kernel* kernel) {
    return guarded([&] {
        const Signature& signature = kernel->signature();
        // By the attribute's number: threads, shared, constant and local memory, and registers.
        const uint64_t values[] = {signature.most_threads, signature.shared_bytes, 0, 0, 32};
        if (attribute < 0 || attribute >= int(std::size(values))) lacks("the function attribute number ", attribute);
        *value = values[attribute];
    });
}
EXPORT int cuFuncSetAttribute(Kernel*, int, int) { return 0; }
EXPORT int cuFuncSetCacheConfig(Kernel*, int) { return 0; }
EXPORT int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Kernel*, int threads, size_t) {
    return *blocks = resident_blocks(threads), 0;
}

EXPORT int cuLaunchKernel(Kernel* kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                          unsigned block_y, unsigned block_z, unsigned shared_bytes, void*, void** arguments, void**) {
    return guarded(
        [&] { kernel->launch({grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, arguments); });
}

EXPORT int cuLaunchKernelEx(const LaunchConfiguration* launch, Kernel* kernel, void** arguments, void**) {
    constexpr int COOPERATIVE = 2, CLUSTER_SIZE = 4;
    return guarded([&] {
        for (unsigned index = 0; index < launch->attribute_count; index++) {
            const auto& [kind, value] = launch->attributes[index];
            if ((kind == COOPERATIVE && value[0]) || (kind == CLUSTER_SIZE && value[0] * value[1] * value[2] > 1))
                lacks("launches whose blocks run at the same time");
        }
        kernel->launch(launch->grid, launch->block, launch->shared_bytes, arguments);
    });
}

EXPORT int cuPointerGetAttribute(uint64_t* value, int attribute, uint64_t pointer) {
    constexpr int DEVICE_POINTER = 3;
    return guarded([&] {
        if (attribute != DEVICE_POINTER) lacks("the pointer attribute number ", attribute);
        if (!allocation_near(pointer)) throw Error(Status::invalid_value, "invalid argument: it is no device pointer");
        *value = pointer;
    });
}

EXPORT int nvmlInit() { return 0; }
EXPORT int nvmlInit_v2() { return 0; }
EXPORT int nvmlShutdown() { return 0; }
EXPORT int nvmlDeviceGetCount_v2(unsigned* count) { return *count = settings().devices, 0; }

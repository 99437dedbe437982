// The stand-ins for CUDA's driver and for NVML. Code that is compiled at run time is loaded and launched through these.
#include <dlfcn.h>

#include <fstream>
#include <iterator>

#include "libraries/device.h"
#include "machine/memory.h"

namespace {

// A context is its device's index, plus one.
using Context = intptr_t;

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
    return guarded([&] { kernel->launch(*launch, arguments); });
}

EXPORT int cuPointerGetAttribute(uint64_t* value, int attribute, uint64_t pointer) {
    constexpr int DEVICE_POINTER = 3;
    return guarded([&] {
        if (attribute != DEVICE_POINTER) lacks("the pointer attribute number ", attribute);
        if (!allocation_near(pointer)) throw Error(Status::invalid_value, "invalid argument: it is no device pointer");
        *value = pointer;
    });
}

// The driver's private interface. NVIDIA's own runtime asks for it once, when it starts, and after that fails each
// launch without calling the driver. So the gap has to last, or a kernel that never ran would look like a wrong one.
EXPORT int cuGetExportTable(const void** table, const void*) {
    *table = nullptr;
    Dl_info caller;
    std::string path = dladdr(__builtin_return_address(0), &caller) ? caller.dli_fname : "a library";
    std::string library = path.substr(path.rfind('/') + 1);
    // NVIDIA's other libraries may ask when they are loaded or tell their version. Their real work ends in a stub.
    for (auto other : {"libcupti", "libnvrtc", "libnvJitLink", "libcublas", "libcudnn", "libcufft", "libcurand",
                       "libcusolver", "libcusparse", "libcudss", "libcufile", "libnccl"})
        if (library.starts_with(other)) return int(Status::not_supported);
    return guarded([&] {
        if (library.starts_with("libcudart"))
            lacks_from_now_on(text("a function that was called in ", library, ", which is NVIDIA's own runtime"));
        lacks_from_now_on(text("a way to run ", library,
                               ", which has CUDA's runtime linked in: add `-cudart shared` to nvcc's flags"));
    });
}

EXPORT int nvmlInit() { return 0; }
EXPORT int nvmlInit_v2() { return 0; }
EXPORT int nvmlShutdown() { return 0; }
EXPORT int nvmlDeviceGetCount_v2(unsigned* count) { return *count = settings().devices, 0; }

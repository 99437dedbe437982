// The stand-in for CUDA's runtime: what the code that nvcc generates calls to register and launch its kernels.
#include <cstring>

#include "libraries/device.h"
#include "machine/access.h"

namespace {

struct FatbinWrapper {
    int magic, version;
    const void* fatbin;
};

struct Variable {
    Module* module;
    const char* name;
};

struct Configuration {
    Dim3 grid, block;
    size_t shared_bytes;
    void* stream;
};

// Both are by the address of the host's counterpart. They fill while other libraries are initialized.
std::unordered_map<const void*, Kernel>& kernels() {
    static auto& table = *new std::unordered_map<const void*, Kernel>;
    return table;
}

std::unordered_map<const void*, Variable>& variables() {
    static auto& table = *new std::unordered_map<const void*, Variable>;
    return table;
}

thread_local std::vector<Configuration> configurations;

Kernel& kernel_of(const void* stub) {
    auto found = kernels().find(stub);
    if (found == kernels().end())
        lacks("this kernel, which wasn't registered with it: link CUDA's runtime as a shared library");
    return found->second;
}

char* address_of(const void* symbol) {
    auto found = variables().find(symbol);
    auto address =
        found == variables().end() ? std::nullopt : found->second.module->global_variable(found->second.name);
    if (!address) lacks("this device variable, which isn't in its module's PTX");
    return reinterpret_cast<char*>(*address);
}

int launch(const void* stub, Dim3 grid, Dim3 block, void** arguments, size_t shared_bytes) {
    return runtime_call([&] { kernel_of(stub).launch(grid, block, shared_bytes, arguments); });
}

}  // namespace

EXPORT Module* __cudaRegisterFatBinary(const FatbinWrapper* wrapper) {
    Module* module = nullptr;
    guarded([&] { module = load_module(wrapper->fatbin, true); });
    return module;
}
EXPORT void __cudaRegisterFatBinaryEnd(Module*) {}
EXPORT void __cudaUnregisterFatBinary(Module*) {}
EXPORT void __cudaRegisterFunction(Module* module, const void* stub, char*, const char* name) {
    if (module) guarded([&] { kernels().try_emplace(stub, *module, name); });
}
EXPORT void __cudaRegisterVar(Module* module, const void* symbol, char*, const char* name) {
    if (module) guarded([&] { variables()[symbol] = {module, name}; });
}

EXPORT unsigned __cudaPushCallConfiguration(Dim3 grid, Dim3 block, size_t shared_bytes, void* stream) {
    configurations.push_back({grid, block, shared_bytes, stream});
    return 0;
}
EXPORT int __cudaPopCallConfiguration(Dim3* grid, Dim3* block, size_t* shared_bytes, void** stream) {
    const Configuration& last = configurations.back();
    *grid = last.grid, *block = last.block, *shared_bytes = last.shared_bytes, *stream = last.stream;
    configurations.pop_back();
    return 0;
}
EXPORT int cudaLaunchKernel(const void* stub, Dim3 grid, Dim3 block, void** arguments, size_t shared_bytes, void*) {
    return launch(stub, grid, block, arguments, shared_bytes);
}
EXPORT int cudaLaunchKernelExC(const LaunchConfiguration* configuration, const void* stub, void** arguments) {
    return runtime_call([&] { kernel_of(stub).launch(*configuration, arguments); });
}
// CUDA 13 launches through a handle, which here is the stub itself.
EXPORT int __cudaGetKernel(const void** handle, const void* stub) { return *handle = stub, 0; }
EXPORT int __cudaLaunchKernel(const void* stub, Dim3 grid, Dim3 block, void** arguments, size_t shared_bytes, void*) {
    return launch(stub, grid, block, arguments, shared_bytes);
}

// The first fields of a `cudaFuncAttributes`.
struct FunctionAttributes {
    size_t shared_bytes, constant_bytes, local_bytes;
    int most_threads, registers, ptx_version, binary_version, cache_mode, most_dynamic_shared_bytes;
};

EXPORT int cudaFuncGetAttributes(FunctionAttributes* attributes, const void* stub) {
    return runtime_call([&] {
        const Signature& signature = kernel_of(stub).signature();
        int capability = settings().capability;
        *attributes = {signature.shared_bytes,
                       0,
                       signature.local_bytes,
                       int(signature.most_threads),
                       32,
                       capability,
                       capability,
                       0,
                       int(MOST_SHARED_BYTES - signature.shared_bytes)};
    });
}

EXPORT int cudaFuncSetAttribute(const void*, int attribute, int value) {
    constexpr int DYNAMIC_SHARED_BYTES = 8;
    return runtime_call([&] {
        if (attribute == DYNAMIC_SHARED_BYTES && uint64_t(value) > MOST_SHARED_BYTES)
            throw Error(Status::invalid_value, "invalid argument");
    });
}

EXPORT int cudaFuncSetCacheConfig(const void*, int) { return 0; }

EXPORT int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int threads, size_t,
                                                                  unsigned) {
    return *blocks = resident_blocks(threads), 0;
}

EXPORT int cudaGetSymbolAddress(void** address, const void* symbol) {
    return runtime_call([&] { *address = address_of(symbol); });
}

EXPORT int cudaMemcpyToSymbol(const void* symbol, const void* source, size_t bytes, size_t offset, int) {
    return runtime_call([&] {
        char* target = address_of(symbol) + offset;
        check_range("cudaMemcpyToSymbol", target, bytes, Access::write);
        memcpy(target, source, bytes);
    });
}
EXPORT int cudaMemcpyToSymbolAsync(const void* symbol, const void* source, size_t bytes, size_t offset, int kind,
                                   void*) {
    return cudaMemcpyToSymbol(symbol, source, bytes, offset, kind);
}

EXPORT int cudaMemcpyFromSymbol(void* target, const void* symbol, size_t bytes, size_t offset, int) {
    return runtime_call([&] {
        check_usable();
        const char* source = address_of(symbol) + offset;
        check_range("cudaMemcpyFromSymbol", source, bytes, Access::read);
        memcpy(target, source, bytes);
    });
}

// Stands before the real NVRTC, which compiles torch's "jiterator" kernels at run time. It asks for PTX where torch
// asks for machine code. It is a library of its own, since torch opens NVRTC by name.
#include <dlfcn.h>

#include <cstdlib>
#include <string>
#include <vector>

#define EXPORT extern "C" [[gnu::visibility("default")]]

extern "C" int njt_lacks_library(const char* what);

namespace {

template <class Result = int, class... Arguments>
Result real(const char* name, Arguments... arguments) {
    static const char* path = getenv("PYTEST_NJT_REAL_NVRTC");
    static void* library = path ? dlopen(path, RTLD_NOW) : nullptr;
    void* function = library ? dlsym(library, name) : nullptr;
    if (!function) njt_lacks_library("NVRTC, which this kernel needs: install cuda-nvrtc beside torch");
    return reinterpret_cast<Result (*)(Arguments...)>(function)(arguments...);
}

}  // namespace

EXPORT int nvrtcCompileProgram(void* program, int count, const char* const* given) {
    std::vector<std::string> options(given, given + count);
    for (std::string& option : options)
        if (option.starts_with("--gpu-architecture=sm_") || option.starts_with("-arch=sm_"))
            option.replace(option.find("sm_"), 2, "compute");
    // From 12.9 on, NVRTC keeps a cache through the driver's private interface, which the emulator lacks.
    int major = 0, minor = 0;
    real("nvrtcVersion", &major, &minor);
    if (major * 100 + minor >= 1209) options.push_back("--no-cache");
    std::vector<const char*> pointers;
    for (const std::string& option : options) pointers.push_back(option.c_str());
    return real("nvrtcCompileProgram", program, int(pointers.size()), pointers.data());
}

EXPORT int nvrtcGetCUBINSize(void* program, size_t* bytes) { return real("nvrtcGetPTXSize", program, bytes); }
EXPORT int nvrtcGetCUBIN(void* program, char* code) { return real("nvrtcGetPTX", program, code); }

EXPORT int nvrtcVersion(int* major, int* minor) { return real(__func__, major, minor); }
EXPORT const char* nvrtcGetErrorString(int status) { return real<const char*>(__func__, status); }
EXPORT int nvrtcCreateProgram(void** program, const char* source, const char* name, int count, const char** headers,
                              const char** names) {
    return real(__func__, program, source, name, count, headers, names);
}
EXPORT int nvrtcDestroyProgram(void** program) { return real(__func__, program); }
EXPORT int nvrtcGetPTXSize(void* program, size_t* bytes) { return real(__func__, program, bytes); }
EXPORT int nvrtcGetPTX(void* program, char* code) { return real(__func__, program, code); }
EXPORT int nvrtcGetProgramLogSize(void* program, size_t* bytes) { return real(__func__, program, bytes); }
EXPORT int nvrtcGetProgramLog(void* program, char* log) { return real(__func__, program, log); }
EXPORT int nvrtcAddNameExpression(void* program, const char* expression) { return real(__func__, program, expression); }
EXPORT int nvrtcGetLoweredName(void* program, const char* expression, const char** name) {
    return real(__func__, program, expression, name);
}

// What the stand-ins for CUDA's libraries share: one lock, the current device, the last error, and loaded kernels.
#pragma once

#include <functional>
#include <memory>

#include "errors.h"
#include "machine/launch.h"
#include "ptx/module.h"

#define EXPORT extern "C" [[gnu::visibility("default")]]

// From the environment variables that `pytest-njt emulate` sets.
struct Settings {
    int devices;          // all that there are, as NVML counts them
    int visible_devices;  // those of them that CUDA_VISIBLE_DEVICES leaves
    int capability;       // such as 120
    int cuda_version;     // such as 12090
};

const Settings& settings();
int& current_device();  // of this thread
void check_device(int device);

// Holds the lock around `action`, and turns what it raises into a status. The error's text is kept for `message_of`.
int guarded(const std::function<void()>& action);

// The same, for a runtime function: its error is also the thread's last one.
int runtime_call(const std::function<void()>& action);

// Raises if a fault or a lasting gap has made the device unusable, or if this thread has ignored a gap.
void check_usable();

// Raises a gap that `check_usable` raises again from now on. It is for one whose later effects would go unseen.
[[noreturn]] void lacks_from_now_on(const std::string& what);

// A gap in a library such as cuBLAS, whose statuses have no text. It is raised as an exception, which passes through
// torch's C++ and becomes a RuntimeError.
[[noreturn]] void lacks_in_library(const std::string& what);

int last_error(bool clear);
void forget_errors();
const char* message_of(int status);

// A `CUlaunchConfig` of the driver. The runtime's `cudaLaunchConfig_t` has the same layout.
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

class Kernel {
public:
    Kernel(Module& module, const char* name) : module_(module), name_(name) {}

    const Signature& signature() { return program().signature; }
    void launch(Dim3 grid, Dim3 block, uint64_t dynamic_shared_bytes, void** arguments);
    void launch(const LaunchConfiguration& configuration, void** arguments);

    // Drops all decoded kernels, so that each is decoded again when it is next launched.
    static void forget_programs();

private:
    const Program& program();

    Module& module_;
    const char* name_;
    std::string short_name_;
    std::unique_ptr<Program> program_;
};

// Loads PTX text or a fatbin. `is_lasting` says that `image` stays where it is, so that it needn't be copied.
Module* load_module(const void* image, bool is_lasting);

// Called with each kernel's name and text before it is decoded. It may return other text, or null.
using Rewriter = const char* (*)(const char* name, const char* source);
extern Rewriter rewriter;

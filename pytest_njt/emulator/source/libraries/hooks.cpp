// What the emulator exports besides CUDA's own functions: for the suite, the stubs, the tests and the benchmark.
#include "incidents.h"
#include "libraries/session.h"
#include "machine/memory.h"
#include "ptx/fatbin.h"

void lacks_in_library(const std::string& what) {
    throw std::runtime_error(message_of(guarded([&] { lacks(what); })));
}

// The stubs for the entry points that have no stand-in call one of these two. See `stubs.py`.
EXPORT int njt_lacks_entry_point(const char* name) {
    return runtime_call([&] { lacks(name); });
}
EXPORT int njt_lacks_library(const char* what) { lacks_in_library(what); }

// See `take_incidents`. The text lasts until this thread's next call.
EXPORT const char* njt_take_incidents() {
    thread_local std::string lines;
    guarded([] { lines = take_incidents(); });
    return lines.c_str();
}

// See `confine_reads`. The suite puts guard elements around its tensors, which would otherwise hide a short overrun.
EXPORT int njt_confine_reads(const Extent* tensors, size_t count) {
    return guarded([&] { confine_reads({tensors, tensors + count}); });
}

// Lets a benchmark plant bugs in kernels as they are loaded. Null ends it.
EXPORT void njt_set_rewriter(Rewriter function) {
    guarded([&] {
        rewriter = function;
        Kernel::forget_programs();
    });
}

// Like `cuModuleLoadData`, for a fatbin whose own header can't be trusted to say how long it is.
EXPORT int njt_load_fatbin(Module** module, const char* start, size_t bytes) {
    return guarded([&] { *module = load_module(ptx_of_fatbin({start, bytes}, settings().capability).c_str(), false); });
}

// From the text of a kernel to its statements, and the passes that work on those.
#pragma once

#include "ptx/module.h"
#include "ptx/syntax.h"

// `source` is a function's text as `Module::function` gives it. The statements point into it and into the module's.
Function parse_kernel(Module& module, std::string_view source);

// Turns a `mul` and the `add` or `sub` of its product into one `fma` where neither names a rounding mode. The ISA
// allows it and GPUs do it, which decides last bits and overflows.
void fuse_multiplications(Function& function);

struct Frame {
    std::vector<uint32_t> offsets;  // of each register
    uint32_t bytes;
};

// Lets registers that are never live together share their place, so that a warp's registers stay in the cache. The
// first `reserved_bytes` of the frame are left free.
Frame allocate_registers(const Function& function, uint32_t reserved_bytes);

#pragma once

#include "instructions/decoder.h"

// Takes the modifiers that speak only of caches and of the order of accesses. One thread runs at a time, and there is
// no cache, so they change nothing.
inline void ignore_ordering(Decoder& d) {
    while (!d.take_one_of({"nc", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc", "weak", "cta", "gpu",
                           "sys", "gl", "ca", "cg", "cs", "lu", "cv", "wb", "wt"})
                .empty()) {
    }
    d.take_with_prefix("L1");
    d.take_with_prefix("L2");
}

// A fatbin is the container in which a CUDA compiler embeds device code: machine code for some GPUs, and perhaps PTX.
#pragma once

#include <string>
#include <string_view>

bool is_fatbin(const void* start);

// The whole container that begins at `start`, by the size in its header.
std::string_view fatbin_at(const void* start);

// The container's PTX, decompressed: the newest that is for `capability` (such as 120) or lower.
std::string ptx_of_fatbin(std::string_view fatbin, unsigned capability);

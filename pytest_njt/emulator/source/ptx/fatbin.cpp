#include "ptx/fatbin.h"

#include <dlfcn.h>

#include <cstdint>
#include <cstring>

#include "errors.h"

namespace {

constexpr char MAGIC[] = "\x50\xed\x55\xba";
constexpr uint16_t KIND_PTX = 1;
constexpr uint64_t FLAG_LZ4 = 0x2000, FLAG_ZSTD = 0x8000;
constexpr uint64_t MOST_BYTES = 1 << 30;

template <class T>
T field(std::string_view bytes, size_t offset) {
    if (bytes.size() < offset + sizeof(T)) malformed("a fatbin is cut off");
    T value;
    memcpy(&value, bytes.data() + offset, sizeof value);
    return value;
}

std::string_view part(std::string_view bytes, uint64_t offset, uint64_t size) {
    if (offset > bytes.size() || size > bytes.size() - offset) malformed("a fatbin is cut off");
    return bytes.substr(offset, size);
}

template <class Signature>
Signature* function_of(const char* library, const char* name) {
    void* handle = dlopen(library, RTLD_NOW);
    if (!handle) lacks(library, ", which unpacks this build's PTX: install it");
    return reinterpret_cast<Signature*>(dlsym(handle, name));
}

std::string unpacked(std::string_view header, std::string_view payload) {
    auto flags = field<uint64_t>(header, 40), full_size = field<uint64_t>(header, 56);
    if (!(flags & (FLAG_LZ4 | FLAG_ZSTD))) return std::string(payload);
    auto packed = part(payload, 0, field<uint32_t>(header, 16));
    if (full_size > MOST_BYTES) malformed("a fatbin claims ", full_size, " bytes of PTX");
    std::string ptx(full_size, '\0');
    uint64_t written;
    if (flags & FLAG_LZ4) {
        static auto lz4 = function_of<int(const char*, char*, int, int)>("liblz4.so.1", "LZ4_decompress_safe");
        written = lz4(packed.data(), ptx.data(), packed.size(), ptx.size());
    } else {
        static auto zstd = function_of<size_t(void*, size_t, const void*, size_t)>("libzstd.so.1", "ZSTD_decompress");
        written = zstd(ptx.data(), ptx.size(), packed.data(), packed.size());
    }
    if (written != full_size) malformed("a fatbin's compressed PTX is damaged");
    return ptx;
}

}  // namespace

bool is_fatbin(const void* start) { return strncmp(static_cast<const char*>(start), MAGIC, 4) == 0; }

std::string_view fatbin_at(const void* start) {
    std::string_view header(static_cast<const char*>(start), 16);
    return {header.data(), field<uint16_t>(header, 6) + field<uint64_t>(header, 8)};
}

std::string ptx_of_fatbin(std::string_view fatbin, unsigned capability) {
    if (!fatbin.starts_with(MAGIC)) malformed("it is not a fatbin");
    std::string_view entries = part(fatbin, field<uint16_t>(fatbin, 6), field<uint64_t>(fatbin, 8));
    std::string_view best_header, best_payload;
    uint32_t best_target = 0;
    while (!entries.empty()) {
        auto header = part(entries, 0, field<uint32_t>(entries, 4));
        auto payload = part(entries, header.size(), field<uint64_t>(header, 8));
        auto target = field<uint32_t>(header, 28);
        if (field<uint16_t>(header, 0) == KIND_PTX && target <= capability && target > best_target)
            best_header = header, best_payload = payload, best_target = target;
        entries.remove_prefix(header.size() + payload.size());
    }
    if (!best_target)
        lacks("a way to run code that was built with no PTX for compute_", capability,
              " or lower: add `-gencode arch=compute_", capability, ",code=compute_", capability,
              "` to nvcc's flags, or set TORCH_CUDA_ARCH_LIST=", capability / 10, ".", capability % 10,
              "+PTX for a torch extension");
    std::string ptx = unpacked(best_header, best_payload);
    ptx.resize(strlen(ptx.c_str()));  // without the padding
    return ptx;
}

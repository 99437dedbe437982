// Loads modules, and decodes each kernel when it is first used.
#include <cstring>
#include <list>

#include "instructions/decoder.h"
#include "libraries/session.h"
#include "ptx/fatbin.h"

Rewriter rewriter = nullptr;

namespace {

// PyTorch has over a gigabyte of PTX, so neither all texts nor all decoded kernels are kept.
constexpr size_t MOST_TEXT_BYTES = 256 << 20, MOST_INSTRUCTIONS = 6 << 20;

auto& recent_modules = *new std::list<Module*>;  // the most recent first
auto& decoded_kernels = *new std::vector<Kernel*>;
size_t decoded_instructions = 0;

void trim_texts(Module* just_used) {
    recent_modules.remove(just_used);
    recent_modules.push_front(just_used);
    size_t bytes = 0;
    for (Module* each : recent_modules) bytes += each->text_bytes();
    for (; bytes > MOST_TEXT_BYTES && recent_modules.size() > 1; recent_modules.pop_back()) {
        bytes -= recent_modules.back()->text_bytes();
        recent_modules.back()->forget_text();
    }
}

// `reduce_kernel` for `_ZN2at6native13reduce_kernelILi512E...`: the last of the names that a mangled one starts with.
std::string unqualified(const char* name) {
    if (strncmp(name, "_Z", 2)) return name;
    std::string last = name;
    for (const char* at = name + 2 + (name[2] == 'N');;) {
        char* start;
        size_t length = strtoul(at + (*at == 'L'), &start, 10);
        if (!length || length > strlen(start)) return last;
        last.assign(start, length);
        if (name[2] != 'N') return last;
        at = start + length;
    }
}

}  // namespace

Module* load_module(const void* image, bool is_lasting) {
    if (!strncmp(static_cast<const char*>(image),
                 "\x7f"
                 "ELF",
                 4))
        lacks("machine code, which is what this module is: it runs only PTX, "
              "so give nvcc `-ptx` in place of `-cubin`");
    if (!is_fatbin(image)) return new Module([ptx = std::string(static_cast<const char*>(image))] { return ptx; });
    if (is_lasting) return new Module([image] { return ptx_of_fatbin(fatbin_at(image), settings().capability); });
    return new Module([ptx = ptx_of_fatbin(fatbin_at(image), settings().capability)] { return ptx; });
}

void Kernel::forget_programs() {
    for (Kernel* each : std::exchange(decoded_kernels, {})) each->program_.reset();
    decoded_instructions = 0;
}

const Program& Kernel::program() {
    if (program_) return *program_;
    if (decoded_instructions > MOST_INSTRUCTIONS) forget_programs();
    short_name_ = unqualified(name_);
    try {
        auto source = module_.function(name_);
        if (!source) malformed("its module has no such kernel");
        const char* rewritten = rewriter ? rewriter(name_, std::string(*source).c_str()) : nullptr;
        program_ = std::make_unique<Program>(decode(parse_kernel(module_, rewritten ? rewritten : *source)));
    } catch (const Error& error) {
        throw Error(error.status, text(error.what(), ", in the kernel ", short_name_));
    }
    decoded_kernels.push_back(this);
    decoded_instructions += program_->code.size();
    trim_texts(&module_);
    return *program_;
}

void Kernel::launch(Dim3 grid, Dim3 block, uint64_t dynamic_shared_bytes, void** arguments) {
    check_usable();
    check_device(current_device());
    const Program& decoded = program();
    if (!arguments && !decoded.signature.parameters.empty()) lacks("launches whose arguments come in one buffer");
    run_grid(decoded, short_name_, {grid, block, dynamic_shared_bytes, arguments, current_device()});
}

void Kernel::launch(const LaunchConfiguration& configuration, void** arguments) {
    constexpr int COOPERATIVE = 2, CLUSTER_SIZE = 4;
    for (unsigned index = 0; index < configuration.attribute_count; index++) {
        const auto& [kind, value] = configuration.attributes[index];
        if ((kind == COOPERATIVE && value[0]) || (kind == CLUSTER_SIZE && value[0] * value[1] * value[2] > 1))
            lacks("launches whose blocks run at the same time");
    }
    launch(configuration.grid, configuration.block, configuration.shared_bytes, arguments);
}

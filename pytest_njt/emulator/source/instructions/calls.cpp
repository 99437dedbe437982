// The calls that the parser doesn't inline: those to the functions that CUDA's driver provides.
#include <cstdio>
#include <cstring>

#include "instructions/decoder.h"
#include "machine/access.h"

namespace {

// One lane's view of a call. The instruction's list has the local address of each result and argument.
struct Caller {
    Warp& warp;
    const Instruction& instruction;
    unsigned lane;

    template <class T>
    T& at(Space space, uint64_t address, Access access = Access::read) const {
        return *reinterpret_cast<T*>(locate(warp, space, address, lane, sizeof(T), access));
    }

    template <class T>
    T& passed(size_t index, Access access = Access::read) const {
        return at<T>(Space::local, warp.row<uint32_t>(instruction.list[index])[lane], access);
    }

    std::string string_at(uint64_t address) const {
        std::string read;
        while (read.size() < 4096 && at<char>(Space::generic, address)) read += at<char>(Space::generic, address++);
        return read;
    }
};

void assert_fail(Warp& warp, const Instruction& instruction, Mask lanes) {
    Caller caller{warp, instruction, unsigned(std::countr_zero(lanes))};
    auto condition = caller.string_at(caller.passed<uint64_t>(0)), file = caller.string_at(caller.passed<uint64_t>(1));
    file.erase(0, file.rfind('/') + 1);
    throw Error(Status::assertion, text("device-side assert triggered in ", warp.block->kernel, ": ", file, ":",
                                        caller.passed<uint32_t>(2), ": ", condition));
}

// The arguments lie one after the other in memory, each at a multiple of its size.
void print_lane(const Caller& caller) {
    std::string format = caller.string_at(caller.passed<uint64_t>(1));
    uint64_t next = caller.passed<uint64_t>(2);
    int count = 0;
    auto take = [&]<class T>(T) {
        next = (next + sizeof(T) - 1) / sizeof(T) * sizeof(T) + sizeof(T);
        count++;
        return caller.at<T>(Space::generic, next - sizeof(T));
    };
    for (size_t at = 0; at < format.size(); at++) {
        size_t end = format[at] == '%' ? format.find_first_not_of("-+ #0123456789.hlz", at + 1) : format.npos;
        if (end == format.npos) {
            putchar(format[at]);
            continue;
        }
        std::string field = format.substr(at, end + 1 - at);
        if (format[end] == '%') putchar('%');
        else if (format[end] == 's' && field.find('l') == field.npos)
            printf(field.c_str(), caller.string_at(take(uint64_t())).c_str());
        else if (strchr("eEfFgGaA", format[end])) printf(field.c_str(), take(double()));
        else if (!strchr("cdiouxXp", format[end])) lacks("the format ", field, " of printf");
        else if (field.find_first_of("lzp") != field.npos) printf(field.c_str(), take(uint64_t()));
        else printf(field.c_str(), take(uint32_t()));
        at = end;
    }
    caller.passed<int32_t>(0, Access::write) = count;
}

void print(Warp& warp, const Instruction& instruction, Mask lanes) {
    for (unsigned lane : LanesOf{lanes}) print_lane({warp, instruction, lane});
    fflush(stdout);
}

template <Handler RUN, size_t PASSED>
void external(Decoder& d) {
    if (d.operand_count() != PASSED) d.lack();
    std::vector<Slot> slots;
    for (size_t index = 0; index < PASSED; index++) slots.push_back(d.source(d.operand(index).value, false));
    d.emit(RUN, {}).list = d.keep(std::move(slots));
}

const Definitions::Entry ENTRIES[] = {
    {"__assertfail", external<assert_fail, 5>},
    {"vprintf", external<print, 3>},
    {"call", [](Decoder&) { lacks("recursion that goes this deep"); }},
};
const Definitions CALLS(Definitions::any, ENTRIES);

}  // namespace

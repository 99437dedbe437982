// How the emulator fails: with one of CUDA's status codes, and a message that names the cause.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

// The numbers are those that CUDA's runtime and driver return.
enum class Status : int {
    ok = 0,
    invalid_value = 1,
    out_of_memory = 2,
    invalid_configuration = 9,
    invalid_function = 98,
    no_device = 100,
    invalid_device = 101,
    invalid_ptx = 218,
    file_not_found = 301,
    not_found = 500,
    illegal_address = 700,
    assertion = 710,
    misaligned = 716,
    launch_failure = 719,
    not_supported = 801,
};

struct Error : std::runtime_error {
    Status status;

    Error(Status status, const std::string& message) : std::runtime_error(message), status(status) {}

    // A gap is the emulator's shortcoming, and says nothing about the program that it runs.
    bool is_gap() const { return status == Status::not_supported || status == Status::invalid_ptx; }

    // A fault is a kernel's. As on a GPU, the process can't use the device after one.
    bool is_fault() const { return status >= Status::illegal_address && status <= Status::launch_failure; }
};

template <class... Parts>
std::string text(const Parts&... parts) {
    std::ostringstream stream;
    (stream << ... << parts);
    return stream.str();
}

template <class... Parts>
[[noreturn]] void lacks(const Parts&... what) {
    throw Error(Status::not_supported, text("the emulator lacks ", what...));
}

template <class... Parts>
[[noreturn]] void malformed(const Parts&... what) {
    throw Error(Status::invalid_ptx, text("the emulator can't read this device code: ", what...));
}

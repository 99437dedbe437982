#include "libraries/session.h"

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>
#include <set>

#include "incidents.h"
#include "machine/access.h"

namespace {

// These are never destroyed, since torch frees tensors while the process exits.
std::recursive_mutex& lock() {
    static auto& mutex = *new std::recursive_mutex;
    return mutex;
}

std::optional<Error>& fault() {
    static auto& error = *new std::optional<Error>;
    return error;
}

std::string& lasting_gap() {
    static auto& what = *new std::string;
    return what;
}

std::map<int, const char*>& messages() {
    static auto& by_status = *new std::map<int, const char*>{{0, "no error"}};
    return by_status;
}

thread_local Status thread_error = Status::ok;

int number_in(const char* variable, int otherwise) {
    const char* value = getenv(variable);
    return value ? atoi(value) : otherwise;
}

// As CUDA reads the variable: up to the first entry that is no device's index.
int count_visible(int devices) {
    const char* list = getenv("CUDA_VISIBLE_DEVICES");
    if (!list) return devices;
    int count = 0;
    for (char* end; count < devices; list = end + (*end == ','), count++)
        if (long index = strtol(list, &end, 10); end == list || index < 0 || index >= devices) break;
    return count;
}

int record(const Error& error) {
    static auto& kept = *new std::set<std::string>;  // callers may hold on to a message
    messages()[int(error.status)] = kept.insert(error.what()).first->c_str();
    if (error.is_gap()) note_gap(error.what());
    if (error.is_fault() && !fault()) fault() = error;
    return int(error.status);
}

}  // namespace

const Settings& settings() {
    static const Settings read = [] {
        int devices = number_in("PYTEST_NJT_EMULATED_DEVICES", 1);
        stray_reads_fault = number_in("PYTEST_NJT_STRAY_READS_FAULT", 0);
        return Settings{devices, count_visible(devices), number_in("PYTEST_NJT_EMULATED_CAPABILITY", 120),
                        number_in("PYTEST_NJT_EMULATED_CUDA", 12090)};
    }();
    return read;
}

int& current_device() {
    thread_local int device = 0;
    return device;
}

void check_device(int device) {
    if (!settings().visible_devices) throw Error(Status::no_device, "no CUDA-capable device is detected");
    if (device < 0 || device >= settings().visible_devices)
        throw Error(Status::invalid_device, "invalid device ordinal");
}

int guarded(const std::function<void()>& action) {
    std::lock_guard held(lock());
    try {
        action();
        return 0;
    } catch (const Error& error) {
        return record(error);
    } catch (const std::bad_alloc&) {
        return record(Error(Status::out_of_memory, "out of memory"));
    }
}

int runtime_call(const std::function<void()>& action) {
    int status = guarded(action);
    if (status) thread_error = Status(status);
    return status;
}

void lacks_from_now_on(const std::string& what) {
    lasting_gap() = what;
    lacks(what);
}

void check_usable() {
    if (!lasting_gap().empty()) lacks(lasting_gap());
    if (fault()) throw *fault();
    if (thread_error == Status::not_supported || thread_error == Status::invalid_ptx)
        throw Error(thread_error, message_of(int(thread_error)));
}

int last_error(bool clear) {
    std::lock_guard held(lock());
    Status status = fault() ? fault()->status : thread_error;
    if (clear) thread_error = Status::ok;
    return int(status);
}

void forget_errors() {
    fault().reset();
    lasting_gap().clear();
    thread_error = Status::ok;
}

const char* message_of(int status) {
    std::lock_guard held(lock());
    auto found = messages().find(status);
    return found == messages().end() ? "unrecognized error code" : found->second;
}

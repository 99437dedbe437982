// The stand-in for CUDA's runtime: devices, errors, streams and events. All work is done when it is asked for, so
// there is never anything to wait for.
#include <chrono>

#include "libraries/device.h"

namespace {

using Clock = std::chrono::steady_clock;

struct Stream {
    int priority;
};

int usable() { return runtime_call(check_usable); }

int record(Clock::time_point* event) {
    *event = Clock::now();
    return 0;
}

}  // namespace

EXPORT int cudaGetLastError() { return last_error(true); }
EXPORT int cudaPeekAtLastError() { return last_error(false); }
EXPORT const char* cudaGetErrorString(int status) { return message_of(status); }
EXPORT const char* cudaGetErrorName(Status status) {
    switch (status) {
        case Status::ok: return "cudaSuccess";
        case Status::invalid_value: return "cudaErrorInvalidValue";
        case Status::out_of_memory: return "cudaErrorMemoryAllocation";
        case Status::invalid_configuration: return "cudaErrorInvalidConfiguration";
        case Status::invalid_function: return "cudaErrorInvalidDeviceFunction";
        case Status::no_device: return "cudaErrorNoDevice";
        case Status::invalid_device: return "cudaErrorInvalidDevice";
        case Status::invalid_ptx: return "cudaErrorInvalidPtx";
        case Status::file_not_found: return "cudaErrorFileNotFound";
        case Status::not_found: return "cudaErrorSymbolNotFound";
        case Status::illegal_address: return "cudaErrorIllegalAddress";
        case Status::assertion: return "cudaErrorAssert";
        case Status::misaligned: return "cudaErrorMisalignedAddress";
        case Status::launch_failure: return "cudaErrorLaunchFailure";
        case Status::not_supported: return "cudaErrorNotSupported";
    }
    return "unrecognized error code";
}
EXPORT int cudaDriverGetVersion(int* version) { return *version = settings().cuda_version, 0; }
EXPORT int cudaRuntimeGetVersion(int* version) { return *version = settings().cuda_version, 0; }

EXPORT int cudaGetDeviceCount(int* count) {
    *count = settings().visible_devices;
    return runtime_call([] { check_device(0); });
}
EXPORT int cudaGetDevice(int* device) { return *device = current_device(), 0; }
EXPORT int cudaSetDevice(int device) {
    return runtime_call([&] {
        check_device(device);
        current_device() = device;
    });
}
EXPORT int cudaGetDeviceProperties_v2(char* properties, int device) {
    return runtime_call([&] { describe_device(properties, device, false); });
}
EXPORT int cudaGetDeviceProperties(char* properties, int device) {
    return runtime_call([&] { describe_device(properties, device, true); });
}
EXPORT int cudaDeviceGetAttribute(int* value, int attribute, int device) {
    return runtime_call([&] { *value = device_attribute(attribute, device); });
}
// With no peer access, a kernel that touches another device's memory faults.
EXPORT int cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, 0; }
EXPORT int cudaDeviceSynchronize() { return usable(); }
EXPORT int cudaDeviceReset() { return guarded(forget_errors); }

EXPORT int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return *least = 0, *greatest = -5, 0; }
EXPORT int cudaStreamCreateWithPriority(Stream** stream, unsigned, int priority) {
    return *stream = new Stream{priority}, 0;
}
EXPORT int cudaStreamCreateWithFlags(Stream** stream, unsigned) { return *stream = new Stream{0}, 0; }
EXPORT int cudaStreamCreate(Stream** stream) { return *stream = new Stream{0}, 0; }
EXPORT int cudaStreamDestroy(Stream* stream) { return delete stream, 0; }
// The handles 0, 1 and 2 are the default streams.
EXPORT int cudaStreamGetPriority(Stream* stream, int* priority) {
    return *priority = uintptr_t(stream) > 2 ? stream->priority : 0, 0;
}
EXPORT int cudaStreamSynchronize(Stream*) { return usable(); }
EXPORT int cudaStreamQuery(Stream*) { return usable(); }
EXPORT int cudaStreamWaitEvent(Stream*, void*, unsigned) { return 0; }
EXPORT int cudaStreamBeginCapture(Stream*, int) {
    return runtime_call([] {
        lacks("stream capture, which torch.cuda.graph needs, and so do torch.compile's modes \"reduce-overhead\" and "
              "\"max-autotune\": compile in the default mode");
    });
}
EXPORT int cudaStreamIsCapturing(Stream*, int* status) { return *status = 0, 0; }
EXPORT int cudaStreamGetCaptureInfo_v2(Stream*, int* status) { return *status = 0, 0; }
EXPORT int cudaStreamGetCaptureInfo(Stream*, int* status) { return *status = 0, 0; }
EXPORT int cudaThreadExchangeStreamCaptureMode(int*) { return 0; }
EXPORT int cudaLaunchHostFunc(Stream*, void (*function)(void*), void* data) { return function(data), 0; }
EXPORT int cudaStreamAddCallback(Stream* stream, void (*callback)(Stream*, int, void*), void* data, unsigned) {
    return callback(stream, last_error(false), data), 0;
}

EXPORT int cudaEventCreateWithFlags(Clock::time_point** event, unsigned) { return *event = new Clock::time_point, 0; }
EXPORT int cudaEventCreate(Clock::time_point** event) { return *event = new Clock::time_point, 0; }
EXPORT int cudaEventDestroy(Clock::time_point* event) { return delete event, 0; }
EXPORT int cudaEventRecord(Clock::time_point* event, Stream*) { return record(event); }
EXPORT int cudaEventRecordWithFlags(Clock::time_point* event, Stream*, unsigned) { return record(event); }
EXPORT int cudaEventQuery(void*) { return 0; }
EXPORT int cudaEventSynchronize(void*) { return usable(); }
EXPORT int cudaEventElapsedTime(float* milliseconds, Clock::time_point* start, Clock::time_point* end) {
    return *milliseconds = std::chrono::duration<float, std::milli>(*end - *start).count(), 0;
}

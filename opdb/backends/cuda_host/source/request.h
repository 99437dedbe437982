// The door from Python: one call, as addresses and numbers. calls.py has the same structs.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>

#include <csetjmp>
#include <string_view>
#include <vector>

namespace host {

struct Number {
  int64_t kind;  // 0 to 3: bool, integer, real, complex
  int64_t integer;
  double real, imaginary;

  c10::Scalar scalar() const {
    if (kind == 0) return integer != 0;
    if (kind == 1) return integer;
    if (kind == 2) return real;
    return c10::complex<double>(real, imaginary);
  }
};

struct Request {
  const char* op;
  const char* overload;
  const char* dtype;
  int64_t lists, tensors, numbers;
  void** addresses;  // list after list; results and step counts are lists too
  const int64_t* sizes;
  const Number* values;
  void* pointers[3];  // to single elements, or null: a scalar tensor; or lr, grad_scale and found_inf
};

struct Call {
  std::string_view op, overload, dtype;
  std::vector<std::vector<at::Tensor>> lists;
  std::vector<c10::Scalar> scalars;
  void* const* pointers;
};

// The launcher asks a tensor for its address and its size only, so the dtype is nominal.
inline Call unpack(const Request& request) {
  Call call{request.op, request.overload, request.dtype, {}, {}, request.pointers};
  call.lists.resize(request.lists);
  for (int64_t i = 0; i < request.lists * request.tensors; ++i) {
    call.lists[i / request.tensors].push_back(at::from_blob(request.addresses[i], {request.sizes[i]}, at::kByte));
  }
  for (int64_t i = 0; i < request.numbers; ++i) call.scalars.push_back(request.values[i].scalar());
  return call;
}

void dispatch(Call& call);  // each source file has its own

[[noreturn]] inline void not_built(const Call& call) {
  throw std::runtime_error(std::string(call.op) + " " + std::string(call.overload) + " is not in these headers");
}

inline std::string failure;
inline std::jmp_buf way_out;

struct Place {
  const char* file;
  uint32_t line, column;
};

}  // namespace host

// Called by the code that -fsanitize=bounds adds. It ends the call before the write, so no memory is corrupted.
extern "C" void __ubsan_handle_out_of_bounds_abort(void* place, void* index) {
  const auto& [path, line, column] = *static_cast<host::Place*>(place);
  {
    std::string file(path);
    host::failure = file.substr(file.rfind('/') + 1) + ":" + std::to_string(line) + ": index " +
        std::to_string(reinterpret_cast<intptr_t>(index)) + " is outside its array";
  }
  std::longjmp(host::way_out, 1);  // the compiler takes it for granted that this function doesn't throw
}

// Returns what went wrong, or null.
extern "C" __attribute__((visibility("default"))) const char* run(const host::Request* request) {
  host::Call call = host::unpack(*request);
  if (setjmp(host::way_out) != 0) return host::failure.c_str();
  try {
    host::dispatch(call);
    return nullptr;
  } catch (const c10::Error& error) {
    host::failure = error.what_without_backtrace();
  } catch (const std::exception& error) {
    host::failure = error.what();
  }
  return host::failure.c_str();
}

// Joins each foreach overload to its functor in PyTorch's headers. A functional call has its results as a last list.
#include <ATen/native/Lerp.h>
#include <ATen/native/cuda/ForeachFunctors.cuh>
#include <ATen/native/cuda/ForeachMinMaxFunctors.cuh>

#include "request.h"

using namespace at::native;
using host::Call;

namespace {

template <typename T>
constexpr bool is_inexact = !std::is_integral_v<T>;

template <typename Math>
using Binary = Math (*)(Math, Math);

template <template <typename> class Op, typename Math>
Math applied(Math a, Math b) {
  return Op<Math>()(a, b);
}

// As a pointer, so that each functor is compiled once for all ops.
template <typename Math>
Binary<Math> binary_op(const Call& call) {
  if (call.op == "add") return applied<std::plus, Math>;
  if (call.op == "sub") return applied<std::minus, Math>;
  if (call.op == "mul") return applied<std::multiplies, Math>;
  if constexpr (is_inexact<Math>) {
    if (call.op == "div") return applied<std::divides, Math>;
    if (call.op == "pow" && call.overload == "ScalarAndTensor") return applied<reverse_power_functor, Math>;
    if (call.op == "pow") return applied<power_functor, Math>;
  }
  if constexpr (std::is_floating_point_v<Math>) {
    if (call.op == "maximum" || call.op == "clamp_min") return applied<at::native::maximum, Math>;
    if (call.op == "minimum" || call.op == "clamp_max") return applied<at::native::minimum, Math>;
  }
  host::not_built(call);
}

template <typename T, bool functional>
struct Kernels {
  using Math = at::opmath_type<T>;
  Call& call;

  Math scalar() const { return call.scalars.at(0).template to<Math>(); }

  template <template <typename, int, int, int> class Functor, int inputs, typename... Arguments>
  void launch(Arguments... arguments) {
    constexpr int depth = inputs + functional;
    multi_tensor_apply<depth>(call.lists, Functor<T, depth, inputs, functional * inputs>(), arguments...);
  }

  template <template <typename, int, int, int> class Functor, int inputs, typename Op>
  void launch_with_scalars(Op op) {
    constexpr int depth = inputs + functional;
    multi_tensor_apply<depth, Math>(call.lists, call.scalars, Functor<T, depth, inputs, functional * inputs>(), op);
  }

  void binary() {
    const Binary<Math> op = binary_op<Math>(call);
    if (call.overload == "List") return launch<BinaryOpListAlphaFunctor, 2>(op, scalar());
    if (call.overload == "ScalarList") return launch_with_scalars<BinaryOpScalarListFunctor, 1>(op);
    if (call.overload != "Tensor") return launch<BinaryOpScalarFunctor, 1>(op, scalar());
    launch<BinaryOpScalarTensorFunctor, 1>(op, static_cast<T*>(call.pointers[0]), scalar());
  }

  template <typename Op>
  void pointwise(Op op) {
    if (call.overload == "Scalar") return launch<PointwiseOpScalarFunctor, 3>(op, scalar());
#ifdef HAS_PointwiseOpScalar0dTensorFunctor
    if (call.overload == "ZeroDim") return launch<PointwiseOpScalar0dTensorFunctor, 3>(op, scalar());
#endif
    launch_with_scalars<PointwiseOpScalarListFunctor, 3>(op);
  }

  void interpolate() {
    const auto op = [](Math start, Math end, Math weight) { return at::native::lerp(start, end, weight); };
    if (call.overload == "List") return launch<TernaryOpListFunctor, 3>(op);
    if (call.overload == "Scalar") return launch<TernaryOpScalarFunctor, 2>(op, scalar());
    launch_with_scalars<TernaryOpScalarListFunctor, 2>(op);
  }

  void run() {
    // The source of a copy comes first, and its target stands where results do.
    Math (*unary)(Math) = nullptr;
    if (call.op == "copy") unary = [](Math x) { return x; };
    if (call.op == "neg") unary = [](Math x) { return std::negate<Math>()(x); };
    if (unary) return launch<UnaryOpFunctor, 1>(unary);
    if constexpr (!functional) {
      if (call.op == "zero") return launch<ZeroFunctor, 1>();
    }
    if constexpr (is_inexact<Math>) {
      if (call.op == "addcmul") return pointwise(std::multiplies<Math>());
      if (call.op == "addcdiv") return pointwise(std::divides<Math>());
      if (call.op == "lerp") return interpolate();
    }
    binary();
  }
};

template <typename T>
void run_if(std::string_view dtype, Call& call) {
  if (call.dtype != dtype) return;
  if (call.op.ends_with("_")) {
    call.op.remove_suffix(1);
    return Kernels<T, false>{call}.run();
  }
  Kernels<T, true>{call}.run();
}

}  // namespace

void host::dispatch(Call& call) {
#if defined(UNIT_integers)
  run_if<bool>("bool", call);
  run_if<uint8_t>("uint8", call);
  run_if<int8_t>("int8", call);
  run_if<int16_t>("int16", call);
  run_if<int32_t>("int32", call);
  run_if<int64_t>("int64", call);
#elif defined(UNIT_floats)
  run_if<c10::Half>("float16", call);
  run_if<c10::BFloat16>("bfloat16", call);
  run_if<float>("float32", call);
  run_if<double>("float64", call);
#else
  run_if<c10::complex<float>>("complex64", call);
  run_if<c10::complex<double>>("complex128", call);
#endif
}

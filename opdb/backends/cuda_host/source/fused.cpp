// Joins the fused optimizers to their functors in PyTorch's headers, which can't both be in one build.
#ifdef UNIT_adagrad
#include <ATen/native/cuda/fused_adagrad_utils.cuh>
#else
#include <ATen/native/cuda/fused_adam_utils.cuh>
#endif

#include "request.h"

using namespace at::native;
using host::Call;

namespace {

// The last list holds the step counts. The numbers are `maximize`, and then those of the functor, in its order.
template <int depth, typename Functor, size_t... rates>
void step(Call& call, Functor functor, std::index_sequence<rates...>) {
  const std::vector<at::Tensor> steps = call.lists.back();
  call.lists.pop_back();
  const auto element = [&](int index) { return static_cast<const float*>(call.pointers[index]); };
  multi_tensor_apply_for_fused_optimizer<depth>(
      call.lists, steps, functor, element(0), call.scalars.at(rates + 1).toDouble()..., call.scalars.at(0).toBool(),
      element(1), element(2));
}

#ifdef UNIT_adagrad

template <typename T>
void run_in(Call& call) {
  step<3>(call, FusedAdagradMathFunctor<T>(), std::make_index_sequence<4>());
}

#else

template <typename T, ADAM_MODE mode, bool amsgrad>
void adam(Call& call) {
  constexpr int depth = 4 + amsgrad;
  constexpr auto rates = std::make_index_sequence<5>();
  if (call.overload != "bfloat16-state") return step<depth>(call, FusedAdamMathFunctor<T, depth, mode, amsgrad>(), rates);
#ifdef HAS_FusedAdamMathFunctorMP
  if constexpr (std::is_same_v<T, float>) {
    using State = c10::BFloat16;
    return step<depth>(call, FusedAdamMathFunctorMP<T, T, T, State, State, State, depth, mode, amsgrad>(), rates);
  }
#endif
  host::not_built(call);
}

template <typename T>
void run_in(Call& call) {
  const bool amsgrad = call.lists.size() == 6;
  if (call.op == "adamw_") return amsgrad ? adam<T, ADAM_MODE::ADAMW, true>(call) : adam<T, ADAM_MODE::ADAMW, false>(call);
  amsgrad ? adam<T, ADAM_MODE::ORIGINAL, true>(call) : adam<T, ADAM_MODE::ORIGINAL, false>(call);
}

#endif

}  // namespace

void host::dispatch(Call& call) {
  if (call.dtype == "float16") run_in<c10::Half>(call);
  if (call.dtype == "bfloat16") run_in<c10::BFloat16>(call);
  if (call.dtype == "float32") run_in<float>(call);
  if (call.dtype == "float64") run_in<double>(call);
}

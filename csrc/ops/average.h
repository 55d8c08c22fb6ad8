// leadnet::weighted_average and its backward.
#pragma once

#include "ops/tensors.h"

namespace leadnet::ops {

inline AverageArgs parse_average(const Call& call, const Tensor& similarity, const Tensor& values,
                                 const Optional& bias, const Optional& temperature,
                                 double fixed_temperature) {
  AverageArgs a{};
  a.B = call.batch();
  a.Q = extent("similarity", similarity, 3);
  a.N = extent("similarity", similarity, 2);
  a.C = extent("similarity", similarity, 1);
  a.V = extent("values", values, 1);
  a.in = {call.exact("similarity", similarity, {a.B, a.Q, a.N, a.C}),
          call.exact("values", values, {a.B, kAbsent, a.N, a.V}),
          call.broadcast("bias", bias, {a.B, a.Q, a.N, a.C}),
          call.broadcast("temperature", temperature, {})};
  a.fixed_temperature = fixed_temperature;
  a.accumulator = accumulator_of({&a.in.similarity, &a.in.values, &a.in.bias});
  return a;
}

template <class Backend>
Tensor weighted_average(Tensor similarity, Tensor values, Optional bias, Optional temperature,
                        double fixed_temperature) {
  const Call call(similarity, 3);
  AverageArgs a = parse_average(call, similarity, values, bias, temperature, fixed_temperature);
  Tensor out = call.empty({a.B, a.Q, a.C, a.V}, scalar_type(a.accumulator));
  a.out = call.exact("out", out, {a.B, a.Q, a.C, a.V});
  if (a.out) Backend(similarity).average_forward(a);
  return out;
}

template <class Backend>
std::vector<Tensor> weighted_average_backward(Tensor grad, int64_t needs, Tensor similarity,
                                              Tensor values, Optional bias, Optional temperature,
                                              double fixed_temperature) {
  const Call call(similarity, 3);
  AverageArgs a = parse_average(call, similarity, values, bias, temperature, fixed_temperature);
  a.out = call.exact("grad", grad, {a.B, a.Q, a.C, a.V});
  std::vector<Tensor> grads;
  a.grad = {call.gradient(grads, needs & 1, similarity, {a.B, a.Q, a.N, a.C}),
            call.gradient(grads, needs & 2, values, {a.B, kAbsent, a.N, a.V}),
            call.gradient(grads, needs & 4, bias, {a.B, a.Q, a.N, a.C}),
            call.gradient(grads, needs & 8, temperature, {})};
  Backend(similarity).average_backward(a);
  return grads;
}

}  // namespace leadnet::ops

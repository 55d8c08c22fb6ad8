// leadnet::leave_one_out and its backward.
#pragma once

#include "ops/tensors.h"

namespace leadnet::ops {

inline LeftOutArgs parse_left_out(const Call& call, const Tensor& similarity, const Tensor& support,
                                  const Tensor& prototypes, const Optional& temperature,
                                  const Tensor& count, const Tensor& labels, const Optional& mask,
                                  int64_t metric, double fixed_temperature) {
  LeftOutArgs a{};
  a.B = call.batch();
  a.M = extent("similarity", similarity, 3);
  a.N = extent("similarity", similarity, 2);
  a.C = extent("similarity", similarity, 1);
  a.E = extent("support", support, 1);
  a.similarity = call.exact("similarity", similarity, {a.B, a.M, a.N, a.C});
  a.support = call.exact("support", support, {a.B, a.M, a.C, a.E});
  a.prototypes = call.exact("prototypes", prototypes, {a.B, a.N, a.C, a.E});
  a.temperature = call.broadcast("temperature", temperature, {});
  a.count = call.row_labels(count, std::nullopt, a.N);
  a.rows = call.row_labels(labels, mask, a.M);
  a.metric = enumerator("metric", metric, Metric::sqeuclidean);
  a.fixed_temperature = fixed_temperature;
  a.accumulator = accumulator_of({&a.similarity, &a.support, &a.prototypes});
  require(a.prototypes.dtype == a.accumulator, "prototypes", "must have the accumulator's dtype");
  return a;
}

template <class Backend>
Tensor leave_one_out(Tensor similarity, Tensor support, Tensor prototypes, Optional temperature,
                     Tensor count, Tensor labels, Optional mask, int64_t metric,
                     double fixed_temperature) {
  const Call call(similarity, 3);
  LeftOutArgs a = parse_left_out(call, similarity, support, prototypes, temperature, count, labels,
                                 mask, metric, fixed_temperature);
  Tensor out = call.empty({a.B, a.M, a.C}, scalar_type(a.accumulator));
  a.out = call.exact("out", out, {a.B, a.M, a.C});
  Backend(similarity).left_out_forward(a);
  return out;
}

template <class Backend>
std::vector<Tensor> leave_one_out_backward(Tensor grad, int64_t needs, Tensor similarity,
                                           Tensor support, Tensor prototypes, Optional temperature,
                                           Tensor count, Tensor labels, Optional mask,
                                           int64_t metric, double fixed_temperature) {
  const Call call(similarity, 3);
  LeftOutArgs a = parse_left_out(call, similarity, support, prototypes, temperature, count, labels,
                                 mask, metric, fixed_temperature);
  a.out = call.exact("grad", grad, {a.B, a.M, a.C});
  std::vector<Tensor> grads;
  a.grad_similarity = call.gradient(grads, needs & 1, similarity, {a.B, a.M, a.N, a.C});
  a.grad_support = call.gradient(grads, needs & 2, support, {a.B, a.M, a.C, a.E});
  const View grad_prototypes = call.gradient(grads, needs & 4, prototypes, {a.B, a.N, a.C, a.E});
  a.grad_temperature = call.gradient(grads, needs & 8, temperature, {});
  Backend backend(similarity);
  if (!grad_prototypes) {
    backend.left_out_backward(a);
    return grads;
  }

  // Each row's share in its prototype's gradient, and then their sums by class.
  const int64_t width = a.C * a.E;
  const Tensor shares = call.empty({a.B, a.M, width}, scalar_type(a.accumulator));
  const Tensor members = call.flat(a.B * a.N, ScalarType::Long);
  PrototypeArgs sums{};
  sums.B = a.B, sums.M = a.M, sums.N = a.N, sums.D = width;
  sums.accumulator = a.accumulator, sums.rows = a.rows, sums.totals = true;
  sums.support = call.exact("shares", shares, {a.B, a.M, width});
  sums.mean = {grad_prototypes.data, a.accumulator, {a.B, a.N, width, 1}, {a.N * width, width, 1}};
  sums.count = static_cast<int64_t*>(members.data_ptr());
  a.shares = sums.support.data;
  backend.left_out_backward(a);
  backend.prototypes_forward(sums);
  return grads;
}

}  // namespace leadnet::ops

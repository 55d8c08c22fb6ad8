// leadnet::prototypes and its backward.
#pragma once

#include "ops/tensors.h"

namespace leadnet::ops {

inline PrototypeArgs parse_prototypes(const Call& call, const Tensor& support, const Tensor& labels,
                                      const Optional& mask, int64_t n_way) {
  require(n_way >= 0, "n_way", "must not be negative");
  PrototypeArgs a{};
  a.B = call.batch();
  a.M = extent("support", support, 2);
  a.N = n_way;
  a.D = extent("support", support, 1);
  a.support = call.exact("support", support, {a.B, a.M, a.D});
  a.rows = call.row_labels(labels, mask, a.M);
  a.accumulator = accumulator_of({&a.support});
  return a;
}

template <class Backend>
std::tuple<Tensor, Tensor> prototypes(Tensor support, Tensor labels, Optional mask, int64_t n_way) {
  const Call call(support, 2);
  PrototypeArgs a = parse_prototypes(call, support, labels, mask, n_way);
  Tensor mean = call.empty({a.B, a.N, a.D}, scalar_type(a.accumulator));
  Tensor count = call.empty({a.B, a.N}, ScalarType::Long);
  a.mean = call.exact("mean", mean, {a.B, a.N, a.D});
  a.count = static_cast<int64_t*>(count.data_ptr());
  Backend(support).prototypes_forward(a);
  return {mean, count};
}

template <class Backend>
std::vector<Tensor> prototypes_backward(Tensor grad, int64_t needs, Tensor count, Tensor support,
                                        Tensor labels, Optional mask, int64_t n_way) {
  const Call call(support, 2);
  PrototypeArgs a = parse_prototypes(call, support, labels, mask, n_way);
  a.mean = call.exact("grad", grad, {a.B, a.N, a.D});
  a.count = call.dense<int64_t>("count", count, ScalarType::Long, a.B * a.N);
  std::vector<Tensor> grads;
  a.grad_support = call.gradient(grads, needs & 1, support, {a.B, a.M, a.D});
  if (a.grad_support) Backend(support).prototypes_backward(a);
  return grads;
}

}  // namespace leadnet::ops

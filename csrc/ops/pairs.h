// leadnet::pair_pool and pair_gate, and their backwards.
#pragma once

#include "ops/tensors.h"

namespace leadnet::ops {

inline PairArgs parse_sides(const Call& call, const Tensor& query, const Tensor& key) {
  PairArgs a{};
  a.B = call.batch();
  a.Q = extent("query", query, 2);
  a.N = extent("key", key, 2);
  a.H = extent("query", query, 1);
  a.query = call.exact("query", query, {a.B, a.Q, a.H});
  a.key = call.exact("key", key, {a.B, a.N, a.H});
  return a;
}

inline PairArgs parse_pair_pool(const Call& call, const Tensor& query, const Tensor& support,
                                const Tensor& query_labels, const Tensor& support_labels,
                                const Optional& mask) {
  PairArgs a = parse_sides(call, query, support);
  a.query_labels = call.row_labels(query_labels, std::nullopt, a.Q);
  a.key_labels = call.row_labels(support_labels, mask, a.N);
  a.accumulator = accumulator_of({&a.query, &a.key});
  return a;
}

inline PairArgs parse_gate(const Call& call, const Tensor& query, const Tensor& key,
                           const Tensor& weight, const Optional& bias) {
  PairArgs a = parse_sides(call, query, key);
  a.gated = true;
  a.weight = call.exact("weight", weight, {kAbsent, kAbsent, a.H});
  a.bias = call.broadcast("bias", bias, {});
  a.accumulator = accumulator_of({&a.query, &a.key, &a.weight});
  return a;
}

inline std::vector<Tensor> side_gradients(const Call& call, PairArgs& a, int64_t needs,
                                          const Tensor& query, const Tensor& key) {
  std::vector<Tensor> grads;
  a.grad_query = call.gradient(grads, needs & 1, query, {a.B, a.Q, a.H});
  a.grad_key = call.gradient(grads, needs & 2, key, {a.B, a.N, a.H});
  return grads;
}

template <class Backend>
std::tuple<Tensor, Tensor> pair_pool(Tensor query, Tensor support, Tensor query_labels,
                                     Tensor support_labels, Optional mask) {
  const Call call(query, 2);
  PairArgs a = parse_pair_pool(call, query, support, query_labels, support_labels, mask);
  Tensor pooled = call.empty({a.B, a.Q, a.H}, scalar_type(a.accumulator));
  Tensor count = call.empty({a.B, a.Q}, ScalarType::Long);
  a.out = call.exact("pooled", pooled, {a.B, a.Q, a.H});
  a.count = static_cast<int64_t*>(count.data_ptr());
  Backend(query).pairs_forward(a);
  return {pooled, count};
}

template <class Backend>
std::vector<Tensor> pair_pool_backward(Tensor grad, int64_t needs, Tensor /*count*/, Tensor query,
                                       Tensor support, Tensor query_labels, Tensor support_labels,
                                       Optional mask) {
  const Call call(query, 2);
  PairArgs a = parse_pair_pool(call, query, support, query_labels, support_labels, mask);
  a.out = call.exact("grad", grad, {a.B, a.Q, a.H});
  std::vector<Tensor> grads = side_gradients(call, a, needs, query, support);
  Backend(query).pairs_backward(a);
  return grads;
}

template <class Backend>
std::tuple<Tensor, Tensor> pair_gate(Tensor query, Tensor key, Tensor weight, Optional bias) {
  const Call call(query, 2);
  PairArgs a = parse_gate(call, query, key, weight, bias);
  Tensor gate = call.empty({a.B, a.Q, a.N}, scalar_type(a.accumulator));
  Tensor slope = call.empty({a.B, a.Q, a.N}, scalar_type(a.accumulator));
  a.out = call.exact("gate", gate, {a.B, a.Q, a.N});
  a.slope = slope.data_ptr();
  Backend(query).pairs_forward(a);
  return {gate, slope};
}

template <class Backend>
std::vector<Tensor> pair_gate_backward(Tensor grad, int64_t needs, Tensor slope, Tensor query,
                                       Tensor key, Tensor weight, Optional bias) {
  const Call call(query, 2);
  PairArgs a = parse_gate(call, query, key, weight, bias);
  a.out = call.exact("grad", grad, {a.B, a.Q, a.N});
  a.slope = call.dense("slope", slope, scalar_type(a.accumulator), a.B * a.Q * a.N);
  std::vector<Tensor> grads = side_gradients(call, a, needs, query, key);
  a.grad_weight = call.gradient(grads, needs & 4, weight, {kAbsent, kAbsent, a.H});
  a.grad_bias = call.gradient(grads, needs & 8, bias, {});
  Backend(query).pairs_backward(a);
  return grads;
}

}  // namespace leadnet::ops

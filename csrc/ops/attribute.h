// leadnet::attribute and its backward.
#pragma once

#include "ops/tensors.h"

namespace leadnet::ops {

// The inputs that both directions take, in the order of the schema.
struct AttributeInputs {
  const Tensor &query, &key;
  const Optional &scale, &shift, &kappa_query, &kappa_key, &bias, &tau, &log_context, &temperature,
      &seed;
  bool mapped;
  int64_t metric, fusion;
  double fixed_temperature, dropout_p;

  // Calls view(name, tensor, shape) on each differentiable tensor, in order.
  template <class F>
  AttributeTensors each(const AttributeArgs& a, F view) const {
    const int64_t spaces = mapped ? a.C : kAbsent, no = kAbsent;
    return {view("query", query, {a.B, a.Q, spaces, a.D}),
            view("key", key, {a.B, a.N, spaces, a.D}),
            view("scale", scale, {no, no, a.C, a.D}),
            view("shift", shift, {no, no, a.C, a.D}),
            view("kappa_query", kappa_query, {a.B, a.Q, no, a.C}),
            view("kappa_key", kappa_key, {a.B, no, a.N, a.C}),
            view("bias", bias, {a.B, a.Q, a.N, a.C}),
            view("tau", tau, {a.B, a.Q, a.N, no}),
            view("log_context", log_context, {a.B, a.Q, a.N, a.C}),
            view("temperature", temperature, {})};
  }

  AttributeArgs parse(const Call& call) const {
    AttributeArgs a{};
    a.B = call.batch();
    a.Q = extent("query", query, 2 + mapped);
    a.N = extent("key", key, 2 + mapped);
    a.D = extent("query", query, 1);
    const Optional& map = scale ? scale : shift;
    a.C = mapped ? extent("query", query, 2) : map ? extent("scale", *map, 2) : 1;
    require(!(mapped && scale), "scale", "cannot be applied to mapped rows");
    a.metric = enumerator("metric", metric, Metric::sqeuclidean);
    a.fusion = enumerator("fusion", fusion, Fusion::none);
    a.fixed_temperature = fixed_temperature;
    if (seed) {
      require(dropout_p >= 0 && dropout_p < 1, "dropout_p", "must be in [0, 1)");
      a.dropout = {call.dense<int64_t>("seed", *seed, ScalarType::Long, 1),
                   uint32_t(dropout_p * 0x1p32), 1 / (1 - dropout_p)};
    }
    a.in = each(a, [&](const char* name, const Optional& t, Sizes shape) {
      const bool broadcasts = &t == &bias || &t == &log_context;
      return t && !broadcasts ? call.exact(name, *t, shape) : call.broadcast(name, t, shape);
    });
    const AttributeTensors& in = a.in;
    a.accumulator = accumulator_of({&in.query, &in.key, &in.scale, &in.shift, &in.kappa_query,
                                    &in.kappa_key, &in.bias, &in.tau, &in.log_context});
    return a;
  }
};

inline int64_t output_spaces(const AttributeArgs& a) {
  return a.fusion == Fusion::none ? a.C : kAbsent;
}

template <class Backend>
std::tuple<Tensor, Tensor> attribute(Tensor query, Tensor key, Optional scale, Optional shift,
                                     Optional kappa_query, Optional kappa_key, Optional bias,
                                     Optional tau, Optional log_context, Optional temperature,
                                     Optional seed, bool mapped, int64_t metric, int64_t fusion,
                                     double fixed_temperature, double dropout_p, bool save) {
  const AttributeInputs inputs{
      query,       key,  scale,  shift,  kappa_query, kappa_key,         bias,     tau, log_context,
      temperature, seed, mapped, metric, fusion,      fixed_temperature, dropout_p};
  const Call call(query, 2 + mapped);
  AttributeArgs a = inputs.parse(call);
  const Sizes shape = {a.B, a.Q, a.N, output_spaces(a)};
  Tensor out = call.empty(shape, scalar_type(a.accumulator));
  Tensor saved = call.flat(save ? a.saved_size() : 0, scalar_type(a.accumulator));
  a.out = call.exact("out", out, shape);
  a.saved = save ? saved.data_ptr() : nullptr;
  Backend(query).attribute_forward(a);
  return {out, saved};
}

template <class Backend>
std::vector<Tensor> attribute_backward(Tensor grad, int64_t needs, Tensor saved, Tensor query,
                                       Tensor key, Optional scale, Optional shift,
                                       Optional kappa_query, Optional kappa_key, Optional bias,
                                       Optional tau, Optional log_context, Optional temperature,
                                       Optional seed, bool mapped, int64_t metric, int64_t fusion,
                                       double fixed_temperature, double dropout_p, bool /*save*/) {
  const AttributeInputs inputs{
      query,       key,  scale,  shift,  kappa_query, kappa_key,         bias,     tau, log_context,
      temperature, seed, mapped, metric, fusion,      fixed_temperature, dropout_p};
  const Call call(query, 2 + mapped);
  AttributeArgs a = inputs.parse(call);
  a.out = call.exact("grad", grad, {a.B, a.Q, a.N, output_spaces(a)});
  a.saved = call.dense("saved", saved, scalar_type(a.accumulator), a.saved_size());
  std::vector<Tensor> grads;
  int position = 0;
  a.grad = inputs.each(a, [&](const char*, const Optional& t, Sizes shape) {
    return call.gradient(grads, needs >> position++ & 1, t, shape);
  });
  Backend(query).attribute_backward(a);
  return grads;
}

}  // namespace leadnet::ops

// Runs the steps of math/fusion.h on a sheet, with a query in each lane.
#pragma once

#include "cpu/operands.h"

namespace leadnet::cpu {
namespace {

template <class T>
class FusionStage {
  using V = Vec<T>;

 public:
  FusionStage(const AttributeArgs& a, const Operands<T>& operands)
      : a_(a), in_(operands), keys_(a.N), summed_shares_(a.C) {}

  void forward(int64_t b, Range queries, const Sheet<T>& sheet) {
    each_vector(b, queries, [&](auto fusion, Lanes at) {
      this->template forward<Fusion(decltype(fusion)::value)>(at, sheet);
    });
  }

  // Writes the similarities' gradients to `grad`, and adds the operands' to the sums of `part`.
  void backward(int64_t b, Range queries, const Sheet<T>& saved, const Operand<T>& grad_out,
                const Sheet<T>& grad, const OperandGradients& sums, int64_t part) {
    const Sinks sinks{sums.kappa_query.of(part), sums.kappa_key.of(part),
                      sums.bias.of(part),        sums.tau.of(part),
                      sums.log_context.of(part), sums.temperature.of(part)};
    each_vector(b, queries, [&](auto fusion, Lanes at) {
      this->template backward<Fusion(decltype(fusion)::value)>(at, saved, grad_out, grad, sinks);
    });
  }

 private:
  struct Sinks {
    OperandGradient::Sink kappa_query, kappa_key, bias, tau, log_context, temperature;
  };
  struct Key {
    LogSumExp<V> logit;
    V gate, gate_gradient, scaled_gradient;
  };

  template <class F>
  void each_vector(int64_t b, Range queries, F f) {
    with_constant<0, int(Fusion::none)>(int(a_.fusion), [&](auto fusion) {
      for (int64_t q = queries.begin; q < queries.end; q += kLanes<T>) {
        f(fusion, Lanes{b, q, lanes_left<T>(q, queries.end)});
      }
    });
  }

  template <Fusion F>
  void start(Lanes at) {
    const auto tau = in_.tau.line(at, 0);
    const V open = gate_of<F>(splat<V>(1));
    for (int64_t n = 0; n < a_.N; ++n)
      keys_[n] = {{}, a_.in.tau ? gate_of<F>(tau[n]) : open, V{}, V{}};
  }

  // Calls f(n, entry, key) on the entries of attribute c.
  template <Fusion F, class Visit>
  LEADNET_HD void each_entry(Lanes at, int64_t c, const Sheet<T>& sheet, Visit f) const {
    const V kappa_query = in_.kappa_query.line(at, c)[0],
            cooled = splat<V>(in_.inverse_temperature);
    const auto bias = in_.bias.line(at, c), log_context = in_.log_context.line(at, c);
    const auto kappa_key = in_.kappa_key.line(at, c);
    const T* sim = sheet.at(c, 0, at.q);
    const int64_t N = a_.N, stride = sheet.queries + 1;
    Key* const keys = keys_.data();
    for (int64_t n = 0; n < N; ++n, sim += stride) {
      const Entry<F, V> entry{load(sim, at.count),
                              kappa_query,
                              splat<V>(kappa_key.data[n * kappa_key.per_key]),
                              cooled,
                              bias[n],
                              keys[n].gate,
                              log_context[n]};
      f(n, entry, keys[n]);
    }
  }

  template <Fusion F>
  LEADNET_HD void add_to_logits(Lanes at, int64_t c, const Sheet<T>& sheet,
                                Normaliser<V> normaliser) const {
    each_entry<F>(at, c, sheet,
                  [&](int64_t, const auto& entry, Key& key) __attribute__((always_inline)) {
                    Logit<F, V> logit{key.logit};
                    logit.add(entry, normaliser);
                    key.logit = logit.total;
                  });
  }

  static void save(Lanes at, int64_t c, const Sheet<T>& sheet, const Normaliser<V>& normaliser) {
    store(sheet.normaliser_top(c, at.q), normaliser.top, at.count);
    store(sheet.normaliser_log_sum(c, at.q), normaliser.log_sum, at.count);
  }

  static LEADNET_HD Normaliser<V> restore(Lanes at, int64_t c, const Sheet<T>& sheet) {
    return {load(sheet.normaliser_top(c, at.q), at.count),
            load(sheet.normaliser_log_sum(c, at.q), at.count)};
  }

  LEADNET_HD void write(Lanes at, int64_t n, int64_t c, V out) const {
    T* to = a_.out.as<T>() + a_.out.offset(at.b, at.q, n, c);
    for (int i = 0; i < at.count; ++i) to[i * a_.out.stride[kQueries]] = out[i];
  }

  template <Fusion F>
  __attribute__((noinline)) void forward(Lanes at, const Sheet<T>& sheet) {
    Normaliser<V> normaliser{};
    if constexpr (F == Fusion::none) {
      for (int64_t n = 0; n < a_.N; ++n) {
        for (int64_t c = 0; c < a_.C; ++c) write(at, n, c, load(sheet.at(c, n, at.q), at.count));
      }
    } else {
      start<F>(at);
      LogSumExp<V> joint;
      for (int64_t c = 0; c < a_.C; ++c) {
        if constexpr (F != Fusion::sum) {
          LogSumExp<V> total;
          each_entry<F>(at, c, sheet,
                        [&](int64_t, const auto& entry, Key&)
                            __attribute__((always_inline)) { total.add(entry.normaliser_term()); });
          if (F == Fusion::paper) joint.merge(total);
          if (F == Fusion::per_attribute) normaliser = Normaliser<V>::of(total);
          if (F == Fusion::per_attribute && a_.saved) save(at, c, sheet, normaliser);
        }
        add_to_logits<F>(at, c, sheet, normaliser);
      }
      if (F == Fusion::paper) normaliser = Normaliser<V>::of(joint);
      for (int64_t n = 0; n < a_.N; ++n)
        write(at, n, 0, Logit<F, V>{keys_[n].logit}.value(normaliser));
    }
    if (F == Fusion::per_attribute || !a_.saved) return;
    for (int64_t c = 0; c < a_.C; ++c) save(at, c, sheet, normaliser);
  }

  template <Fusion F>
  __attribute__((noinline)) void backward(Lanes at, const Sheet<T>& saved,
                                          const Operand<T>& grad_out, const Sheet<T>& grad,
                                          const Sinks& sinks) {
    if constexpr (F == Fusion::none) {
      for (int64_t c = 0; c < a_.C; ++c) {
        const auto g = grad_out.line(at, c);
        for (int64_t n = 0; n < a_.N; ++n) store(grad.at(c, n, at.q), g[n], at.count);
      }
    } else {
      start<F>(at);
      for (int64_t c = 0; F != Fusion::sum && c < a_.C; ++c)
        add_to_logits<F>(at, c, saved, restore(at, c, saved));
      const auto g = grad_out.line(at, 0);
      for (int64_t n = 0; n < a_.N; ++n) {
        keys_[n].scaled_gradient = Logit<F, V>{keys_[n].logit}.scaled_gradient(g[n]);
      }
      share<F>(at, saved, grad);
      V temperature{};
      for (int64_t c = 0; c < a_.C; ++c) temperature += distribute<F>(at, c, saved, grad, sinks);
      if (sinks.temperature) sinks.temperature.add(at, 0, 0, temperature);
      const auto tau = in_.tau.line(at, 0);
      for (int64_t n = 0; sinks.tau && n < a_.N; ++n) {
        sinks.tau.add(at, n, 0, tau_gradient<F>(keys_[n].gate_gradient, tau[n]));
      }
    }
  }

  // Leaves each entry's share in `grad`, and their sums in summed_shares_.
  template <Fusion F>
  LEADNET_HD void share(Lanes at, const Sheet<T>& saved, const Sheet<T>& grad) {
    V all{};
    for (int64_t c = 0; c < a_.C; ++c) {
      const Normaliser<V> normaliser = restore(at, c, saved);
      V sum{};
      each_entry<F>(
          at, c, saved, [&](int64_t n, const auto& entry, Key& key) __attribute__((always_inline)) {
            const V share = Logit<F, V>{key.logit}.share(entry, normaliser, key.scaled_gradient);
            store(grad.at(c, n, at.q), share, at.count);
            sum += share;
          });
      summed_shares_[c] = sum, all += sum;
    }
    if (F == Fusion::paper) summed_shares_.filled(a_.C, all);
  }

  // Turns the shares of attribute c into gradients. Returns the temperature's.
  template <Fusion F>
  LEADNET_HD V distribute(Lanes at, int64_t c, const Sheet<T>& saved, const Sheet<T>& grad,
                          const Sinks& sinks) const {
    const Normaliser<V> normaliser = restore(at, c, saved);
    const V summed = summed_shares_[c];
    const bool bias_by_key = sinks.bias.by_key(), context_by_key = sinks.log_context.by_key();
    V kappa_query{}, bias{}, log_context{}, temperature{};
    each_entry<F>(at, c, saved,
                  [&](int64_t n, const auto& entry, Key& key) __attribute__((always_inline)) {
                    T* slot = grad.at(c, n, at.q);
                    const EntryGradient<V> g =
                        entry_gradient(entry, normaliser, load(slot, at.count), summed);
                    store(slot, g.sim, at.count);
                    kappa_query += g.kappa_query, bias += g.bias, log_context += g.log_context;
                    temperature += g.temperature, key.gate_gradient += g.gate;
                    if (sinks.kappa_key) sinks.kappa_key.add(at, n, c, g.kappa_key);
                    if (bias_by_key) sinks.bias.add(at, n, c, g.bias);
                    if (context_by_key) sinks.log_context.add(at, n, c, g.log_context);
                  });
    if (sinks.kappa_query) sinks.kappa_query.add(at, 0, c, kappa_query);
    if (sinks.bias && !bias_by_key) sinks.bias.add(at, 0, c, bias);
    if (sinks.log_context && !context_by_key) sinks.log_context.add(at, 0, c, log_context);
    return temperature;
  }

  const AttributeArgs& a_;
  const Operands<T>& in_;
  Buffer<Key> keys_;
  Buffer<V> summed_shares_;
};

}  // namespace
}  // namespace leadnet::cpu

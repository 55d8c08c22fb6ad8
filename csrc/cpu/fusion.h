// Runs the steps of math/fusion.h on a sheet, with a query in each lane.
//
// A log-sum-exp takes two passes here, the largest term and then the sum. That leaves the
// exponentials alone in a short loop, where the processor overlaps several of them.
#pragma once

#include "cpu/operands.h"

namespace leadnet::cpu {
namespace {

template <class T>
class FusionStage {
  using V = Vec<T>;

 public:
  FusionStage(const AttributeArgs& a, const Operands<T>& operands)
      : a_(a),
        in_(operands),
        keys_(a.N),
        spaces_(a.C),
        terms_(a.fusion == Fusion::none ? 0 : a.C * a.N) {}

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
  struct Space {
    LogSumExp<V> total;
    Normaliser<V> normaliser;
    V kappa_query, summed_shares;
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
  LEADNET_HD void start(Lanes at) {
    const auto tau = in_.tau.line(at, 0);
    const V open = splat<V>(F == Fusion::per_attribute ? 0 : 1);  // the gate of τ = 1
    for (int64_t n = 0; n < a_.N; ++n)
      keys_[n] = {{}, a_.in.tau ? gate_of<F>(tau[n]) : open, V{}, V{}};
    for (int64_t c = 0; c < a_.C; ++c) spaces_[c].kappa_query = in_.kappa_query.line(at, c)[0];
  }

  // Calls f(n, entry, key, term) on the entries of attribute c.
  template <Fusion F, class Visit>
  LEADNET_HD void each_entry(Lanes at, int64_t c, const Sheet<T>& sheet, Visit f) const {
    const V kappa_query = spaces_[c].kappa_query, cooled = splat<V>(in_.inverse_temperature);
    const auto bias = in_.bias.line(at, c), log_context = in_.log_context.line(at, c);
    const auto kappa_key = in_.kappa_key.line(at, c);
    const T* sim = sheet.at(c, 0, at.q);
    const int64_t N = a_.N, stride = sheet.columns;
    Key* const keys = keys_.data();
    V* const terms = &terms_[c * N];
    for (int64_t n = 0; n < N; ++n, sim += stride) {
      const Entry<F, V> entry{load(sim, at.count),
                              kappa_query,
                              splat<V>(kappa_key.data[n * kappa_key.per_key]),
                              cooled,
                              bias[n],
                              keys[n].gate,
                              log_context[n]};
      f(n, entry, keys[n], terms[n]);
    }
  }

  template <Fusion F>
  LEADNET_HD void find_normalisers(Lanes at, const Sheet<T>& sheet) const {
    const int64_t N = a_.N, C = a_.C;
    Space* const spaces = spaces_.data();
    for (int64_t c = 0; c < C; ++c) {
      LogSumExp<V> total;
      each_entry<F>(at, c, sheet, [&](int64_t, const auto& entry, Key&, V& term) LEADNET_INLINE {
        total.look_at(term = entry.normaliser_term());
      });
      spaces[c].total = total;
    }
    if constexpr (F == Fusion::paper) {
      LogSumExp<V> joint;
      for (int64_t c = 0; c < C; ++c) joint.look_at(spaces[c].total.top);
      for (int64_t c = 0; c < C; ++c) spaces[c].total = joint;
    }
    const V* term = terms_.data();
    for (int64_t c = 0; c < C; ++c) {
      LogSumExp<V> total = spaces[c].total;
      for (int64_t n = 0; n < N; ++n) total.add_seen(*term++);
      spaces[c].total = total;
    }
    if constexpr (F == Fusion::paper) {
      for (int64_t c = 1; c < C; ++c) spaces[0].total.sum += spaces[c].total.sum;
    }
    for (int64_t c = 0; c < C; ++c) {
      const bool shared = F == Fusion::paper && c > 0;
      spaces[c].normaliser = shared ? spaces[0].normaliser : Normaliser<V>::of(spaces[c].total);
    }
  }

  // Except under `sum`, also leaves in terms_ each entry's share of a scaled gradient of 1.
  template <Fusion F>
  LEADNET_HD void find_logits(Lanes at, const Sheet<T>& sheet) const {
    const int64_t N = a_.N, C = a_.C;
    for (int64_t c = 0; c < C; ++c) {
      const Normaliser<V> normaliser = spaces_[c].normaliser;
      each_entry<F>(at, c, sheet,
                    [&](int64_t, const auto& entry, Key& key, V& term) LEADNET_INLINE {
                      if constexpr (F == Fusion::sum) {
                        Logit<F, V> logit{key.logit};
                        logit.add(entry, normaliser);
                        key.logit = logit.total;
                      } else {
                        key.logit.look_at(term = Logit<F, V>::term(entry, normaliser));
                      }
                    });
    }
    Key* const keys = keys_.data();
    V* term = terms_.data();
    if (F != Fusion::sum && C == 1) {
      for (int64_t n = 0; n < N; ++n) term[n] = keys[n].logit.add_only(term[n]);
      return;
    }
    for (int64_t c = 0; F != Fusion::sum && c < C; ++c) {
      for (int64_t n = 0; n < N; ++n, ++term) *term = keys[n].logit.add_seen(*term);
    }
  }

  LEADNET_HD void write(Lanes at, int64_t n, int64_t c, V out) const {
    T* to = a_.out.as<T>() + a_.out.offset(at.b, at.q, n, c);
    const int64_t stride = a_.out.stride[kQueries];
    each_lane<T>(at.count, [&](int i) LEADNET_INLINE { to[i * stride] = out[i]; });
  }

  template <Fusion F>
  __attribute__((noinline)) void forward(Lanes at, const Sheet<T>& sheet) {
    if constexpr (F == Fusion::per_attribute || F == Fusion::paper) {
      start<F>(at);
      find_normalisers<F>(at, sheet);
    } else {
      if constexpr (F == Fusion::sum) start<F>(at);
      for (int64_t c = 0; c < a_.C; ++c) spaces_[c].normaliser = {V{}, V{}};
    }
    if constexpr (F == Fusion::none) {
      for (int64_t n = 0; n < a_.N; ++n) {
        for (int64_t c = 0; c < a_.C; ++c) write(at, n, c, load(sheet.at(c, n, at.q), at.count));
      }
    } else {
      find_logits<F>(at, sheet);
      const bool lone = F == Fusion::per_attribute && a_.C == 1;
      const Normaliser<V> normaliser = spaces_[0].normaliser;
      for (int64_t n = 0, N = a_.N; n < N; ++n) {
        const Logit<F, V> logit{keys_[n].logit};
        write(at, n, 0, lone ? logit.total.only_term() : logit.value(normaliser));
      }
    }
    for (int64_t c = 0; a_.saved && c < a_.C; ++c) {
      store(sheet.normaliser_top(c, at.q), spaces_[c].normaliser.top, at.count);
      store(sheet.normaliser_log_sum(c, at.q), spaces_[c].normaliser.log_sum, at.count);
    }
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
      for (int64_t c = 0; c < a_.C; ++c) {
        spaces_[c].normaliser = {load(saved.normaliser_top(c, at.q), at.count),
                                 load(saved.normaliser_log_sum(c, at.q), at.count)};
      }
      if constexpr (F != Fusion::sum) find_logits<F>(at, saved);
      const auto g = grad_out.line(at, 0);
      for (int64_t n = 0; n < a_.N; ++n) {
        keys_[n].scaled_gradient = Logit<F, V>{keys_[n].logit}.scaled_gradient(g[n]);
      }
      find_shares<F>();
      V temperature{};
      for (int64_t c = 0; c < a_.C; ++c) temperature += distribute<F>(at, c, saved, grad, sinks);
      if (sinks.temperature) sinks.temperature.add(at, 0, 0, temperature);
      const auto tau = in_.tau.line(at, 0);
      for (int64_t n = 0; sinks.tau && n < a_.N; ++n) {
        sinks.tau.add(at, n, 0, tau_gradient<F>(keys_[n].gate_gradient, tau[n]));
      }
    }
  }

  // Leaves each entry's share in terms_, and sums them.
  template <Fusion F>
  LEADNET_HD void find_shares() const {
    const int64_t N = a_.N, C = a_.C;
    const Key* const keys = keys_.data();
    V *term = terms_.data(), all{};
    for (int64_t c = 0; c < C; ++c) {
      V sum{};
      for (int64_t n = 0; n < N; ++n, ++term) {
        sum += * term =
            F == Fusion::sum ? keys[n].scaled_gradient : keys[n].scaled_gradient * *term;
      }
      spaces_[c].summed_shares = sum, all += sum;
    }
    for (int64_t c = 0; F == Fusion::paper && c < C; ++c) spaces_[c].summed_shares = all;
  }

  // Turns the shares of attribute c into gradients. Returns the temperature's.
  template <Fusion F>
  LEADNET_HD V distribute(Lanes at, int64_t c, const Sheet<T>& saved, const Sheet<T>& grad,
                          const Sinks& sinks) const {
    const Normaliser<V> normaliser = spaces_[c].normaliser;
    const V summed = spaces_[c].summed_shares;
    const bool bias_by_key = sinks.bias.by_key(), context_by_key = sinks.log_context.by_key();
    T* const grad_sim = grad.at(c, 0, at.q);
    const int64_t stride = grad.columns;
    V kappa_query{}, bias{}, log_context{}, temperature{};
    each_entry<F>(at, c, saved,
                  [&](int64_t n, const auto& entry, Key& key, V& term) LEADNET_INLINE {
                    const EntryGradient<V> g = entry_gradient(entry, normaliser, term, summed);
                    store(grad_sim + n * stride, g.sim, at.count);
                    kappa_query += g.kappa_query, bias += g.bias, log_context += g.log_context;
                    temperature += g.temperature, key.gate_gradient += g.gate;
                    term = g.kappa_key;
                    if (bias_by_key) sinks.bias.add(at, n, c, g.bias);
                    if (context_by_key) sinks.log_context.add(at, n, c, g.log_context);
                  });
    if (sinks.kappa_key) sinks.kappa_key.add_by_key(at, c, &terms_[c * a_.N], a_.N);
    if (sinks.kappa_query) sinks.kappa_query.add(at, 0, c, kappa_query);
    if (sinks.bias && !bias_by_key) sinks.bias.add(at, 0, c, bias);
    if (sinks.log_context && !context_by_key) sinks.log_context.add(at, 0, c, log_context);
    return temperature;
  }

  const AttributeArgs& a_;
  const Operands<T>& in_;
  Buffer<Key> keys_;
  Buffer<Space> spaces_;
  Buffer<V> terms_;  // [C][N]
};

}  // namespace
}  // namespace leadnet::cpu

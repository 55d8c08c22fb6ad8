// Runs the steps of math/fusion.h on a sheet, along the lanes of its streamed side.
//
// A log-sum-exp takes two passes here, the largest term and then the sum. That leaves the
// exponentials alone in a short loop, where the processor overlaps several of them.
#pragma once

#include "cpu/operands.h"

namespace leadnet::cpu {
namespace {

// A walk over entries without bias or τ, whose context has no keys: most checks then fold away.
template <class W>
struct Simple : W {};
template <class W>
constexpr bool kSimple = false;
template <class W>
constexpr bool kSimple<Simple<W>> = true;

template <class T>
class FusionStage {
  using V = Vec<T>;

 public:
  FusionStage(const AttributeArgs& a, const Operands<T>& operands)
      : a_(a), in_(operands), by_key_(streamed_side(a.Q, a.N) == Side::key), fusion_(a.fusion) {
    const AttributeTensors& in = a.in;
    const bool operand = in.kappa_query || in.kappa_key || in.bias || in.tau || in.log_context;
    if (fusion_ == Fusion::sum && a.C == 1 && !operand && !in.temperature) fusion_ = Fusion::none;
    if (fusion_ == Fusion::none) return;
    const int64_t steps = by_key_ ? ceil_div(a.N, kLanes<T>) : a.N;
    keys_.reserve(steps), spaces_.reserve(a.C), terms_.reserve(a.C * steps);
  }

  void forward(int64_t b, Range queries, const Sheet<T>& sheet) {
    each_walk(b, queries, [&](auto fusion, auto walk) {
      this->template forward<Fusion(decltype(fusion)::value)>(walk, sheet);
    });
  }

  // Writes the similarities' gradients to `grad`, and adds the operands' to the sums of `part`.
  void backward(int64_t b, Range queries, const Sheet<T>& saved, const Operand<T>& grad_out,
                const Sheet<T>& grad, const OperandGradients& sums, int64_t part) {
    const Sinks sinks{sums.kappa_query.of(part), sums.kappa_key.of(part),
                      sums.bias.of(part),        sums.tau.of(part),
                      sums.log_context.of(part), sums.temperature.of(part)};
    each_walk(b, queries, [&](auto fusion, auto walk) {
      this->template backward<Fusion(decltype(fusion)::value)>(walk, saved, grad_out, grad, sinks);
    });
  }

 private:
  struct Sinks {
    OperandGradient::Sink kappa_query, kappa_key, bias, tau, log_context, temperature;
  };
  struct Key {  // of one step
    LogSumExp<V> logit;
    V gate, gate_gradient, scaled_gradient;
  };
  struct Space {
    LogSumExp<V> total;
    Normaliser<V> normaliser;
    V kappa_query, weight, summed_shares;
  };

  bool context_has_keys() const { return a_.in.log_context.stride[kKeys] != 0; }

  template <class F>
  void each_walk(int64_t b, Range queries, F f) {
    with_constant<0, int(Fusion::none)>(int(fusion_), [&](auto fusion) {
      const auto visit = [&]<class W>(W walk) {
        if constexpr (Fusion(decltype(fusion)::value) == Fusion::per_attribute) {
          if (!a_.in.bias && !a_.in.tau && a_.in.log_context.size[kKeys] == 1)
            return f(fusion, Simple<W>{walk});
        }
        f(fusion, walk);
      };
      by_key_ ? Walk<T, true>::each(b, queries, a_.N, visit)
              : Walk<T, false>::each(b, queries, a_.N, visit);
    });
  }

  template <class W>
  static LEADNET_HD int64_t per_step(const Sheet<T>& sheet) {
    return sheet.per_key * W::kKeysPerStep;
  }

  template <Fusion F, class W>
  LEADNET_HD void start(W walk) {
    const auto tau = in_.tau.line(walk, 0);
    const V open = splat<V>(F == Fusion::per_attribute ? 0 : 1);  // the gate of τ = 1
    Key* const keys = keys_.data();
    for (int64_t i = 0; i < walk.steps; ++i) {
      keys[i].logit = {};
      if constexpr (kSimple<W>) continue;
      keys[i].gate_gradient = V{};
      keys[i].gate = a_.in.tau ? gate_of<F>(tau[i]) : open;
    }
    for (int64_t c = 0; c < a_.C; ++c) spaces_[c].kappa_query = in_.kappa_query.line(walk, c)[0];
  }

  // Calls f(step, lanes, entry, key, term) on the entries of attribute c. Spare lanes are removed
  // entries.
  template <Fusion F, class W, class Visit>
  LEADNET_HD void each_entry(W walk, int64_t c, const Sheet<T>& sheet, Visit f) const {
    const V kappa_query = spaces_[c].kappa_query, cooled = splat<V>(in_.inverse_temperature);
    const auto bias = in_.bias.line(walk, c), log_context = in_.log_context.line(walk, c);
    const auto kappa_key = in_.kappa_key.line(walk, c);
    const T* sim = sheet.at(c, 0, walk.q);
    const int64_t stride = per_step<W>(sheet);
    Key* const keys = keys_.data();
    V* const terms = &terms_[c * walk.steps];
    const V context = kSimple<W> ? log_context[0] : V{};
    const auto step = [&](int64_t i, int lanes) LEADNET_INLINE {
      const V own_bias = kSimple<W> ? V{} : bias.at(i, lanes);
      const Entry<F, V> entry{load(sim + i * stride, lanes),
                              kappa_query,
                              kappa_key.of_keys(i, lanes),
                              cooled,
                              W::of_keys(lanes, own_bias, minus_infinity<V>()),
                              kSimple<W> ? V{} : keys[i].gate,
                              kSimple<W> ? context : log_context.at(i, lanes)};
      f(i, lanes, entry, keys[i], terms[i]);
    };
    int64_t i = 0;
    if constexpr (kSimple<W>) {
      for (const int64_t full = walk.full_steps(); i < full; ++i) step(i, kLanes<T>);
    }
    for (; i < walk.steps; ++i) step(i, walk.lanes(i));
  }

  // Leaves e^(term - top) in terms_.
  template <Fusion F, class W>
  LEADNET_HD void find_normalisers(W walk, const Sheet<T>& sheet) const {
    const int64_t C = a_.C;
    Space* const spaces = spaces_.data();
    for (int64_t c = 0; c < C; ++c) {
      LogSumExp<V> total;
      each_entry<F>(walk, c, sheet,
                    [&](int64_t, int, const auto& entry, Key&, V& term)
                        LEADNET_INLINE { total.look_at(term = entry.normaliser_term()); });
      spaces[c].total = {W::top_of_keys(total.top)};
    }
    if constexpr (F == Fusion::paper) {
      LogSumExp<V> joint;
      for (int64_t c = 0; c < C; ++c) joint.look_at(spaces[c].total.top);
      for (int64_t c = 0; c < C; ++c) spaces[c].total = joint;
    }
    V* term = terms_.data();
    for (int64_t c = 0; c < C; ++c) {
      LogSumExp<V> total = spaces[c].total;
      for (int64_t i = 0; i < walk.steps; ++i, ++term) *term = total.add_seen(*term);
      spaces[c].total.sum = W::sum_of_keys(total.sum);
    }
    if constexpr (F == Fusion::paper) {
      for (int64_t c = 1; c < C; ++c) spaces[0].total.sum += spaces[c].total.sum;
    }
    for (int64_t c = 0; c < C; ++c) {
      const bool shared = F == Fusion::paper && c > 0;
      spaces[c].normaliser = shared ? spaces[0].normaliser : Normaliser<V>::of(spaces[c].total);
    }
  }

  // The logits of `per_attribute` from the exponentials that find_normalisers left, which spares
  // taking each again. Gives up on a context with keys, and where a sum comes near underflow.
  template <class W>
  LEADNET_HD bool mix_exponentials(W walk) const {
    if (context_has_keys()) return false;
    const int64_t C = a_.C;
    Space* const spaces = spaces_.data();
    LogSumExp<V> mixture;
    for (int64_t c = 0; c < C; ++c) {
      spaces[c].weight = in_.log_context.line(walk, c)[0] - spaces[c].normaliser.log_sum;
      mixture.look_at(spaces[c].weight);
    }
    for (int64_t c = 0; c < C; ++c) spaces[c].weight = mixture.add_seen(spaces[c].weight);
    Key* const keys = keys_.data();
    const V* term = terms_.data();
    for (int64_t c = 0; c < C; ++c) {
      const V weight = spaces[c].weight;
      for (int64_t i = 0; i < walk.steps; ++i) keys[i].logit.sum += weight * *term++;
    }
    unsigned unsafe = 0;
    for (int64_t i = 0; i < walk.steps; ++i) {
      keys[i].logit.top = mixture.top;
      unsafe |= lane_bits<T>(first_lanes<T>(walk.lanes(i)) & ~(keys[i].logit.sum > T(1e-25)));
    }
    for (int64_t i = 0; unsafe && i < walk.steps; ++i) keys[i].logit = {};
    return !unsafe;
  }

  // Except under `sum`, also leaves in terms_ each entry's share of a scaled gradient of 1.
  template <Fusion F, class W>
  LEADNET_HD void find_logits(W walk, const Sheet<T>& sheet) const {
    const int64_t C = a_.C;
    for (int64_t c = 0; c < C; ++c) {
      const Normaliser<V> normaliser = F == Fusion::sum ? Normaliser<V>{} : spaces_[c].normaliser;
      each_entry<F>(walk, c, sheet,
                    [&](int64_t, int, const auto& entry, Key& key, V& term) LEADNET_INLINE {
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
    for (int64_t c = 0; F != Fusion::sum && c < C; ++c) {
      for (int64_t i = 0; i < walk.steps; ++i, ++term) *term = keys[i].logit.add_seen(*term);
    }
  }

  // Under `per_attribute`, the logit of a lone attribute is its term. Leaves f(step, term) in
  // terms_.
  template <class W, class Visit>
  LEADNET_HD void each_lone_logit(W walk, const Sheet<T>& sheet, Visit f) const {
    constexpr Fusion F = Fusion::per_attribute;
    const Normaliser<V> normaliser = spaces_[0].normaliser;
    each_entry<F>(walk, 0, sheet,
                  [&](int64_t i, int, const auto& entry, Key&, V& term)
                      LEADNET_INLINE { term = f(i, Logit<F, V>::term(entry, normaliser)); });
  }

  // Writes value(step, attribute) to the output, which has `spaces` attributes.
  template <class W, class Value>
  LEADNET_HD void write(W walk, int64_t spaces, Value value) const {
    T* const to = a_.out.as<T>() + a_.out.offset(walk.b, walk.q);
    const int64_t per_lane = a_.out.stride[W::kLaneAxis];
    if (W::kLaneAxis == kKeys && spaces == 1) {
      for (int64_t i = 0; i < walk.steps; ++i)
        store(to + i * kLanes<T>, value(i, 0), walk.lanes(i));
    } else if (W::kLaneAxis == kKeys || spaces > kLanes<T> / 2) {
      for (int64_t i = 0; i < walk.steps; ++i) {
        store_transposed(to + i * W::kKeysPerStep * spaces, per_lane, walk.lanes(i), spaces,
                         [&](int64_t c) LEADNET_INLINE { return value(i, c); });
      }
    } else {
      int64_t i = 0, c = 0;  // store_transposed asks for the vectors in order
      store_transposed(to, per_lane, walk.count, walk.steps * spaces, [&](int64_t) LEADNET_INLINE {
        const V v = value(i, c);
        if (++c == spaces) c = 0, ++i;
        return v;
      });
    }
  }

  template <Fusion F, class W>
  __attribute__((noinline)) void forward(W walk, const Sheet<T>& sheet) {
    constexpr bool kNormalises = F == Fusion::per_attribute || F == Fusion::paper;
    if constexpr (F != Fusion::none) start<F>(walk);
    if constexpr (kNormalises) find_normalisers<F>(walk, sheet);
    for (int64_t c = 0; a_.saved && c < a_.C; ++c) {
      const Normaliser<V> normaliser = kNormalises ? spaces_[c].normaliser : Normaliser<V>{};
      store(sheet.normaliser_top(c, walk.q), normaliser.top, walk.queries());
      store(sheet.normaliser_log_sum(c, walk.q), normaliser.log_sum, walk.queries());
    }
    if constexpr (F == Fusion::none) {
      const T *const sims = sheet.at(0, 0, walk.q), cooled = in_.inverse_temperature;
      const int64_t stride = per_step<W>(sheet), per_space = sheet.per_space;
      write(walk, a_.C, [&](int64_t i, int64_t c) LEADNET_INLINE {
        return load(sims + i * stride + c * per_space, walk.lanes(i)) * cooled;
      });
    } else {
      V* const logits = terms_.data();
      if (F == Fusion::per_attribute && a_.C == 1) {
        each_lone_logit(walk, sheet, [](int64_t, V logit) LEADNET_INLINE { return logit; });
      } else {
        if (F != Fusion::per_attribute || !mix_exponentials(walk)) find_logits<F>(walk, sheet);
        const Normaliser<V> normaliser = kNormalises ? spaces_[0].normaliser : Normaliser<V>{};
        for (int64_t i = 0; i < walk.steps; ++i) {
          logits[i] = Logit<F, V>{keys_[i].logit}.value(normaliser);
        }
      }
      write(walk, 1, [&](int64_t i, int64_t) LEADNET_INLINE { return logits[i]; });
    }
  }

  template <Fusion F, class W>
  __attribute__((noinline)) void backward(W walk, const Sheet<T>& saved, const Operand<T>& grad_out,
                                          const Sheet<T>& grad, const Sinks& sinks) {
    if constexpr (F == Fusion::none) {
      const int64_t C = a_.C, stride = per_step<W>(grad), per_space = grad.per_space;
      const int64_t next = grad_out.view().stride[kAttributes];
      T *const to = grad.at(0, 0, walk.q), cooled = in_.inverse_temperature;
      const auto first = grad_out.line(walk, 0);
      for (int64_t i = 0; i < walk.steps; ++i) {
        auto g = first;
        for (int64_t c = 0; c < C; ++c, g.data += next) {
          store(to + i * stride + c * per_space, g[i] * cooled, walk.lanes(i));
        }
      }
    } else {
      start<F>(walk);
      for (int64_t c = 0; c < a_.C; ++c) {
        spaces_[c].normaliser = {walk.load_per_query(saved.normaliser_top(c, walk.q)),
                                 walk.load_per_query(saved.normaliser_log_sum(c, walk.q))};
      }
      const auto g = grad_out.line(walk, 0);
      if (F == Fusion::per_attribute && a_.C == 1) {
        V sum{};
        each_lone_logit(walk, saved, [&](int64_t i, V logit) LEADNET_INLINE {
          const V share =
              logit == minus_infinity<V>() ? V{} : g[i] + (logit - logit);  // NaN spreads
          sum += share;
          return share;
        });
        spaces_[0].summed_shares = W::sum_of_keys(sum);
      } else {
        if constexpr (F != Fusion::sum) find_logits<F>(walk, saved);
        for (int64_t i = 0; i < walk.steps; ++i) {
          keys_[i].scaled_gradient = Logit<F, V>{keys_[i].logit}.scaled_gradient(g[i]);
        }
        find_shares<F>(walk);
      }
      V temperature{};
      for (int64_t c = 0; c < a_.C; ++c) temperature += distribute<F>(walk, c, saved, grad, sinks);
      if (sinks.temperature) sinks.temperature.add(walk, 0, 0, temperature);
      const auto tau = in_.tau.line(walk, 0);
      for (int64_t i = 0; sinks.tau && i < walk.steps; ++i) {
        sinks.tau.add(walk, i, 0, tau_gradient<F>(keys_[i].gate_gradient, tau[i]));
      }
    }
  }

  // Leaves each entry's share in terms_, and sums them.
  template <Fusion F, class W>
  LEADNET_HD void find_shares(W walk) const {
    const int64_t C = a_.C;
    const Key* const keys = keys_.data();
    V *term = terms_.data(), all{};
    for (int64_t c = 0; c < C; ++c) {
      V sum{};
      for (int64_t i = 0; i < walk.steps; ++i, ++term) {
        *term = F == Fusion::sum ? keys[i].scaled_gradient : keys[i].scaled_gradient * *term;
        sum += *term;
      }
      all += spaces_[c].summed_shares = W::sum_of_keys(sum);
    }
    for (int64_t c = 0; F == Fusion::paper && c < C; ++c) spaces_[c].summed_shares = all;
  }

  // Turns the shares of attribute c into gradients. Returns the temperature's.
  template <Fusion F, class W>
  LEADNET_HD V distribute(W walk, int64_t c, const Sheet<T>& saved, const Sheet<T>& grad,
                          const Sinks& sinks) const {
    const Normaliser<V> normaliser = spaces_[c].normaliser;
    const V summed = spaces_[c].summed_shares;
    const bool bias_by_key = !kSimple<W> && sinks.bias.by_key();
    const bool context_by_key = !kSimple<W> && sinks.log_context.by_key();
    T* const grad_sim = grad.at(c, 0, walk.q);
    const int64_t stride = per_step<W>(grad);
    V kappa_query{}, bias{}, log_context{}, temperature{};
    each_entry<F>(walk, c, saved,
                  [&](int64_t i, int lanes, const auto& entry, Key& key, V& term) LEADNET_INLINE {
                    const EntryGradient<V> g = entry_gradient(entry, normaliser, term, summed);
                    store(grad_sim + i * stride, g.sim, lanes);
                    kappa_query += g.kappa_query, log_context += g.log_context;
                    temperature += g.temperature;
                    if constexpr (!kSimple<W>) bias += g.bias, key.gate_gradient += g.gate;
                    term = g.kappa_key;
                    if (bias_by_key) sinks.bias.add(walk, i, c, g.bias);
                    if (context_by_key) sinks.log_context.add(walk, i, c, g.log_context);
                  });
    if (sinks.kappa_key) sinks.kappa_key.add_steps(walk, c, &terms_[c * walk.steps]);
    if (sinks.kappa_query) sinks.kappa_query.add(walk, 0, c, kappa_query);
    if (sinks.bias && !bias_by_key) sinks.bias.add(walk, 0, c, bias);
    if (sinks.log_context && !context_by_key) sinks.log_context.add(walk, 0, c, log_context);
    return temperature;
  }

  const AttributeArgs& a_;
  const Operands<T>& in_;
  const bool by_key_;
  Fusion fusion_;  // `none` also where a sum over one attribute leaves only the temperature
  Buffer<Key> keys_;
  Buffer<Space> spaces_;
  Buffer<V> terms_;  // [C][steps]
};

}  // namespace
}  // namespace leadnet::cpu

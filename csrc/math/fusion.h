// From one query's similarities [N, C] to its logits [N], and back.
//
// Forward:  1. per attribute, a LogSumExp over the keys of normaliser_term gives a Normaliser
//              (under `paper` all attributes share the merged one; `sum` has none);
//           2. per key, a Logit takes in every attribute's Entry.
// Backward: 1. per key, the Logit again; Logit::share is the gradient of each entry's term;
//           2. the shares are summed over the keys (under `paper`, over the attributes too);
//           3. entry_gradient.
#pragma once

#include "math/number.h"

namespace leadnet {

enum class Fusion : int { per_attribute, paper, sum, none };

// τ as a fusion uses it: a term log τ under `per_attribute`, a factor otherwise.
template <Fusion F, class V>
LEADNET_HD V gate_of(V tau) {
  return F == Fusion::per_attribute ? Number<V>::log(tau) : tau;
}

// The gradient of τ from that of its gate. Entries that τ = 0 removes have gradient 0.
template <Fusion F, class V>
LEADNET_HD V tau_gradient(V gate_gradient, V tau) {
  if constexpr (F != Fusion::per_attribute) return gate_gradient;
  return tau == V{} ? V{} : gate_gradient / tau;
}

// All that is known of one (query, key, attribute). Absent operands are neutral.
template <Fusion F, class V>
struct Entry {
  V sim, kappa_query, kappa_key, inverse_temperature, bias, gate, log_context;

  LEADNET_HD auto removed() const {
    const V lower = F == Fusion::per_attribute ? bias + gate : bias;
    return lower == minus_infinity<V>();
  }
  LEADNET_HD V score() const { return kappa_query * inverse_temperature * kappa_key * sim + bias; }
  LEADNET_HD V unless_removed(V x, V otherwise = V{}) const { return removed() ? otherwise : x; }
  LEADNET_HD V normaliser_term() const {
    const V term = F == Fusion::per_attribute ? score() + gate : score() * gate;
    return unless_removed(term, minus_infinity<V>());
  }
};

// A finished LogSumExp. Its two parts are subtracted in turn, which keeps large scores exact.
template <class V>
struct Normaliser {
  V top, log_sum;

  static LEADNET_HD Normaliser of(const LogSumExp<V>& total) {
    return {total.top, total.log_sum()};
  }
  LEADNET_HD V divide(V term) const { return term - top - log_sum; }
};

// Accumulates one logit over the attributes. Under `sum`, total.sum is the plain sum, and total.top
// becomes 0 once an entry is not removed.
template <Fusion F, class V>
struct Logit {
  LogSumExp<V> total;

  static LEADNET_HD V term(const Entry<F, V>& e, const Normaliser<V>& normaliser) {
    if constexpr (F == Fusion::per_attribute) {
      return e.unless_removed(normaliser.divide(e.normaliser_term()) + e.log_context,
                              minus_infinity<V>());
    } else if constexpr (F == Fusion::paper) {
      return e.unless_removed(e.score() + e.log_context, minus_infinity<V>());
    } else {
      return e.unless_removed(Number<V>::exp(e.log_context) * e.gate * e.score());
    }
  }
  LEADNET_HD void add(const Entry<F, V>& e, const Normaliser<V>& normaliser) {
    if constexpr (F == Fusion::sum) {
      total.sum += term(e, normaliser);
      total.top = e.unless_removed(V{}, total.top);
    } else {
      total.add(term(e, normaliser));
    }
  }
  LEADNET_HD void merge(const Logit& other) {
    if constexpr (F == Fusion::sum) {
      total.sum += other.total.sum;
      total.top = other.total.top > total.top ? other.total.top : total.top;
    } else {
      total.merge(other.total);
    }
  }
  // Only `paper` reads the normaliser here.
  LEADNET_HD V value(const Normaliser<V>& normaliser) const {
    if constexpr (F == Fusion::sum) {
      return total.top == V{} ? total.sum : minus_infinity<V>();
    } else if constexpr (F == Fusion::paper) {
      const V out = normaliser.divide(total.top) + total.log_sum();
      return total.sum == V{} ? minus_infinity<V>() : out;
    } else {
      return total.value();
    }
  }
  // The logit's gradient g in the form that share takes. `sum` needs no add before these two.
  LEADNET_HD V scaled_gradient(V g) const {
    if constexpr (F == Fusion::sum) return g;
    return total.sum == V{} ? V{} : g * total.inverse_sum();
  }
  LEADNET_HD V share(const Entry<F, V>& e, const Normaliser<V>& normaliser, V scaled) const {
    if constexpr (F == Fusion::sum) return scaled;
    return scaled * Number<V>::exp(term(e, normaliser) - total.top);
  }
};

template <class V>
struct EntryGradient {
  V sim, kappa_query, kappa_key, temperature, bias, gate, log_context;
};

template <Fusion F, class V>
LEADNET_HD EntryGradient<V> entry_gradient(const Entry<F, V>& e, const Normaliser<V>& normaliser,
                                           V share, V summed_shares) {
  V score, gate, log_context;
  if constexpr (F == Fusion::sum) {
    const V weighted = share * Number<V>::exp(e.log_context);
    score = weighted * e.gate;
    gate = weighted * e.score();
    log_context = gate * e.gate;
  } else {
    const V pushed = summed_shares * Number<V>::exp(normaliser.divide(e.normaliser_term()));
    score = share - (F == Fusion::paper ? pushed * e.gate : pushed);
    gate = F == Fusion::paper ? -pushed * e.score() : score;
    log_context = share;
  }
  score = e.unless_removed(score);
  const V per_sim = score * e.inverse_temperature, per_kappa = e.unless_removed(per_sim * e.sim);
  const V kappa = e.kappa_query * e.kappa_key;
  return {e.unless_removed(per_sim * kappa),
          e.unless_removed(per_kappa * e.kappa_key),
          e.unless_removed(per_kappa * e.kappa_query),
          e.unless_removed(-per_kappa * kappa * e.inverse_temperature),
          score,
          e.unless_removed(gate),
          e.unless_removed(log_context)};
}

}  // namespace leadnet

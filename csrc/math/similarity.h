// The three metrics between a mapped query u and a mapped key k, and their derivatives.
//
//   cosine       sim = u·k / (|u| |k|)    du = Σ_n g k / (|u| |k|) - radial(Σ_n g sim) u
//   projection   sim = u·k / |k|          du = Σ_n g k / |k|
//   sqeuclidean  sim = -Σ (u - k)²        du = Σ_n 2 g (k - u)
//
// dk mirrors du, with the radial term wherever the key is normalised. Kernels form u and k, and
// their difference, element by element: expanding a norm into dot products cancels on features
// with a large common offset.
#pragma once

#include "math/number.h"

namespace leadnet {

enum class Metric : int { cosine, projection, sqeuclidean };

LEADNET_HD bool normalises_query(Metric metric) { return metric == Metric::cosine; }

LEADNET_HD bool normalises_key(Metric metric) { return metric != Metric::sqeuclidean; }

// One element's part of u·k, or with Difference of |u - k|², added to `sum`.
template <bool Difference, class V>
LEADNET_HD V accumulate_pair(V sum, V u, V k) {
  if constexpr (Difference) {
    return (u - k) * (u - k) + sum;
  } else {
    return u * k + sum;
  }
}

// One pair's part of the gradient of `own`, whose partner in the pair is `other`.
template <bool Difference, class V>
LEADNET_HD V accumulate_pull(V sum, V weight, V own, V other) {
  if constexpr (Difference) {
    return weight * (other - own) + sum;
  } else {
    return weight * other + sum;
  }
}

constexpr double kLargestInverseNorm = 1e12;  // F.normalize floors norms at 1e-12

template <class V>
LEADNET_HD V inverse_norm(V sum_of_squares) {
  const V largest = splat<V>(kLargestInverseNorm), inverse = 1 / Number<V>::sqrt(sum_of_squares);
  return inverse > largest ? largest : inverse;
}

// The sum from accumulate_pair as a similarity. A side that is not normalised passes 1.
template <class V>
LEADNET_HD V similarity(Metric metric, V sum, V query_inverse_norm, V key_inverse_norm) {
  return metric == Metric::sqeuclidean ? -sum : sum * key_inverse_norm * query_inverse_norm;
}

// The weight of a pair in accumulate_pull, from the gradient g of its similarity.
template <class V>
LEADNET_HD V pull_weight(Metric metric, V g, V query_inverse_norm, V key_inverse_norm) {
  return metric == Metric::sqeuclidean ? g + g : g * key_inverse_norm * query_inverse_norm;
}

// The multiple of a normalised row that leaves its gradient, from Σ g sim over its pairs.
// A floored norm is a constant.
template <class V>
LEADNET_HD V radial(V sum_g_sim, V inverse_norm) {
  const V largest = splat<V>(kLargestInverseNorm);
  return inverse_norm >= largest ? V{} : sum_g_sim * inverse_norm * inverse_norm;
}

}  // namespace leadnet
